"""Keeps a few absurd targets, such as a slip of the keyboard, from deciding a whole fit.

A long tail is no fault, and neither is a small group of rows that lie apart. So only a gap counts:
one of several times the range of all other values, with no more than three values beyond it.
"""

import warnings

import numpy as np

_MOST = 3  # at each end
_GAP = 3.0  # in ranges of the rest, if that has many distinct values
_DOUBT = 100  # and this many more, divided by their number
_FEWEST_OTHERS = 10


def judged(
    y: np.ndarray, past: np.ndarray, suspects: list[list[float]]
) -> tuple[np.ndarray, list[list[float]]]:
    """`tamed` for each column, with a warning, and the `suspects` with these rows' among them.

    `past` has earlier rows as they were trained on, and `suspects` each column's latest absurd
    values. They let a stream that has moved for good be believed after three rows.
    """
    if len(past) and ((y >= past.min(0)) & (y <= past.max(0))).all():
        return y, suspects
    columns, suspects = [], list(suspects)
    for i, column in enumerate(y.T):
        witnesses = np.setdiff1d(suspects[i], column) if suspects[i] else np.empty(0)
        columns.append(tamed(column, np.append(past[:, i], witnesses)))
        if len(rows := np.flatnonzero(columns[i] != column)):
            suspects[i] = [*map(float, witnesses), *np.unique(column[rows]).tolist()][-2 * _MOST :]
            where = f" in column {i}" if y.shape[1] > 1 else ""
            warnings.warn(
                f"y has {column[rows[0]]:g}{where}, far beyond all other values, and is trained on "
                f"as if that were {columns[i][rows[0]]:g}; correct it or leave its row out",
                stacklevel=2,
            )
    return np.column_stack(columns), suspects


def tamed(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A vector, in which what is absurd among it and the `others` is brought near to the rest."""
    ordered = np.sort(np.append(values, others))
    if len(ordered) <= _FEWEST_OTHERS:
        return values
    return values.clip(-_ceiling(-ordered[::-1]), _ceiling(ordered))


def _ceiling(ordered: np.ndarray) -> float:
    """The wider the gap, the less of it is left, so that there is no jump where it first counts."""
    rest = ordered[_MOST:]  # without what may be absurd at the other end
    for count in range(min(_MOST, len(ordered) - _FEWEST_OTHERS), 0, -1):
        edge = float(rest[-count - 1])
        gap, reach = float(rest[-count]) - edge, edge - float(rest[0])
        if reach > 0 and gap > _GAP * reach:
            distinct = np.count_nonzero(rest[1:-count] > rest[: -count - 1]) + 1
            allowed = (_GAP + _DOUBT / int(distinct)) * reach
            if gap > allowed:
                return edge + allowed * (allowed / gap)
    return np.inf
