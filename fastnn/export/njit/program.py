"""Lays a frozen network out as steps on one row. All that a call writes lies in a frame of its own.

The Jacobian comes a row at a time from backward passes, or a column at a time from forward ones,
whichever are fewer. Both use the same steps, since each but the product is its own transpose.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, assert_never

import numpy as np

from fastnn.compiler.cpu.host import CACHE_LINE, UNIT
from fastnn.compiler.cpu.kernel import Kernel, encoder
from fastnn.compiler.cpu.pointers import ABSENT, Matrix, address, aligned_zeros
from fastnn.cpu.kernels import elementwise
from fastnn.cpu.kernels.norms import row_norm
from fastnn.cpu.runtime.walker import Part
from fastnn.export.njit import kernels
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.network import padded
from fastnn.plan.primitives import Bypass, Frozen, Mix, Normalize, Primitive, Product, Rescale

MAX_FRAME = 256 * 1024  # bytes; some systems give a thread only 512 KiB of stack
_DOUBLE = np.dtype(np.float64)
_SCRATCH = 2048  # bytes, for a row norm's terms
_IN_FRAME = 0x7FF9 << 48  # marks an offset: no address or count is so large, and no option is NaN


class Place(NamedTuple):
    """A row in the frame, `offset` bytes in."""

    offset: int
    width: int
    dtype: np.dtype

    @property
    def address(self) -> int:
        return _IN_FRAME + self.offset

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.address, 0)


class Pass(NamedTuple):
    """Running `code` reads `source` and leaves its result in `target`."""

    source: Place
    target: Place
    code: int  # the address of a `kernels.Code`


Derivative = Callable[[Place], Place]  # appends the steps that take a vector through it


class RowProgram:
    """It owns the memory that its passes point to. `slopes` is there only with `jacobian`."""

    def __init__(self, network: Frozen, jacobian: bool) -> None:
        self._source = network, jacobian
        self._jacobian, self.backward = jacobian, network.outputs < network.inputs
        self._arrays: list[np.ndarray] = []
        self._free: dict[int, list[int]] = defaultdict(list)
        self._holders: Counter[int] = Counter()
        self._words, self._used = bytearray(), _SCRATCH
        stages = [(network.first, _DOUBLE), (network.body, network.dtype), (network.last, _DOUBLE)]
        stages = [stage for stage in stages if stage[0]]
        y = x = self._place(network.inputs, stages[0][1])
        derivatives = []
        for steps, dtype in stages:
            y, derivative = self._chain(steps, self._cast(y, dtype))
            derivatives.append((derivative, dtype))
        passes = [(x, y, self._finish())]
        if jacobian:
            v = seed = self._place(*(y if self.backward else x)[1:])
            for derivative, dtype in self._ordered(derivatives):
                v = derivative(self._cast(v, dtype))
            passes.append((seed, v, self._finish()))
        self.frame_bytes = self._used + max(words.nbytes for _, _, words in passes)
        if self.frame_bytes > MAX_FRAME:
            raise ValueError(
                f"a call would need {self.frame_bytes // 1024} KiB of stack, and as_njit allows "
                f"{MAX_FRAME // 1024}; use predict or jacobian for a network this wide or deep"
            )
        self.values, *self.slopes = (Pass(a, b, self._code(words)) for a, b, words in passes)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowProgram, self._source  # addresses mean nothing in another process

    def _ordered(self, items: list[Any]) -> list[Any]:
        return items[::-1] if self.backward else items

    def _chain(self, steps: Sequence[Primitive], x: Place) -> tuple[Place, Derivative]:
        derivatives = []
        for step in steps:
            x, derivative = self._apply(step, x)
            derivatives.append(derivative)

        def through_all(v: Place) -> Place:
            for derivative in self._ordered(derivatives):
                v = derivative(v)
            return v

        return x, through_all

    def _apply(self, step: Primitive, x: Place) -> tuple[Place, Derivative]:
        match step:
            case Product(matrix, bias):
                linear = matrix.T if self.backward else matrix
                return self._product(x, matrix, bias), lambda v: self._product(v, linear, 0.0)
            case Mix(blocks, bias):
                linear = blocks.mT if self.backward else blocks
                return self._mix(x, blocks, bias), lambda v: self._mix(v, linear, 0.0)
            case Rescale(center, scale, shift):
                y = self._rescale(x, x.dtype, center, scale, shift)
                return y, lambda v: self._rescale(v, v.dtype, 0.0, scale, 0.0)
            case Normalize():
                return self._normalize(step, x)
            case ActivationLayer():
                return self._activate(step, x)
            case Bypass(steps):
                y, inner = self._chain(steps, self._hold(x))
                return self._combine(x, y), lambda v: self._combine(inner(self._hold(v)), v)
        assert_never(step)

    def _product(self, x: Place, matrix: np.ndarray, bias: Any, block: int = 1) -> Place:
        inputs, outputs = matrix.shape
        vector, out = UNIT.size // x.dtype.itemsize, self._place(outputs, x.dtype)
        panels = np.pad(matrix, [(0, 0), (0, -outputs % vector)]).reshape(inputs, -1, vector)
        constants = self._keep(panels.swapaxes(0, 1), x.dtype), self._row(bias, outputs, x.dtype)
        band = block, x.width - inputs
        record = kernels.RowProduct(x.address, out.address, *constants, inputs, outputs, *band)
        return self._add(kernels.product, record, out, x)

    def _mix(self, x: Place, blocks: np.ndarray, bias: Any) -> Place:
        """A product with only the band of rows that each vector of columns needs."""
        size, vector, columns = blocks.shape[1], UNIT.size // x.dtype.itemsize, np.arange(x.width)
        height = min(x.width, vector + 2 * size)
        tops = np.minimum(columns // vector * vector // size * size, x.width - height)
        rows = tops + np.arange(height)[:, None]
        band = blocks[columns // size, rows % size, columns % size]
        return self._product(x, np.where(rows // size == columns // size, band, 0), bias, size)

    def _rescale(self, x: Place, dtype: np.dtype, *terms: Any) -> Place:
        out, narrower = self._place(x.width, dtype), min(x.dtype, dtype)
        center, scale, shift = (self._row(term, x.width, _DOUBLE) for term in terms)
        wide = x.dtype != narrower, dtype != narrower
        record = elementwise.Rescale(x.matrix, out.matrix, center, scale, shift, x.width, *wide)
        return self._add(elementwise.rescale, record, out, x)

    def _cast(self, x: Place, dtype: np.dtype) -> Place:
        return x if x.dtype == dtype else self._rescale(x, dtype, 0.0, 1.0, 0.0)

    def _combine(self, a: Place, b: Place, multiplies: bool = False) -> Place:
        out = self._place(a.width, a.dtype)
        record = elementwise.Combine(a.matrix, b.matrix, out.matrix, a.width, multiplies)
        return self._add(elementwise.combine, record, out, a, b)

    def _activate(self, layer: ActivationLayer, x: Place) -> tuple[Place, Derivative]:
        y = self._place(x.width, x.dtype)
        slope = self._place(x.width, x.dtype) if self._jacobian else y
        rows = x.matrix, y.matrix, slope.matrix, ABSENT, ABSENT, ABSENT
        record = elementwise.Activate(*rows, x.width, layer.parameter, layer.reach)
        kernel = elementwise.activate(type(layer), "both" if self._jacobian else "value")
        return self._add(kernel, record, y, x), lambda v: self._combine(v, self._hold(slope), True)

    def _normalize(self, norm: Normalize, x: Place) -> tuple[Place, Derivative]:
        y = self._place(x.width, x.dtype)
        mean, var = (self._place(norm.groups, _DOUBLE) for _ in range(2))
        shape = norm.groups, norm.size, 1, norm.centered, norm.eps, norm.groups
        record = row_norm.Segments(x.matrix, y.matrix, 0, 0, mean.address, var.address, *shape)

        def derivative(v: Place) -> Place:
            out = self._place(v.width, v.dtype)
            return self._add(
                row_norm.backward, record._replace(dy=v.matrix, out=out.matrix), out, v
            )

        done = () if self._jacobian else (x, mean, var)
        return self._add(row_norm.forward, record, y, *done), derivative

    def _place(self, width: int, dtype: np.dtype) -> Place:
        """Room for a row, which the step that reads it gives back."""
        size = padded(width) * dtype.itemsize
        if not self._free[size]:
            self._free[size].append(self._used)
            self._used += -(-size // CACHE_LINE) * CACHE_LINE
        return self._hold(Place(self._free[size].pop(), width, dtype))

    def _hold(self, place: Place) -> Place:
        """Keeps a row for one more step to read."""
        self._holders[place.offset] += 1
        return place

    def _add(self, kernel: Kernel, record: Any, out: Place, *read: Place) -> Place:
        arguments = encoder(type(record))(record)
        dtype = min(place.dtype for place in (out, *read))
        self._words += np.array(
            [kernel[dtype], kernels.STEP_HEADER + len(arguments) // 8]
        ).tobytes()
        self._words += arguments
        for place in read:
            self._holders[place.offset] -= 1
            if not self._holders[place.offset]:
                self._free[padded(place.width) * place.dtype.itemsize].append(place.offset)
        return out

    def _keep(self, values: np.ndarray, dtype: np.dtype) -> int:
        """The address of a lasting copy."""
        self._arrays.append(aligned_zeros(values.size, dtype))
        self._arrays[-1].reshape(values.shape)[...] = values
        return address(self._arrays[-1])

    def _row(self, values: Any, width: int, dtype: np.dtype) -> int:
        return self._keep(np.pad(np.broadcast_to(values, width), (0, -width % padded(1))), dtype)

    def _finish(self) -> np.ndarray:
        zeros = Part._make([0] * kernels.PART_WORDS)
        one_row = zeros._replace(parts=1, last=1, rows=1, scratch=_IN_FRAME)
        steps, self._words = self._words, bytearray()
        return np.frombuffer(encoder(Part)(one_row) + steps, np.int64)

    def _code(self, words: np.ndarray) -> int:
        relative = np.where(words >> 48 == _IN_FRAME >> 48, -1, 0)
        tables = (self._keep(t, words.dtype) for t in (words - (relative & _IN_FRAME), relative))
        return self._keep(np.array([*tables, len(words), self._used]), words.dtype)
