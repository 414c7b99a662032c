"""A vector type for Numba kernels, so that their loops use the host's whole registers.

A kernel steps along a row by `lanes(pointer)` and passes the elements that are left as `count`,
so the last vector is masked and no loop needs a scalar tail. Vectors take `+`, `-` and `*`, with
each other and with scalars, and `lanewise` applies any scalar formula to them.

In each intrinsic, the arguments are Numba's types and the inner function emits the code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, models, register_model

from fastnn.compiler.cpu import vector_ir as v
from fastnn.compiler.cpu.host import UNIT
from fastnn.compiler.cpu.vector_ir import I1, I32, I64, Builder, Value
from fastnn.compiler.jit import formula

Type = Any
Context = Any
Typed = tuple[Any, Callable[..., Value]]  # a signature, and the function that emits the code


class Vector(types.Type):
    def __init__(self, dtype: Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _register(pointer: Type) -> Vector:
    return Vector(pointer.dtype, 8 * UNIT.size // pointer.dtype.bitwidth)


def _as_vector(ctx: Context, b: Builder, value: Value, kind: Type, vector: Vector) -> Value:
    if isinstance(kind, Vector):
        return value
    return v.splat(b, ctx.cast(b, value, kind, vector.dtype), vector.lanes)


def _arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    class Template(AbstractTemplate):
        def generic(self, args: tuple[Type, ...], _: Any) -> Any:
            vectors = {kind for kind in args if isinstance(kind, Vector)}
            return vectors.pop()(*args) if len(vectors) == 1 else None

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        x, y = (_as_vector(ctx, b, *arg, sig.return_type) for arg in zip(args, sig.args))
        return getattr(b, instruction)(x, y, flags=["contract"])

    infer_global(operation)(Template)
    for operands in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(operation, *operands)(emit)


for _name in ("add", "sub", "mul"):
    _arithmetic(getattr(operator, _name), f"f{_name}")
    _arithmetic(getattr(operator, f"i{_name}"), f"f{_name}")


@intrinsic
def lanes(_: Context, pointer: Type) -> Typed:
    """How many of the pointer's elements a register holds."""
    return types.int64(pointer), lambda ctx, b, sig, args: I64(_register(pointer).lanes)


@intrinsic
def splat(_: Context, pointer: Type, value: Type) -> Typed:
    """A register of the pointer's element type, with `value` in every lane."""
    vector = _register(pointer)
    return vector(pointer, value), lambda ctx, b, sig, a: _as_vector(ctx, b, a[1], value, vector)


@intrinsic
def ramp(_: Context, like: Vector) -> Typed:
    """0, 1, 2, ... in the type of `like`."""
    return like(like), lambda ctx, b, sig, args: args[0].type(list(range(like.lanes)))


@intrinsic
def load(_: Context, pointer: Type, index: Type, count: Type) -> Typed:
    """A register from `pointer[index:]`. Lanes from `count` on are 0, and are not read."""
    vector = _register(pointer)

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        return v.load(b, b.gep(args[0], [args[1]]), vector.lanes, args[2])

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def load_like(_: Context, like: Vector, pointer: Type, index: Type, count: Type) -> Typed:
    """`load`, with as many lanes as `like` has: float64 statistics beside float32 values."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        return v.load(b, b.gep(args[1], [args[2]]), like.lanes, args[3])

    return Vector(pointer.dtype, like.lanes)(like, pointer, types.int64, types.int64), emit


@intrinsic
def store(_: Context, pointer: Type, index: Type, count: Type, value: Vector) -> Typed:
    """Writes the first `count` lanes of `value` to `pointer[index:]`, rounded to its type."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        target = ir.VectorType(args[0].type.pointee, value.lanes)
        v.store(b, b.gep(args[0], [args[1]]), b.fptrunc(args[3], target), args[2])
        return ctx.get_dummy_value()

    return types.void(pointer, types.int64, types.int64, value), emit


@intrinsic
def widen(_: Context, x: Vector) -> Typed:
    """The same lanes in float64."""
    double = Vector(types.float64, x.lanes)
    return double(x), lambda ctx, b, sig, args: b.fpext(args[0], ctx.get_value_type(double))


@intrinsic
def join(_: Context, x: Vector, y: Vector) -> Typed:
    """The lanes of `x` and then those of `y`, as one vector of two registers."""
    order = list(range(2 * x.lanes))
    return Vector(x.dtype, len(order))(x, x), lambda ctx, b, sig, a: v.shuffle(b, a[0], a[1], order)


@formula
def fourfold(x: Any) -> Any:
    """`x` four times over, as one vector of four registers."""
    pair = join(x, x)
    return join(pair, pair)


