"""Predicts in float64. In float32, a row's last digits would depend on the size of its batch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnn import Sequential
from fastnn.cache import lazy
from fastnn.cpu.kernels import tables
from fastnn.export.folding import fold
from fastnn.layers.linear import Layer
from fastnn.layers.norms import RMSNorm
from fastnn.plan.backend import DTYPES
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.reading import Matrix

_CHUNK_VALUES = 1 << 18  # made at a time, so that the next layer finds them in the cache
_CHUNK_ROWS, _MOST_VALUES = 384, 1 << 22  # but a large weight needs many rows to pay for its trip
_FEW_ROWS, _LARGE_WEIGHT = 4, 1 << 16  # their time goes into reading so many weights


class _Split(NamedTuple):
    """The networks' first layers side by side, and the rest of each network if there is any."""

    weight: np.ndarray  # (features, networks * width), in float32 if that holds it exactly
    typical: np.ndarray  # features that most rows share many of
    hidden: np.ndarray  # what the first layers give for those
    tails: list[Sequential]


class Doubles:
    """float64 copies of some networks as they are now, each made when it is first needed."""

    def __init__(self, encoder: TableEncoder, networks: list[Sequential]) -> None:
        self._encoder, self._networks, self._stamps = encoder, list(networks), _stamps(networks)
        self._hidden = sum(network._state.network.layers[0].outputs for network in networks)
        self._rows = max(
            encoder.rows_in(_CHUNK_VALUES), min(_CHUNK_ROWS, encoder.rows_in(_MOST_VALUES))
        )

    def copies(self, networks: list[Sequential]) -> bool:
        """Whether these are still the networks, and unchanged."""
        return _stamps(networks) == self._stamps

    def outputs(self, packed: Packed) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Runs of the rows, and each network's `(rows, outputs)` for them.

        Sparse rows, and a few of any kind, read only the first weights that they need.
        """
        encoder, numbers = self._encoder, self._encoder.numbers_
        if not packed.categories and numbers.keeps_sparse(packed.numbers):
            yield from self._from_sparse(packed.numbers)
        elif packed.rows <= _FEW_ROWS and encoder.n_features_out_ * self._hidden > _LARGE_WEIGHT:
            changes = encoder.expand(packed) - self._split.typical
            rows, columns = changes.nonzero()
            edges = rows.searchsorted(np.arange(packed.rows + 1))
            yield slice(None), self._from_changes(changes[rows, columns], columns, edges)
        else:
            for where, piece in packed.pieces(self._rows):
                x = encoder.expand(piece)
                yield where, [network.predict(x) for network in self._whole]

    def _from_sparse(self, x: Matrix) -> Iterator[tuple[slice, list[np.ndarray]]]:
        numbers, rows = self._encoder.numbers_, max(1, _CHUNK_VALUES // self._hidden)
        for start in range(0, x.shape[0], rows):
            edges = x.indptr[start : start + rows + 1]  # slicing `x` itself would copy
            stored = slice(edges[0], edges[-1])
            columns = x.indices[stored].astype(np.intp)
            changes = numbers.stored(x.data[stored], columns)
            changes -= numbers.typical.take(columns)
            yield slice(start, start + rows), self._from_changes(changes, columns, edges - edges[0])

    def _from_changes(
        self, values: np.ndarray, columns: np.ndarray, edges: np.ndarray
    ) -> list[np.ndarray]:
        """The outputs for the typical row plus each row of a CSR matrix."""
        weight, _, start, tails = self._split
        hidden = start[None].repeat(len(edges) - 1, 0)
        tables.add_products(values, columns, edges, weight, hidden)
        parts = hidden.reshape(len(hidden), len(self._networks), -1).swapaxes(0, 1)
        return [tail.predict(part) for tail, part in zip(tails, parts)] or list(parts)

    @lazy
    def _whole(self) -> list[Sequential]:
        return [_double(each.layers, each.state_dict(), each) for each in self._networks]

    @lazy
    def _split(self) -> _Split:
        weights, biases, tails = [], [], []
        for network in self._networks:
            layers, state = network.layers, network.state_dict()
            _, head = fold(layers[:1], state, "float64")
            weights.append(head["0.weight"].T)
            biases.append(head["0.bias"])
            keys = ((key, *key.split(".", 1)) for key in state if not key.startswith("0."))
            rest = {f"{int(position) - 1}.{name}": state[key] for key, position, name in keys}
            tails += [_double(layers[1:], rest, network)] if layers[1:] else []
        weight, typical = np.hstack(weights), self._encoder.numbers_.typical
        typical = np.pad(typical, (0, len(weight) - len(typical)))
        hidden = np.hstack(biases) + np.einsum("i,ij->j", typical, weight)
        dtype = np.float32 if (weight.astype(np.float32) == weight).all() else np.float64
        return _Split(np.ascontiguousarray(weight, dtype), typical, hidden, tails)


def _stamps(networks: list[Sequential]) -> list[tuple[object, int]]:
    return [(network._state, network._state.buffers.version) for network in networks]


def _double(
    layers: tuple[Layer, ...], state: Mapping[str, np.ndarray], source: Sequential
) -> Sequential:
    eps = float(np.finfo(DTYPES[source.precision]).eps)  # what an RMSNorm's None meant in training
    same = (replace(x, eps=x.eps or eps) if isinstance(x, RMSNorm) else x for x in layers)
    copy = Sequential(*same, device=source.device, precision="float64")
    copy.load_state_dict(state)
    return copy
