"""What a fitted classifier or regressor holds, and the attributes that show it."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from fastnn import Linear, Sequential, atomic
from fastnn.export.folding import fold
from fastnn.pickles import PlainState
from fastnn.sklearn import parameters
from fastnn.sklearn.described import TableEstimator
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.parameters import Parameters
from fastnn.sklearn.reading import Reader
from fastnn.sklearn.shipping import files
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
        if self.n_jobs is None:
            return ensemble.mean(X, self.linear)
        with parameters.threads(self):
            return ensemble.mean(X, self.linear)

    def _like(self, X: Any, values: np.ndarray) -> np.ndarray:
        """In float32, if both this table and the one of training are."""
        return values.astype(np.float32) if self._ensemble.single and is_single(X) else values

    def save(self, path: atomic.PathLike) -> None:
        """Writes one safetensors file with all of the estimator, for `fastnn.load`.

        It holds no pickle, and nothing that depends on the version of pandas or scikit-learn.
        """
        files.save(path, self, self.networks_)

    def _onnx(self, input_dtype: Any, version: str) -> bytes:
        """For `interop.to_onnx`."""
        from fastnn.sklearn.shipping import onnx

        return onnx.convert(self._fitted(), self.linear, input_dtype, version)

    def _plain(self) -> PlainState:
        return with_plain_parts(super()._plain(), _PARTS)

    def _set_plain(self, state: PlainState) -> None:
        super()._set_plain(with_live_parts(state, _PARTS))

    @property
    def networks_(self) -> list[Sequential]:
        """The fitted models. Each takes what `preprocessor_` gives."""
        return self._fitted().networks

    @property
    def network_weights_(self) -> np.ndarray:
        """Each network's share in a prediction."""
        weights, count = self._fitted().weights, len(self.networks_)
        return np.full(count, 1 / count) if weights is None else weights.copy()

    @property
    def feature_importances_(self) -> np.ndarray:
        """How far each column of the latest `fit` moves the outputs, as shares that add up to 1."""
        if (importances := self._fitted().importances) is None:
            raise AttributeError(
                "feature_importances_ needs a call of fit, by this version of fastnn"
            )
        return importances.copy()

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
        return sum(isinstance(layer, Linear) for layer in self.networks_[0].layers) + 1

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
        return [weight for weight, _ in _affine_maps(self._fitted())]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Copies of the first network's biases, each `(outputs,)`."""
        return [bias for _, bias in _affine_maps(self._fitted())]


def is_single(X: Any) -> bool:
    """Whether an array, a sparse matrix or a frame has nothing but float32."""
    dtypes = [X.dtype] if hasattr(X, "dtype") else getattr(X, "dtypes", [None])
    return all(str(dtype).lower().endswith("float32") for dtype in set(dtypes))


def _affine_maps(ensemble: Ensemble) -> list[tuple[np.ndarray, np.ndarray]]:
    """The first network's weights and biases, with batch and weight norm folded in."""
    network, dtype = ensemble.networks[0], np.float32 if ensemble.single else np.float64
    layers, state = fold(network.layers, network.state_dict(), network.precision)
    positions = [i for i, layer in enumerate(layers) if isinstance(layer, Linear)]
    return [
        (state[f"{i}.weight"].T.astype(dtype), state[f"{i}.bias"].astype(dtype)) for i in positions
    ]
