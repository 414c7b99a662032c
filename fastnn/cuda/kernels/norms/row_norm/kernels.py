"""The kernels of a row norm: forward, back to the input, and back to the weight and the bias."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, pointer, unroll
from fastnn.cuda.kernels import down_columns, gemm, walk
from fastnn.cuda.kernels.down_columns import Mail
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.norms.neurons import Norm
from fastnn.cuda.kernels.norms.row_norm import teams
from fastnn.cuda.kernels.norms.row_norm.teams import THREADS, Groups, Teams, leads, place_of
from fastnn.cuda.kernels.walk import Walk
from fastnn.formulas import norms

TERMS = 4  # kept for each group: the three of `norms.normalize`, and one that aligns them


class Pass(NamedTuple):
    """Forward, `out` is the result. Backward it is `dx`, whose address may be 0."""

    x: Stored
    out: Stored
    norm: Norm  # its statistics have an entry for each group
    dy: Stored = Stored(0, 0, 0)
    terms: int = 0  # where the backward kernel leaves them for the parameters' one, if not 0


@functools.cache
def _parameter_reader(real: Any, vector: int) -> DeviceFunction:
    """`read(address, groups, column, absent)` gives the weights or biases of one access."""
    read_columns = gemm.reader(Form(real, 0), vector)
    repeated = tabulated(vector, lambda j, value: value)

    @device_function
    def read(address: int, groups: Groups, column: int, absent: float) -> Any:
        if not address:
            return repeated(real(absent))
        if groups.length == 1:
            return read_columns(Stored(address, 0, 0), 0, column)
        return repeated(pointer(address, real)[column // groups.length])

    return read


@functools.cache
def forward_kernel(real: Any, vector: int) -> Kernel:
    read, write = gemm.reader(Form(real, 0), vector), gemm.writer(Form(real, 0), vector)
    read_parameter = _parameter_reader(real, vector)

    @device_function
    def add(job: Any, state: Any, x: Any, row: int, column: int) -> None:
        # Less the group's first value and in float64, the sums neither cancel nor overflow.
        sums, shift = state
        for j in unroll(vector):
            gap = np.float64(x[j]) - shift
            sums[0] += gap
            sums[1] += gap * gap

    @device_function
    def fetch(job: tuple[Groups, Pass], row: int, column: int) -> Any:
        groups, (x, _, norm, _, _) = job
        weight = read_parameter(norm.weight, groups, column, 1.0)
        return read(x, row, column), weight, read_parameter(norm.bias, groups, column, 0.0)

    def output(j: int, args: Any) -> Any:
        (center, scale, shift), (x, weight, bias) = args
        return norms.normalize(x[j], center, scale, shift) * weight[j] + bias[j]

    outputs = tabulated(vector, output)

    @device_function
    def emit(job: tuple[Groups, Pass], terms: Any, fetched: Any, row: int, column: int) -> None:
        write(job[1].out, row, column, outputs((terms, fetched)))

    total = teams.summation(device_function(lambda x, row, column: read(x, row, column)), add)
    apply = teams.traversal(fetch, emit)

    @kernel(THREADS, overlaps=True)
    def row_norm_forward(groups: Groups, sharing: Teams, arrays: Pass) -> None:
        place, x, norm, shift = place_of(groups, sharing, vector), arrays.x, arrays.norm, 0.0
        ptx.await_predecessor()
        if groups.centered and place.end:
            shift = np.float64(pointer(x.address + place.row * x.pitch, real)[place.first])
        gaps, squares = total(sharing, place, x, shift)
        if sharing.applies:
            count = np.float64(groups.size)
            _, mean, m2 = norms.from_shifted_sums(
                count, shift, gaps if groups.centered else 0.0, squares
            )
            if leads(place):
                pointer(norm.mean, np.float64)[place.group] = mean
                pointer(norm.var, np.float64)[place.group] = m2 / count
            rstd = norms.inverse_deviation(m2 / count, norm.eps)
            apply(place, (groups, arrays), norms.forward_terms(mean, rstd, real(1), real(0)))

    return row_norm_forward


@functools.cache
def backward_kernel(real: Any, vector: int) -> Kernel:
    read, write = gemm.reader(Form(real, 0), vector), gemm.writer(Form(real, 0), vector)
    read_parameter, store_terms = _parameter_reader(real, vector), ptx.storer(real, TERMS)
    itemsize = np.dtype(real).itemsize

    @device_function
    def fetch(job: tuple[Groups, Pass], row: int, column: int) -> Any:
        groups, (x, _, norm, dy, _) = job
        weight = read_parameter(norm.weight, groups, column, 1.0)
        return read(x, row, column), read(dy, row, column), weight

    @device_function
    def add(job: Any, state: Any, fetched: Any, row: int, column: int) -> None:
        (sums, center), (x, dy, weight) = state, fetched
        for j in unroll(vector):
            gradient = np.float64(dy[j] * weight[j])
            sums[0] += gradient
            sums[1] += gradient * np.float64(x[j] - center)

    def gradient(j: int, args: Any) -> Any:
        (center, scale, offset, tilt), (x, dy, weight) = args
        return norms.normalize_backward(dy[j] * weight[j], x[j], center, scale, offset, tilt)

    gradients = tabulated(vector, gradient)

    @device_function
    def emit(job: tuple[Groups, Pass], terms: Any, fetched: Any, row: int, column: int) -> None:
        write(job[1].out, row, column, gradients((terms, fetched)))

    total, apply = teams.summation(fetch, add), teams.traversal(fetch, emit)

    @kernel(THREADS, overlaps=True)
    def row_norm_backward(groups: Groups, sharing: Teams, arrays: Pass) -> None:
        place, norm, job = place_of(groups, sharing, vector), arrays.norm, (groups, arrays)
        group = min(place.group, groups.total - 1)
        ptx.await_predecessor()
        mean = pointer(norm.mean, np.float64)[group] if groups.centered else 0.0
        rstd = norms.inverse_deviation(pointer(norm.var, np.float64)[group], norm.eps)
        center, scale, shift = norms.forward_terms(mean, rstd, real(1), real(0))
        if arrays.terms and leads(place):
            store_terms(arrays.terms + group * TERMS * itemsize, center, scale, shift, real(0))
        if arrays.out.address:
            plain, moment = total(sharing, place, job, center)
            plain = plain if groups.centered else 0.0
            _, _, offset, tilt = norms.backward_terms(
                plain, moment, 1 / groups.size, mean, rstd, center
            )
            if sharing.applies:
                apply(place, job, (center, scale, offset, tilt))

    return row_norm_backward


@functools.cache
def parameters_kernel(real: Any, vector: int) -> Kernel:
    """Sums down the rows, as batch norm does. `dbias` may be 0."""
    read, read_terms = gemm.reader(Form(real, 0), vector), gemm.reader(Form(real, 0), TERMS)
    itemsize = np.dtype(real).itemsize

    @device_function
    def fetch(job: tuple[Groups, Pass], row: int, column: int) -> Any:
        groups, (x, _, _, dy, terms) = job
        table = Stored(terms, groups.per_row * TERMS * itemsize, 0)
        own = read_terms(table, row, column // groups.size * TERMS)
        return read(x, row, column), read(dy, row, column), own

    @device_function
    def add(args: Any, fetched: Any, row: int, column: int) -> None:
        (_, sums), (x, dy, (center, scale, shift, _)) = args, fetched
        for j in unroll(vector):
            sums[0, j] += np.float64(dy[j] * norms.normalize(x[j], center, scale, shift))
            sums[1, j] += np.float64(dy[j])

    total = down_columns.summation(real, vector, fetch, add, np.float64, for_all=False)

    @kernel(walk.THREADS, blocks=1, overlaps=True)
    def row_norm_parameters(
        where: Walk, groups: Groups, arrays: Pass, dweight: int, dbias: int, mail: Mail
    ) -> None:
        ptx.await_predecessor()
        channel, sums = walk.owned_channel(where), total(where, mail, (groups, arrays))
        if channel >= 0 and walk.leads():
            pointer(dweight, real)[channel] = real(sums[0])
            if dbias:
                pointer(dbias, real)[channel] = real(sums[1])

    return row_norm_parameters
