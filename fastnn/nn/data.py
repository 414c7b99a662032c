"""Checks the user's data against a model and a loss, and puts it where programs can read it."""

from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.formulas.losses import LOSSES, CrossEntropy, LossFunction
from fastnn.nn.state import State
from fastnn.plan.backend import DTYPES, Array, Feed
from fastnn.plan.lowering import Objective

_ANY = (-np.inf, np.inf)
_DOUBLE = DTYPES["float64"]


class Dataset(NamedTuple):
    feed: Feed
    objective: Objective


def matrix(name: str, data: Any, width: int) -> Array:
    """`data` as `(rows, width)`. A vector is one column."""
    array = devices.as_array(name, data)
    if array.ndim == 2 and array.shape[1] == width:
        return array
    if array.ndim == 1 and width == 1:
        return array.reshape((array.size, 1))
    fits = array.shape == (width,) or (array.ndim > 2 and np.prod(array.shape[1:]) == width)
    hint = f"; use .reshape(-1, {width})" if fits else ""
    raise ValueError(f"{name} must have shape (rows, {width}), got {array.shape}{hint}")


def staged(state: State, array: Array) -> Array:
    """`array` as the state's programs can read it."""
    if devices.backend_of(array) is state.backend:
        return array
    return state.backend.stage(devices.to_host(array))


def check_values(
    name: str,
    array: Array,
    dtype: np.dtype,
    bounds: tuple[float, float] = _ANY,
    whole: bool = False,
) -> None:
    """Raises unless each value of a matrix is within `bounds`, and finite once it is a `dtype`."""
    if array.dtype.kind != "f" and bounds == _ANY:
        return
    largest = float(np.finfo(dtype).max)
    low, high = max(bounds[0], -largest), min(bounds[1], largest)
    position = devices.backend_of(array).find_invalid(array, low, high, whole)
    if position < 0:
        return
    row, column = divmod(position, array.shape[1])
    value = devices.to_host(array)[row, column]
    if whole:
        rule = f"class numbers from 0 to {high:.0f}"
    elif not np.isfinite(value):
        rule = "finite numbers"
    elif bounds[0] <= value <= bounds[1]:
        rule = f"numbers within the range of {dtype}"
    else:
        rule = f"numbers in [{bounds[0]:g}, {bounds[1]:g}]"
    raise ValueError(f"{name} must hold {rule}, got {value} at row {row}, column {column}")


def check_inputs(name: str, x: Array, state: State) -> None:
    check_values(name, x, _DOUBLE if state.network.first else state.dtype)


def loss_function(loss: object) -> LossFunction:
    if isinstance(loss, LossFunction):
        return loss
    if not isinstance(loss, str):
        raise TypeError(f"loss must be a name or a loss such as fastnn.Huber(), got {loss!r}")
    return LOSSES[arguments.choice("loss", loss, LOSSES)]()


def dataset(
    state: State, loss: LossFunction, x: Any, y: Any, sample_weight: Any = None, role: str = ""
) -> Dataset:
    """The checked data. `role` comes before the arrays' names in errors."""
    outputs = state.network.outputs
    constants = loss.constants(outputs)
    x, y = matrix(f"{role}X", x, state.network.inputs), devices.as_array(f"{role}y", y)
    labels = isinstance(loss, CrossEntropy) and y.shape[1:] in [(), (1,)]
    if isinstance(loss, CrossEntropy) and outputs == 1:
        raise ValueError(
            "cross_entropy needs an output for each class; with one, use binary_cross_entropy"
        )
    y = matrix(f"{role}y", y, 1 if labels else outputs)
    rows = x.shape[0]
    if y.shape[0] != rows or not rows:
        raise ValueError(
            f"{role}X and y need the same number of rows, at least 1; got {rows} and {y.shape[0]}"
        )
    if state.network.last and loss.target_range != _ANY:
        raise ValueError(f"Unstandardize is for targets of any size, which {loss} does not take")
    x, y = staged(state, x), staged(state, y)
    check_inputs(f"{role}X", x, state)
    bounds = (0, outputs - 1) if labels else loss.target_range
    check_values(f"{role}y", y, _DOUBLE if state.network.last else state.dtype, bounds, labels)

    by_class = isinstance(loss, CrossEntropy) and loss.class_weight is not None
    if sample_weight is None and not by_class:
        return Dataset(Feed(rows, x, y), Objective(loss, labels, False))
    weight = np.ones(rows, state.dtype)
    if sample_weight is not None:
        _fill_weights(weight, f"{role}sample_weight", sample_weight)
    index = _normalize(weight, devices.to_host(y) if by_class else None, constants)
    kept = None if index is None else staged(state, index)
    feed = Feed(rows if index is None else len(index), x, y, staged(state, weight[:, None]), kept)
    return Dataset(feed, Objective(loss, labels, True))


def _fill_weights(weight: np.ndarray, name: str, data: Any) -> None:
    """Writes the user's weights, scaled to at most 1 so that any finite ones fit the dtype."""
    given = devices.to_host(matrix(name, data, 1))
    if len(given) != len(weight):
        raise ValueError(
            f"{name} must have one value for each of {len(weight)} rows, got {len(given)}"
        )
    check_values(name, given, _DOUBLE, (0, np.inf))
    np.divide(given[:, 0], float(given.max()) or 1.0, out=weight, dtype=np.float64)


def _normalize(weight: np.ndarray, y: np.ndarray | None, classes: np.ndarray) -> np.ndarray | None:
    """Scales `weight` so that, times the weight of each row's class, it has a mean of 1.

    Returns the rows that count, or None if all do. The loss itself applies the class weights.
    """
    effective = weight
    if y is not None:
        effective = weight.copy()
        for start in range(0, len(y), 4096):  # in pieces, to bound the float64 temporaries
            piece = y[start : start + 4096]
            labels = piece.shape[1] == 1
            effective[start : start + 4096] *= (
                classes[piece[:, 0].astype(int)] if labels else piece @ classes
            )
    count = np.count_nonzero(effective)
    if not count:
        raise ValueError("every row has a weight of 0")
    index = None if count == len(weight) else np.flatnonzero(effective)
    weight *= count / effective.sum(dtype=np.float64)
    return index
