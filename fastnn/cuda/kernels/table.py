"""All that changes between the steps of a program, kept on the device so that graphs need not.

Kernels see the batch table through a window of fixed address. After each graph, one small kernel
collects the results of the window's steps and slides it along the table.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fastnn.compiler.cuda.kernel import device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer
from fastnn.cuda.kernels import within_block
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.optimizers import COEFFICIENTS
from fastnn.formulas.random import shuffled
from fastnn.plan.backend import BATCH, Feed

WINDOW = 64  # the most steps in one graph
CAPACITY = 4096  # the most steps in one upload
RESULT_SLOTS = 1024  # a step's result is their sum; the last is for `flag_not_finite`
SOURCES = ("x", "y", "weight")

_BATCH_BYTES = BATCH.itemsize
_RESULT_BYTES = 8 * RESULT_SLOTS
_THREADS = 128

# `pitch` and `step` are the bytes between rows and columns. A `packed` source is in batch order.
_SOURCE = np.dtype([(name, np.int64) for name in ("address", "pitch", "step", "kind", "packed")])
_SOURCE_BYTES = _SOURCE.itemsize
_FEED = np.dtype(
    [
        ("sources", _SOURCE, len(SOURCES)),
        *((name, np.int64) for name in ("rows", "index", "out", "out_pitch")),
    ]
)
_CONTROL = np.dtype(
    [
        ("feed", _FEED),
        ("places", np.int64, WINDOW),  # where in the table each record of the window came from
        ("window", BATCH, WINDOW),
        ("table", BATCH, CAPACITY),
    ]
)


class Window(NamedTuple):
    """The device addresses of some consecutive steps' data. Their result slots start at 0."""

    feed: int
    batches: int
    results: int
    count: int  # type: ignore[assignment]

    def batch(self, step: int) -> int:
        return self.batches + step * _BATCH_BYTES

    def result(self, step: int) -> int:
        return self.results + step * _RESULT_BYTES

    def part(self, first: int, count: int) -> "Window":
        return Window(self.feed, self.batch(first), self.result(first), count)


class Schedule(Protocol):
    """The kernels that run a plan, and their workspace."""

    def refresh(self) -> None:
        """Derives anew whatever is kept of the parameters and statistics."""

    def enqueue(self, stage: int, rows: int, window: Window) -> None:
        """Launches a stage for each step of `window`, all of `rows` rows. It may be captured."""


def kind_code(dtype: DTypeLike) -> int:
    """A dtype's size in bytes, plus 16 if it is a signed integer or 32 if it is a float."""
    return np.dtype(dtype).itemsize + {"i": 16, "f": 32}.get(np.dtype(dtype).kind, 0)


def _offset(record: np.dtype, name: str) -> int:
    assert record.fields
    return record.fields[name][1]


def field(record: np.dtype, name: str) -> DeviceFunction:
    """The device function that reads one field, from its record's address."""
    offset, scalar = _offset(record, name), record[name].type
    return device_function(lambda address: pointer(address + offset, scalar)[0])


start_of, noise_of, clip_norm_of, tracked_of = (
    field(BATCH, name) for name in ("start", "noise", "clip_norm", "tracked")
)
out_of, out_pitch_of = field(_FEED, "out"), field(_FEED, "out_pitch")
_order_of = field(BATCH, "order")
_rows_of = field(_FEED, "rows")
_index_of = field(_FEED, "index")
_address_of, _pitch_of, _step_of, _kind_of, _is_packed = (
    field(_SOURCE, name) for name in _SOURCE.names or ()
)
_COEFFICIENTS_AT = _offset(BATCH, "coefficients")
_coefficients = tabulated(
    COEFFICIENTS, lambda i, args: type(args[1])(pointer(args[0] + _COEFFICIENTS_AT, np.float64)[i])
)


@device_function
def batch_of(window: Window, step: int) -> int:
    return window.batches + step * _BATCH_BYTES


@device_function
def result_of(window: Window, step: int) -> int:
    return window.results + step * _RESULT_BYTES


@device_function
def coefficients_of(batch: int, like: Any) -> Any:
    """The optimizer's coefficients for a batch, in the type of `like`."""
    return _coefficients((batch, like))


