"""The back end's elementwise and normalizing ops: a program's kernels, on contiguous arrays."""

from fastnn.cuda.kernels import addition, walk
from fastnn.cuda.kernels.down_columns import Mail, Summer
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.norms import pairs
from fastnn.cuda.kernels.norms.batch_norm import Gradients, Tracked, backward_kernel, forward_kernel
from fastnn.cuda.kernels.norms.neurons import Norm, Transform, Variant, identity
from fastnn.cuda.kernels.norms.row_norm import kernels, launching
from fastnn.cuda.kernels.norms.row_norm.kernels import Pass
from fastnn.cuda.kernels.norms.row_norm.teams import Groups
from fastnn.cuda.kernels.walk import Shape
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.backend import Array, NormArrays

_VECTOR_BYTES = 16
_WORTH_A_TAIL = 1 << 16  # values, from which wide accesses pay for a second launch


def activate(card: Card, activation: ActivationLayer, x: Array, dy: Array, out: Array) -> None:
    """A flat array is a matrix with one access in each row."""
    form, size = _form(x), x.dtype.itemsize
    wide = _aligned(x, dy, out) and (x.size % 4 == 0 or x.size >= _WORTH_A_TAIL)
    bulk = x.size // 4 * 4 if wide else 0
    for vector, start, stop in (4, 0, bulk), (1, bulk, x.size):
        if start == stop:
            continue
        source, gradient, target = (
            Stored(_address(array) + start * size, vector * size, 0) for array in (x, dy, out)
        )
        variant = Variant(type(activation).evaluate, False, form, vector)
        shape = Shape((stop - start) // vector, vector, 1, vector, size)
        transform = Transform(source, activation.parameter)
        if dy is None:
            kernel = forward_kernel(variant, form)
            walk.launch(card.device, kernel, shape, transform, target, Tracked(), Mail())
        else:
            kernel = backward_kernel(variant, form, form)
            walk.launch(card.device, kernel, shape, transform, Gradients(gradient, target), Mail())


def column_sums(card: Card, x: DeviceArray, out: DeviceArray) -> None:
    if not x.size:
        card.device.zero(out.address, out.nbytes)
        return
    shape = _shape(x.reshape(*x.shape, 1))
    kernel = addition.column_sums_kernel(_form(x), shape.vector)
    Summer(card.device).launch(kernel, shape, _stored(x), out.address, for_all=False)


def batch_norm(card: Card, arrays: NormArrays, eps: float, measure: bool) -> None:
    x, dy, out = arrays[:3]
    shape, form = _shape(x, dy, out), _form(x)
    variant = Variant(identity, True, form, shape.vector, paired=pairs.pay_on(card.device))
    transform = Transform(_stored(x), norm=_norm(arrays, eps))
    if dy is not None:
        learned = _address(arrays.dweight), _address(arrays.dbias)
        gradients = Gradients(_stored(dy), _stored(out), *learned, shape.rows * shape.run)
        kernel = backward_kernel(variant, form, form)
        Summer(card.device).launch(kernel, shape, transform, gradients)
        return
    kernel, arguments = forward_kernel(variant, form), (transform, _stored(out), Tracked())
    if measure:
        Summer(card.device).launch(kernel, shape, *arguments)
    else:
        walk.launch(card.device, kernel, shape, *arguments, Mail())


def row_norm(card: Card, arrays: NormArrays, eps: float, centered: bool) -> None:
    x, dy, out = arrays[:3]
    rows, per_row, channels, length = x.shape
    groups = Groups(rows * per_row, per_row, channels * length, length, centered)
    ends = _stored(x), _stored(out), _norm(arrays, eps)
    if dy is None:
        launching.forward(card.device, x.dtype.type, groups, Pass(*ends))
        return
    terms = card.device.allocate(groups.total * kernels.TERMS * x.dtype.itemsize)
    back, learned = Pass(*ends, _stored(dy), terms.address), (arrays.dweight, arrays.dbias)
    launching.backward(card.device, x.dtype.type, groups, back, *map(_address, learned))


def _shape(x: DeviceArray, *others: DeviceArray | None) -> Shape:
    """Four values of `(N, C, L)` at a time, where no access then straddles two rows or two runs."""
    rows, channels, run = x.shape
    wide = (run if run > 1 else channels) % 4 == 0 and _aligned(x, *others)
    return Shape(rows, channels, run, 4 if wide else 1, x.dtype.itemsize)


def _norm(arrays: NormArrays, eps: float) -> Norm:
    weight, bias, mean, var = map(_address, (arrays.weight, arrays.bias, arrays.mean, arrays.var))
    return Norm(weight, bias, mean, var, eps)


def _aligned(*arrays: DeviceArray | None) -> bool:
    return all(_address(array) % _VECTOR_BYTES == 0 for array in arrays)


def _address(array: DeviceArray | None) -> int:
    return 0 if array is None else array.address


def _form(array: DeviceArray) -> Form:
    return Form(array.dtype.type, 0)


def _stored(array: DeviceArray) -> Stored:
    return Stored(array.address, array.nbytes // array.shape[0], 0)
