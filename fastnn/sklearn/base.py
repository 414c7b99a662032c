"""What the classifier and the regressor share: fitting, and the fitted attributes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from fastnn import Linear, Sequential
from fastnn.export.folding import fold
from fastnn.plan.backend import DTYPES
from fastnn.sklearn import parameters, training
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.labelled import Labelled
from fastnn.sklearn.parameters import Architecture, Parameters
from fastnn.sklearn.targets import Target
from fastnn.sklearn.training import Curves, Examples, Features

_SETTLING_ROWS = 128  # a power of two; fewer rows tell too little of each column


class BaseMLP(Parameters, BaseEstimator):
    _ensemble: Ensemble
    _started_with: dict[str, Any]
    _early: Labelled | None  # all rows so far, while `partial_fit` has had only a few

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
        """Trains on `X` of `(rows, columns)`: a frame, an array or a sparse matrix.

        `y` is `(rows,)` or `(rows, targets)`, and `sample_weight` is `(rows,)`.

        With `X_val` and `y_val`, those rows choose each network's best epoch, and all of `X` is
        trained on. Rows of weight 0 are left out of everything.
        """
        validation = None
        if X_val is not None and y_val is not None:
            validation = Labelled.checked(X_val, y_val, sample_weight_val, "_val")
        elif any(part is not None for part in (X_val, y_val, sample_weight_val)):
            raise ValueError("a validation set needs both X_val and y_val")
        return self._fit(Labelled.checked(X, y, sample_weight), validation)

    def _partial_fit(self, data: Labelled, target: Target | None = None) -> Self:
        """While rows are few, it starts afresh on them all whenever they pass a power of two."""
        first = not hasattr(self, "_ensemble")
        early = None if first else self._early
        if early and type(early.X) is type(data.X):
            self._resumed().encoder.pack(data.X)  # which checks its columns
            so_far = Labelled.joined([early, data])
        else:
            so_far, early = data, None
        if early and len(so_far.y).bit_length() > len(early.y).bit_length():
            curve = self.loss_curve_
            self._fit(so_far, partial=True, target=target, afresh=True)
            self.loss_curve_[:0] = curve
        else:
            self._fit(data, partial=True, target=target)
        if (first or early) and len(so_far.y) < _SETTLING_ROWS:
            self._early = Labelled.joined([so_far])
        return self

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
        afresh: bool = False,
    ) -> Self:
        parameters.check(self)
        architecture, validated = Architecture.of(self), self.early_stopping and not partial
        resumes = hasattr(self, "_ensemble") and (partial or self.warm_start) and not afresh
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
        self._ensemble, self._started_with, self._early = ensemble, self._fixed(), None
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
        """The number of columns that `fit` had."""
        return self.preprocessor_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The `(columns,)` names of the frame that `fit` had, if all were text."""
        return self.preprocessor_.feature_names_in_

    @property
    def n_outputs_(self) -> int:
        """The width of each network's last layer."""
        return self._fitted().target.outputs

    @property
    def n_layers_(self) -> int:
        """The hidden layers, the input and the output."""
        return len(self._fitted().architecture.hidden_layer_sizes) + 2

    @property
    def out_activation_(self) -> str:
        """What follows a network: "identity", "exp", "logistic" or "softmax"."""
        return self._fitted().target.activation

    @property
    def best_loss_(self) -> float | None:
        """The least of `loss_curve_`, or None if there was validation."""
        return None if self.validation_scores_ else min(self.loss_curve_)

    @property
    def best_validation_score_(self) -> float | None:
        """The greatest of `validation_scores_`, or None if there was no validation."""
        return max(self.validation_scores_) if self.validation_scores_ else None

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Copies of the first network's weights, each `(inputs, outputs)`."""
        return [weight for weight, _ in _affine_maps(self.networks_[0])]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Copies of the first network's biases, each `(outputs,)`."""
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
