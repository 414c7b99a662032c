"""Builds an ONNX graph, and puts whole networks into it."""

from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper, version_converter

from fastnn import Sequential
from fastnn.export import onnx as network_export
from fastnn.plan.backend import DTYPES

_ML, _ML_OPSET = "ai.onnx.ml", 2
_PREFIX = "fastnn/"  # of all names but the columns' and the output's
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def _code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Values go by their names. A float is a float64 constant, and an int or a list an int64."""

    def __init__(self) -> None:
        self.opset = network_export.OPSET
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, name: str, dtype: Any, *widths: int) -> str:
        if not name or name.startswith(_PREFIX):
            raise ValueError(f"an input of an ONNX graph cannot have the column's name {name!r}")
        self._inputs.append(helper.make_tensor_value_info(name, _code(dtype), ["rows", *widths]))
        return name

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{_PREFIX}{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"{_PREFIX}constant_{len(self._constants)}"
        array = array.astype(np.int64) if array.dtype.kind == "i" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, x: str, dtype: Any = np.float64) -> str:
        return self.op("Cast", x, to=_code(dtype))

    def columns(self, x: str, which: Any) -> str:
        return self.op("Gather", x, np.asarray(which, np.int64), axis=1)

    def beside(self, parts: list[str]) -> str:
        return self.op("Concat", *parts, axis=1)

    def clip(self, x: str, low: Any, high: Any) -> str:
        """NaN stays, which runtimes' `Min` and `Max` do not agree on."""
        x = self.op("Where", self.op("Less", x, low), low, x)
        return self.op("Where", self.op("Greater", x, high), high, x)

    def filled(self, x: str) -> str:
        """With 0 for NaN."""
        return self.op("Where", self.is_nan(x), 0.0, x)

    def is_nan(self, x: str) -> str:
        return self.op("Not", self.op("Equal", x, x))

    def along_rows(self, operator: str, x: str) -> str:
        """A reduction from `(rows, n)` to `(rows, 1)`."""
        if operator == "ReduceSum" or self.opset >= 18:
            return self.op(operator, x, [1])
        return self.op(operator, x, axes=[1])

    def lookup(self, text: str, table: dict[str, int], default: int) -> str:
        entries = {"keys_strings": [*table], "values_int64s": [*table.values()]}
        return self.op("LabelEncoder", text, domain=_ML, default_int64=default, **entries)

    def network(self, network: Sequential, x: str) -> str:
        """From float64 features to its float64 outputs."""
        model = onnx.load_from_string(network_export.convert(network._folded(), None, ""))
        if self.opset != network_export.OPSET:
            model = version_converter.convert_version(model, self.opset)
        graph = compose.add_prefix_graph(model.graph, f"{_PREFIX}network_{len(self._nodes)}/")
        x = self.cast(x, DTYPES[network.precision])
        self._nodes += [helper.make_node("Identity", [x], [graph.input[0].name]), *graph.node]
        self._constants += graph.initializer
        return self.cast(graph.output[0].name)

    def serialized(self, x: str, width: int, version: str, notes: dict[str, str]) -> bytes:
        if sum(len(each.raw_data) for each in self._constants) > _MAX_BYTES:
            raise ValueError("an ONNX file holds at most 2 GiB, and this model's weights are more")
        name = "output"
        while any(each.name == name for each in self._inputs):
            name += "_"
        nodes = [*self._nodes, helper.make_node("Identity", [x], [name])]
        output = helper.make_tensor_value_info(name, _code(np.float64), ["rows", width])
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(_ML, _ML_OPSET)]
        model = helper.make_model(
            helper.make_graph(nodes, "fastnn", self._inputs, [output], self._constants),
            ir_version=helper.find_min_ir_version_for(opsets),
            opset_imports=opsets,
            producer_name="fastnn",
            producer_version=version,
        )
        helper.set_model_props(model, notes)
        return model.SerializeToString()
