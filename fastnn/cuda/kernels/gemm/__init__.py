"""Matrix products with fused epilogues, on tensor cores where the card has them."""

from fastnn.cuda.kernels.gemm.arrays import matmul
from fastnn.cuda.kernels.gemm.conversion import convert
from fastnn.cuda.kernels.gemm.epilogues import Epilogue, Output, accumulate, store
from fastnn.cuda.kernels.gemm.operands import Form, Operand, Stored, form, reader, writer
from fastnn.cuda.kernels.gemm.products import multiply

__all__ = [
    "Epilogue", "Form", "Operand", "Output", "Stored", "accumulate", "convert", "form", "matmul",
    "multiply", "reader", "store", "writer",
]  # fmt: skip
