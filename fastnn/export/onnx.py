"""Writes a frozen network as an ONNX graph, from operators whose meaning no opset has changed."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np
from onnx import helper, numpy_helper

import fastnn
from fastnn import arguments
from fastnn.formulas.activations import SELU_ALPHA, SELU_SCALE, ActivationLayer
from fastnn.formulas.elementary import NORMAL_TAIL
from fastnn.plan.primitives import Bypass, Frozen, Mix, Normalize, Primitive, Product, Rescale

OPSET = 17
_IR_VERSION = 8  # that opset's; the onnx package's default is often newer than runtimes take
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_TAIL_END = 39.0  # where the normal distribution's tail is 0 in float64
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def convert(network: Frozen, input_dtype: Any) -> bytes:
    given = network.dtype if input_dtype is None else np.dtype(input_dtype)
    arguments.choice("input_dtype", given.name, ["float32", "float64"])
    graph, x = _Graph(given), "input"
    x = graph.chain(network.first, x, _DOUBLE)
    x = graph.chain(network.body, x, network.dtype)
    x = graph.cast(graph.chain(network.last, x, _DOUBLE), network.result_dtype)
    graph.nodes.append(helper.make_node("Identity", [x], ["output"]))
    ends = [("input", given, network.inputs), ("output", network.result_dtype, network.outputs)]
    first, last = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", width])
        for name, dtype, width in ends
    )
    return helper.make_model(
        helper.make_graph(graph.nodes, "fastnn", [first], [last], graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="fastnn",
        producer_version=fastnn.__version__,
    ).SerializeToString()


class _Graph:
    """Values go by their names. `dtype` is that of the latest one, and of new constants."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self._bytes = dtype, 0
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Appends a node. An input is a name, a list of sizes, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list) else self.dtype)
        self._bytes += array.nbytes
        if self._bytes > _MAX_BYTES:
            raise ValueError("an ONNX file holds at most 2 GiB, and this model's weights are more")
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def cast(self, x: str, dtype: np.dtype) -> str:
        if dtype == self.dtype:
            return x
        self.dtype = dtype
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def chain(self, steps: Sequence[Primitive], x: str, dtype: np.dtype) -> str:
        for step in steps:
            x = self._apply(step, self.cast(x, dtype))
        return x

    def _apply(self, step: Primitive, x: str) -> str:
        match step:
            case Product(matrix, bias):
                return self.op("Gemm", x, matrix, bias)
            case Mix(blocks, bias):
                (count, size, _), op = blocks.shape, self.op
                x = op("Pad", x, [0, 0, 0, count * size - len(bias)])
                x = op("Transpose", op("Reshape", x, [0, count, size]), perm=[1, 0, 2])
                x = op("Transpose", op("MatMul", x, blocks), perm=[1, 0, 2])
                x = op("Slice", op("Reshape", x, [0, count * size]), [0], [len(bias)], [1])
                return op("Add", x, bias)
            case Rescale(center, scale, shift):
                x = self.op("Sub", x, center) if center.any() else x
                x = self.op("Mul", x, scale) if (scale != 1).any() else x
                return self.op("Add", x, shift) if shift.any() else x
            case Normalize():
                return self._normalize(step, x)
            case ActivationLayer():
                return self._activate(step, x)
            case Bypass(steps):
                return self.op("Add", x, self.chain(steps, x, self.dtype))
        assert_never(step)

    def _normalize(self, norm: Normalize, x: str) -> str:
        """Runtimes' own norms may take a variance as a difference of means, which cancels."""
        op = self.op
        x = op("Reshape", x, [0, norm.groups, norm.size])
        if norm.centered:  # a nearby value comes off exactly, and leaves a mean that rounds finely
            x = op("Sub", x, op("Slice", x, [0], [1], [2]))
            x = op("Sub", x, op("ReduceMean", x, axes=[2]))
        unit = op("Max", op("ReduceMax", op("Abs", x), axes=[2]), 1.0)  # so no square overflows
        x, eps = op("Div", x, unit), op("Div", op("Div", norm.eps, unit), unit)
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[2]), eps))
        return op("Reshape", op("Div", x, deviation), [0, norm.groups * norm.size])

    def _activate(self, layer: ActivationLayer, x: str) -> str:
        """ONNX Runtime has some operators for float32 only, so float64 spells them out."""
        op, option, single = self.op, layer.parameter, self.dtype == _SINGLE
        match type(layer):  # exactly: a subclass has another formula
            case fastnn.ReLU:
                return op("Relu", x)
            case fastnn.LeakyReLU if single:
                return op("LeakyRelu", x, alpha=option)
            case fastnn.LeakyReLU:
                return op("Add", op("Relu", x), op("Mul", op("Min", x, 0.0), option))
            case fastnn.Sigmoid:
                return op("Sigmoid", x)
            case fastnn.Tanh:
                return op("Tanh", x)
            case fastnn.GELU if single:
                return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)
            case fastnn.GELU:
                a = op("Min", op("Abs", x), _TAIL_END)
                return op("Sub", op("Relu", x), op("Mul", a, self._normal_tail(a)))
            case fastnn.SiLU:
                return op("Mul", x, op("Sigmoid", x))
            case fastnn.ELU:
                return self._elu(x, option)
            case fastnn.SELU:
                return op("Mul", self._elu(x, SELU_ALPHA), SELU_SCALE)
            case fastnn.Mish:
                return op("Mul", x, op("Tanh", self._softplus(x)))
            case fastnn.Softplus:
                return op("Div", self._softplus(op("Mul", x, option)), option)
            case fastnn.Sine:
                return op("Sin", op("Mul", x, option))
        raise ValueError(f"the export to ONNX has no operator for {layer}")

    def _elu(self, x: str, alpha: float) -> str:
        op = self.op
        if self.dtype == _SINGLE:
            return op("Elu", x, alpha=alpha)
        below = op("Sub", op("Exp", op("Min", x, 0.0)), 1.0)
        return op("Add", op("Relu", x), op("Mul", below, alpha))

    def _softplus(self, x: str) -> str:
        op = self.op
        if self.dtype == _SINGLE:
            return op("Softplus", x)
        rest = op("Log", op("Add", op("Exp", op("Neg", op("Abs", x))), 1.0))
        return op("Add", op("Relu", x), rest)

    def _normal_tail(self, a: str) -> str:
        """`exp(-a**2 / 2)` times a ratio of two polynomials, as in the kernels."""
        op, sides = self.op, []
        for first, *rest in NORMAL_TAIL:
            total: Any = first
            for coefficient in rest:
                total = op("Add", op("Mul", total, a), coefficient)
            sides.append(total)
        return op("Mul", op("Div", *sides), op("Exp", op("Mul", op("Mul", a, a), -0.5)))
