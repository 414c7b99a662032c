"""Layers that learn how to read the inputs."""

import reprlib
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fastnn import arguments
from fastnn.formulas.inputs import MOST_AXES, PRIMES, Group
from fastnn.pickles import Picklable

__all__ = ["Embedding", "HashGrid", "Scale"]

_EXACT = 2**24  # float32 holds every whole number up to here


@dataclass(frozen=True)
class Scale(Picklable):
    """`y = x * weight` on `(rows, features)`: a learned factor for each feature, which starts at 1.

    `l1` is a penalty of `l1 * sum(abs(weight))`, which shrinks the factors of useless features. The
    optimizer applies it, as it does weight decay, so no reported loss or gradient includes it.
    """

    features: int
    l1: float = 0.0

    def __post_init__(self) -> None:
        arguments.integer_fields(self, features=1)
        object.__setattr__(self, "l1", arguments.number("l1", self.l1, "[0, inf)"))


@dataclass(frozen=True)
class Embedding(Picklable):
    """A first layer, which turns each of some columns of `(rows, in_features)` into a vector.

    `columns` maps a column to its count of codes, which are whole numbers from 0. Each code has
    `width` learned values, which take its column's place. The other columns pass through. The
    vectors start standard normal, and a step updates only those that its batch used.
    """

    in_features: int
    columns: Mapping[int, int] | Sequence[tuple[int, int]]  # kept as sorted pairs
    width: int = 8
    axes: ClassVar[int] = 0

    def __post_init__(self) -> None:
        arguments.integer_fields(self, in_features=1, width=1)
        try:
            counts = dict(self.columns)
        except (TypeError, ValueError):
            counts = {}
        if not counts:
            raise TypeError(
                "columns must map each column of codes to their count, such as {3: 1000}; "
                f"got {reprlib.repr(self.columns)}"
            )
        pairs = (
            (
                arguments.integer("each of columns", column, 0, self.in_features - 1),
                arguments.integer(f"the count of column {column}", count, 1, _EXACT),
            )
            for column, count in counts.items()
        )
        object.__setattr__(self, "columns", tuple(sorted(pairs)))

    @property
    def out_features(self) -> int:
        return self.in_features + len(self.columns) * (self.width - 1)

    def groups(self) -> Iterator[Group]:
        done = out = start = 0
        for column, count in [*dict(self.columns).items(), (self.in_features, 0)]:
            if column > done:
                yield Group(done, out, column - done)
            out += column - done
            if count:
                yield Group(column, out, self.width, start, count)
            done, out, start = column + 1, out + self.width, start + count * self.width


@dataclass(frozen=True)
class HashGrid(Picklable):
    """A first layer for 1 to 4 inputs in [0, 1]: the hash encoding of Müller et al., 2022.

    Each of `levels` is a grid with `features` learned values at each corner, and gives their
    multilinear interpolation. The cells along an axis grow geometrically between the two numbers of
    `resolution`. A level with more corners than `table_size`, a power of two, shares them by a
    hash. The values start uniform in ±1e-4, and a step updates only those that its batch used.
    """

    in_features: int
    levels: int = 16
    features: int = 2
    table_size: int = 2**19
    resolution: tuple[int, int] = (16, 2048)

    def __post_init__(self) -> None:
        limits = {"in_features": MOST_AXES, "levels": 128, "features": 1024, "table_size": 2**30}
        for name, most in limits.items():
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name), 1, most))
        if self.table_size.bit_count() > 1:
            raise ValueError(f"table_size must be a power of two, got {self.table_size}")
        try:
            coarsest, finest = self.resolution
        except (TypeError, ValueError):
            raise TypeError(
                "resolution must be a pair, the cells along an axis of the coarsest and of the "
                f"finest level; got {reprlib.repr(self.resolution)}"
            ) from None
        coarsest = arguments.integer("the coarsest resolution", coarsest, 1, _EXACT)
        finest = arguments.integer("the finest resolution", finest, coarsest, _EXACT)
        object.__setattr__(self, "resolution", (coarsest, finest))

    @property
    def out_features(self) -> int:
        return self.levels * self.features

    @property
    def axes(self) -> int:
        return self.in_features

    @property
    def resolutions(self) -> tuple[int, ...]:
        """Each level's cells along an axis. Whole numbers give the same on any machine."""
        (low, high), last = self.resolution, max(self.levels - 1, 1)
        powers = (low ** (last - level) * high**level for level in range(self.levels))
        return tuple(bisect(range(high + 1), each, key=lambda n: n**last) - 1 for each in powers)

    def groups(self) -> Iterator[Group]:
        start, width, mask = 0, self.features, self.table_size - 1
        for level, cells in enumerate(self.resolutions):
            corners = (cells + 1) ** self.axes
            hashed, size = corners > self.table_size, min(corners, self.table_size)
            a, b, c, d = (
                prime & mask if hashed else (cells + 1) ** axis * (axis < self.axes)
                for axis, prime in enumerate(PRIMES)
            )
            place = 0, level * width, width, start, size
            yield Group(*place, cells, mask if hashed else -1, (a, b, c, d))
            start += size * width


TableLayer = Embedding | HashGrid
