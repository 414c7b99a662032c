"""Checks the user's data against a model and a loss, and puts it where programs can read it."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.formulas.losses import LOSSES, CrossEntropy, LossFunction
from fastnn.formulas.rows import WholeRowLoss
from fastnn.nn.data import streams
from fastnn.nn.data.group import ALONE, Group
from fastnn.nn.state import State
from fastnn.plan.backend import DTYPES, Array, Feed
from fastnn.plan.lowering import Objective
from fastnn.plan.network import Table

_ANY = (-np.inf, np.inf)
_DOUBLE = DTYPES["float64"]


class Dataset(NamedTuple):
    """This rank's data. `counts` has each rank's number of rows that count."""

    feed: Feed
    objective: Objective
    counts: list[int]
    group: Group
    factor: float = 1.0  # on its mean loss, as a term of a sum

    @property
    def all_rows(self) -> int:
        return sum(self.counts)


def matrix(name: str, data: Any, width: int, streamed: bool = False) -> Array:
    """`data` as `(rows, width)`. A vector is one column. If `streamed`, it may be a `Sliced`."""
    return _shaped(name, (streams if streamed else devices).as_array(name, data), width)


def _shaped(name: str, array: Array, width: int) -> Array:
    if array.ndim == 2 and array.shape[1] == width:
        return array
    if array.ndim == 1 and (width == 1 or not array.size):
        return array.reshape((array.size, width))
    fits = array.shape == (width,) or (array.ndim > 2 and np.prod(array.shape[1:]) == width)
    hint = f"; use .reshape(-1, {width})" if fits else ""
    raise ValueError(f"{name} must have shape (rows, {width}), got {array.shape}{hint}")


def staged(state: State, array: Array) -> Array:
    """`array` as the state's programs can read it."""
    if devices.backend_of(array) is state.backend:
        return array
    return state.backend.stage(devices.to_host(array))


@functools.lru_cache
def _limits(dtype: np.dtype, bounds: tuple[float, float]) -> tuple[float, float]:
    largest = float(np.finfo(dtype).max)
    return max(bounds[0], -largest), min(bounds[1], largest)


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
    low, high = _limits(dtype, bounds)
    for start, piece in streams.pieces(array):
        position = devices.backend_of(piece).find_invalid(piece, low, high, whole)
        if position >= 0:
            row, column = divmod(position, array.shape[1])
            value, row = devices.to_host(piece)[row, column], start + row
            break
    else:
        return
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
    if table := state.network.table:
        _check_lookups(name, x, table)


def _check_lookups(name: str, x: Array, table: Table) -> None:
    codes = [(slice(g.column, g.column + 1), g.size - 1) for g in table.groups if g.size]
    for start, piece in streams.pieces(x):
        for columns, high in [(slice(0, None), 1)] if table.axes else codes:
            values = piece[:, columns]
            position = devices.backend_of(piece).find_invalid(values, 0, high, not table.axes)
            if position >= 0:
                row, column = divmod(position, values.shape[1])
                rule = f"codes from 0 to {high} for Embedding"
                raise ValueError(
                    f"{name} must hold {'numbers in [0, 1] for HashGrid' if table.axes else rule}, "
                    f"got {devices.to_host(values)[row, column]} at row {start + row}, "
                    f"column {columns.start + column}"
                )


def loss_function(loss: object) -> LossFunction:
    if isinstance(loss, str):
        return _named_loss(loss)
    if not isinstance(loss, LossFunction):
        hint = "; for a function, write fastnn.LeastSquares(function)" * inspect.isfunction(loss)
        raise TypeError(f"loss must be a name or a loss such as fastnn.Huber(), got {loss!r}{hint}")
    return loss


@functools.cache
def _named_loss(name: str) -> LossFunction:
    return LOSSES[arguments.choice("loss", name, LOSSES)]()


@functools.lru_cache
def _constants(loss: LossFunction, outputs: int) -> np.ndarray:
    return loss.constants(outputs)


def dataset(
    state: State,
    loss: LossFunction,
    x: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    role: str = "",
    group: Group = ALONE,
    streamed: bool = False,
) -> Dataset:
    """The checked data, of which a rank may have none. `role` comes before its names in errors."""
    with group.together():
        x, y, labels = _checked(state, loss, x, y, role, streamed)
        classes, scored = _constants(loss, state.network.scored), _resolved(state, loss, y)
        by_class = isinstance(loss, CrossEntropy) and loss.class_weight is not None
        rows, weight, index, mass = x.shape[0], None, None, (1.0, 0.0)
        if sample_weight is not None or by_class:
            weight, scale = _weights(f"{role}sample_weight", sample_weight, rows, state.dtype)
            effective = _with_classes(weight, y, classes) if by_class else weight
            rows, mass = np.count_nonzero(effective), (scale, effective.sum(dtype=np.float64))
            index = None if rows == len(weight) else np.flatnonzero(effective)
    if rows and weight is None and not group.ranks:  # nothing to scale, and nobody to ask
        return Dataset(Feed(rows, x, y), Objective(scored, labels, False), [rows], group)
    ours = x.shape[0], int(rows), mass, weight is not None
    given, counts, masses, weighted = zip(*group.gather(ours))
    if not any(counts):
        raise ValueError(
            "every row has a weight of 0" if any(given) else f"{role}X must have at least 1 row"
        )
    if len({flag for flag, rows in zip(weighted, given) if rows}) > 1:
        raise ValueError(f"every rank must have a {role}sample_weight, or none")
    if weight is not None:  # times the weight of each row's class, it is to have a mean of 1
        largest = max(scale for scale, total in masses if total)
        weight *= sum(counts) / sum(scale / largest * total for scale, total in masses if total)
        weight *= min(mass[0] / largest, 1.0)
    feed = Feed(int(rows), x, y, None if weight is None else weight[:, None], index)
    if weight is not None and not streams.is_streamed(feed):
        kept = None if index is None else staged(state, index)
        feed = feed._replace(weight=staged(state, feed.weight), index=kept)
    return Dataset(feed, Objective(scored, labels, weight is not None), list(counts), group)


