"""The stand-in for the instruction that only sums in pairs of float32 numbers use."""

import numpy as np

from tests.cuda.stand_ins import plain_stand_in


@plain_stand_in(r"^mul\.rn\.f32 .* neg\.f32 .* fma\.rn\.f32 ")
def _two_product(a, b):
    exact = np.float64(a) * np.float64(b)
    return np.float32(exact), np.float32(exact - np.float64(np.float32(exact)))
