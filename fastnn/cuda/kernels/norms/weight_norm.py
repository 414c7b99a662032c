"""A model's weights as the products read them: in their form, and with weight norm applied."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, pointer, unroll
from fastnn.cuda.kernels import gemm, walk
from fastnn.cuda.kernels.down_columns import Mail, Summer, summation
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.matrices import address_of, flat, shape_of, within
from fastnn.cuda.kernels.walk import MOST_SLOTS, THREADS, Walk, leads, owned_channel, slot_of
from fastnn.cuda.runtime.device import Device
from fastnn.formulas import norms
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Affine, Network


@functools.cache
def weight_norm_kernel(target: Form) -> Kernel:
    """`out = a * w - b * v` by columns: the weights if `w` is `v`, or from `dw` the gradient."""
    real, read, write = target.real, gemm.reader(Form(target.real, 0), 4), gemm.writer(target, 4)

    @device_function
    def fetch(job: Any, row: int, column: int) -> Any:
        return read(job[0], row, column), read(job[1], row, column)

    @device_function
    def add(args: Any, fetched: Any, row: int, column: int) -> None:
        (v, w), sums = fetched, args[1]
        for j in unroll(4):
            sums[0, j] += np.float64(v[j]) * np.float64(v[j])
            sums[1, j] += np.float64(v[j]) * np.float64(w[j])

    def combine_one(j: int, args: Any) -> Any:
        (v, w), where, factors = args
        slot = slot_of(where, 4, j)
        return real(factors[0, slot] * np.float64(w[j]) - factors[1, slot] * np.float64(v[j]))

    combined = tabulated(4, combine_one)

    @device_function
    def emit(job: Any, fetched: Any, row: int, column: int) -> None:
        _, _, out, where, factors = job
        write(out, row, column, combined((fetched, where, factors)))

    total = summation(np.float64, 4, fetch, add, np.float64)
    apply = walk.traversal(np.float64, 4, fetch, emit, backwards=True)

    @kernel(threads=THREADS, blocks=1, overlaps=True)
    def weight_norm(
        where: Walk, v: Stored, w: Stored, out: Stored, magnitude: int, dmagnitude: int, mail: Mail
    ) -> None:
        factors, channel = cuda.shared.array((2, MOST_SLOTS), np.float64), owned_channel(where)
        job, a, b = (v, w, out, where, factors), 0.0, 0.0  # pad columns stay 0
        ptx.await_predecessor()
        squares, dot = total(where, mail, job)
        if channel >= 0:
            length = np.float64(pointer(magnitude, real)[channel])
            a = norms.weight_norm_scale(squares, length)
            if dmagnitude:
                gradient, a, b = norms.weight_norm_backward(squares, length, dot)
                if leads():
                    pointer(dmagnitude, real)[channel] = real(gradient)
        if cuda.threadIdx.x < where.slots:
            factors[0, cuda.threadIdx.x], factors[1, cuda.threadIdx.x] = a, b
        cuda.syncthreads()
        apply(where, job)

    return weight_norm


class Weights:
    """`planes`, if the form has any, is laid out like the parameters; updates keep it current."""

    def __init__(self, device: Device, network: Network, buffers: Buffers, form: Form) -> None:
        self._device, self._buffers = device, buffers
        self.planes = None
        if form.planes and network.affines:
            end = max(affine.weight.offset + affine.weight.size for affine in network.affines)
            self.planes = Operand.allocate(device, form, 1, end)
        self._normed = {
            affine.weight: Operand.allocate(device, form, affine.weight.rows, affine.weight.width)
            for affine in network.affines
            if affine.magnitude
        }
        self._affines = [affine for affine in network.affines if affine.magnitude]

    def of(self, affine: Affine) -> Operand:
        whole = self.planes or flat(self._buffers.parameters)
        return self._normed.get(affine.weight) or within(whole, affine.weight)

    def refresh(self) -> None:
        if self.planes:
            weights = self._buffers.parameters[: self.planes.columns].reshape(1, -1)
            gemm.convert(self._device, (weights, self.planes))
        self.normalize(Summer(self._device))

    def normalize(self, summer: Summer) -> None:
        """Works out the weights that have a magnitude."""
        for affine, out in zip(self._affines, self._normed.values()):
            self._launch(summer, affine, within(flat(self._buffers.parameters), affine.weight), out)

    def normalize_backward(self, summer: Summer, affine: Affine, dw: Operand) -> None:
        """Turns the gradient of such a weight into that of its direction, and of its magnitude."""
        self._launch(summer, affine, dw, dw, address_of(self._buffers.gradients, affine.magnitude))

    def _launch(
        self, summer: Summer, affine: Affine, w: Operand, out: Operand, dmagnitude: int = 0
    ) -> None:
        v = within(flat(self._buffers.parameters), affine.weight)
        magnitude = address_of(self._buffers.parameters, affine.magnitude)
        arguments = v.stored, w.stored, out.stored, magnitude, dmagnitude
        summer.launch(weight_norm_kernel(out.form), shape_of(v), *arguments)
