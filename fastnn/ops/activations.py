"""A function and its backward for each activation layer."""

import inspect
from collections.abc import Callable
from typing import Any

from fastnn.formulas.activations import ACTIVATIONS, ActivationLayer
from fastnn.ops.call import Call, expect_shape, replayed


def _pair(kind: type[ActivationLayer]) -> dict[str, Callable[..., Any]]:
    default = kind()

    @replayed
    def forward(x: Any, *args: float, out: Any = None, **options: float) -> Any:
        layer = kind(*args, **options) if args or options else default
        call = Call(x=x)
        x = call.operand(call.inputs[0])
        y = call.result(x.shape, out)
        call.backend.activate(layer, x, None, y)
        return call.deliver(y, out)

    @replayed
    def backward(dy: Any, x: Any, *args: float, out: Any = None, **options: float) -> Any:
        layer = kind(*args, **options) if args or options else default
        call = Call(dy=dy, x=x)
        expect_shape("dy", call.inputs[0], call.inputs[1].shape)
        dy, x = map(call.operand, call.inputs)
        dx = call.result(x.shape, out)
        call.backend.activate(layer, x, dy, dx)
        return call.deliver(dx, out)

    forward.__doc__ = f"{kind.__doc__}\n\n`x` has any shape, and the result has the same."
    backward.__doc__ = f"`dy` times the slope of `{kind.name}` at `x`. Both have one shape."
    functions: dict[str, Any] = {kind.name: forward, f"{kind.name}_backward": backward}
    for name, function in functions.items():
        *arrays, _, out, _ = inspect.signature(function).parameters.values()
        options = list(inspect.signature(kind).parameters.values())[:1]  # see `parameter`
        function.__signature__ = inspect.Signature([*arrays, *options, out])
        function.__name__ = function.__qualname__ = name
        function.__module__ = "fastnn.ops"
    return functions


FUNCTIONS = {name: f for kind in ACTIVATIONS.values() for name, f in _pair(kind).items()}
