"""Estimators from 0.2.0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.migration import readers

_READING = "kinds_", "_names", "_plain", "n_features_out_"
_COLUMNS = "n_features_in_", "feature_names_in_"
_ROWS = 128  # that the shares of a column's levels are taken to rest on
_ARCHITECTURE = "hidden_layer_sizes", "activation", "norm", "dropout", "precision"


def _encoder(saved: dict[str, Any]) -> dict[str, Any]:
    if "numbers_" not in saved:
        return dict(saved)
    categories = saved["categories_"]
    if categories is not None:
        columns = [
            vars(column) | {"rows": _ROWS, "_waiting": {}}
            for column in vars(categories)["_columns"]
        ]
        categories = vars(categories) | {"_columns": columns}
    return {name: value for name, value in saved.items() if name not in _READING} | {
        "_reader": readers.reader_state(saved),
        "_order": None,
        "numbers_": _numbers(vars(saved["numbers_"])),
        "categories_": categories,
    }


def _numbers(old: dict[str, Any]) -> dict[str, Any]:
    """It kept no ranges, and so its predictions go on levelling off beyond them."""
    coding = list(old["_coding"])
    columns = len(coding[0])
    new = {"columns": columns, "_sources": np.arange(columns), "_reservoir": None, "ranges": None}
    return old | new | {"_coding": coding}


def _target(old: dict[str, Any]) -> dict[str, Any]:
    if "classes" in old:
        return dict(old)
    center = np.zeros(old["columns"]) + old["center"]
    return old | {"center": center, "_reservoir": None, "_suspects": [[] for _ in center]}


def _estimator(saved: dict[str, Any]) -> dict[str, Any]:
    if "_ensemble" not in saved:
        return dict(saved)
    old = vars(saved["_ensemble"])
    ensemble = {name: old[name] for name in ("encoder", "seed", "networks")} | {
        "target": _target(vars(old["target"])),
        "blend": None,
        "noise": 1.0,
        "carried_at": 0,
        "architecture": dict(zip(_ARCHITECTURE, old["architecture"])),
    }
    columns = {name: value for name, value in vars(old["encoder"]).items() if name in _COLUMNS}
    kept = {name: value for name, value in saved.items() if name != "_early"}
    return kept | columns | {"_ensemble": ensemble}


CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "TableEncoder": _encoder,
    "MLPClassifier": _estimator,
    "MLPRegressor": _estimator,
}
