"""Estimators from 0.2.0."""

from collections.abc import Callable
from typing import Any

from fastnn.migration import readers

_READING = "kinds_", "_names", "_plain", "n_features_in_", "feature_names_in_"
_ARCHITECTURE = "hidden_layer_sizes", "activation", "norm", "dropout", "precision"


def _encoder(saved: dict[str, Any]) -> dict[str, Any]:
    if "numbers_" not in saved:
        return dict(saved)
    numbers, categories = vars(saved["numbers_"]), saved["categories_"]
    if categories is not None:
        columns = [dict(vars(column)) for column in vars(categories)["_columns"]]
        categories = vars(categories) | {"_columns": columns}
    return {name: value for name, value in saved.items() if name not in _READING} | {
        "_reader": readers.reader_state(saved),
        "numbers_": numbers | {"_coding": list(numbers["_coding"])},
        "categories_": categories,
    }


def _estimator(saved: dict[str, Any]) -> dict[str, Any]:
    if "_ensemble" not in saved:
        return dict(saved)
    old = vars(saved["_ensemble"])
    ensemble = {name: old[name] for name in ("encoder", "seed", "networks")} | {
        "target": dict(vars(old["target"])),
        "architecture": dict(zip(_ARCHITECTURE, old["architecture"])),
    }
    return saved | {"_ensemble": ensemble, "_early": None}


CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "TableEncoder": _encoder,
    "MLPClassifier": _estimator,
    "MLPRegressor": _estimator,
}
