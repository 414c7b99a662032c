"""The fitted networks, and their mean prediction."""

from typing import Any

import numpy as np

from fastnn import Sequential
from fastnn.plan.parameters import DIRECTION
from fastnn.sklearn.doubles import Doubles
from fastnn.sklearn.encoder import TableEncoder
from fastnn.sklearn.parameters import Architecture
from fastnn.sklearn.targets import Target


class Ensemble:
    """Networks of one architecture between an encoder and a target. `seed` fixes their draws."""

    def __init__(
        self, encoder: TableEncoder, target: Target, architecture: Architecture, seed: int
    ) -> None:
        self.encoder, self.target = encoder, target
        self.architecture, self.seed = architecture, seed
        self.networks: list[Sequential] = []
        self._doubles: Doubles | None = None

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

    def mean(self, X: Any) -> np.ndarray:
        """`(rows, outputs)`: the mean of the networks' activated outputs."""
        packed, doubles = self.encoder.pack(X), self._doubles
        if doubles is None or not doubles.copies(self.networks):
            doubles = self._doubles = Doubles(self.encoder, self.networks)
        mean = np.empty((packed.rows, self.target.outputs))
        for where, outputs in doubles.outputs(packed):
            # NumPy is slow along a short last axis, so the rows go last.
            activated = self.target.activate(np.array([each.T for each in outputs]))
            np.divide(activated.sum(0), len(outputs), out=mean[where].T)
        return mean

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_doubles": None}
