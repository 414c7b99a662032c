"""What the classifier and the regressor share: fitting, and the fitted attributes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_array, check_random_state

from fastnn import Linear, Sequential
from fastnn.nn.folding import fold
from fastnn.plan.backend import DTYPES
from fastnn.sklearn import parameters, training
from fastnn.sklearn.columns import Table, as_table
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.parameters import Architecture, Parameters
from fastnn.sklearn.targets import Target, as_columns
from fastnn.sklearn.training import Curves, Examples, Features


class Labelled(NamedTuple):
    """A table with its checked targets and weights."""

    X: Table
    y: np.ndarray
    weight: np.ndarray | None

    @classmethod
    def checked(cls, X: Any, y: Any, weight: Any, suffix: str = "") -> "Labelled":
        X, y = as_table(X), as_columns(y)
        rows = X.shape[0]
        if rows != len(y):
            raise ValueError(
                f"X{suffix} and y{suffix} have inconsistent numbers of samples: {rows} and {len(y)}"
            )
        if weight is None:
            return cls(X, y, None)
        name = f"sample_weight{suffix}"
        weight = np.full(rows, weight) if np.isscalar(weight) else weight
        weight = check_array(
            weight, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name=name
        )
        if weight.shape != (rows,):
            raise ValueError(f"{name} must have shape ({rows},), got {weight.shape}")
        return cls(X, y, weight / (weight.max() or 1))

    def counted(self) -> tuple[np.ndarray | None, np.ndarray, np.ndarray | None]:
        """The rows of a weight above 0, or None if that is all; and their targets and weights."""
        if self.weight is None or self.weight.all():
            return None, self.y, self.weight
        rows = np.flatnonzero(self.weight)
        if not len(rows):
            raise ValueError("the weights must have at least one non-zero number, got all zero")
        return rows, self.y[rows], self.weight[rows]


class BaseMLP(Parameters, BaseEstimator):
    _ensemble: Ensemble
    _started_with: dict[str, Any]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Trains on a frame, an array or a sparse matrix `X`, and `y` of one or more columns.

        With `X_val` and `y_val`, those rows choose each network's best epoch, and all of `X` is
        trained on. Rows of weight 0 are left out of everything.
        """
        validation = None
        if X_val is not None and y_val is not None:
            validation = Labelled.checked(X_val, y_val, sample_weight_val, "_val")
        elif any(part is not None for part in (X_val, y_val, sample_weight_val)):
            raise ValueError("a validation set needs both X_val and y_val")
        return self._fit(Labelled.checked(X, y, sample_weight), validation)

    def _new_target(self, data: Labelled) -> Target:
        raise NotImplementedError

    def _weighted(self, target: Any, sets: list[Labelled]) -> list[Labelled]:
        """The training set and any validation set, with their final weights."""
        return sets

    def _strata(self, encoded: np.ndarray) -> np.ndarray:
        """A whole number for each row. Rows that share one are held out in proportion."""
        return np.zeros(len(encoded), int)

    def _fit(
        self,
        data: Labelled,
        validation: Labelled | None = None,
        partial: bool = False,
        target: Target | None = None,
    ) -> Self:
        parameters.check(self)
        architecture, validated = Architecture.of(self), self.early_stopping and not partial
        resumes = hasattr(self, "_ensemble") and (partial or self.warm_start)
        if resumes:
            ensemble = self._resumed()
        else:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            encoder = TableEncoder(parameters.bins(self, validated))
            ensemble = Ensemble(encoder, target or self._new_target(data), architecture, seed)
        sets = self._weighted(ensemble.target, [data, validation] if validation else [data])
        examples = self._examples(ensemble, sets[0], learn=not resumes)
        own = self._examples(ensemble, sets[1], learn=False) if validation else None
        if not resumes:
            bias = ensemble.target.bias(examples.y, examples.weight)
            for _ in range(parameters.network_count(self, validated)):
                ensemble.add_network(bias, self.device)
        seen = self.t_ if resumes else 0
        curves, rows = self._train(ensemble, examples, own, partial, seen)
        self._ensemble, self._started_with = ensemble, self._fixed()
        self._record(curves, resumes)
        self.t_: int = seen + self.n_iter_ * rows
        return self

    def _fixed(self) -> dict[str, Any]:
        """The parameters that cannot change while training goes on."""
        return Architecture.of(self)._asdict() | {
            "n_bins": self.n_bins,
            "n_networks": self.n_networks,
        }

    def _resumed(self) -> Ensemble:
        for name, new in self._fixed().items():
            if new != (old := self._started_with[name]):
                raise ValueError(
                    f"training cannot go on with {name} changed from {old!r} to {new!r}; "
                    "call fit with warm_start=False to start afresh"
                )
        return self._ensemble

    def _examples(self, ensemble: Ensemble, data: Labelled, learn: bool) -> Examples:
        encoder, (rows, y, weight) = ensemble.encoder, data.counted()
        encoded = ensemble.target.encode(y)
        if learn:
            packed = encoder.fit_pack(data.X, ensemble.target.guides(encoded), rows)
        else:
            packed = encoder.pack(data.X)
            packed = packed if rows is None else packed.take(rows)
        features = Features(encoder, packed, DTYPES[self.precision])
        return Examples(features.compact(), encoded, weight)

    def _train(
        self, ensemble: Ensemble, examples: Examples, own: Examples | None, partial: bool, seen: int
    ) -> tuple[list[Curves], int]:
        """Trains each network. Returns their curves, and how many rows an epoch had."""
        fraction = self.validation_fraction if self.early_stopping and not (partial or own) else 0
        strata, count = self._strata(examples.y), len(ensemble.networks)
        masks, curves = training.held_out(strata, fraction, ensemble.seed, count), []
        for network, mask in zip(ensemble.networks, masks):
            kept, validation = examples.where(~mask), examples.where(mask) if mask.any() else own
            recipe = parameters.recipe(self, len(kept.y), bool(validation), partial, seen)
            network.to(self.device)
            if not partial:
                network.reset_optimizer()
            curves.append(training.train(network, ensemble.target, kept, validation, recipe, self))
        return curves, len(kept.y)

    def _record(self, curves: list[Curves], resumes: bool) -> None:
        if not resumes:
            self.loss_curve_: list[float] = []
            self.validation_scores_: list[float] | None = None
        losses, scores = map(_mean_curve, zip(*curves))
        self.loss_curve_ += losses
        if scores:
            self.validation_scores_ = (self.validation_scores_ or []) + scores
        self.n_iter_, self.loss_ = len(losses), losses[-1]

    def _fitted(self) -> Ensemble:
        try:
            return self._ensemble
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            ) from None

    @property
    def networks_(self) -> list[Sequential]:
        """The fitted models. Each takes what `preprocessor_` gives."""
        return self._fitted().networks

    @property
    def preprocessor_(self) -> TableEncoder:
        """The fitted transformer from a table to the networks' inputs."""
        return self._fitted().encoder

    @property
    def n_features_in_(self) -> int:
        return self.preprocessor_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.preprocessor_.feature_names_in_

    @property
    def n_outputs_(self) -> int:
        return self._fitted().target.outputs

    @property
    def n_layers_(self) -> int:
        return len(self._fitted().architecture.hidden_layer_sizes) + 2

    @property
    def out_activation_(self) -> str:
        return self._fitted().target.activation

    @property
    def best_loss_(self) -> float | None:
        return None if self.validation_scores_ else min(self.loss_curve_)

    @property
    def best_validation_score_(self) -> float | None:
        return max(self.validation_scores_) if self.validation_scores_ else None

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Copies of the first network's weights, each `(inputs, outputs)`."""
        return [weight for weight, _ in _affine_maps(self.networks_[0])]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Copies of the first network's biases."""
        return [bias for _, bias in _affine_maps(self.networks_[0])]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


def _mean_curve(curves: Sequence[list[float]]) -> list[float]:
    """A curve that ends before the others stays at its last value."""
    length = max(map(len, curves))
    return np.mean([curve + curve[-1:] * (length - len(curve)) for curve in curves], 0).tolist()


def _affine_maps(network: Sequential) -> list[tuple[np.ndarray, np.ndarray]]:
    """The weight and bias of each `Linear`, with batch and weight norm folded in."""
    layers, state = fold(network.layers, network.state_dict(), network.precision)
    positions = [i for i, layer in enumerate(layers) if isinstance(layer, Linear)]
    return [(state[f"{i}.weight"].T, state[f"{i}.bias"]) for i in positions]
