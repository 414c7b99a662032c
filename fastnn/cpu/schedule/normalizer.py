"""What the steps of every kind of norm are made from, and what they offer."""

from typing import NamedTuple, Protocol

from fastnn.compiler.cpu.pointers import ABSENT, Matrix
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import Workspace
from fastnn.plan.backend import Buffers
from fastnn.plan.ranks import Ranks

Scaling = tuple[Matrix, Matrix, Matrix]  # the terms of `norms.normalize`, with a row for each part
UNSCALED: Scaling = ABSENT, ABSENT, ABSENT


class Context(NamedTuple):
    """`prologue` takes the steps that need to run only when the model has changed."""

    space: Workspace
    buffers: Buffers
    rows: int
    prologue: Routine | None
    ranks: Ranks | None


class Normalizer(Protocol):
    """The steps of one `Normalize`, and of its `NormGradient`. `y` may be `z`, and `dz` `dy`."""

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        """Gives what the activation is to read, `z` or `y`, and how it is to scale that first."""

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        """The parameters' gradients go to these addresses, unless they are 0."""
