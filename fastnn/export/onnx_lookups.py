"""`formulas.inputs` as ONNX nodes. `op` appends one, `values` names the table, `real` its type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from fastnn.plan.network import Table

Op = Callable[..., str]


def embedding(op: Op, x: str, table: Table, values: str, real: int) -> str:
    pieces = []
    for column, _, width, start, size, *_ in table.groups:
        piece = op("Slice", x, [column], [column + (1 if size else width)], [1])
        if size:
            inside = op("And", op("GreaterOrEqual", piece, 0.0), op("Less", piece, float(size)))
            code = op("Cast", op("Where", inside, piece, 0.0), to=TensorProto.INT64)
            vectors = op("Gather", values, op("Reshape", op("Add", code, [start // width]), [-1]))
            piece = op("Where", op("Equal", op("Cast", code, to=real), piece), vectors, np.nan)
        pieces.append(piece)
    return op("Concat", *pieces, axis=1)


def grid(op: Op, x: str, table: Table, values: str, real: int) -> str:
    """All levels at once, in tensors of `(rows, levels, corners)`."""
    levels, corners = table.groups, np.arange(1 << table.axes)
    cells = np.array([[level.resolution] for level in levels], np.float64)
    x = op("Where", op("Less", x, 0.0), 0.0, op("Where", op("Greater", x, 1.0), 1.0, x))
    terms, weight = [], None
    for axis in range(table.axes):
        side, coordinate = corners >> axis & 1, op("Slice", x, [axis], [axis + 1], [1])
        position = op("Mul", op("Unsqueeze", coordinate, [2]), cells)
        inside = op("Where", op("Less", position, cells), position, cells - 1)
        cell = op("Cast", inside, to=TensorProto.INT64)
        fraction = op("Sub", position, op("Cast", cell, to=real))
        share = op("Add", op("Mul", fraction, 2.0 * side - 1), 1.0 - side)
        weight = op("Mul", weight, share) if weight else share
        strides = [[level.strides[axis]] for level in levels]
        terms.append(op("Mul", op("Add", cell, side.tolist()), strides))
    entry = op("Mul", _total(op, terms), [[int(level.mask < 0)] for level in levels])
    if (mask := max(level.mask for level in levels)) > 0:
        hashed = _exclusive_or(op, terms, mask.bit_length())
        entry = op("Add", entry, op("Mul", hashed, [[int(level.mask >= 0)] for level in levels]))
    entry = op("Add", entry, [[level.start // table.width] for level in levels])
    weighted = op("Mul", op("Gather", values, entry), op("Unsqueeze", weight, [3]))
    return op("Flatten", op("ReduceSum", weighted, [2], keepdims=0))


def _total(op: Op, terms: list[Any]) -> str:
    return op("Add", terms[0], _total(op, terms[1:])) if terms[1:] else terms[0]


def _exclusive_or(op: Op, terms: list[str], bits: int) -> str:
    """Of their lowest bits. The opset has none for integers, so each bit is a sum's parity."""
    powers = [1 << bit for bit in range(bits)]
    shifted = [op("Div", op("Unsqueeze", term, [3]), powers) for term in terms]
    return op("ReduceSum", op("Mul", op("Mod", _total(op, shifted), [2]), powers), [3], keepdims=0)
