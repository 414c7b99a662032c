"""The model that users hold."""

import functools
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastnn import arguments, atomic, devices
from fastnn.cpu import embedded
from fastnn.errors import DeviceError
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Adam, Optimizer
from fastnn.nn import data, files, tensors
from fastnn.nn.fitting import Fit, History, check_validation, checked_callbacks, mean_loss
from fastnn.nn.folding import Inference
from fastnn.nn.freezing import freeze
from fastnn.nn.group import Group
from fastnn.nn.inference import infer, output
from fastnn.nn.initial import initial
from fastnn.nn.state import Snapshot, State
from fastnn.nn.trainer import Trainer, batch_table, check_batch_rows, rows_so_far, update_of
from fastnn.plan import lowering
from fastnn.plan.backend import DTYPES, Backend, Feed, Precision, Program
from fastnn.plan.fixed_layers import FixedLayer
from fastnn.plan.layers import Layer, checked
from fastnn.plan.network import Network
from fastnn.plan.primitives import Frozen

_DEFAULT_OPTIMIZER = Adam()


class _Pending(NamedTuple):
    """A `forward` whose program still holds what its `backward` needs."""

    program: Program
    table: np.ndarray
    version: int


class Sequential:
    """A stack of layers from `(rows, inputs)` to `(rows, outputs)`, with all its state.

    `seed` fixes the initial weights, the shuffles and the dropout masks. `device` is "cpu", "cuda"
    or "cuda:N". `precision` is "float32", "float64" or "bfloat16". There is no training mode:
    `fit`, `train_step` and `forward` train, and `predict` and `evaluate` change nothing.
    """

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
        self._layers, self._lock = layers, threading.RLock()
        self._install(network, backend, precision, initial(network, dtype, seed))

    def _install(
        self, network: Network, backend: Backend, precision: Precision, start: Snapshot
    ) -> None:
        self._state = State(network, backend, precision, start)
        self._trainer = Trainer(self._state)
        self._inference = Inference(self._layers, self._state)
        self._pending: _Pending | None = None
        self._has_gradients = False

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
        with self._lock:
            old, has_gradients = self._state, self._has_gradients
            if backend is not old.backend:
                self._install(old.network, backend, self.precision, old.view())
                if has_gradients:
                    self._state.reserve(0)
                    self._state.write(old.buffers.gradients, self._state.buffers.gradients)
                    self._has_gradients = True
        return self

    def predict(self, X: Any) -> Any:
        """The last layer's `(rows, outputs)` for `X` of `(rows, inputs)`, in inference mode.

        The result is on the device of `X`. Any number of threads may call this at once.
        """
        state = self._inference.state()
        return infer(state, state.predictors, lowering.prediction, X, state.network.outputs)

    def jacobian(self, X: Any) -> Any:
        """The `(rows, outputs, inputs)` derivatives of `predict` for `X` of `(rows, inputs)`.

        It costs a forward pass, and one more pass for each input or each output, whichever are
        fewer. With layer norm or its relatives, it is always one for each output.
        """
        state = self._inference.state()
        outputs, inputs = state.network.outputs, state.network.inputs
        flat = infer(state, state.differentiators, lowering.jacobian, X, outputs * inputs)
        return flat.reshape((flat.shape[0], outputs, inputs))

    def evaluate(
        self, X: Any, y: Any, *, loss: str | LossFunction, sample_weight: Any = None
    ) -> float:
        """The mean loss in inference mode. `X` is `(rows, inputs)`; the rest is as for `fit`."""
        state = self._state
        loss = data.loss_function(loss)
        return mean_loss(state, data.dataset(state, loss, X, y, sample_weight, streamed=True))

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
            patience: stop after this many epochs with no better validation loss. Unless it
                diverges, the model is then as it was after the best epoch.
            callbacks: each is called as `callback(model, history)` after each epoch, and stops the
                training by returning True.
            recalibrate: end by measuring batch norm's statistics on a sample of `X`.
            freeze_statistics: train with batch norm's stored statistics, and keep them. None does
                so when a model that was fitted on more rows gets fewer than 256.
            progress: show a bar. None does so on a terminal or in a notebook.
            comm: an mpi4py communicator. Each rank passes its own rows, `batch_size` is that of
                all together, and all end with the same model.
        """
        group = Group(comm)
        with self._lock, group.running():
            with group.together():
                loss, callbacks = data.loss_function(loss), checked_callbacks(callbacks)
                check_validation(validation_data, patience)
                update_of(optimizer)
                options: dict[str, Any] = {
                    "optimizer": optimizer,
                    "epochs": arguments.integer("epochs", epochs, 0),
                    "batch_size": arguments.integer("batch_size", batch_size),
                    "shuffle": arguments.flag("shuffle", shuffle),
                    "patience": None
                    if patience is None
                    else arguments.integer("patience", patience, 0),
                    "recalibrate": arguments.flag("recalibrate", recalibrate),
                    "freeze_statistics": freeze_statistics,
                }
            if group.peers:
                self._join(
                    group, loss=loss, use_of_validation_data=bool(validation_data), **options
                )
            prepare = functools.partial(data.dataset, self._state, loss, group=group, streamed=True)
            fit = Fit(
                self._trainer,
                prepare(X, y, sample_weight),
                prepare(*validation_data, role="validation ") if validation_data else None,
                callbacks=[functools.partial(self._call_back, callback) for callback in callbacks],
                **options,
            )
            self._has_gradients = False
            return fit.run(progress)

    def _join(self, group: Group, **options: object) -> None:
        """Checks that all ranks train one model alike, and gives each its own GPU if it can."""
        fixed = [layer for layer in self._layers if isinstance(layer, FixedLayer)]
        digests = [
            zlib.crc32(np.asarray(v).tobytes()) for layer in fixed for v in vars(layer).values()
        ]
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
        """One update on one batch, with shapes as for `fit`. Returns the loss before the update."""
        update = update_of(optimizer)
        with self._lock:
            state = self._state
            feed, objective, *_ = data.dataset(state, data.loss_function(loss), x, y, sample_weight)
            check_batch_rows(state, feed.rows)
            state.reserve(update.rule.moments)
            self._has_gradients = False
            with state.program(feed.rows, lowering.training, objective, update, False) as program:
                table, tracked = batch_table(0, feed.rows), rows_so_far(state, feed.rows)
                (total,) = self._trainer.run(program, feed, table, optimizer, tracked).tolist()
            return total / feed.rows

    def forward(self, x: Any) -> Any:
        """A training-mode pass from `(rows, inputs)` to `(rows, outputs)`, for your own loss."""
        with self._lock:
            state = self._state
            x = data.matrix("x", x, state.network.inputs)
            home, rows, x = devices.backend_of(x), x.shape[0], data.staged(state, x)
            check_batch_rows(state, arguments.integer("the number of rows", rows))
            data.check_inputs("x", x, state)
            state.reserve(0)
            self._pending, table = None, batch_table(0, rows)
            out = output(state, home, (rows, state.network.outputs))
            with state.program(rows, lowering.differentiation) as program:
                self._trainer.keep_snapshot()
                self._trainer.count_passes(table, rows_so_far(state, rows))
                program.run(Feed(rows, x, out=out), table)
            state.changed()
            self._trainer.check_statistics()
            self._pending = _Pending(program, table, state.buffers.version)
            return devices.move(out, home)

    def backward(self, dy: Any) -> Any:
        """From the gradient of `forward`'s `(rows, outputs)` to that of its `(rows, inputs)`.

        It uses up the latest `forward`, and overwrites what `gradients` and `step` read.
        """
        with self._lock:
            state = self._state
            if not self._pending:
                raise RuntimeError("backward needs a forward before it, and uses each one up")
            program, table, version = self._pending
            if version != state.buffers.version:
                raise RuntimeError("the model has changed since forward; call forward again")
            dy, rows = data.matrix("dy", dy, state.network.outputs), int(table["rows"][0])
            if dy.shape[0] != rows:
                raise ValueError(
                    f"dy must have the {rows} rows that forward had, got {dy.shape[0]}"
                )
            home, dy = devices.backend_of(dy), data.staged(state, dy)
            data.check_values("dy", dy, state.result_dtype)
            out = output(state, home, (rows, state.network.inputs))
            self._pending = None
            program.run(Feed(rows, dy, out=out), table, 1)
            self._has_gradients = True
            return devices.move(out, home)

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the gradients from `backward`, with the keys and shapes of `state_dict`."""
        with self._lock:
            self._expect_gradients()
            network, flat = self._state.network, devices.to_host(self._state.buffers.gradients)
            return {
                k: v.copy() for k, v in tensors.views(network, network.parameters, flat).items()
            }

    def step(self, optimizer: Optimizer = _DEFAULT_OPTIMIZER) -> None:
        """Updates the parameters with the gradients from `backward`."""
        update = update_of(optimizer)
        with self._lock:
            self._expect_gradients()
            self._state.reserve(update.rule.moments)
            with self._state.program(1, lowering.updating, update) as program:
                self._trainer.run(program, Feed(1, None), batch_table(0, 1), optimizer)

    def _expect_gradients(self) -> None:
        if not self._has_gradients:
            raise RuntimeError("there are no gradients; call forward and backward first")

    def reset_optimizer(self) -> None:
        """Forgets the optimizer's moments and step count, and restarts every schedule."""
        with self._lock:
            counters = self._state.counters
            counters.optimizer, counters.optimizer_steps, counters.schedules = None, 0, {}
            self._state.clear_moments()
            self._trainer.settle()

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and statistics, under `torch.nn.Sequential`'s keys.

        A `Linear` weight is `(out, in)`. Statistics are float64.
        """
        return tensors.export(self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces all parameters and statistics. The optimizer's moments stay as they are."""
        with self._lock:
            tensors.load(self._state, state_dict)
            self._trainer.settle()

    def save(self, path: atomic.PathLike) -> None:
        """Writes one safetensors file with all that `fastnn.load` needs to predict or to resume.

        A failure leaves an older file at `path` whole.
        """
        with self._lock:
            files.save(path, self._layers, self._state)

    def as_njit(self, *, jacobian: bool = False) -> Callable[..., None]:
        """A frozen copy of `predict` for one row, to call inside `@njit` and `prange` code.

        It is `f(x, out)`, for `(inputs,)` and `(outputs,)`, or with `jacobian`, `f(x, out, jac)`,
        where `jac` is `(outputs, inputs)`. It runs on the CPU, with no GIL and no allocation.
        """
        return embedded.compiled(self._frozen(), jacobian)

    def _frozen(self) -> Frozen:
        with self._lock:
            return freeze(self._layers, self._state)

    def __repr__(self) -> str:
        return tensors.summary(
            self._state.network, f"Sequential on {self.device}, {self.precision}"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            return self._layers, self.device, self.precision, self._state.view().on_host()

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        self._layers, device, precision, snapshot = saved
        self._lock = threading.RLock()
        try:
            backend = devices.backend_named(device)
        except DeviceError as error:
            warnings.warn(
                f"this model was on {device}, and opens on the CPU: {error}", stacklevel=2
            )
            backend = devices.CPU
        self._install(Network(self._layers, DTYPES[precision]), backend, precision, snapshot)
