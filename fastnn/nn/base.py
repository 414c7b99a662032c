"""What a model holds, and how that is made, moved, copied and stored."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from fastnn import arguments, atomic, devices
from fastnn.errors import DeviceError
from fastnn.layers.linear import Layer, checked
from fastnn.nn import files, parts, tensors
from fastnn.nn.files.contents import Contents
from fastnn.nn.inference import Inference
from fastnn.nn.initial import blank, initial
from fastnn.nn.locks import Locks
from fastnn.nn.state import Snapshot, State
from fastnn.nn.training import curvature
from fastnn.nn.training.by_hand import ByHand
from fastnn.nn.training.trainer import Trainer
from fastnn.pickles import Picklable, PlainState
from fastnn.plan.backend import DTYPES, Backend, Precision
from fastnn.plan.network import Network

_NUMBERING = "Each model counts as its layers here. Leave one out with a slice, such as model[:-1]."


class Model(Picklable):
    """All of a `Sequential` but its passes over data."""

    _state: State
    _alike: tuple[Layer, ...] = ()  # another model's layers, which are known to equal its own

    def __init__(
        self,
        *layers: "Layer | Model",
        seed: int | None = None,
        device: str | None = None,
        precision: Precision | None = None,
    ) -> None:
        models = [each for each in layers if isinstance(each, Model)]
        stack: list[Layer] = []
        carried = []
        for each in layers:
            if isinstance(each, Model):
                carried.append(parts.Part(each._state, range(len(each.layers)), len(stack)))
            stack += each.layers if isinstance(each, Model) else [each]
        if device is None:
            device = parts.common("device", [each.device for each in models], "cpu")
        if precision is None:
            shared = parts.common("precision", [each.precision for each in models], "float32")
            precision = cast(Precision, shared)
        dtype = DTYPES[arguments.choice("precision", precision, DTYPES)]
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        self._layers, self._locks = checked(tuple(stack)), Locks()
        try:
            network = Network(self._layers, dtype)
        except ValueError as error:
            if models:
                error.add_note(_NUMBERING)
            raise
        backend = devices.backend_named(device)
        self._install(network, backend, precision, initial(network, dtype, seed))
        if carried:
            parts.carry(carried, self._state)

    @classmethod
    def _of(
        cls, layers: tuple[Layer, ...], backend: Backend, precision: Precision, start: Snapshot
    ) -> Self:
        self = object.__new__(cls)
        self._layers, self._locks = layers, Locks()
        self._install(Network(layers, DTYPES[precision]), backend, precision, start)
        return self

    def _install(
        self, network: Network, backend: Backend, precision: Precision, start: Snapshot
    ) -> None:
        state = State(network, backend, precision, start, self._locks)
        readers = [Inference(self._layers, state, jacobian) for jacobian in (False, True)]
        self._state, self._trainer = state, Trainer(state)
        self._predictor, self._differentiator = readers
        self._by_hand = ByHand(self._trainer)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, as they were given, with those of any model in its place."""
        return self._layers

    @property
    def device(self) -> str:
        """Where the state is: "cpu" or "cuda:N"."""
        return self._state.backend.name

    @property
    def precision(self) -> Precision:
        """The precision that the model was made with."""
        return self._state.buffers.precision

    @property
    def steps(self) -> int:
        """How many optimizer steps the model has taken."""
        return self._state.counters.steps

    def to(self, device: str) -> Self:
        """Moves all state to `device`, and returns the model."""
        backend = devices.backend_named(device)
        with self._locks.training:
            old, by_hand = self._state, self._by_hand
            if backend is not old.backend:
                self._install(old.network, backend, self.precision, old.view())
                self._by_hand.take_over(by_hand)
        return self

    def reset_optimizer(self) -> None:
        """Forgets the optimizer's moments and step count, and restarts every schedule."""
        with self._locks.training:
            counters, arrays = self._state.view()
            fresh = replace(counters, optimizer=None, optimizer_steps=0, waiting=(), curvature=None)
            fresh.schedules = {}
            self._state.restore(Snapshot(fresh, arrays[:2]))

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and statistics, under `torch.nn.Sequential`'s keys.

        A `Linear` weight is `(out, in)`. Statistics are float64.
        """
        return self._state.read(tensors.export, self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces all parameters and statistics. The optimizer's moments stay as they are."""
        with self._locks.training:
            tensors.load(self._state, state_dict)

    def __getitem__(self, chosen: slice) -> Self:
        """A new model of a slice of `layers`, with a copy of their parameters and statistics."""
        source, own = self._state, parts.positions(chosen, len(self._layers))
        layers = self._layers[own.start : own.stop]
        start = blank(Network(layers, source.dtype), source.dtype)
        start.counters.order_key = source.counters.order_key
        start.counters.noise_key = source.counters.noise_key
        part = self._of(layers, source.backend, self.precision, start)
        parts.carry([parts.Part(source, own, 0)], part._state)
        return part

    def blend(self, other: "Model", fraction: float) -> None:
        """Moves the parameters and statistics by `fraction` of the way to those of `other`.

        That is a model of the same layers, on any device. The optimizer's moments stay as they are.
        """
        if not isinstance(other, Model):
            raise TypeError(f"blend needs a model, got {type(other).__name__}")
        if other._layers is not self._alike:
            parts.check_alike(self._layers, other._layers)
            self._alike = other._layers
        fraction = arguments.number("fraction", fraction, "[0, 1]")
        if fraction and other is not self:
            with self._locks.training:
                parts.blend(self._state, other._state, fraction)

    def save(self, path: atomic.PathLike) -> None:
        """Writes one safetensors file with all that `fastnn.load` needs to predict or to resume.

        A failure leaves an older file at `path` whole.
        """
        with self._locks.training:
            files.save(path, self._layers, self._state)

    def __repr__(self) -> str:
        title = f"Sequential on {self.device}, {self.precision}"
        return tensors.summary(self._state.network, title)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        with self._locks.training:
            twin = self._of(self._layers, self._state.backend, self.precision, self._state.view())
            if arrays := twin._state.counters.curvature:
                twin._state.counters.curvature = curvature.copied(arrays)
        vars(twin).update(copy.deepcopy(self._attributes(), (memo or {}) | {id(self): twin}))
        return twin

    __copy__ = __deepcopy__

    def _attributes(self) -> dict[str, Any]:
        """Those that the user has set."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _plain(self) -> PlainState:
        with self._locks.training:
            training, arrays = files.encode_state(self._state)
            arrays = {key: np.array(array) for key, array in arrays.items()}  # some are views
        description = {"layers": self._layers, "device": self.device, "precision": self.precision}
        return description | {"training": training, "tensors": arrays, "own": self._attributes()}

    def _set_plain(self, state: PlainState) -> None:
        self._layers, self._locks, precision = state["layers"], Locks(), state["precision"]
        try:
            backend = devices.backend_named(state["device"])
        except DeviceError as error:
            message = f"this model was on {state['device']}, and opens on the CPU: {error}"
            warnings.warn(message, stacklevel=2)
            backend = devices.CPU
        network = Network(self._layers, DTYPES[precision])
        contents = Contents.of_arrays(state["tensors"])
        snapshot = files.decode_state(network, precision, state["training"], contents)
        self._install(network, backend, precision, snapshot)
        vars(self).update(state["own"])