@intrinsic
def halves(_: Context, x: Vector) -> Typed:
    """The inverse of `join`."""
    half = x.lanes // 2

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        parts = [v.shuffle(b, args[0], args[0], [*range(i, i + half)]) for i in (0, half)]
        return ctx.make_tuple(b, sig.return_type, parts)

    return types.UniTuple(Vector(x.dtype, half), 2)(x), emit


@intrinsic
def first_lanes(_: Context, x: Vector, count: Type, fill: Type) -> Typed:
    """`x`, with `fill` in the lanes from `count` on."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        return b.select(v.mask(b, args[1], x.lanes), args[0], _as_vector(ctx, b, args[2], fill, x))

    return x(x, types.int64, fill), emit


def _reduction(combine: Callable[[Builder, Value, Value], Value]) -> Any:
    @intrinsic
    def reduce(_: Context, x: Vector) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            return v.reduce(b, args[0], lambda x, y: combine(b, x, y))

        return x.dtype(x), emit

    return reduce


lane_sum = _reduction(lambda b, x, y: b.fadd(x, y))
lane_max = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))  # may miss NaN


def _lane_loop(vectorize: bool) -> Any:
    @intrinsic
    def apply(typing: Context, formula: Type, *args: Type) -> Typed:
        count = next(kind.lanes for kind in args if isinstance(kind, Vector))
        scalars = tuple(kind.dtype if isinstance(kind, Vector) else kind for kind in args)
        scalar = typing.resolve_function_type(formula, scalars, {})
        # LLVM takes a loop of two passes apart, and then cannot vectorize it. Spare lanes are free.
        passes = max(count, 4) if vectorize else count
        several = isinstance(scalar.return_type, types.BaseTuple)
        vectors = [
            Vector(t, count) for t in (scalar.return_type if several else [scalar.return_type])
        ]

        def emit(ctx: Context, b: Builder, sig: Any, packed: list[Value]) -> Value:
            def lane(slot: Value, index: Value) -> Value:
                return b.gep(b.bitcast(slot, slot.type.pointee.element.as_pointer()), [index])

            def resized(value: Value, size: int) -> Value:
                order = [i % count for i in range(size)]
                return value if passes == count else v.shuffle(b, value, value, order)

            def spilled(value: Value) -> Value:
                return cgutils.alloca_once_value(b, resized(value, passes))

            inputs = [
                spilled(value) if isinstance(kind, Vector) else value
                for value, kind in zip(cgutils.unpack_tuple(b, packed[1]), args)
            ]
            outputs = [spilled(ctx.get_value_type(vector)(None)) for vector in vectors]
            before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
            b.branch(body)
            b.position_at_end(body)
            index = b.phi(I64)
            values = [
                b.load(lane(value, index)) if isinstance(kind, Vector) else value
                for value, kind in zip(inputs, args)
            ]
            values = [ctx.cast(b, *cast) for cast in zip(values, scalars, scalar.args)]
            # Numba lowers whichever target typed the formula last, and it caches the typing above.
            ctx.typing_context.resolve_function_type(formula, scalars, {})
            result = ctx.get_function(formula, scalar)(b, values)
            for slot, value in zip(
                outputs, cgutils.unpack_tuple(b, result) if several else [result]
            ):
                b.store(value, lane(slot, index))
            following = b.add(index, I64(1))
            index.add_incoming(I64(0), before)
            index.add_incoming(following, b.block)
            latch = b.cbranch(b.icmp_signed("<", following, I64(passes)), body, after)
            latch.set_metadata("llvm.loop", _loop_hints(b.module, passes if vectorize else 1))
            b.position_at_end(after)
            results = [resized(b.load(slot), count) for slot in outputs]
            return ctx.make_tuple(b, sig.return_type, results) if several else results[0]

        returned = types.Tuple(vectors) if several else vectors[0]
        return returned(formula, types.StarArgTuple.from_types(args)), emit

    return apply


def _loop_hints(module: Any, width: int) -> Any:
    hints = [
        ["llvm.loop.unroll.disable"],
        ["llvm.loop.vectorize.width", I32(width)],
        ["llvm.loop.vectorize.enable", I1(width > 1)],
        ["llvm.loop.interleave.count", I32(1)],
    ]
    nodes = [module.add_metadata(hint) for hint in hints]
    loop = ir.values.MDValue(module, nodes, name=str(len(module.metadata)))
    loop.operands = (loop, *loop.operands)  # LLVM wants a loop's node to start with itself
    return loop


# lanewise(formula, *args) calls a scalar formula on each lane; an argument that is no vector goes
# to all lanes. It emits a loop over the lanes, which LLVM must vectorize to a single pass, with the
# branches as selects. `lane_by_lane` is for a formula that cannot vectorize.
lanewise = _lane_loop(vectorize=True)
lane_by_lane = _lane_loop(vectorize=False)
