"""Checks of scalar arguments, with errors that give the rule and the value received."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

import numpy as np


def integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """`value` as an int from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return int(value)


def integer_fields(description: object, **minimums: int) -> None:
    """Checks these fields of a frozen dataclass, and makes each a plain int for a kernel."""
    for name, minimum in minimums.items():
        value = integer(name, getattr(description, name), minimum, 2**61)
        object.__setattr__(description, name, value)


def flag(name: str, value: object) -> bool:
    """`value` as a bool. Any text is true to Python, "False" too, and so is refused."""
    if not (value is None or isinstance(value, Integral | np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def flag_fields(description: Any) -> None:
    """Checks the fields of a frozen dataclass that are bools, and makes each a plain one."""
    for name in (field.name for field in fields(description) if field.type is bool):
        object.__setattr__(description, name, flag(name, getattr(description, name)))


def number(name: str, value: object, interval: str = "(-inf, inf)") -> float:
    """`value` as a finite float within `interval`, which is written like "[0, 1)"."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    x, (low, high) = float(value), _ends(interval)
    on_edge = (x == low and interval[0] == "[") or (x == high and interval[-1] == "]")
    if not (math.isfinite(x) and (low < x < high or on_edge)):
        raise ValueError(f"{name} must be a finite number in {interval}, got {value}")
    return x


def numbers(name: str, values: Any, interval: str = "(-inf, inf)") -> tuple[float, ...]:
    """One number or a list of them, as a tuple, which keeps a description hashable."""
    array = np.atleast_1d(values)
    if array.ndim > 1 or not array.size or isinstance(values, str | Mapping):
        raise TypeError(f"{name} must be one number, or one for each output; got {values!r}")
    return tuple(number(name, each, interval) for each in array.tolist())


@functools.lru_cache
def _ends(interval: str) -> tuple[float, ...]:
    return tuple(map(float, interval[1:-1].split(",")))


def choice(name: str, value: object, options: Collection[str]) -> str:
    """`value`, which must be one of the strings in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value
