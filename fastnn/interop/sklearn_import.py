"""Copies scikit-learn's own multi-layer perceptrons."""

from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils.validation import check_is_fitted

from fastnn.formulas.activations import ReLU, Sigmoid, Tanh
from fastnn.nn.model import Sequential
from fastnn.plan.backend import Precision
from fastnn.plan.layers import Layer, Linear

_HIDDEN: dict[str, list[Layer]] = {
    "identity": [],
    "logistic": [Sigmoid()],
    "relu": [ReLU()],
    "tanh": [Tanh()],
}


def convert(
    estimator: Any, seed: int | None, device: str, precision: Precision | None
) -> Sequential:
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
    layers: list[Layer] = []
    state: dict[str, np.ndarray] = {}
    for weight, bias in zip(estimator.coefs_, estimator.intercepts_):
        layers += _HIDDEN[estimator.activation] if layers else []
        state |= {f"{len(layers)}.weight": weight.T, f"{len(layers)}.bias": bias}
        layers.append(Linear(*weight.shape))
    precision = precision or ("float32" if estimator.coefs_[0].dtype == np.float32 else "float64")
    model = Sequential(*layers, seed=seed, device=device, precision=precision)
    model.load_state_dict(state)
    return model
