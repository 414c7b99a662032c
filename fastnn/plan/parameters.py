"""Where parameters and statistics lie in a model's flat buffers, and how each is trained."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

ALIGNMENT = 16  # elements: whole vectors on any CPU, and 16-byte accesses on a GPU

# Names in a state dict. The first two are those of PyTorch's `weight_norm`.
MAGNITUDE = "parametrizations.weight.original0"
DIRECTION = "parametrizations.weight.original1"
PROJECTION = "running_projection"


def padded(width: int) -> int:
    """`width`, rounded up to whole vectors."""
    return -(-width // ALIGNMENT) * ALIGNMENT


class Slot(NamedTuple):
    """`rows` x `width` elements of a flat buffer. Rows are `pitch` apart, padded with zeros."""

    offset: int
    rows: int
    width: int

    @property
    def pitch(self) -> int:
        return padded(self.width)

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    def view(self, flat: np.ndarray) -> np.ndarray:
        """The `(rows, width)` elements within a host buffer."""
        return flat[self.offset : self.offset + self.size].reshape(self.rows, -1)[:, : self.width]


class Segment(NamedTuple):
    """A parameter that is trained. In a table of these, all that take weight decay come first.

    `rate` is its factor on the learning rate. An `orthogonal` one takes `Rule.muon`.
    """

    slot: Slot
    decays: bool
    rate: float = 1.0
    orthogonal: bool = False


def decay_end(segments: Iterable[Segment]) -> int:
    """The offset before which the table's parameters decay, and from which none does."""
    return max((s.slot.offset + s.slot.size for s in segments if s.decays), default=0)


def stretches(slots: Iterable[Slot]) -> list[Slot]:
    """The same elements, with each run of adjacent slots as one row."""
    joined: list[Slot] = []
    for slot in sorted(slots):
        adjacent = joined and joined[-1].offset + joined[-1].size == slot.offset
        start = joined.pop().offset if adjacent else slot.offset
        joined.append(Slot(start, 1, slot.offset + slot.size - start))
    return joined


def stretches_by_rate(segments: Collection[Segment]) -> list[tuple[Slot, float]]:
    """The `stretches` of each rate, with that rate."""
    return [
        (slot, rate)
        for rate in dict.fromkeys(segment.rate for segment in segments)
        for slot in stretches(segment.slot for segment in segments if segment.rate == rate)
    ]
