"""Kernels on a single row, which lies in a frame on the caller's stack.

Every place in the frame is a whole number of vectors long, so these kernels load and store whole
vectors. Lanes past a row's end hold junk, which nothing sums.
"""

from typing import Any, NamedTuple

from fastnn.cpu.kernel import Kernel
from fastnn.cpu.pointers import Reals, Words, pointer_like
from fastnn.formulas.elementary import formula


class Step(NamedTuple):
    """`source`, `target` and `other` are places in the frame, in bytes. Each kernel says the rest."""

    kernel: int
    source: int
    target: int
    other: int
    width: int  # of the target
    count: int
    numbers: Reals
    helper: int
    parameter: float
    limit: float


class Frame(NamedTuple):
    base: int
    unused: Words


def _kernel(function: Any) -> Kernel:
    return Kernel(function, (Step, Frame), ())


@formula
def _places(s: Step, frame: Frame) -> tuple[Reals, Reals, Reals]:
    return (
        pointer_like(s.numbers, frame.base + s.source),
        pointer_like(s.numbers, frame.base + s.target),
        pointer_like(s.numbers, frame.base + s.other),
    )
