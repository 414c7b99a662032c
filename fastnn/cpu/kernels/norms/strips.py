"""The passes of batch norm over a strip of `(rows, channels, length)`: a few channels of some rows.

Long planes are read one by one, with a channel's terms in every lane. Short ones would leave lanes
idle, so there each row is read straight through, and a channel's terms are spread over its columns.
Rows that are short too are folded, several into one.
"""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.pointers import Doubles, Reals, advance
from fastnn.compiler.cpu.simd import (
    first_lanes,
    lane_sum,
    lanes,
    load,
    load_like,
    splat,
    store,
    widen,
)
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.formulas import norms
from fastnn.formulas.elementary import Real, formula

COLUMNS = 1024  # the most in a strip of short planes, whose terms then stay in the first cache
ROOM = COLUMNS + 16  # for a vector in the scratch; a power of two would crowd a few cache sets
BLOCK = 16  # vectors that are summed in registers, and in float32 where that is safe


class Strip(NamedTuple):
    """The arrays point to its first value. The forward pass has no `dy`."""

    x: Reals
    dy: Reals
    out: Reals
    rows: int
    pitch: int
    channels: int
    length: int
    fold: int  # rows that are read as one; if over 1, the strip has all the channels
    reals: Reals  # room for four vectors
    doubles: Doubles  # and for two


@formula
def _block_sums(
    x: Reals, dy: Reals, places: range, n: int, fewer: int, center: Any, backward: bool
) -> tuple[Any, Any]:
    """The sums of `dy` and `dy * (x - center)`, or else of `x - center` and its square.

    They are over the vectors at `places`. The first has `n` lanes, and each next one `fewer`.
    """
    if backward:
        total = moment = splat(x, 0)
        for at in places:
            g = load(dy, at, n)
            total, moment, n = total + g, moment + g * (load(x, at, n) - center), n - fewer
        return widen(total), widen(moment)
    gaps = squares = widen(splat(x, 0))
    for at in places:  # in float64, where no float32's square overflows
        gap = widen(first_lanes(load(x, at, n), n, center)) - widen(center)
        gaps, squares, n = gaps + gap, squares + gap * gap, n - fewer
    return gaps, squares


@formula
def run_sums(
    x: Reals, dy: Reals, start: int, length: int, center: Real, backward: bool
) -> tuple[Any, Any]:
    """Two float64 vectors, whose lanes add up to `_block_sums`'s sums for a run of values."""
    vector = lanes(x)
    total = moment = widen(splat(x, 0))
    for j in range(0, length, BLOCK * vector):
        places = range(start + j, start + min(j + BLOCK * vector, length), vector)
        sums = _block_sums(x, dy, places, length - j, vector, splat(x, center), backward)
        total, moment = total + sums[0], moment + sums[1]
    return total, moment


@formula
def _map_vector(s: Strip, at: int, n: int, terms: Any, backward: bool) -> None:
    """`terms` is the center, the scale, the shift or the offset, and the tilt."""
    x, (center, scale, shift, tilt) = load(s.x, at, n), terms
    if backward:
        y = norms.normalize_backward(load(s.dy, at, n), x, center, scale, shift, tilt)
    else:
        y = norms.normalize(x, center, scale, shift)
    store(s.out, at, n, y)


@formula
def sum_planes(s: Strip, centers: Reals, totals: Doubles, moments: Doubles, backward: bool) -> None:
    """Writes each channel's two sums."""
    for channel in range(s.channels):
        total = moment = widen(splat(s.x, 0))
        for i in range(s.rows):
            start = i * s.pitch + channel * s.length
            sums = run_sums(s.x, s.dy, start, s.length, centers[channel], backward)
            total, moment = total + sums[0], moment + sums[1]
        totals[channel], moments[channel] = lane_sum(total), lane_sum(moment)


@formula
def map_planes(s: Strip, terms: Reals, backward: bool) -> None:
    """Writes `out`, from four vectors of terms that are `ROOM` apart."""
    for c in range(s.channels):
        own = terms[c], terms[ROOM + c], terms[2 * ROOM + c], terms[3 * ROOM + c]
        for i in range(s.rows):
            for j in range(0, s.length, lanes(s.x)):
                _map_vector(s, i * s.pitch + c * s.length + j, s.length - j, own, backward)


@formula
def _spread(s: Strip, values: Reals, slot: int) -> Reals:
    """Each channel's value, in each of its columns."""
    if s.length * s.fold == 1:
        return values
    columns, at = advance(s.reals, slot * ROOM), 0
    for _ in range(s.fold):
        for channel in range(s.channels):
            for j in range(0, s.length, lanes(values)):  # the next channel overwrites the excess
                store(columns, at + j, lanes(values), splat(values, values[channel]))
            at += s.length
    return columns


@formula
def _block(s: Strip, top: int, most: int) -> tuple[int, int]:
    """How many folded rows to take from row `top` on, and their width. The last may be short."""
    left = s.rows - top
    if left < s.fold:
        return 1, left * s.channels * s.length
    return most if left >= most * s.fold else left // s.fold, s.fold * s.channels * s.length


@formula
def sum_rows(s: Strip, centers: Reals, totals: Doubles, moments: Doubles, backward: bool) -> None:
    """As `sum_planes`."""
    columns, pitch, top = s.fold * s.channels * s.length, s.fold * s.pitch, 0
    first, second = (totals, moments)
    if columns > s.channels:
        first, second = s.doubles, advance(s.doubles, ROOM)
    centers = _spread(s, centers, 0)
    batch_norm.clear(first, columns)
    batch_norm.clear(second, columns)
    while top < s.rows:
        count, width = _block(s, top, BLOCK)
        for j in range(0, width, lanes(s.x)):
            at, n = top * s.pitch + j, width - j
            places = range(at, at + count * pitch, max(pitch, 1))
            total, moment = _block_sums(s.x, s.dy, places, n, 0, load(centers, j, n), backward)
            store(first, j, n, load_like(total, first, j, n) + total)
            store(second, j, n, load_like(total, second, j, n) + moment)
        top += count * s.fold
    for channel in range(s.channels if columns > s.channels else 0):
        one = two = splat(first, 0)
        for start in range(channel * s.length, columns, max(s.channels * s.length, 1)):
            for j in range(0, s.length, lanes(first)):
                one += load(first, start + j, s.length - j)
                two += load(second, start + j, s.length - j)
        totals[channel], moments[channel] = lane_sum(one), lane_sum(two)


@formula
def map_rows(s: Strip, terms: Reals, backward: bool) -> None:
    """As `map_planes`."""
    center, scale = _spread(s, terms, 0), _spread(s, advance(terms, ROOM), 1)
    shift = _spread(s, advance(terms, 2 * ROOM), 2)
    tilt = _spread(s, advance(terms, 3 * ROOM), 3) if backward else shift
    for i in range(0, s.rows, max(s.fold, 1)):
        width = min(s.fold, s.rows - i) * s.channels * s.length
        for j in range(0, width, lanes(s.x)):
            n = width - j
            own = load(center, j, n), load(scale, j, n), load(shift, j, n), load(tilt, j, n)
            _map_vector(s, i * s.pitch + j, n, own, backward)
