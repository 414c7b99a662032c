"""The back end's elementwise and normalizing ops: a program's kernels, on contiguous arrays."""

from fastnn.cuda.kernels import addition, walk
from fastnn.cuda.kernels.down_columns import Mail, Summer
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.norms.batch_norm import Gradients, Tracked, backward_kernel, forward_kernel
from fastnn.cuda.kernels.norms.neurons import Norm, Transform, Variant, identity
from fastnn.cuda.kernels.norms.row_norm import kernels, launching
from fastnn.cuda.kernels.norms.row_norm.kernels import Pass
from fastnn.cuda.kernels.norms.row_norm.teams import Groups
from fastnn.cuda.kernels.walk import Shape
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.backend import NormArrays

_VECTOR_BYTES = 16
_WORTH_A_TAIL = 1 << 16  # values, from which wide accesses pay for a second launch


def activate(
    card: Card,
    activation: ActivationLayer,
    x: DeviceArray,
    dy: DeviceArray | None,
    out: DeviceArray,
) -> None:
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


def batch_norm(
    card: Card, x: DeviceArray, norm: NormArrays, measure: bool, out: DeviceArray
) -> None:
    shape, form = _shape(x, out), _form(x)
    kernel = forward_kernel(Variant(identity, True, form, shape.vector), form)
    arguments = _transform(x, norm), _stored(out), Tracked()
    if measure:
        Summer(card.device).launch(kernel, shape, *arguments)
    else:
        walk.launch(card.device, kernel, shape, *arguments, Mail())


def batch_norm_backward(
    card: Card,
    dy: DeviceArray,
    x: DeviceArray,
    norm: NormArrays,
    out: DeviceArray,
    dweight: DeviceArray,
    dbias: DeviceArray,
) -> None:
    shape, form = _shape(x, dy, out), _form(x)
    kernel = backward_kernel(Variant(identity, True, form, shape.vector), form, form)
    count = shape.rows * shape.run
    gradients = Gradients(_stored(dy), _stored(out), dweight.address, dbias.address, count)
    Summer(card.device).launch(kernel, shape, _transform(x, norm), gradients)


def row_norm(
    card: Card, x: DeviceArray, norm: NormArrays, centered: bool, out: DeviceArray
) -> None:
    arrays = Pass(_stored(x), _stored(out), _transform(x, norm).norm)
    launching.forward(card.device, x.dtype.type, _groups(x, centered), arrays)


def row_norm_backward(
    card: Card,
    dy: DeviceArray,
    x: DeviceArray,
    norm: NormArrays,
    centered: bool,
    out: DeviceArray,
    dweight: DeviceArray,
    dbias: DeviceArray,
) -> None:
    groups = _groups(x, centered)
    terms = card.device.allocate(groups.total * kernels.TERMS * x.dtype.itemsize)
    arrays = Pass(_stored(x), _stored(out), _transform(x, norm).norm, _stored(dy), terms.address)
    launching.backward(card.device, x.dtype.type, groups, arrays, dweight.address, dbias.address)


def _groups(x: DeviceArray, centered: bool) -> Groups:
    rows, per_row, channels, length = x.shape
    return Groups(rows * per_row, per_row, channels * length, length, centered)


def _shape(x: DeviceArray, *others: DeviceArray) -> Shape:
    """Four values of `(N, C, L)` at a time, where no access then straddles two rows or two runs."""
    rows, channels, run = x.shape
    wide = (run if run > 1 else channels) % 4 == 0 and _aligned(x, *others)
    return Shape(rows, channels, run, 4 if wide else 1, x.dtype.itemsize)


def _transform(x: DeviceArray, norm: NormArrays) -> Transform:
    weight, bias, mean, var = map(_address, (norm.weight, norm.bias, norm.mean, norm.var))
    return Transform(_stored(x), norm=Norm(weight, bias, mean, var, norm.eps))


def _aligned(*arrays: DeviceArray | None) -> bool:
    return all(_address(array) % _VECTOR_BYTES == 0 for array in arrays)


def _address(array: DeviceArray | None) -> int:
    return 0 if array is None else array.address


def _form(array: DeviceArray) -> Form:
    return Form(array.dtype.type, 0)


def _stored(array: DeviceArray) -> Stored:
    return Stored(array.address, array.nbytes // array.shape[0], 0)
