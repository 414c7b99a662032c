"""The classifier and the regressor."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if

from fastnn import arguments
from fastnn.sklearn.base import BaseMLP
from fastnn.sklearn.labelled import Labelled
from fastnn.sklearn.targets import Classes, Numbers, distinct
from fastnn.sklearn.targets.numbers import LOSSES

_SINGLE_OFFSET, _SINGLE_DIGITS = 1e4, 20  # the most for float32, in scales and in powers of ten


@dataclass(eq=False, repr=False, kw_only=True)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """Averages a few networks that classify the rows of a table, which needs no preparation.

    `y` has labels of any type, in one column or several; several of 0 and 1 are multi-label. The
    parameters are those of `sklearn.neural_network.MLPClassifier`, with other defaults, and:

    Args:
        norm: a normalization in each hidden layer, as for `fastnn.mlp`.
        dropout: the share of each hidden layer's values that a training step drops.
        n_bins: the quantile bins that encode each number beside its scaled value; 0 for none.
        n_networks: how many are averaged. "auto" is 5 to 15 with `early_stopping`, and else 1.
        n_jobs: the most threads, or -1 for all cores. None is `fastnn.get_num_threads()`.
        linear: carry trends on beyond the training range, and on a small table, blend the networks
            with a ridge regression. If False, a prediction is just the mean of the networks'.
        device: "cpu", "cuda" or "cuda:N".
        precision: of training: "float32", "float64" or "bfloat16". Predictions work in float64.
        class_weight: "balanced", a dict from labels to weights, or one for each column of `y`.
    """

    class_weight: Any = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseMLP._parameter_constraints | {
        "class_weight": [StrOptions({"balanced"}), Mapping, list, None]
    }

    @available_if(BaseMLP._takes_streams)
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
            return self._like(X, mean)
        parts = [self._like(X, part) for part in target.probabilities(mean)]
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

    def _check_warm_start(self, data: Labelled) -> None:
        if self._target.columns == data.y.shape[1] == 1:
            known, given = self.classes_, distinct(data.y[:, 0])
            if set(known.tolist()) != set(given.tolist()):
                raise ValueError(
                    "warm_start can only be used where `y` has the same classes as in the previous "
                    f"call to fit. Previously got {known}, `y` has {given}"
                )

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
        loss: "squared_error", "absolute_error", "huber", "quantile", "poisson", "tweedie" or
            "gamma".
        quantile: the one that `loss="quantile"` predicts, or a list of several.
        power: for `loss="tweedie"`, between 1 and 2.
    """

    loss: str = "squared_error"
    quantile: Any = 0.5
    power: float = 1.5

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = BaseMLP._parameter_constraints | {
        "loss": [StrOptions(set(LOSSES))],
        "quantile": [Interval(Real, 0, 1, closed="neither"), "array-like"],
        "power": [Interval(Real, 1, 2, closed="neither")],
    }

    @available_if(BaseMLP._takes_streams)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch, with shapes as for `fit`."""
        return self._fit(Labelled.checked(X, y, sample_weight), partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """`(rows,)`, or `(rows, columns)` if `y` had several, or `(rows, quantiles)`."""
        return self._rounded(X, self._target.decode(self._mean(X)))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """`(rows, 2)`: bounds that hold this share of the targets of rows like those of `fit`.

        They come from the errors on its held-out rows. Several columns give `(rows, columns, 2)`.
        """
        intervals, target = self._fitted().intervals, self._target
        coverage = arguments.number("coverage", coverage, "(0, 1)")
        if intervals is None:
            raise ValueError(
                "intervals need held-out rows of the latest training; call fit on 10 rows or more "
                "with early_stopping=True and any solver but 'lbfgs', or give it X_val and y_val"
            )
        ends = intervals.around(self._mean(X), coverage)
        ends = ends * target.scale[:, None] + target.center[:, None]
        ends = self._rounded(X, ends.clip(0, None) if target.activation == "exp" else ends)
        if target.quantiles is not None:
            return ends[:, abs(target.quantiles - 0.5).argmin()]
        return ends if target.columns > 1 else ends[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R². For a list of quantiles, the mean share of their pinball loss that is explained."""
        if (quantiles := self._target.quantiles) is None:
            return super().score(X, y, sample_weight)
        pairs, options = zip(self.predict(X).T, quantiles), {"sample_weight": sample_weight}
        return float(np.mean([d2_pinball_score(y, each, alpha=q, **options) for each, q in pairs]))

    def _rounded(self, X: Any, values: np.ndarray) -> np.ndarray:
        """`_like`, unless float32 would blur the targets, as it does Unix times."""
        if not self._ensemble.single:
            return values
        center, scale = abs(self._target.center), self._target.scale
        fits = (center < _SINGLE_OFFSET * scale) & (abs(np.log10(scale)) < _SINGLE_DIGITS)
        return self._like(X, values) if fits.all() else values

    def _new_target(self, data: Labelled) -> Numbers:
        return Numbers(data.y.shape[1], self.loss, self.quantile, self.power)

    def _fixed(self) -> dict[str, Any]:
        quantile = np.asarray(self.quantile).tolist()
        return super()._fixed() | {"loss": self.loss, "quantile": quantile, "power": self.power}
