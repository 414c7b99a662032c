"""The model that users hold."""

import copy
import functools
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastnn import arguments, atomic, devices
from fastnn.errors import DeviceError
from fastnn.export import njit
from fastnn.export.folding import Folded
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Adam, Optimizer
from fastnn.layers.fixed import FixedLayer
from fastnn.layers.linear import Layer, checked
from fastnn.nn import files, tensors
from fastnn.nn.data import datasets
from fastnn.nn.data.group import Group
from fastnn.nn.files.contents import Contents
from fastnn.nn.inference import Inference, output
from fastnn.nn.initial import initial
from fastnn.nn.locks import Locks
from fastnn.nn.state import Snapshot, State
from fastnn.nn.training.fitting import Callback, Fit, check_validation, checked_callbacks, mean_loss
from fastnn.nn.training.history import History
from fastnn.nn.training.trainer import Trainer, check_batch_rows, update_of
from fastnn.pickles import Picklable, PlainState
from fastnn.plan.backend import DTYPES, Backend, Feed, Precision, Program
from fastnn.plan.network import Network

_DEFAULT_OPTIMIZER = Adam()


class _Pending(NamedTuple):
    """A `forward` whose program still holds what its `backward` needs."""

    program: Program
    table: np.ndarray
    stamp: int


class Sequential(Picklable):
    """A stack of layers from `(rows, inputs)` to `(rows, outputs)`, with all its state.

    `seed` fixes the initial weights, the shuffles and the dropout masks. `device` is "cpu", "cuda"
    or "cuda:N". `precision` is "float32", "float64" or "bfloat16". There is no training mode:
    `fit`, `train_step` and `forward` train, and `predict` and `evaluate` change nothing.
    """

    _validation: Any = None  # during `fit`, its loss and its `validation_data`

    def __init__(
        self,
        *layers: Layer,
        seed: int | None = None,
        device: str = "cpu",
        precision: Precision = "float32",
    ) -> None:
        dtype = DTYPES[arguments.choice("precision", precision, DTYPES)]
        seed = None if seed is None else arguments.integer("seed", seed, 0)
        network, backend = Network(checked(layers), dtype), devices.backend_named(device)
        self._layers, self._locks = layers, Locks()
        self._install(network, backend, precision, initial(network, dtype, seed))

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
        self._pending: _Pending | None = None
        self._gradient_rows = 0  # of the `backward` whose gradients the buffer holds, if any

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, as they were given."""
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
            old, gradient_rows = self._state, self._gradient_rows
            if backend is not old.backend:
                self._install(old.network, backend, self.precision, old.view())
                if gradient_rows:
                    self._state.reserve(0)
                    self._state.write(old.buffers.gradients, self._state.buffers.gradients)
                    self._gradient_rows = gradient_rows
        return self

    def predict(self, X: Any) -> Any:
        """The last layer's `(rows, outputs)` for `X` of `(rows, inputs)`, in inference mode.

        The result is on the device of `X`. Any number of threads may call this at once, also while
        one trains the model: all rows get the same state, from between two steps.
        """
        return self._predictor.run(X)

    def jacobian(self, X: Any) -> Any:
        """The `(rows, outputs, inputs)` derivatives of `predict` for `X` of `(rows, inputs)`.

        It costs a forward pass, and one more pass for each input or each output, whichever are
        fewer.
        """
        flat, network = self._differentiator.run(X), self._state.network
        return flat.reshape((flat.shape[0], network.outputs, network.inputs))

    def evaluate(
        self, X: Any, y: Any, *, loss: str | LossFunction, sample_weight: Any = None
    ) -> float:
        """The mean loss in inference mode. `X` is `(rows, inputs)`; the rest is as for `fit`.

        Behind `Unstandardize`, a built-in loss is in standardized units, and a `Loss` in those of
        `y`.
        """
        state = self._state
        loss = datasets.loss_function(loss)
        return mean_loss(state, datasets.dataset(state, loss, X, y, sample_weight, streamed=True))

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | LossFunction,
        epochs: int,
        optimizer: Optimizer = _DEFAULT_OPTIMIZER,
        batch_size: int = 128,
        shuffle: bool = True,
        sample_weight: Any = None,
        validation_data: tuple[Any, ...] | None = None,
        patience: int | None = None,
        callbacks: Iterable[Callable[["Sequential", History], object]] = (),
        recalibrate: bool = True,
        freeze_statistics: bool | None = None,
        progress: bool | None = None,
        comm: Any = None,
    ) -> History:
        """Trains on `X` of `(rows, inputs)`. A second call goes on where the first one ended.

        Args:
            y: `(rows, outputs)`; or `(rows,)` for one output, or for the classes of cross-entropy.
            sample_weight: `(rows,)`, divided by its mean. Rows of weight 0 are left out.
            validation_data: `(X, y)` or `(X, y, sample_weight)`, evaluated after each epoch.
            patience: stop after this many epochs with no better validation loss. However the
                training ends, the model is then as it was after the best epoch.
            callbacks: each is called as `callback(model, history)` after each epoch, and stops the
                training by returning True.
            recalibrate: end by measuring batch norm's statistics on a sample of `X`.
            freeze_statistics: train with batch norm's stored statistics, and keep them. None does
                so if they serve `X` better than statistics measured on it would.
            progress: show a bar. None does so on a terminal or in a notebook.
            comm: an mpi4py communicator. Each rank passes its own rows, `batch_size` is that of
                all together, and all end with the same model.
        """
        group, flag, integer = Group(comm), arguments.flag, arguments.integer
        with self._locks.training, group.running():
            with group.together():
                loss, callbacks = datasets.loss_function(loss), checked_callbacks(callbacks)
                check_validation(validation_data, patience)
                update_of(optimizer)
                if freeze_statistics is not None:
                    freeze_statistics = flag("freeze_statistics", freeze_statistics)
                options: dict[str, Any] = {
                    "optimizer": optimizer,
                    "epochs": integer("epochs", epochs, 0),
                    "batch_size": integer("batch_size", batch_size),
                    "shuffle": flag("shuffle", shuffle),
                    "patience": None if patience is None else integer("patience", patience, 0),
                    "recalibrate": flag("recalibrate", recalibrate),
                    "freeze_statistics": freeze_statistics,
                }
            if group.ranks:
                validates = bool(validation_data)
                self._join(group, loss=loss, use_of_validation_data=validates, **options)
            state = self._state
            prepare = functools.partial(datasets.dataset, state, loss, group=group, streamed=True)
            training = prepare(X, y, sample_weight)
            validation = prepare(*validation_data, role="validation ") if validation_data else None
            with group.together():
                for callback in callbacks:
                    if isinstance(callback, Callback):
                        callback._check(self, validation is not None, group.rank)
            calls = [functools.partial(self._call_back, callback) for callback in callbacks]
            fit = Fit(self._trainer, training, validation, callbacks=calls, **options)
            self._gradient_rows = 0
            self._validation = validation_data and (loss, validation_data)
            try:
                return fit.run(progress)
            finally:
                self._validation = None

    def _join(self, group: Group, **options: object) -> None:
        """Checks that all ranks train one model alike, and gives each its own GPU if it can."""
        fixed = [layer for layer in self._layers if isinstance(layer, FixedLayer)]
        digests = [zlib.crc32(np.asarray(v).tobytes()) for f in fixed for v in vars(f).values()]
        group.expect_same(layers=self._layers, precision=self.precision, **options)
        group.expect_same(**{"data in from_data, by its checksum": digests})
        sharing = [rank for rank, device in group.neighbours(self.device) if device == self.device]
        with group.together():
            if self.device != "cpu" and len(sharing) > 1:
                number = int(self.device.removeprefix("cuda:")) + sharing.index(group.rank)
                self.to(f"cuda:{number % devices.gpu_count()}")

    def _call_back(self, callback: Callable[..., object], history: History) -> object:
        state = self._state
        answer = callback(self, history)
        if self._state is not state:
            raise RuntimeError("a callback must not move the model to another device during fit")
        return answer

    def train_step(
        self,
        x: Any,
        y: Any,
        *,
        loss: str | LossFunction,
        optimizer: Optimizer = _DEFAULT_OPTIMIZER,
        sample_weight: Any = None,
    ) -> float:
        """One update on one batch, with shapes as for `fit`. Returns the loss before the update.

        If it raises, the model is as it was before the call.
        """
        update = update_of(optimizer)
        with self._locks.training:
            state, loss = self._state, datasets.loss_function(loss)
            feed, objective, *_ = datasets.dataset(state, loss, x, y, sample_weight)
            check_batch_rows(state, feed.rows)
            self._trainer.check_schedule(optimizer, 1)
            state.reserve(update.rule.moments)
            self._gradient_rows, trainer = 0, self._trainer
            return trainer.journal.run(trainer.train_step, feed, objective, optimizer, update)

    def forward(self, x: Any) -> Any:
        """A training-mode pass from `(rows, inputs)` to `(rows, outputs)`, for your own loss."""
        with self._locks.training:
            state = self._state
            x = datasets.matrix("x", x, state.network.inputs)
            home, rows, x = devices.backend_of(x), x.shape[0], datasets.staged(state, x)
            check_batch_rows(state, arguments.integer("the number of rows", rows))
            datasets.check_inputs("x", x, state)
            state.reserve(0)
            self._pending, trainer = None, self._trainer
            out = output(state, home, (rows, state.network.outputs))
            program, table = trainer.journal.run(trainer.forward, Feed(rows, x, out=out))
            self._pending = _Pending(program, table, state.stamp)
            return devices.move(out, home)

    def backward(self, dy: Any) -> Any:
        """From the gradient of `forward`'s `(rows, outputs)` to that of its `(rows, inputs)`.

        It uses up the latest `forward`, and overwrites what `gradients` and `step` read.
        """
        with self._locks.training:
            state = self._state
            if not self._pending:
                raise RuntimeError("backward needs a forward before it, and uses each one up")
            program, table, stamp = self._pending
            if stamp != state.stamp:
                raise RuntimeError("the model has changed since forward; call forward again")
            dy, rows = datasets.matrix("dy", dy, state.network.outputs), int(table["rows"][0])
            if dy.shape[0] != rows:
                raise ValueError(f"dy must have the {rows} rows that forward had, got {len(dy)}")
            home, dy = devices.backend_of(dy), datasets.staged(state, dy)
            datasets.check_values("dy", dy, state.result_dtype)
            out = output(state, home, (rows, state.network.inputs))
            self._pending, self._gradient_rows = None, 0
            program.run(Feed(rows, dy, out=out), table, 1)
            self._gradient_rows = rows
            return devices.move(out, home)

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the gradients from `backward`, with the keys and shapes of `state_dict`."""
        with self._locks.training:
            self._expect_gradients()
            network, flat = self._state.network, devices.to_host(self._state.buffers.gradients)
            views = tensors.views(network, network.parameters, flat)
            return {key: view.copy() for key, view in views.items()}

    def step(self, optimizer: Optimizer = _DEFAULT_OPTIMIZER) -> None:
        """Updates the parameters with the gradients from `backward`."""
        update = update_of(optimizer)
        with self._locks.training:
            self._expect_gradients()
            state, trainer = self._state, self._trainer
            trainer.check_schedule(optimizer, 1)
            state.reserve(update.rule.moments)
            gradients = Feed(self._gradient_rows, state.buffers.gradients)
            trainer.journal.run(trainer.step, gradients, optimizer, update)

    def _expect_gradients(self) -> None:
        if not self._gradient_rows:
            raise RuntimeError("there are no gradients; call forward and backward first")

    def reset_optimizer(self) -> None:
        """Forgets the optimizer's moments and step count, and restarts every schedule."""
        with self._locks.training:
            counters, arrays = self._state.view()
            fresh = replace(counters, optimizer=None, optimizer_steps=0, schedules={})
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

    def save(self, path: atomic.PathLike) -> None:
        """Writes one safetensors file with all that `fastnn.load` needs to predict or to resume.

        A failure leaves an older file at `path` whole.
        """
        with self._locks.training:
            files.save(path, self._layers, self._state)

    def as_njit(self, *, jacobian: bool = False) -> Callable[..., None]:
        """A copy of `predict` for one row, as it is now, to call inside `@njit` and `prange` code.

        It is `f(x, out)`, for `(inputs,)` and `(outputs,)`, or with `jacobian`, `f(x, out, jac)`,
        where `jac` is `(outputs, inputs)`. It runs on the CPU, with no GIL and no allocation.
        """
        return njit.compiled(self._folded(jacobian), jacobian)

    def _folded(self, jacobian: bool = False) -> Folded:
        return Folded(self._layers, self.state_dict(), self._state.dtype, jacobian)

    def __repr__(self) -> str:
        title = f"Sequential on {self.device}, {self.precision}"
        return tensors.summary(self._state.network, title)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        with self._locks.training:
            twin = self._of(self._layers, self._state.backend, self.precision, self._state.view())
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
