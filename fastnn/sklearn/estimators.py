"""The classifier and the regressor."""

from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from fastnn.sklearn.base import BaseMLP
from fastnn.sklearn.labelled import Labelled
from fastnn.sklearn.targets import Classes, Numbers, distinct


@dataclass(eq=False, repr=False, kw_only=True)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """Averages a few networks that classify the rows of a table, which needs no preparation.

    `y` has labels of any type, in one column or several; several of 0 and 1 are multi-label. The
    parameters are those of `sklearn.neural_network.MLPClassifier`, with other defaults, and:

    Args:
        norm: a normalization in each hidden layer, as for `fastnn.mlp`.
        dropout: the share of each hidden layer's values that a training step drops.
        n_bins: the quantile bins that encode each number beside its scaled value; 0 for none.
        n_networks: how many are averaged. "auto" is 5 with `early_stopping`, and else 1.
        linear: carry trends on beyond the training range, and on a small table, blend the networks
            with a ridge regression. If False, a prediction is just the mean of the networks'.
        device: "cpu", "cuda" or "cuda:N".
        precision: of training: "float32", "float64" or "bfloat16". Predictions are in float64.
        class_weight: "balanced", a dict from labels to weights, or one for each column of `y`.
    """

    class_weight: Any = None

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch, with shapes as for `fit`. The first call must list all `classes`."""
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all rows at once; for partial_fit, give a dict"
            )
        data = Labelled.checked(X, y, sample_weight)
        fitted = hasattr(self, "_ensemble")
        if classes is None:
            if not fitted:
                raise ValueError("classes must be passed on the first call to partial_fit")
            return self._fit(data, partial=True)
        classes = list(classes) if isinstance(classes, Set) else classes
        if not isinstance(classes, Collection) or not len(classes):
            raise ValueError(f"classes must list the labels, got {classes!r}")
        if np.ndim(next(iter(classes))):
            target = Classes([distinct(np.asarray(labels)) for labels in classes])
        elif data.y.shape[1] > 1:
            target = Classes([np.arange(2)] * len(classes))
        else:
            target = Classes([distinct(np.asarray(classes))])
        if fitted and [*map(list, target.classes)] != [*map(list, self._target.classes)]:
            raise ValueError(f"classes must be {self.classes_} as before, got {classes}")
        return self._fit(data, partial=True, target=target)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels: `(rows,)`, or `(rows, targets)` if `y` had several columns."""
        return self._target.decode(self._mean(X))

    def predict_proba(self, X: Any) -> Any:
        """`(rows, classes)`, in the order of `classes_`; a list of them if that is a list."""
        target, mean = self._target, self._mean(X)
        if target.multilabel:
            return mean
        parts = target.probabilities(mean)
        return parts if target.columns > 1 else parts[0]

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, in its shape."""
        found = self.predict_proba(X)
        return [np.log(part) for part in found] if isinstance(found, list) else np.log(found)

    @property
    def classes_(self) -> Any:
        """The sorted labels, or a list of each column's, or a multi-label `y`'s columns."""
        target = self._target
        if target.multilabel:
            return np.arange(target.columns)
        return target.classes if target.columns > 1 else target.classes[0]

    def _new_target(self, data: Labelled) -> Classes:
        return Classes.of(data.y)

    def _weighted(self, target: Classes, sets: list[Labelled]) -> list[Labelled]:
        if self.class_weight is None:
            return sets
        tables = target.class_weights(self.class_weight, sets[0].y, sets[0].weight)

        def weighted(data: Labelled) -> Labelled:
            weight = np.prod([t[codes] for t, codes in zip(tables, target.codes(data.y).T)], axis=0)
            return data._replace(weight=weight if data.weight is None else weight * data.weight)

        return [weighted(data) for data in sets]

    def _strata(self, encoded: np.ndarray) -> np.ndarray:
        return encoded[:, 0].astype(int)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class MLPRegressor(RegressorMixin, BaseMLP):
    """Averages a few networks that predict numbers from a table, which needs no preparation.

    `y` has one column or several, of any scale. The parameters are those of `MLPClassifier`, but
    for `class_weight`, and:

    Args:
        loss: "squared_error", "absolute_error", "huber", "quantile" or "poisson".
        quantile: the one that `loss="quantile"` predicts.
    """

    loss: str = "squared_error"
    quantile: float = 0.5

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch, with shapes as for `fit`."""
        return self._fit(Labelled.checked(X, y, sample_weight), partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """float64 of `(rows,)`, or of `(rows, columns)` if `y` had several."""
        return self._target.decode(self._mean(X))

    def _new_target(self, data: Labelled) -> Numbers:
        return Numbers(data.y.shape[1], self.loss, self.quantile)

    def _fixed(self) -> dict[str, Any]:
        return super()._fixed() | {"loss": self.loss, "quantile": self.quantile}
