"""Matrix products with fused epilogues, on tensor cores where the card has them."""

from fastnn.cuda.gemm.arrays import matmul
from fastnn.cuda.gemm.conversion import convert
from fastnn.cuda.gemm.epilogues import Epilogue, Output, store
from fastnn.cuda.gemm.operands import Form, Operand, Stored, form, reader, writer
from fastnn.cuda.gemm.products import multiply

__all__ = [
    "Epilogue", "Form", "Operand", "Output", "Stored", "convert", "form", "matmul", "multiply",
    "reader", "store", "writer",
]  # fmt: skip
