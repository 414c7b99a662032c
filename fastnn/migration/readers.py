"""How the estimators of 0.2.0 read their columns."""

from typing import Any


def reader_state(encoder: dict[str, Any]) -> dict[str, Any]:
    """From the attributes of a fitted `TableEncoder`, the state of a `Reader`."""
    names = encoder["_names"]
    return {
        "kinds": [kind.value for kind in encoder["kinds_"]],
        "names": None if names is None else names.tolist(),
    }
