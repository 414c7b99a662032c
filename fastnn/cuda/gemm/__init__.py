"""Matrix products with fused epilogues, on tensor cores where the card has them."""

from fastnn.cuda.gemm.operands import Form, Operand, Stored, form, reader, split_pair, writer

__all__ = ["Form", "Operand", "Stored", "form", "reader", "split_pair", "writer"]
