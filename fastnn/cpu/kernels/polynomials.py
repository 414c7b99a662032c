"""Sums of products of matrices, read from a table, so that no equation needs a kernel of its own.

A block of values goes through all of the sums before the next one does, and so comes from the L1
cache for all but its first factor. Items are rows.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import Matrix, Reals, Words, advance, pointer_like, pointer_to
from fastnn.compiler.cpu.simd import fourfold, lanes, splat
from fastnn.cpu.kernels.elementwise import load_rows, store_rows
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula
from fastnn.plan.operations import Polynomial, Tensor


class Sums(NamedTuple):
    """So many of `Sum` follow it. Each is followed by its terms, and each term by its factors."""

    width: int
    sums: int


class Sum(NamedTuple):
    out: Matrix
    terms: int


class Term(NamedTuple):
    coefficient: float
    factors: int


def records(members: Iterable[Polynomial], matrices: Mapping[Tensor, Matrix]) -> list[Any]:
    """The arguments of `evaluate`."""
    members = list(members)
    table: list[Any] = [Sums(members[0].out.width, len(members))]
    for member in members:
        table.append(Sum(matrices[member.out], len(member.terms)))
        for coefficient, factors in member.terms:
            table += Term(coefficient, len(factors)), *(matrices[each] for each in factors)
    return table


@formula
def _matrix(like: Reals, words: Words, at: int) -> Matrix:
    return Matrix(pointer_like(like, words[at]), words[at + 1])


class _Typed(NamedTuple):
    """`Sums`, and the start of its first `Sum`, which gives the kernel its dtype."""

    head: Sums
    like: Reals


@kernel(_Typed)
def evaluate(step: Ref, part: Ref) -> None:
    ((width, sums), like), p = step[0], part[0]
    words, last = advance(pointer_to(np.int64, step), 2), p.last - 1
    numbers = pointer_to(np.float64, words)
    for i in range(p.first, p.last, 4):
        rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for j in range(0, width, lanes(like)):
            n, at = width - j, 0
            for _ in range(sums):
                out, terms, total = (
                    _matrix(like, words, at),
                    words[at + 2],
                    fourfold(splat(like, 0)),
                )
                at += 3
                for _term in range(terms):
                    value, end = fourfold(splat(like, numbers[at])), at + 2 * words[at + 1]
                    for factor in range(at + 2, end, 2):
                        value *= load_rows(_matrix(like, words, factor), rows, j, n)
                    total += value * load_rows(_matrix(like, words, end), rows, j, n)
                    at = end + 2
                store_rows(out, rows, j, n, total)
