"""Opens what earlier releases stored. It works on plain data, and imports nothing of fastnn's.

A pickle from 0.2.0 names classes by their private paths, and holds their attributes. `paths` makes
those paths importable, and `plain_state` turns the attributes into today's state.
"""

from collections.abc import Callable
from typing import Any

from fastnn.migration import estimators, models

_CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = models.CONVERTERS | estimators.CONVERTERS


def plain_state(owner: object, saved: Any) -> dict[str, Any]:
    """The state for `owner`, from what 0.2.0 pickled for an object of its class."""
    names = (cls.__name__ for cls in type(owner).__mro__ if cls.__module__.startswith("fastnn."))
    return next((_CONVERTERS[name] for name in names if name in _CONVERTERS), dict)(saved)
