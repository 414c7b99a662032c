"""Gives each of a plan's tensors a matrix, and reuses those that are no longer needed."""

from collections import defaultdict

from fastnn.compiler.cpu.pointers import Matrix
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.plan.steps import Tensor


class Matrices(dict[Tensor, Matrix]):
    def __init__(self, space: Workspace, rows: int) -> None:
        self.space, self.rows = space, rows
        self.pinned: set[Matrix] = set()  # these are never reused
        self._spare: dict[tuple[int, bool], list[Matrix]] = defaultdict(list)

    def take(self, width: int, wide: bool = False) -> Matrix:
        """A matrix for the batch. The one released last is the likeliest to be in the cache."""
        spare, dtype = self._spare[width, wide], DOUBLE if wide else self.space.dtype
        return spare.pop() if spare else self.space.matrix(self.rows, width, dtype)

    def release(self, matrix: Matrix, width: int, wide: bool = False) -> None:
        if matrix not in self.pinned:
            self._spare[width, wide].append(matrix)

    def define(self, tensor: Tensor, special: Matrix | None = None) -> Matrix:
        """The tensor's matrix from now on: any, or one with a `special` layout."""
        if special:
            self.pinned.add(special)
        matrix = self[tensor] = special or self.take(tensor.width, tensor.wide)
        return matrix
