"""Further losses, each on rows of its own, and their batches beside those of the main data."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fastnn import arguments
from fastnn.formulas.losses import LossFunction
from fastnn.nn.data import datasets
from fastnn.nn.data.batches import Batches
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.data.group import ALONE, Group
from fastnn.nn.state import State
from fastnn.pickles import Picklable
from fastnn.plan.backend import Feeds

TERM_STRIDE = 1 << 33  # a term adds its number times this to its random keys


@dataclass(frozen=True, eq=False, repr=False)
class Term(Picklable):
    """More rows with a loss of their own. `fit` and `evaluate` add `weight` times its mean.

    `X`, `y`, `loss` and `sample_weight` are as for `fit`. The rows are cut into as many batches as
    those of `fit` are; if there are fewer than that, all of them go into each batch.
    """

    X: Any
    y: Any = None
    _: KW_ONLY
    loss: str | LossFunction
    weight: float = 1.0
    sample_weight: Any = None

    def __post_init__(self) -> None:
        datasets.loss_function(self.loss)
        object.__setattr__(self, "weight", arguments.number("weight", self.weight, "[0, inf)"))

    def __repr__(self) -> str:
        return f"Term(loss={self.loss!r}, weight={self.weight:g})"


def checked_terms(terms: Term | Iterable[Term] | None) -> list[Term]:
    listed = list(terms) if isinstance(terms, Iterable) else [] if terms is None else [terms]
    if wrong := [type(term).__name__ for term in listed if not isinstance(term, Term)]:
        raise TypeError(f"terms must be a list of fastnn.Term, got one with a {wrong[0]}")
    return listed


def term_data(state: State, terms: list[Term], group: Group = ALONE) -> list[Dataset]:
    return [
        datasets.dataset(
            state,
            datasets.loss_function(term.loss),
            term.X,
            term.y,
            term.sample_weight,
            role=f"terms[{i}].",
            group=group,
            streamed=True,
        )._replace(factor=term.weight)
        for i, term in enumerate(terms)
    ]


class TermBatches:
    """As `Batches`, with a table for each term. One whose epoch is shorter has it over and over."""

    def __init__(self, terms: Sequence[Batches], weights: Iterable[float]) -> None:
        self._terms, self._weights = terms, tuple(weights)
        self.epoch_steps = terms[0].epoch_steps
        self.most_rows = tuple(each.most_rows for each in terms)
        self.repeats = [self.epoch_steps // each.epoch_steps for each in terms]

    def available(self, done: int, wanted: int) -> int:
        return min(each.available(done, wanted) for each in self._terms)

    def take(self, done: int, count: int, order_key: int, epochs: int) -> tuple[Feeds, np.ndarray]:
        taken = [
            each.take(done, count, order_key + i * TERM_STRIDE, epochs * self.repeats[i])
            for i, each in enumerate(self._terms)
        ]
        feeds, tables = zip(*taken)
        return Feeds(feeds, self._weights), np.stack(tables)

    def close(self) -> None:
        for each in self._terms:
            each.close()
