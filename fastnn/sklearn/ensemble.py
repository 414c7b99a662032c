"""The fitted networks, and their mean prediction."""

import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from fastnn import Sequential
from fastnn.pickles import PlainState
from fastnn.sklearn import networks
from fastnn.sklearn.doubles import Doubles
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.intervals import Intervals
from fastnn.sklearn.linear import trend
from fastnn.sklearn.linear.blend import Blend
from fastnn.sklearn.parameters import Architecture
from fastnn.sklearn.styles import Style
from fastnn.sklearn.targets import Classes, Numbers, Target

_OPTIONAL = "styles", "single", "weights", "importances"  # which an older state lacks


class Ensemble:
    """Networks of one architecture between an encoder and a target. `seed` fixes their draws.

    `noise` is about the error of their outputs, and at most 1. `carried_at` is the first network's
    step when they were last carried over, and so lost their optimizer's moments.

    Each fold has a network of each of a number of `styles`, in turn. If styles have been mixed,
    the networks have `weights`; otherwise their activated outputs are averaged.
    """

    def __init__(
        self, encoder: TableEncoder, target: Target, architecture: Architecture, seed: int
    ) -> None:
        self.encoder, self.target = encoder, target
        self.architecture, self.seed = architecture, seed
        self.networks: list[Sequential] = []
        self.blend: Blend | None = None
        self.noise, self.carried_at = 1.0, 0
        self.styles, self.single = 1, False  # whether `X` was float32
        self.weights: np.ndarray | None = None
        self.intervals: Intervals | None = None
        self.importances: np.ndarray | None = None
        self._doubles: Doubles | None = None

    def add_network(self, style: Style, bias: np.ndarray, device: str, solver: str) -> None:
        widths, architecture = (
            (self.encoder.n_features_out_, self.target.outputs),
            self.architecture,
        )
        if solver == "lbfgs":  # which needs the same loss at each look
            architecture = architecture._replace(dropout=0.0)
        network = architecture.build(*widths, style, self.seed + len(self.networks), device)
        networks.start(network, bias, self.encoder.numbers_.idle, solver)
        self.networks.append(network)

    def extended(self, encoder: TableEncoder, target: Target, rows: int) -> Self:
        """The same networks, between an encoder and a target that have had `rows` more.

        It has no `intervals`, which more training would make wrong.
        """
        new = type(self)(encoder, target, self.architecture, self.seed)
        new.networks, conversion = self.networks, target.conversion(self.target)
        new.noise, new.carried_at = self.noise, self.carried_at
        new.styles, new.weights, new.importances = self.styles, self.weights, self.importances
        new.single = self.single
        if conversion or encoder.differs(self.encoder):
            new.carried_at = self.networks[0].steps
            first_weight = functools.partial(encoder.carried, self.encoder)
            new.networks = [
                networks.carried(network, seed, first_weight, conversion)
                for seed, network in enumerate(self.networks, self.seed + encoder.n_features_out_)
            ]
        if self.blend:
            new.blend = self.blend.faded(rows, self.encoder, encoder, target, conversion)
        return new

    def steps_since_carried(self) -> int | None:
        return self.networks[0].steps - self.carried_at if self.carried_at else None

    def note_loss(self, loss: float, weight: float) -> None:
        """Moves `noise` by this part of the way to what the loss shows of it."""
        if self.target.activation == "identity":
            self.noise += weight * (min(loss, 1.0) ** 0.5 - self.noise)

    def mean(self, X: Any, linear: bool) -> np.ndarray:
        """`(rows, outputs)`: the mean of the activated outputs, with the `linear` parts or not."""
        packed = self.encoder.pack(X)
        mean = np.empty((packed.rows, self.target.outputs))
        for where, outputs in self._trended(packed) if linear else self._outputs(packed, False):
            mean[where] = self.pooled(outputs, self.weights).T
        return self.blend.hedged(mean) if linear and self.blend else mean

    def pooled(self, outputs: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """From `(networks, outputs, rows)` to the activated `(outputs, rows)`."""
        if weights is None:
            return self.target.activate(outputs).sum(0) / len(outputs)
        return self.target.pooled(outputs, weights)

    def _outputs(self, packed: Packed, blended: bool) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, and their `(networks, outputs, rows)`: NumPy is slow along a short end."""
        doubles = self._doubles
        if doubles is None or not doubles.copies(self.networks):
            doubles = self._doubles = Doubles(self.encoder, self.networks)
        for where, found in doubles.outputs(packed):
            outputs = np.array([each.T for each in found])
            if blended and self.blend:
                piece = packed if outputs.shape[2] == packed.rows else packed.take(where)
                outputs = self.blend.applied(outputs, self.encoder, piece)
            yield where, outputs

    def _trended(self, packed: Packed) -> Iterator[tuple[Any, np.ndarray]]:
        """`_outputs`, of which those of rows beyond the training range come again, or only then."""
        beyond = trend.beyond(self.encoder, packed)
        if 2 * len(beyond) <= packed.rows:
            yield from self._outputs(packed, True)
        else:  # a row within the ranges is its own edge
            beyond = np.arange(packed.rows)
        for lines in trend.lines(self.encoder, packed, beyond, self.noise) if len(beyond) else ():
            at_points = np.concatenate([each for _, each in self._outputs(lines.points, True)], 2)
            yield lines.rows, lines.outputs(at_points, self.target)

    def plain(self) -> PlainState:
        return {
            "encoder": self.encoder,
            "target": self.target.plain(),
            "architecture": self.architecture._asdict(),
            "seed": self.seed,
            "networks": self.networks,
            "noise": self.noise,
            "carried_at": self.carried_at,
            "blend": self.blend and self.blend.plain(),
            "intervals": self.intervals and self.intervals.plain(),
            **{name: getattr(self, name) for name in _OPTIONAL},
        }

    @classmethod
    def from_plain(cls, state: PlainState) -> Self:
        target = (Classes if "classes" in state["target"] else Numbers).from_plain(state["target"])
        self = cls(state["encoder"], target, Architecture(**state["architecture"]), state["seed"])
        self.networks = list(state["networks"])
        self.noise, self.carried_at = state["noise"], state["carried_at"]
        self.blend = state["blend"] and Blend.from_plain(state["blend"])
        self.intervals = Intervals.from_plain(kept) if (kept := state.get("intervals")) else None
        vars(self).update({name: state[name] for name in _OPTIONAL if name in state})
        return self