@device_function
def flag_not_finite(result: int) -> None:
    """Makes a step's result NaN. Any number of threads may do so."""
    pointer(result, np.float64)[RESULT_SLOTS - 1] = math.nan


@device_function
def feed_row(position: int, positions: int, order: int, index: int) -> int:
    """The row of a `Feed`'s arrays at one position of an epoch. `index` is an address, or 0."""
    row = shuffled(position, positions, order)
    return pointer(index, np.int64)[row] if index else row


@device_function
def row_address(feed: int, source: int, batch: int, row: int) -> int:
    """Where a row of the batch starts in one of `SOURCES`. It takes some hundred instructions."""
    array, row = feed + source * _SOURCE_BYTES, start_of(batch) + row
    if not _is_packed(array):
        row = feed_row(row, _rows_of(feed), _order_of(batch), _index_of(feed))
    return _address_of(array) + row * _pitch_of(array)


@device_function
def columns_of(feed: int, source: int) -> tuple[int, int]:
    """The bytes between the columns of one of `SOURCES`, and the code of its dtype."""
    array = feed + source * _SOURCE_BYTES
    return _step_of(array), _kind_of(array)


_total = within_block.total_of(_THREADS)


@kernel(threads=_THREADS)
def _slide(window: Window, places: int, table: int, results: int) -> None:
    """Each block looks after one record of the window, so none waits for another."""
    step, thread = cuda.blockIdx.x, cuda.threadIdx.x
    place = pointer(places, np.int64)[step]
    if step < window.count:
        slots = result_of(window, step)
        total = _total(slots, RESULT_SLOTS)
        for i in range(thread, RESULT_SLOTS, _THREADS):
            pointer(slots, np.float64)[i] = 0.0
        if thread == 0:
            pointer(results, np.float64)[place] = total
    cuda.syncthreads()
    place += window.count
    if thread == 0:
        pointer(places, np.int64)[step] = place
    if thread < _BATCH_BYTES // 8 and place < CAPACITY:
        word = pointer(table + place * _BATCH_BYTES, np.int64)[thread]
        pointer(batch_of(window, step), np.int64)[thread] = word


class Table:
    """A program's feed, batches and results. A window has at most `width` steps."""

    def __init__(self, device: Device, width: int) -> None:
        self._device, self.width = device, width
        self._bytes = np.zeros(_CONTROL.itemsize, np.uint8)
        self._draft = self._bytes.view(_CONTROL)[0]
        self._draft["places"] = np.arange(WINDOW)
        self._control = device.allocate(_CONTROL.itemsize)
        self._slots = device.allocate(width * _RESULT_BYTES)
        self.results = device.pinned(CAPACITY, np.float64)

    def load(self, feed: Feed, batches: np.ndarray, packed: Collection[str] = ()) -> None:
        """Puts the window at the start of up to `CAPACITY` batches from a feed on the device."""
        sources, count = self._draft["feed"]["sources"], len(batches)
        for i, name in enumerate(SOURCES):
            if (array := getattr(feed, name)) is not None:
                kind = kind_code(array.dtype)
                sources[i] = array.address, *array.strides, kind, name in packed
        self._draft["feed"]["rows"] = feed.rows
        for name, array in ("index", feed.index), ("out", feed.out):
            self._draft["feed"][name] = 0 if array is None else array.address
        self._draft["feed"]["out_pitch"] = (
            0 if feed.out is None else feed.out.nbytes // len(feed.out)
        )
        self._draft["window"][:count] = batches[:WINDOW]
        self._draft["table"][:count] = batches
        used = _offset(_CONTROL, "table") + count * _BATCH_BYTES
        self._device.upload(self._control.address, self._bytes[:used])
        self._device.zero(self._slots.address, min(count, self.width) * _RESULT_BYTES)

    def window(self, count: int) -> Window:
        return Window(self._at("feed"), self._at("window"), self._slots.address, count)

    def slide(self, window: Window) -> None:
        """Queues the writing of the window's `results`, and moves it past its steps."""
        addresses = self._at("places"), self._at("table"), self.results.ctypes.data
        self._device.launch(_slide, self.width, window, *addresses)

    def _at(self, name: str) -> int:
        return self._control.address + _offset(_CONTROL, name)
