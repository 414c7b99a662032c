"""A fitted estimator as an ONNX graph. It follows `Ensemble.mean`, with its blend and trends."""

import itertools
import json
from typing import Any

import numpy as np

from fastnn import arguments
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.features.ranges import Ranges
from fastnn.sklearn.linear.blend import Blend
from fastnn.sklearn.shipping import encoding
from fastnn.sklearn.shipping.graph import Graph
from fastnn.sklearn.targets import Classes, Numbers
from fastnn.sklearn.targets.base import FREE_CHANGE
from fastnn.sklearn.targets.numbers import LARGEST_EXPONENT


def convert(ensemble: Ensemble, linear: bool, input_dtype: Any, version: str) -> bytes:
    dtype = np.dtype(np.float64 if input_dtype is None else input_dtype)
    arguments.choice("input_dtype", dtype.name, ["float32", "float64"])
    graph, encoder, target = Graph(), ensemble.encoder, ensemble.target
    numbers, categories = encoding.read(graph, encoder, dtype)
    ranges, blend = (encoder.numbers_.ranges, ensemble.blend) if linear else (None, None)
    lines = _Lines(graph, ranges, numbers, ensemble.noise) if ranges and numbers else None
    if lines:
        numbers, categories = lines.points, categories and lines.repeated(categories)
    own = numbers and encoding.features(graph, encoder.numbers_, numbers)
    features = graph.beside([part for part in (own, categories) if part])
    outputs = [graph.network(network, features) for network in ensemble.networks]
    if blend:
        rest = _linear_part(graph, blend, numbers, categories)
        outputs = [graph.op("Add", graph.op("Mul", each, blend._share), rest) for each in outputs]
    if lines:
        outputs = [lines.outputs(each, target.activation != "identity") for each in outputs]
    mean = _pooled(graph, ensemble, outputs)
    if blend:
        hedge = graph.op("Mul", graph.op("Sub", blend._average, mean), blend._doubt)
        mean = graph.op("Add", mean, hedge)
    if isinstance(target, Numbers):
        return graph.serialized(_values(graph, target, mean), target.outputs, version, {})
    assert isinstance(target, Classes)
    classes = [each.tolist() for each in target.classes]
    width = target.outputs if target.multilabel else sum(map(len, classes))
    notes = {"classes": json.dumps(classes if target.columns > 1 else classes[0], default=str)}
    return graph.serialized(_probabilities(graph, target, mean), width, version, notes)


class _Lines:
    """As `Ranges.line`. `points` has each row's edge, then the inner points of those beyond it."""

    def __init__(self, graph: Graph, ranges: Ranges, x: str, noise: float) -> None:
        self._graph, op = graph, graph.op
        (low, high), (least, most), (below, above) = (
            ranges.ends,
            ranges.trusted,
            ranges.reach(noise),
        )
        known = op("Or", op("LessOrEqual", x, least), op("GreaterOrEqual", x, most))
        edge = op("Where", known, x, graph.clip(x, low, high))
        excess = graph.filled(graph.clip(op("Sub", x, edge), -below, above))
        spans = op("Where", op("Less", excess, 0.0), *ranges._spans)
        self._ratio = graph.along_rows("ReduceMax", op("Div", op("Abs", excess), spans))
        beyond = op("Greater", self._ratio, 0.0)
        inner = op("Sub", edge, op("Div", excess, op("Where", beyond, self._ratio, 1.0)))
        self._beyond = op("Reshape", beyond, [-1])
        self.points = self.repeated(edge, inner)
        count = op("Size", self._ratio)
        self._edges = op("Range", 0, count, 1)
        ranks = op("CumSum", graph.cast(self._beyond, np.int64), 0, exclusive=1)
        self._inners = op("Where", self._beyond, op("Add", ranks, count), self._edges)

    def repeated(self, x: str, then: str | None = None) -> str:
        op = self._graph.op
        return op("Concat", x, op("Compress", then or x, self._beyond, axis=0), axis=0)

    def outputs(self, at_points: str, slows: bool) -> str:
        op = self._graph.op
        edge, inner = op("Gather", at_points, self._edges), op("Gather", at_points, self._inners)
        change = op("Mul", self._ratio, op("Sub", edge, inner))
        if slows:
            free = op("Clip", change, -FREE_CHANGE, FREE_CHANGE)
            slowed = op("Log", op("Add", op("Abs", op("Sub", change, free)), 1.0))
            change = op("Add", free, op("Mul", op("Sign", change), slowed))
        return op("Add", edge, change)


def _linear_part(graph: Graph, blend: Blend, numbers: str | None, categories: str | None) -> str:
    op, ridge, parts = graph.op, blend._ridge, []
    if numbers and len(ridge._median):
        x = graph.clip(graph.columns(numbers, np.arange(len(ridge._median))), *ridge._ends)
        parts.append(graph.filled(op("Sub", op("Div", x, ridge._reach), ridge._median)))
    design = graph.beside([*parts, categories] if categories else parts)
    shift = ridge._bias + (1 - blend._share) * blend._constant
    return op("Add", op("MatMul", design, ridge._weight.T), shift)


def _pooled(graph: Graph, ensemble: Ensemble, outputs: list[str]) -> str:
    op, target, weights = graph.op, ensemble.target, ensemble.weights

    def activated(x: str) -> str:
        if target.activation == "exp":
            return op("Exp", op("Min", x, LARGEST_EXPONENT))
        if target.activation == "logistic":
            return op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1.0))
        return op("Softmax", x, axis=1) if target.activation == "softmax" else x

    if weights is not None and target.activation == "softmax":
        return activated(op("Sum", *(op("Mul", x, w) for x, w in zip(outputs, weights))))
    weights = np.full(len(outputs), 1 / len(outputs)) if weights is None else weights
    return op("Sum", *(op("Mul", activated(x), w) for x, w in zip(outputs, weights)))


def _values(graph: Graph, target: Numbers, mean: str) -> str:
    values = graph.op("Add", graph.op("Mul", mean, target.scale), target.center)
    if (quantiles := target.quantiles) is None:
        return values
    ranked = [graph.columns(values, [i]) for i in range(len(quantiles))]
    for i, j in itertools.combinations(range(len(ranked)), 2):
        ranked[i], ranked[j] = (graph.op(end, ranked[i], ranked[j]) for end in ("Min", "Max"))
    return graph.beside([ranked[rank] for rank in quantiles.argsort().argsort()])


def _probabilities(graph: Graph, target: Classes, mean: str) -> str:
    if target.exclusive or target.multilabel:
        return mean
    op, parts = graph.op, []
    for labels, start, stop in zip(target.classes, target._starts, target._starts[1:]):
        part = graph.columns(mean, range(start, stop))
        if len(labels) == 2:
            parts += [op("Sub", 1.0, part), part]
        else:
            part = op("Max", part, np.finfo(np.float64).tiny)
            parts.append(op("Div", part, graph.along_rows("ReduceSum", part)))
    return graph.beside(parts)
