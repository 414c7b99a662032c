"""Turns matrices of any strides into operands."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import cuda
from fastnn.cuda.kernels.gemm.operands import Form, Operand, Stored, run_reader, writer
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.device import Device

_THREADS = 256
_GROUP = 8  # values for each thread: 16 bytes of a plane


class _Source(NamedTuple):
    address: int
    row_stride: int
    column_stride: int
    rows: int
    columns: int
    out: Stored


def convert(device: Device, *pairs: tuple[DeviceArray, Operand]) -> None:
    """Fills one or two operands of one form in a single launch. The arrays have its `real` type."""
    jobs, blocks = [], []
    for array, operand in pairs:
        (rows, columns), (down, along) = array.shape, array.strides
        if operand.transposed:
            rows, columns, down, along = columns, rows, along, down
        jobs.append(_Source(array.address, down, along, rows, columns, operand.stored))
        blocks.append(-(-rows * -(-columns // _GROUP) // _THREADS))
    device.launch(conversion_kernel(pairs[0][1].form), sum(blocks), jobs[0], blocks[0], jobs[-1])


@functools.cache
def conversion_kernel(form: Form) -> Kernel:
    read, write = run_reader(form.real, _GROUP), writer(form, _GROUP)

    @device_function
    def convert_group(job: _Source, block: int) -> None:
        index = np.uint64(block * _THREADS + cuda.threadIdx.x)
        groups = np.uint64((job.columns + _GROUP - 1) // _GROUP)
        row, column = int(np.int64(index // groups)), int(np.int64(index % groups)) * _GROUP
        if row < job.rows:
            address = job.address + row * job.row_stride + column * job.column_stride
            write(job.out, row, column, read(address, job.column_stride, job.columns - column))

    @kernel(_THREADS, overlaps=True)
    def convert_operands(first: _Source, first_blocks: int, second: _Source) -> None:
        ptx.await_predecessor()
        block = cuda.blockIdx.x
        job, block = (first, block) if block < first_blocks else (second, block - first_blocks)
        convert_group(job, block)

    return convert_operands
