"""What a fitted classifier or regressor holds, and the attributes that show it."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from fastnn import Linear, Sequential
from fastnn.export.folding import fold
from fastnn.pickles import PlainState
from fastnn.sklearn.described import TableEstimator
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.parameters import Parameters
from fastnn.sklearn.reading import Reader
from fastnn.sklearn.stored import with_live_parts, with_plain_parts

_PARTS = {"_ensemble": Ensemble}


class FittedMLP(Parameters, TableEstimator):
    _ensemble: Ensemble
    loss_curve_: list[float]
    validation_scores_: list[float] | None

    def _fitted(self) -> Ensemble:
        try:
            return self._ensemble
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            ) from None

    @property
    def _target(self) -> Any:
        return self._fitted().target

    def _fitted_reader(self) -> Reader:
        return self.preprocessor_._fitted_reader()

    def _mean(self, X: Any) -> np.ndarray:
        ensemble = self._fitted()
        # SHAP clears the names to say that its arrays hold the fitted columns in their order.
        if vars(self).get("feature_names_in_", ()) is None and isinstance(X, np.ndarray):
            X = pd.DataFrame(X, columns=self._fitted_reader().names)
        return ensemble.mean(X, self.linear)

    def _plain(self) -> PlainState:
        return with_plain_parts(super()._plain(), _PARTS)

    def _set_plain(self, state: PlainState) -> None:
        super()._set_plain(with_live_parts(state, _PARTS))

    @property
    def networks_(self) -> list[Sequential]:
        """The fitted models. Each takes what `preprocessor_` gives."""
        return self._fitted().networks

    @property
    def preprocessor_(self) -> TableEncoder:
        """The fitted transformer from a table to the networks' inputs."""
        return self._fitted().encoder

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


def _affine_maps(network: Sequential) -> list[tuple[np.ndarray, np.ndarray]]:
    """The weight and bias of each `Linear`, with batch and weight norm folded in."""
    layers, state = fold(network.layers, network.state_dict(), network.precision)
    positions = [i for i, layer in enumerate(layers) if isinstance(layer, Linear)]
    return [(state[f"{i}.weight"].T, state[f"{i}.bias"]) for i in positions]
