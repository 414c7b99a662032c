"""Vectors of only a few lanes, for values that lie scattered in short runs.

A masked access to a whole register would often span a second cache line, for nothing.
"""

from numba import types
from numba.core import errors
from numba.extending import intrinsic

from fastnn.compiler.cpu.simd import Context, Type, Typed, Vector, _register


@intrinsic(prefer_literal=True)
def zeros_for(_: Context, pointer: Type, width: Type) -> Typed:
    """Zeros in `width` lanes, which is a constant; or for 0, in a whole register."""
    if not isinstance(width, types.IntegerLiteral):
        raise errors.RequireLiteralValue(width)
    vector = Vector(pointer.dtype, width.literal_value or _register(pointer).lanes)
    return vector(pointer, width), lambda ctx, b, sig, args: ctx.get_value_type(vector)(None)
