"""How the estimators of 0.2.0 read their columns.

They go on reading labels and numerals exactly as they did: a more forgiving reading would change
what they predict.
"""

from typing import Any

_FORMATS: dict[str, dict[str, Any]] = {
    "numbers": {"numbers": {}},
    "dates": {"dates": {}},
    "durations": {"durations": {}},
    "times of day": {"durations": {"of_day": True}},
    "categories": {},
    "text that spells numbers": {"numbers": {"exact": True}},
}
_LABELLED = "categories", "text that spells numbers"
_SPECIAL_CODES = 2  # for missing and for unseen


def reader_state(encoder: dict[str, Any]) -> dict[str, Any]:
    """From the attributes of a fitted `TableEncoder`, the state of a `Reader`."""
    names, categories = encoder["_names"], encoder["categories_"]
    labelled = iter([] if categories is None else vars(categories)["_columns"])
    readings = [
        _FORMATS[kind.value] | (_levels(vars(next(labelled))) if kind.value in _LABELLED else {})
        for kind in encoder["kinds_"]
    ]
    return {
        "names": None if names is None else names.tolist(),
        "readings": readings,
        "rows": 0,
        "missing": [0] * len(readings),
    }


def _levels(column: dict[str, Any]) -> dict[str, Any]:
    """A crowded column forgot its rare levels, and so how many it had."""
    count = None if column["crowded"] else column["size"] - _SPECIAL_CODES
    return {"levels": {"names": list(column["_codes"]), "count": count, "exact": True}}
