"""Keeps each column in its place when more rows change what a `Reader` gives.

A column that was empty may turn out to hold dates or labels, and one of labels may gain numbers.
Whatever is new then goes last, so that the features only ever grow at their ends.
"""

from typing import Self

import numpy as np

from fastnn.sklearn.features.distribution import dense, padded
from fastnn.sklearn.reading import Columns, Reader
from fastnn.sklearn.stored import Stored

_GONE = -1  # the number that an empty column gave, and which stays missing


class Order(Stored):
    """For each column of numbers and of labels, its place among those that the reader gives."""

    def __init__(self, numbers: list[int], labels: list[int]) -> None:
        self.numbers, self.labels = numbers, labels

    @classmethod
    def of(cls, reader: Reader) -> Self:
        return cls([*range(len(reader.number_names))], [*range(len(reader.label_names))])

    def following(self, old: Reader, new: Reader) -> Self:
        return type(self)(
            _moved(self.numbers, old.number_names, new.number_names),
            _moved(self.labels, old.label_names, new.label_names),
        )

    def applied(self, read: Columns) -> Columns:
        numbers = dense(read.numbers).astype(np.float64, copy=False)
        numbers = padded(numbers, numbers.shape[1] + 1, np.nan)
        return Columns(numbers[:, self.numbers], [read.labels[place] for place in self.labels])

    def names(self, reader: Reader) -> tuple[list[str], list[str]]:
        numbers, labels = [*reader.number_names, "empty"], reader.label_names
        return [numbers[place] for place in self.numbers], [labels[place] for place in self.labels]


def _moved(places: list[int], old: list[str], new: list[str]) -> list[int]:
    free = {name: place for place, name in enumerate(new)}
    kept = [_GONE if place == _GONE else free.pop(old[place], _GONE) for place in places]
    return [*kept, *free.values()]
