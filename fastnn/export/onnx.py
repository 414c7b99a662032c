"""Writes a prediction's plan as an ONNX graph, of operators whose meaning no opset has changed."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from fastnn import arguments
from fastnn.export import onnx_lookups
from fastnn.export.folding import AffineMap, Folded
from fastnn.formulas import activations
from fastnn.formulas.activations import SELU_ALPHA, SELU_SCALE, ActivationLayer
from fastnn.formulas.elementary import NORMAL_TAIL
from fastnn.plan.inputs.lookups import Gather
from fastnn.plan.lowering import prediction
from fastnn.plan.network import RowNorm
from fastnn.plan.operations import (
    Activate,
    Add,
    Mix,
    Normalize,
    Operation,
    Parameter,
    Polynomial,
    Product,
    Rescale,
    Tensor,
)

OPSET = 17
_IR_VERSION = 8  # that opset's; the onnx package's default is often newer than runtimes take
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_TAIL_END = 39.0  # where the normal distribution's tail is 0 in float64
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def convert(model: Folded, input_dtype: Any, version: str) -> bytes:
    network, given = model.network, model.dtype if input_dtype is None else np.dtype(input_dtype)
    arguments.choice("input_dtype", given.name, ["float32", "float64"])
    graph, (load, *operations, store) = _Graph(model, given), prediction(network).operations
    names = {load.writes[0]: graph.cast("input", graph.dtype_of(load.writes[0]))}
    for operation in operations:
        if isinstance(operation, Parameter):
            names[operation.out] = graph.row(model.parameter(operation.slot))
            continue
        names[operation.writes[0]] = graph.apply(operation, *(names[x] for x in operation.reads))
    x = names[store.reads[0]]
    graph.nodes.append(helper.make_node("Identity", [x], ["output"]))
    ends = [("input", given, network.inputs), ("output", graph.dtype, network.outputs)]
    first, last = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["rows", width])
        for name, dtype, width in ends
    )
    return helper.make_model(
        helper.make_graph(graph.nodes, "fastnn", [first], [last], graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="fastnn",
        producer_version=version,
    ).SerializeToString()


class _Graph:
    """Values go by their names. `dtype` is that of the latest one, and of new constants."""

    def __init__(self, model: Folded, dtype: np.dtype) -> None:
        self._model, self.dtype, self._bytes = model, dtype, 0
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

    def row(self, values: np.ndarray) -> str:
        """One row of parameters, which an `Add` or a `Mul` repeats."""
        self.dtype = self._model.dtype
        return self.op("Identity", values[None])

    def cast(self, x: str, dtype: np.dtype) -> str:
        if dtype == self.dtype:
            return x
        self.dtype = dtype
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def dtype_of(self, tensor: Tensor) -> np.dtype:
        return _DOUBLE if tensor.double else self._model.dtype

    def apply(self, operation: Operation, x: str, *others: str) -> str:
        self.dtype = self.dtype_of(operation.reads[0])
        match operation:
            case Rescale():
                x = self._rescale(self.cast(x, _DOUBLE), *operation.constants)
                return self.cast(x, self.dtype_of(operation.out))
            case Mix():
                return self.op("MatMul", x, operation.matrix)
            case Add():
                return self.op("Add", x, *others)
            case Polynomial(((1.0, (_, _)),)):
                return self.op("Mul", x, *others)
            case Gather(table=table):
                values = self._constant(self._model.parameter(table.weight))
                real = helper.np_dtype_to_tensor_dtype(self.dtype)
                write = onnx_lookups.grid if table.axes else onnx_lookups.embedding
                return write(self.op, x, table, values, real)
            case Product():
                return self.op("Gemm", x, *self._model.linear(operation.affine))
            case Normalize(norm=RowNorm() as norm):
                weight, bias = (
                    neutral if values is None else values.repeat(norm.length)
                    for neutral, values in zip((1.0, 0.0), self._model.row_norm(norm))
                )
                return self._rescale(self._normalize(norm, x, operation.x.width), 0.0, weight, bias)
            case Normalize():
                return self._stored_norm(x, self._model.stored_norm(operation.norm))
            case Activate(neuron=(_, activation, _, _)) if activation:
                return self._activate(activation, x)
        raise TypeError(f"the export to ONNX has no operator for {operation}")

    def _rescale(self, x: str, center: Any, scale: Any, shift: Any) -> str:
        x = self.op("Sub", x, center) if np.any(center) else x
        x = self.op("Mul", x, scale) if np.any(scale != 1) else x
        return self.op("Add", x, shift) if np.any(shift) else x

    def _stored_norm(self, x: str, affine: AffineMap) -> str:
        """The shift makes up for rounding the center to the graph's dtype."""
        op, center = self.op, affine.center.astype(self.dtype).astype(np.float64)
        shift, width = affine.times(center - affine.center) + affine.shift, len(center)
        if affine.matrix.ndim == 1:
            return self._rescale(x, center, affine.matrix, shift)
        count, size, _ = affine.matrix.shape
        x = op("Pad", op("Sub", x, center), [0, 0, 0, count * size - width])
        x = op("Transpose", op("Reshape", x, [0, count, size]), perm=[1, 0, 2])
        x = op("Transpose", op("MatMul", x, affine.matrix), perm=[1, 0, 2])
        return op("Add", op("Slice", op("Reshape", x, [0, count * size]), [0], [width], [1]), shift)

    def _normalize(self, norm: RowNorm, x: str, width: int) -> str:
        """Runtimes' own norms may take a variance as a difference of means, which cancels."""
        op = self.op
        x = op("Reshape", x, [0, norm.groups, width // norm.groups])
        if norm.centered:  # a nearby value comes off exactly, and leaves a mean that rounds finely
            x = op("Sub", x, op("Slice", x, [0], [1], [2]))
            x = op("Sub", x, op("ReduceMean", x, axes=[2]))
        unit = op("Max", op("ReduceMax", op("Abs", x), axes=[2]), 1.0)  # so no square overflows
        x, eps = op("Div", x, unit), op("Div", op("Div", norm.eps, unit), unit)
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[2]), eps))
        return op("Reshape", op("Div", x, deviation), [0, width])

    def _activate(self, layer: ActivationLayer, x: str) -> str:
        """ONNX Runtime has some operators for float32 only, so float64 spells them out."""
        op, option, single = self.op, layer.parameter, self.dtype == _SINGLE
        match type(layer):  # exactly: a subclass has another formula
            case activations.ReLU:
                return op("Relu", x)
            case activations.LeakyReLU if single:
                return op("LeakyRelu", x, alpha=option)
            case activations.LeakyReLU:
                return op("Add", op("Relu", x), op("Mul", op("Min", x, 0.0), option))
            case activations.Sigmoid:
                return op("Sigmoid", x)
            case activations.Tanh:
                return op("Tanh", x)
            case activations.GELU if single:
                return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)
            case activations.GELU:
                a = op("Min", op("Abs", x), _TAIL_END)
                return op("Sub", op("Relu", x), op("Mul", a, self._normal_tail(a)))
            case activations.SiLU:
                return op("Mul", x, op("Sigmoid", x))
            case activations.ELU:
                return self._elu(x, option)
            case activations.SELU:
                return op("Mul", self._elu(x, SELU_ALPHA), SELU_SCALE)
            case activations.Mish:
                return op("Mul", x, op("Tanh", self._softplus(x)))
            case activations.Softplus:
                return op("Div", self._softplus(op("Mul", x, option)), option)
            case activations.Sine:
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
