"""Puts the kernels of a batch norm on `(rows, width)` into a routine, for a model or for an op."""

from fastnn.cpu import norm
from fastnn.cpu.pointers import ABSENT, DoubleMatrix, Matrix
from fastnn.cpu.routine import Routine
from fastnn.cpu.workspace import Workspace


class NormSteps:
    """One batch norm's per-part vectors. After `use` or `track`, `scaling` normalizes."""

    def __init__(self, space: Workspace, width: int, weight: int, bias: int, eps: float) -> None:
        self._width, self._weight, self._bias, self._eps = width, weight, bias, eps
        self._rstd, self._mean, self._var = space.doubles_per_part(width, 3)
        # What other parts read lies apart from what they do not.
        self._part_mean, self._part_m2 = space.doubles_per_part(width, 2)
        self._total, self._moment = space.doubles_per_part(width, 2)
        center, scale, shift, self._offset, self._tilt = space.per_part(width, 5)
        self.scaling = center, scale, shift

    def use(self, routine: Routine, mean: int, var: int) -> None:
        """Normalizes by the statistics at these addresses."""
        self._mean, self._var = DoubleMatrix(mean, 0), DoubleMatrix(var, 0)
        self._prepare(routine)

    def measure(self, routine: Routine, x: Matrix, mean: int, var: int) -> None:
        """Writes the mean and biased variance of `x` to these addresses."""
        self._merge(routine, x, DoubleMatrix(mean, 0), DoubleMatrix(var, 0), 0, 0, 0.0, 1)
        routine.barrier()

    def track(self, routine: Routine, x: Matrix, mean: int, var: int, momentum: float) -> None:
        """Normalizes by the statistics of `x`, and moves those at these addresses toward them."""
        self._merge(routine, x, self._mean, self._var, mean, var, momentum, routine.space.parts)
        self._prepare(routine)

    def backward(
        self,
        routine: Routine,
        dy: Matrix,
        slope: Matrix,
        x: Matrix,
        dx: Matrix,
        dweight: int,
        dbias: int,
        measured: bool,
    ) -> None:
        """The gradients from `dy * slope`. `slope` may be absent, and `dx` may be `slope`."""
        center, scale, _ = self.scaling
        sums = self._total, self._moment
        routine.add(norm.sum_columns, norm.Sums(dy, slope, x, center, *sums, self._width))
        routine.barrier()
        terms = self._mean, self._rstd, center, scale, self._offset, self._tilt
        g = dy if slope is ABSENT else slope
        record = norm.Gradient(g, x, dx, *sums, *terms, dweight, dbias, self._width, measured)
        routine.add(norm.backward, record)

    def _merge(
        self,
        routine: Routine,
        x: Matrix,
        mean: DoubleMatrix,
        var: DoubleMatrix,
        stored_mean: int,
        stored_var: int,
        momentum: float,
        copies: int,
    ) -> None:
        moments = self._part_mean, self._part_m2
        routine.add(norm.measure, norm.Measure(x, *moments, self._width))
        routine.barrier()
        record = norm.Merge(*moments, mean, var, stored_mean, stored_var, self._width, momentum)
        routine.add(norm.merge, record, copies)

    def _prepare(self, routine: Routine) -> None:
        inputs = self._mean, self._var, self._weight, self._bias
        record = norm.Terms(*inputs, self._rstd, *self.scaling, self._width, self._eps)
        routine.add(norm.prepare, record)
