"""Layers that learn how to read the inputs."""

from dataclasses import dataclass

from fastnn import arguments
from fastnn.pickles import Picklable

__all__ = ["Scale"]


@dataclass(frozen=True)
class Scale(Picklable):
    """`y = x * weight` on `(rows, features)`: a learned factor for each feature, which starts at 1.

    `l1` is a penalty of `l1 * sum(abs(weight))`, which shrinks the factors of useless features. The
    optimizer applies it, as it does weight decay, so no reported loss or gradient includes it.
    """

    features: int
    l1: float = 0.0

    def __post_init__(self) -> None:
        arguments.integer_fields(self, features=1)
        object.__setattr__(self, "l1", arguments.number("l1", self.l1, "[0, inf)"))
