"""Estimators from 0.2.0."""

from collections.abc import Callable
from typing import Any

CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {}
