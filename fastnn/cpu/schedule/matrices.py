"""Gives each of a plan's tensors a matrix, and reuses those that are no longer needed."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fastnn.compiler.cpu.pointers import Matrix, address
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.plan.operations import Tensor
from fastnn.plan.parameters import Slot


def slot_address(buffer: np.ndarray | None, slot: Slot | None) -> int:
    """The address of a slot in a flat buffer, or 0 if either is absent."""
    return 0 if buffer is None or slot is None else address(buffer) + slot.offset * buffer.itemsize


class Matrices(dict[Tensor, Matrix]):
    """`dying` has the tensors that the current operation is the last to read."""

    def __init__(self, space: Workspace, rows: int) -> None:
        self._space, self._rows = space, rows
        self.pinned: set[Matrix] = set()  # these are never reused
        self.dying: list[Tensor] = []
        self._waiting: list[Tensor] = []
        self._spare: dict[tuple[int, bool], list[Matrix]] = defaultdict(list)

    def dtype(self, tensor: Tensor) -> np.dtype:
        return DOUBLE if tensor.double else self._space.dtype

    def define(self, tensor: Tensor, special: Matrix | None = None) -> Matrix:
        """One with a `special` layout, or else the one released last, which may be in the cache."""
        if special:
            self.pinned.add(special)
        elif spare := self._spare[tensor.width, tensor.double]:
            special = spare.pop()
        self[tensor] = special or self.new(tensor)
        return self[tensor]

    def new(self, tensor: Tensor) -> Matrix:
        return self._space.matrix(self._rows, tensor.width, self.dtype(tensor))

    def define_all(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.define(tensor)

    def overwrite(self, tensor: Tensor, *inputs: Tensor) -> Matrix:
        """For a kernel that can work in place: the matrix of an input that is dying, or any."""
        for old in inputs:
            if old in self.dying and self[old] not in self.pinned:
                self.dying.remove(old)
                return self.setdefault(tensor, self[old])
        return self.define(tensor)

    def release_dying(self, later: bool) -> None:
        """Now, or else with those of the next operation."""
        self._waiting += [tensor for tensor in self.dying if tensor in self]
        while self._waiting and not later:
            if self[tensor := self._waiting.pop(0)] not in self.pinned:
                self._spare[tensor.width, tensor.double].append(self[tensor])
