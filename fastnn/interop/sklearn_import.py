"""Copies scikit-learn's own multi-layer perceptrons."""

from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from fastnn.formulas.activations import ReLU, Sigmoid, Tanh
from fastnn.layers.linear import Layer, Linear
from fastnn.nn.fixed_layers import Standardize
from fastnn.nn.model import Sequential
from fastnn.plan.backend import Precision

_HIDDEN: dict[str, list[Layer]] = {
    "identity": [],
    "logistic": [Sigmoid()],
    "relu": [ReLU()],
    "tanh": [Tanh()],
}


def convert(
    estimator: Any, seed: int | None, device: str, precision: Precision | None
) -> Sequential:
    first: list[Layer] = []
    if isinstance(estimator, Pipeline):
        first, estimator = _scaling(estimator.steps[:-1]), estimator[-1]
    if not isinstance(estimator, MLPClassifier | MLPRegressor):
        hint = "; its models are in `networks_`" if hasattr(estimator, "networks_") else ""
        raise TypeError(
            "estimator must be an MLPClassifier or MLPRegressor of sklearn.neural_network, got "
            f"{type(estimator).__module__}.{type(estimator).__name__}{hint}"
        )
    check_is_fitted(estimator, "coefs_")
    if isinstance(estimator, MLPRegressor) and estimator.out_activation_ != "identity":
        raise ValueError(
            f"loss={estimator.loss!r} ends the network with {estimator.out_activation_}, "
            "for which fastnn has no layer"
        )
    if estimator.activation not in _HIDDEN:
        raise ValueError(f"fastnn has no layer for activation={estimator.activation!r}")
    layers = list(first)
    state: dict[str, np.ndarray] = {}
    for weight, bias in zip(estimator.coefs_, estimator.intercepts_):
        layers += _HIDDEN[estimator.activation] if state else []
        state |= {f"{len(layers)}.weight": weight.T, f"{len(layers)}.bias": bias}
        layers.append(Linear(*weight.shape))
    precision = precision or ("float32" if estimator.coefs_[0].dtype == np.float32 else "float64")
    model = Sequential(*layers, seed=seed, device=device, precision=precision)
    model.load_state_dict(state)
    return model


def _scaling(steps: list[tuple[str, Any]]) -> list[Layer]:
    """The layers for what a pipeline does before its network."""
    layers: list[Layer] = []
    for name, step in steps:
        if step in (None, "passthrough"):
            continue
        if layers or type(step) is not StandardScaler:
            raise ValueError(
                f"cannot carry over the step {name!r}, a {type(step).__name__}: "
                "a pipeline may have one StandardScaler before its network"
            )
        check_is_fitted(step)
        ones = np.ones(step.n_features_in_)
        mean = step.mean_ if step.with_mean else 0 * ones
        layers.append(Standardize(mean, step.scale_ if step.with_std else ones))
    return layers
