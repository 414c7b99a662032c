"""An activation with its derivatives, and the sums of products that mix them.

The sums are read from a table, so that no equation needs a kernel of its own. A thread takes four
values through all of them, and finds what it has read or written before in its cache.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn.cache import memoized
from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.kernels import gemm, walk
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.matrices import ABSENT, shape_of
from fastnn.cuda.kernels.walk import THREADS, Walk
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.operations import Derive, Polynomial, Tensor

_THREADS = 256
ENTRY = 5  # words


def entry(matrix: Operand, loaded: bool) -> list[int]:
    """A matrix in a table. One that is `loaded` has the batches of a whole window."""
    return [*matrix.stored, matrix.form.planes, loaded]


@device_function
def matrix_at(words: Any, at: int, skipped: int) -> Stored:
    """That of an `entry`, after the `skipped` rows of the window's earlier batches."""
    return Stored(words[at] + words[at + 4] * skipped * words[at + 1], words[at + 1], words[at + 2])


def table(
    card: Card,
    members: Iterable[Polynomial],
    matrices: Mapping[Tensor, Operand],
    loaded: Collection[Tensor] = (),
) -> DeviceArray:
    """For each sum, its result and its count of terms. A term is its coefficient and factors."""
    words: list[int] = []
    for member in members:
        words += *entry(matrices[member.out], False), len(member.terms)
        for coefficient, factors in member.terms:
            words += np.float64(coefficient).view(np.int64).item(), len(factors)
            words += (word for x in factors for word in entry(matrices[x], x in loaded))
    return card.from_host(np.array(words, np.int64))


@functools.cache
def sums_kernel(product: Form) -> Kernel:
    """Each matrix is plain, or has the form that products read."""
    real, plain = product.real, Form(product.real, 0)
    read_plain, read_planes = gemm.reader(plain, 4), gemm.reader(product, 4)
    write_plain, write_planes = gemm.writer(plain, 4), gemm.writer(product, 4)
    times, plus = tabulated(4, lambda j, a: a[0][j] * a[1][j]), tabulated(4, _plus)

    @kernel(threads=_THREADS, overlaps=True)
    def add_products(address: int, length: int, rows: int, quads: int, skipped: int) -> None:
        words, numbers = pointer(address, np.int64), pointer(address, np.float64)
        index, at = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x, 0
        row = index // quads
        column, zero = 4 * (index - row * quads), real(0)
        ptx.await_predecessor()
        while at < length and row < rows:
            out, total, terms, at = at, (zero, zero, zero, zero), words[at + ENTRY], at + ENTRY + 1
            for _ in range(terms):
                number, factors, at = real(numbers[at]), words[at + 1], at + 2
                value = number, number, number, number
                for _factor in range(factors):
                    x = matrix_at(words, at, skipped)
                    if words[at + 3]:
                        value = times((value, read_planes(x, row, column)))
                    else:
                        value = times((value, read_plain(x, row, column)))
                    at += ENTRY
                total = plus((total, value))
            if words[out + 3]:
                write_planes(matrix_at(words, out, 0), row, column, total)
            else:
                write_plain(matrix_at(words, out, 0), row, column, total)

    return add_products


def _plus(j: int, pair: Any) -> Any:
    return pair[0][j] + pair[1][j]


def add_up(device: Device, form: Form, words: DeviceArray, out: Operand, skipped: int = 0) -> None:
    """Queues the sums of a `table`, whose matrices have the shape of `out`."""
    quads = -(-out.columns // 4)
    arguments = words.address, words.size, out.rows, quads, skipped
    device.launch(sums_kernel(form), -(-out.rows * quads // _THREADS), *arguments)


class _Results(NamedTuple):
    """All but the value are plain. Any may be absent."""

    value: Stored
    slope: Stored
    second: Stored
    third: Stored


@memoized
def derive_kernel(kind: type[ActivationLayer], source: Form, target: Form) -> Kernel:
    real, evaluate, bend = target.real, kind.evaluate, kind.bend
    read, write = gemm.reader(source, 4), gemm.writer(target, 4)
    write_plain, field = gemm.writer(Form(real, 0), 4), tabulated(4, lambda j, a: a[0][j][a[1]])
    bend = bend or device_function(lambda x, parameter, y, slope: (real(0), real(0)))

    def one(j: int, args: Any) -> Any:
        x, parameter = args[0][j], args[1]
        y, slope = evaluate(x, parameter)
        second, third = bend(x, parameter, y, slope)
        return y, slope, second, third

    four = tabulated(4, one)

    @device_function
    def emit(job: Any, x: Any, row: int, column: int) -> None:
        out, found = job[1], four((x, job[2]))
        if out.value.address:
            write(out.value, row, column, field((found, 0)))
        if out.slope.address:
            write_plain(out.slope, row, column, field((found, 1)))
        if out.second.address:
            write_plain(out.second, row, column, field((found, 2)))
        if out.third.address:
            write_plain(out.third, row, column, field((found, 3)))

    fetch = device_function(lambda job, row, column: read(job[0], row, column))
    apply = walk.traversal(np.float64, 4, fetch, emit)

    @kernel(threads=THREADS, blocks=1, overlaps=True)
    def derive_activation(where: Walk, x: Stored, out: _Results, parameter: float) -> None:
        ptx.await_predecessor()
        apply(where, (x, out, real(parameter)))

    return derive_activation


def derive(device: Device, operation: Derive, matrices: Mapping[Tensor, Operand]) -> None:
    x, layer, value = matrices[operation.x], operation.activation, operation.results[0]
    results = _Results(*(matrices[each].stored if each else ABSENT for each in operation.results))
    chosen = derive_kernel(type(layer), x.form, matrices[value].form if value else x.form)
    walk.launch(device, chosen, shape_of(x), x.stored, results, layer.parameter)
