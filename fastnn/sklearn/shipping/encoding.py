"""A `TableEncoder` as ONNX: from an input for each column to numbers, and on to features."""

from typing import Any

import numpy as np

from fastnn.cpu.kernels import tables
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.features import categorical
from fastnn.sklearn.features.numeric import NumberEncoder
from fastnn.sklearn.features.order import Order
from fastnn.sklearn.reading import levels as naming
from fastnn.sklearn.reading.column_reading import Reading
from fastnn.sklearn.reading.columns import Kind
from fastnn.sklearn.reading.dates import Dates
from fastnn.sklearn.shipping.graph import Graph

_REGEX_OPSET = 20
_DAY = 86_400.0
_DIGITS = r"[-+]?[0-9]{1,40}"
_DECIMALS = r"(\.[0-9]{1,40})?"


def read(graph: Graph, encoder: TableEncoder, dtype: np.dtype) -> tuple[str | None, str | None]:
    """Declares the inputs. Gives `Packed.numbers` and the categories' features, or None."""
    reader = encoder._reader
    if reader.names is None and reader._all_direct and not encoder._order:
        return graph.cast(graph.input("input", dtype, reader.width)), None
    if Kind.NUMERAL in reader.kinds:
        graph.opset = _REGEX_OPSET
    parts, labels = [], []
    for name, reading in zip(reader._text_names, reader._readings):
        if reading.levels:
            labels.append((graph.input(name, object), reading))
            parts += [_spelled(graph, name, reading)] if reading.format else []
        elif isinstance(reading.format, Dates):
            parts += _date(graph, graph.input(name, np.float64))
        else:
            x = graph.cast(graph.input(name, dtype))
            parts.append(x if reading.format else graph.op("Mul", x, np.nan))
    order, numbers, categories = encoder._order or Order.of(reader), None, None
    if order.numbers:
        first = parts[0] if parts else graph.cast(graph.lookup(labels[0][0], {"": 0}, 0))
        parts.append(graph.op("Mul", first, np.nan))  # for a column that is gone
        numbers = graph.beside([graph.op("Unsqueeze", parts[i], [1]) for i in order.numbers])
    if encoder.categories_:
        categories = _categories(graph, encoder.categories_, [labels[i] for i in order.labels])
    return numbers, categories


def _date(graph: Graph, seconds: str) -> list[str]:
    """As `Dates.expand`, by the civil calendar's cycles of 400, 100 and 4 years."""
    op = graph.op

    def whole(x: str, divisor: float) -> str:
        return op("Floor", op("Div", x, divisor))

    def rest(x: str, divisor: float) -> str:
        return op("Sub", x, op("Mul", whole(x, divisor), divisor))

    days = whole(seconds, _DAY)
    day = rest(op("Add", days, 719_162.0), 146_097.0)  # since the start of the year 1
    day = op("Sub", day, op("Mul", graph.clip(whole(day, 36_524.0), 0.0, 3.0), 36_524.0))
    day = rest(day, 1461.0)
    day = op("Sub", day, op("Mul", graph.clip(whole(day, 365.0), 0.0, 3.0), 365.0))
    time = op("Div", rest(seconds, _DAY), _DAY)
    return [op("Div", seconds, _DAY), day, rest(op("Add", days, 3.0), 7.0), time]


def _text(level: Any) -> str:
    return level if type(level) is str else naming._name(level)


def _spelled(graph: Graph, text: str, reading: Reading) -> str:
    """The number of a level that training had, or else of plain digits."""
    format: Any = reading.format
    if reading.kind is not Kind.NUMERAL or not reading.levels:
        raise ValueError(
            f"column {text!r} is {reading.kind.value}, which an ONNX graph cannot parse; convert "
            "it to dates or durations, or make it categorical, and fit again"
        )
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in reading.levels.names]
    values = format.parse(cells, np.ones(len(cells), int), learning=False).values
    places = {"": -1} | {_text(level): i for i, level in enumerate(reading.levels.names)}
    place = graph.lookup(text, places, -1)
    known = graph.op("Gather", np.append(values, np.nan), place)
    if format.unit == "%":
        return known
    plain = graph.op("RegexFullMatch", text, pattern=_DIGITS + _DECIMALS * (format.mark != ","))
    parsed = graph.cast(graph.op("Where", plain, text, np.array("0", object)))
    return graph.op("Where", graph.op("And", plain, graph.op("Less", place, 0)), parsed, known)


def _categories(
    graph: Graph, encoder: categorical.CategoryEncoder, labels: list[tuple[str, Reading]]
) -> str:
    codes, parts = [], []
    for column, (text, reading) in zip(encoder._columns, labels):
        assert reading.levels
        null = reading.levels.null
        gap = categorical._MISSING if null is None else column._codes.get(null, categorical._OTHER)
        levels = sorted(column._codes, key=lambda level: type(level) is str)  # so "1" wins over 1
        table = {"": gap} | {_text(level): column._codes[level] for level in levels}
        codes.append(graph.lookup(text, table, categorical._OTHER))
        flag = graph.op("Gather", column.flags, codes[-1])
        rows = np.vstack([np.eye(len(column.shares)), column.shares])  # the last is for no flag
        parts.append(graph.op("Gather", rows, flag))
    for position, means in encoder._means:
        rounded = means.astype(np.float32).astype(np.float64)
        parts.append(graph.op("Gather", rounded[:, None], codes[position]))
    return graph.beside(parts)


def features(graph: Graph, encoder: NumberEncoder, numbers: str) -> str:
    """As `NumberEncoder.write`."""
    op, (centers, factors, edges, starts, slopes, means) = graph.op, encoder._coding
    scaled = op("Mul", op("Sub", graph.columns(numbers, encoder._sources), centers), factors)
    scaled = op("Clip", graph.filled(scaled), -tables.FAR, tables.FAR)
    squares = op("Mul", op("Mul", scaled, scaled), 1 / tables._REACH**2)
    parts = [op("Div", scaled, op("Sqrt", op("Add", squares, 1.0)))]
    if edges is not None:
        repeated = graph.columns(scaled, np.arange(len(edges) - 1).repeat(np.diff(edges)))
        ramps = op("Mul", op("Sub", repeated, starts), slopes)
        parts.append(op("Sub", op("Clip", ramps, 0.0, tables.RAMP_HEIGHT), means))
    if len(encoder.gaps):
        parts.append(graph.cast(graph.is_nan(graph.columns(numbers, encoder.gaps))))
    return graph.beside(parts)