def current(objective: Objective, state: State) -> Objective:
    """With the state's statistics, if its plans hold those."""
    if state.network.norms and objective.order:
        return objective._replace(stored=state.stored_statistics())
    return objective


def _resolved(state: State, loss: LossFunction, y: Array | None) -> Any:
    """The loss as plans take it."""
    if not isinstance(loss, WholeRowLoss):
        return loss
    network = state.network
    outputs = network.outputs if loss.in_user_units else network.scored
    return loss.formula(network.inputs, outputs, 0 if y is None else y.shape[1])


def _checked(
    state: State, loss: LossFunction, x: Any, y: Any, role: str, streamed: bool
) -> tuple[Array, Array | None, bool]:
    """`x` and `y`, staged unless one is streamed, and whether `y` is class numbers."""
    network, any_width = state.network, isinstance(loss, WholeRowLoss)
    x = matrix(f"{role}X", x, network.inputs, streamed)
    if y is None and not (any_width and loss.in_user_units):
        raise TypeError(f"{loss} needs targets, but {role}y is None")
    read = streams if streamed else devices
    y = any_targets(f"{role}y", y, streamed) if any_width else read.as_array(f"{role}y", y)
    labels = isinstance(loss, CrossEntropy) and y.shape[1:] in [(), (1,)]
    if isinstance(loss, CrossEntropy) and network.scored == 1:
        raise ValueError(
            "cross_entropy needs an output for each class; with one, use binary_cross_entropy"
        )
    y = y if any_width else _shaped(f"{role}y", y, 1 if labels else network.scored)
    if network.last and loss.target_range != _ANY:
        raise ValueError(f"Unstandardize is for targets of any size, which {loss} does not take")
    if network.last and any_width and not loss.in_user_units:
        raise ValueError(
            f"Unstandardize would scale the log variances of {loss} as it does the means; leave "
            "it out, and scale y to a mean of 0 and a deviation of 1 yourself"
        )
    x, y = staged_together(state, x, y, role)
    check_inputs(f"{role}X", x, state)
    if y is not None:
        bounds = (0, network.scored - 1) if labels else loss.target_range
        double = network.last or (any_width and network.first)
        check_values(f"{role}y", y, _DOUBLE if double else state.dtype, bounds, labels)
    return x, y, labels


def any_targets(name: str, data: Any, streamed: bool) -> Any:
    """`data` as a matrix of any width, or None if it has no columns."""
    if data is None:
        return None
    array = (streams if streamed else devices).as_array(name, data)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {array.shape}")
    width = 1 if array.ndim == 1 else array.shape[1]
    return _shaped(name, array, width) if width else None


def staged_together(state: State, x: Array, y: Array | None, role: str = "") -> tuple[Any, Any]:
    """Both as programs can read them, or if one is streamed, both on the host."""
    if y is not None and y.shape[0] != x.shape[0]:
        raise ValueError(
            f"{role}X and y need the same number of rows, got {x.shape[0]} and {y.shape[0]}"
        )
    if isinstance(x, streams.Sliced) or isinstance(y, streams.Sliced):
        return _on_host(x), None if y is None else _on_host(y)
    return staged(state, x), None if y is None else staged(state, y)


def _on_host(array: Any) -> Any:
    return array if isinstance(array, streams.Sliced) else devices.to_host(array)


def _weights(name: str, data: Any, rows: int, dtype: np.dtype) -> tuple[np.ndarray, float]:
    """The user's weights over their largest, so that any finite ones fit the dtype; and that."""
    weight = np.ones(rows, dtype)
    if data is None:
        return weight, 1.0
    given = devices.to_host(matrix(name, data, 1))
    if len(given) != rows:
        raise ValueError(f"{name} must have one value for each of {rows} rows, got {len(given)}")
    check_values(name, given, _DOUBLE, (0, np.inf))
    scale = float(given.max(initial=0)) or 1.0
    return np.divide(given[:, 0], scale, out=weight, dtype=np.float64), scale


def _with_classes(weight: np.ndarray, y: Any, classes: np.ndarray) -> np.ndarray:
    """`weight` times the weight of each row's class. The loss applies that part itself."""
    effective, y = weight.copy(), _on_host(y)
    for start in range(0, len(y), 4096):  # in pieces, to bound the float64 temporaries
        rows = slice(start, start + 4096)
        effective[rows] *= (
            classes[y[rows][:, 0].astype(int)] if y.shape[1] == 1 else y[rows] @ classes
        )
    return effective
