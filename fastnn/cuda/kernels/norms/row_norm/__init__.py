"""Layer, RMS, group and instance norm, as ops and as a part of a plan's block."""

from fastnn.cuda.kernels.norms.row_norm.launching import RowNormalizer, row_norm, row_norm_backward

__all__ = ["RowNormalizer", "row_norm", "row_norm_backward"]
