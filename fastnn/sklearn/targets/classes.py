"""Labels as targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import fastnn
from fastnn import arguments
from fastnn.sklearn.targets.base import GUIDES, Target, weighted_sum


class Classes(Target):
    """Labels of any type, in one or more columns. `classes` has each column's, sorted.

    One column of many classes has a softmax. Otherwise each output is a yes or no of its own: one
    for a column of two classes, and one for each class of a column of more.
    """

    def __init__(self, classes: list[np.ndarray]) -> None:
        self.classes, self.columns = classes, len(classes)
        widths = [1 if len(labels) == 2 else len(labels) for labels in classes]
        self._starts = np.cumsum([0, *widths]).tolist()
        self.outputs = self._starts[-1]
        self.exclusive = self.columns == 1 and self.outputs > 1
        self.multilabel = self.columns > 1 and all(c.tolist() == [0, 1] for c in classes)
        self.loss = fastnn.CrossEntropy() if self.exclusive else fastnn.BinaryCrossEntropy()
        self.activation = "softmax" if self.exclusive else "logistic"

    @classmethod
    def of(cls, y: np.ndarray) -> "Classes":
        if y.shape[1] > 1 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all():
            return cls([np.arange(2)] * y.shape[1])
        return cls([distinct(column) for column in y.T])

    def codes(self, y: np.ndarray) -> np.ndarray:
        """Each label's position among its column's classes."""
        self._check_width(y)
        found = []
        for labels, column in zip(self.classes, y.T):
            codes, seen = pd.factorize(column)
            positions = {label: position for position, label in enumerate(labels.tolist())}
            if unknown := [label for label in seen.tolist() if label not in positions]:
                raise ValueError(f"y has labels {unknown[:5]} that are not in classes {labels}")
            found.append(np.array([positions[label] for label in seen.tolist()])[codes])
        return np.column_stack(found)

    def encode(self, y: np.ndarray) -> np.ndarray:
        codes = self.codes(y)
        if self.exclusive:
            return codes
        wanted = [[1] if len(labels) == 2 else np.arange(len(labels)) for labels in self.classes]
        return np.hstack([c[:, None] == w for c, w in zip(codes.T, wanted)]).astype(np.uint8)

    def class_weights(self, class_weight: Any, y: np.ndarray, weight: Any) -> list[np.ndarray]:
        """The weight of each class of each column, from the argument of that name."""
        given = class_weight if isinstance(class_weight, list) else [class_weight] * self.columns
        if len(given) != self.columns:
            raise ValueError(f"class_weight needs one dict for each of {self.columns} columns of y")
        return [
            _class_weights(rule, labels, np.bincount(codes, weight, len(labels)))
            for rule, labels, codes in zip(given, self.classes, self.codes(y).T)
        ]

    def activate(self, outputs: np.ndarray) -> np.ndarray:
        if not self.exclusive:
            return special.expit(outputs)
        odds = np.exp(outputs - outputs.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def probabilities(self, mean: np.ndarray) -> list[np.ndarray]:
        """For each column, `(rows, classes)` that add up to 1."""
        if self.exclusive:
            return [mean]
        parts = []
        for labels, start, stop in zip(self.classes, self._starts, self._starts[1:]):
            part = mean[:, start:stop]
            if len(labels) == 2:
                parts.append(np.concatenate((1 - part, part), axis=1))
            else:
                part = np.maximum(part, np.finfo(part.dtype).tiny)
                parts.append(part / part.sum(1, keepdims=True))
        return parts

    def decode(self, mean: np.ndarray) -> np.ndarray:
        chosen = [c[p.argmax(1)] for c, p in zip(self.classes, self.probabilities(mean))]
        return np.column_stack(chosen) if self.columns > 1 else chosen[0]

    def bias(self, encoded: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        if self.exclusive:
            shares = np.bincount(encoded[:, 0], weight, self.outputs)
            return np.log(shares / shares.sum() + 1 / len(encoded))
        rows = len(encoded)
        return special.logit((np.average(encoded, 0, weight) * rows + 1) / (rows + 2))

    def opening_bias(self, encoded: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        """Rows that lack a class may be sorted, and then say nothing of the shares."""
        all_seen = np.ptp(self.indicators(encoded), axis=0).all()
        return self.bias(encoded, weight) if all_seen else np.zeros(self.outputs)

    def guides(self, encoded: np.ndarray) -> np.ndarray:
        counts = np.bincount(encoded[:, 0]) if self.exclusive else encoded.sum(0, np.int64)
        commonest = np.argsort(-counts, kind="stable")[:GUIDES]
        flags = encoded == commonest if self.exclusive else encoded[:, commonest]
        return 2.0 * (flags - flags.mean(0))

    def score(self, outputs: np.ndarray, encoded: np.ndarray, weight: np.ndarray | None) -> float:
        guessed = outputs.argmax(1)[:, None] if self.exclusive else outputs > 0
        return float(np.average((guessed == encoded).all(1), weights=weight))

    def indicators(self, encoded: np.ndarray) -> np.ndarray:
        return super().indicators(encoded == np.arange(self.outputs) if self.exclusive else encoded)

    def row_losses(self, outputs: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        if not self.exclusive:
            return np.logaddexp(0, outputs) - encoded * outputs
        gaps = outputs - outputs.max(-1, keepdims=True)
        own = gaps[..., np.arange(len(encoded)), encoded[:, 0]]
        return (np.log(np.exp(gaps).sum(-1)) - own)[..., None]

    def pooled_losses(
        self, outputs: np.ndarray, weights: np.ndarray, encoded: np.ndarray
    ) -> np.ndarray:
        if self.exclusive:
            return self.row_losses(weighted_sum(weights, outputs), encoded)
        right = special.expit(np.where(encoded, outputs, -outputs))
        return -np.log(weighted_sum(weights, right) + 1e-300)


def distinct(labels: np.ndarray) -> np.ndarray:
    """The sorted classes of a vector. Labels that have no order are sorted by their text."""
    found = pd.unique(labels).astype(labels.dtype)
    if any(isinstance(label, float) and not label.is_integer() for label in found.tolist()):
        raise ValueError(
            "Unknown label type: continuous. y has fractions, which are no classes; "
            "use MLPRegressor, or give the labels as text"
        )
    try:
        return np.sort(found)
    except TypeError:
        return found[np.argsort([str(label) for label in found])]


def _class_weights(rule: Any, labels: np.ndarray, totals: np.ndarray) -> np.ndarray:
    if isinstance(rule, str) and rule == "balanced":
        even = totals.sum() / np.count_nonzero(totals)
        return np.divide(even, totals, out=np.ones(len(totals)), where=totals > 0)
    if not isinstance(rule, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {rule!r}")
    names = labels.tolist()
    unknown = [label for label in rule if label not in names]
    if unknown and any(name not in rule for name in names):  # a fold may lack a class
        raise ValueError(f"class_weight has labels {unknown} that are not in classes {labels}")
    return np.array([arguments.number("class_weight", rule.get(n, 1), "[0, inf)") for n in names])
