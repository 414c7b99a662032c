"""Finds the fitted columns among those of a table. The messages are those of scikit-learn."""

import collections
import warnings
from collections.abc import Iterable
from typing import Any

_LISTED = 5  # names in an error


def are_text(names: list[Any] | None) -> bool:
    return names is not None and all(isinstance(name, str) for name in names)


def positions(
    wanted: list[Any] | None, width: int, given: list[Any] | None, given_width: int
) -> list[int] | None:
    """Where each of the `wanted` names is among the `given` ones; None if all are in place.

    Columns go by their place only if one of the tables has no names of its own.
    """
    if wanted is not None and given is not None:
        if wanted == given:
            return None
        if (found := _found(wanted, given)) is not None:
            return found
        counted = list(range(width)) == wanted, list(range(given_width)) == given
        if not ((counted[0] and are_text(given)) or (counted[1] and are_text(wanted))):
            raise ValueError(_mismatch(wanted, given))
    if given_width != width:
        raise ValueError(
            f"X has {given_width} features, but TableEncoder is expecting {width} features as input"
        )
    if are_text(wanted):
        message = "X does not have valid feature names, but the model was fitted with feature names"
        warnings.warn(message, stacklevel=2)
    elif are_text(given):
        message = "X has feature names, but the model was fitted without feature names"
        warnings.warn(message, stacklevel=2)
    return None


def _found(wanted: list[Any], given: list[Any]) -> list[int] | None:
    """A name that is not text is found as text too, since that is what a file makes of it."""
    places = {name: place for place, name in enumerate(given)}
    if not all(name in places for name in wanted):
        wanted, given = list(map(str, wanted)), list(map(str, given))
        places = {name: place for place, name in enumerate(given)}
        if not all(name in places for name in wanted):
            return None
    if len(places) < len(given) or len(set(wanted)) < len(wanted):
        counts = collections.Counter(given) | collections.Counter(wanted)
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise ValueError(
                f"column {repeated[0]!r} cannot be found, since several columns have that name; "
                "rename them, or give exactly the columns that fit had"
            )
    return [places[name] for name in wanted]


def _mismatch(wanted: list[Any], given: list[Any]) -> str:
    fitted, now = set(map(str, wanted)), set(map(str, given))
    return (
        "The feature names should match those that were passed during fit.\n"
        + _listed("Feature names unseen at fit time", now - fitted)
        + _listed("Feature names seen at fit time, yet now missing", fitted - now)
    )


def _listed(title: str, names: Iterable[str]) -> str:
    shown = sorted(names)
    if len(shown) > _LISTED:
        shown[_LISTED:] = ["..."]
    return f"{title}:\n" + "".join(f"- {name}\n" for name in shown) if shown else ""


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The same, with an underscore added to each until no other has it."""
    used, result = set(taken), []
    for name in names:
        while name in used:
            name += "_"
        used.add(name)
        result.append(name)
    return result
