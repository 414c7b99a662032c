"""The fitted networks, and their mean prediction."""

import functools
from typing import Any

import numpy as np

from fastnn import Sequential
from fastnn.plan.network import DIRECTION
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.parameters import Architecture
from fastnn.sklearn.targets import Target

_CHUNK_VALUES = 1 << 22  # features made dense at a time


class Ensemble:
    """Networks of one architecture between an encoder and a target. `seed` fixes their draws."""

    def __init__(
        self, encoder: TableEncoder, target: Target, architecture: Architecture, seed: int
    ) -> None:
        self.encoder, self.target, self.architecture, self.seed = (
            encoder,
            target,
            architecture,
            seed,
        )
        self.networks: list[Sequential] = []

    def add_network(self, bias: np.ndarray, device: str) -> None:
        """It starts by predicting `bias`, and ignores a feature until that first varies."""
        widths = self.encoder.n_features_out_, self.target.outputs
        network = self.architecture.build(*widths, self.seed + len(self.networks), device)
        state, last = network.state_dict(), len(network.layers) - 1
        first = "0.weight" if "0.weight" in state else f"0.{DIRECTION}"
        state[first][:, self.encoder.numbers_.idle] = 0
        state[f"{last}.weight"][:], state[f"{last}.bias"][:] = 0, bias
        network.load_state_dict(state)
        self.networks.append(network)

    def changed(self) -> None:
        """Call it whenever the networks change."""
        vars(self).pop("_doubles", None)

    @functools.cached_property
    def _doubles(self) -> list[Sequential]:
        """float64 copies. In float32, a row's last digits would depend on the size of its batch."""
        copies = []
        for network in self.networks:
            copies.append(Sequential(*network.layers, device=network.device, precision="float64"))
            copies[-1].load_state_dict(network.state_dict())
        return copies

    def mean(self, X: Any) -> np.ndarray:
        """`(rows, outputs)`: the mean of the networks' activated outputs."""
        packed = self.encoder.pack(X)
        mean = np.empty((packed.rows, self.target.outputs))
        for where, piece in packed.pieces(self.encoder.rows_in(_CHUNK_VALUES)):
            x = self.encoder.expand(piece)
            outputs = np.array([network.predict(x) for network in self._doubles])
            np.add.reduce(self.target.activate(outputs), out=mean[where])
        mean /= len(self.networks)
        return mean

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_doubles"}
