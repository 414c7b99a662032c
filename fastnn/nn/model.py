"""The model that users hold."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastnn import arguments, devices
from fastnn.export import njit
from fastnn.export.folding import Folded
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Adam, Optimizer, QuasiNewton
from fastnn.layers.fixed import FixedLayer
from fastnn.nn import inference
from fastnn.nn.base import Model
from fastnn.nn.data import datasets
from fastnn.nn.data.group import Group
from fastnn.nn.data.terms import Term, checked_terms, term_data
from fastnn.nn.training.fitting import Callback, Fit, check_validation, checked_callbacks, mean_loss
from fastnn.nn.training.full_batch import FullBatchFit
from fastnn.nn.training.history import History
from fastnn.nn.training.landscape import Landscape
from fastnn.nn.training.options import checked_options
from fastnn.nn.training.rates import EVEN, RatesLike
from fastnn.nn.training.trainer import check_batch_rows, update_of

_DEFAULT_OPTIMIZER = Adam()


class Sequential(Model):
    """A stack of layers from `(rows, inputs)` to `(rows, outputs)`, with all its state.

    `seed` fixes the initial weights, the shuffles and the dropout masks. `device` is "cpu", "cuda"
    or "cuda:N". `precision` is "float32", "float64" or "bfloat16". There is no training mode:
    `fit`, `train_step` and `forward` train, and `predict` and `evaluate` change nothing.

    A model among the layers brings its layers and a copy of their parameters and statistics.
    `device` and `precision` are by default those of such models, or else "cpu" and "float32".
    """

    _validation: Any = None  # during `fit`, its loss and its `validation_data`

    def predict(self, X: Any, dropout: int | None = None) -> Any:
        """The last layer's `(rows, outputs)` for `X` of `(rows, inputs)`, in inference mode.

        The result is on the device of `X`. Any number of threads may call this at once, also while
        one trains the model: all rows get the same state, from between two steps. With a seed as
        `dropout`, it is one draw of Monte Carlo dropout, in which each row has its own masks.
        """
        if dropout is None:
            return self._predictor.run(X)
        return inference.draw(self._state, X, arguments.integer("dropout, a seed,", dropout, 0))

    def jacobian(self, X: Any) -> Any:
        """The `(rows, outputs, inputs)` derivatives of `predict` for `X` of `(rows, inputs)`.

        It costs a forward pass, and one more pass for each input or each output, whichever are
        fewer.
        """
        flat, network = self._differentiator.run(X), self._state.network
        return flat.reshape((flat.shape[0], network.outputs, network.inputs))

    def hessian(self, X: Any) -> Any:
        """The `(rows, outputs, inputs, inputs)` second derivatives of `predict` for `X`."""
        flat, network = inference.hessian(self._state, X), self._state.network
        return flat.reshape((flat.shape[0], network.outputs, network.inputs, network.inputs))

    def apply(self, function: Callable[..., Any] | LossFunction, X: Any, y: Any = None) -> Any:
        """The `(rows, expressions)` values of `function(x, u, y)`, such as a residual or a flux.

        The function is as for `LeastSquares`, and may come within one. `y` has any width.
        """
        return inference.apply(self._state, function, X, y)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        loss: str | LossFunction,
        sample_weight: Any = None,
        terms: Iterable[Term] = (),
    ) -> float:
        """The mean loss in inference mode. `X` is `(rows, inputs)`; the rest is as for `fit`.

        Behind `Unstandardize`, a built-in loss is in standardized units, and one of your own in
        those of `y`.
        """
        state, loss = self._state, datasets.loss_function(loss)
        data = datasets.dataset(state, loss, X, y, sample_weight, streamed=True)
        return mean_loss(state, data, *term_data(state, checked_terms(terms)))

    def loss_and_gradient(
        self,
        X: Any,
        y: Any = None,
        *,
        loss: str | LossFunction,
        sample_weight: Any = None,
        terms: Iterable[Term] = (),
    ) -> tuple[float, np.ndarray]:
        """What `evaluate` gives, and its gradient in the order of `vector`. It changes nothing."""
        with self._locks.training:
            state, loss = self._state, datasets.loss_function(loss)
            data = datasets.dataset(state, loss, X, y, sample_weight, streamed=True)
            probe, others = self._trainer.probe(EVEN), term_data(state, checked_terms(terms))
            with contextlib.closing(Landscape(probe, [data, *others])) as landscape:
                point = landscape(probe.vector())
        return point.value, point.gradient

    def vector(self) -> np.ndarray:
        """The parameters as one float64 vector: those of `state_dict`, each flattened, in order."""
        return self._state.read(self._trainer.probe(EVEN).vector)

    def load_vector(self, vector: Any) -> None:
        """The inverse of `vector`. Statistics and the optimizer's moments stay as they are."""
        with self._locks.training:
            state, probe = self._state, self._trainer.probe(EVEN)
            vector, shape = devices.as_host_array("vector", vector), probe.positions.shape
            if vector.shape != shape:
                raise ValueError(f"vector must have shape {shape}, got {vector.shape}")
            datasets.check_values("vector", vector[:, None], state.dtype)
            probe.write(vector, state)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        loss: str | LossFunction,
        epochs: int | None = None,
        steps: int | None = None,
        optimizer: Optimizer | QuasiNewton = _DEFAULT_OPTIMIZER,
        rates: RatesLike = None,
        batch_size: int = 128,
        shuffle: bool = True,
        sample_weight: Any = None,
        terms: Iterable[Term] = (),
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
                For `LeastSquares` and `RowLoss` it has any width, or is None.
            steps: in place of `epochs`. If they end within an epoch, that part is reported as one,
                and the next call with `steps`, as many rows and that `batch_size` goes on there.
            optimizer: with `BFGS` or `LBFGS`, an epoch is one step on all rows.
            rates: factors on the learning rate by layer key, such as `{"0": 0, "2": 0.1}`. A layer
                with 0 is frozen: it gets no gradient, and goes by its stored statistics.
            sample_weight: `(rows,)`, divided by its mean. Rows of weight 0 are left out.
            terms: more rows, each `Term` with a loss of its own that is added to `loss`.
            validation_data: `(X, y)` or `(X, y, sample_weight)`, whose `loss` is evaluated after
                each epoch.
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
        group = Group(comm)
        with self._locks.training, group.running():
            with group.together():
                loss, callbacks = datasets.loss_function(loss), checked_callbacks(callbacks)
                check_validation(validation_data, patience)
                terms, full_batch = checked_terms(terms), isinstance(optimizer, QuasiNewton)
                options = checked_options(
                    optimizer=optimizer,
                    epochs=epochs,
                    steps=steps,
                    batch_size=batch_size,
                    shuffle=shuffle,
                    patience=patience,
                    recalibrate=recalibrate,
                    freeze_statistics=freeze_statistics,
                )
                options["rates"] = self._trainer.checked_rates(rates)
            if group.ranks:
                validates = bool(validation_data)
                self._join(
                    group, loss=loss, terms=terms, use_of_validation_data=validates, **options
                )
            state = self._state
            prepare = functools.partial(datasets.dataset, state, loss, group=group, streamed=True)
            training = prepare(X, y, sample_weight)
            validation = prepare(*validation_data, role="validation ") if validation_data else None
            options["terms"] = term_data(state, terms, group)
            with group.together():
                for callback in callbacks:
                    if isinstance(callback, Callback):
                        callback._check(self, validation is not None, group.rank)
            calls = [functools.partial(self._call_back, callback) for callback in callbacks]
            kind = FullBatchFit if full_batch else Fit
            fit = kind(self._trainer, training, validation, callbacks=calls, **options)
            self._by_hand.gradient_rows = 0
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
        y: Any = None,
        *,
        loss: str | LossFunction,
        optimizer: Optimizer = _DEFAULT_OPTIMIZER,
        rates: RatesLike = None,
        sample_weight: Any = None,
    ) -> float:
        """One update on one batch, with shapes as for `fit`. Returns the loss before the update.

        If it raises, the model is as it was before the call.
        """
        update = update_of(optimizer)
        with self._locks.training:
            state, loss = self._state, datasets.loss_function(loss)
            feed, objective, *_ = datasets.dataset(state, loss, x, y, sample_weight)
            trainer = self._trainer
            rated = EVEN if rates is None else trainer.checked_rates(rates)
            if feed.rows < 2:
                check_batch_rows(state, feed.rows, rated)
            trainer.check_schedule(optimizer, 1)
            state.reserve(update.rule.moments)
            self._by_hand.gradient_rows = 0
            return trainer.journal.run(
                trainer.train_step, feed, objective, optimizer, update, rated
            )

    def forward(self, x: Any, *, rates: RatesLike = None) -> Any:
        """A training-mode pass from `(rows, inputs)` to `(rows, outputs)`, for your own loss.

        `rates` are as for `fit`, and hold for the `backward` and `step` that follow.
        """
        with self._locks.training:
            return self._by_hand.forward(x, rates)

    def backward(self, dy: Any) -> Any:
        """From the gradient of `forward`'s `(rows, outputs)` to that of its `(rows, inputs)`.

        It uses up the latest `forward`, and overwrites what `gradients` and `step` read.
        """
        with self._locks.training:
            return self._by_hand.backward(dy)

    def vjp(self, x: Any, dy: Any, accumulate: bool = False) -> Any:
        """From the gradient `dy` of `predict(x)` to that of `x`, which is `(rows, inputs)`.

        It overwrites what `gradients` and `step` read, or with `accumulate` adds to that. Nothing
        else changes, so a model may serve many times within one loss.
        """
        with self._locks.training:
            return self._by_hand.vjp(x, dy, arguments.flag("accumulate", accumulate))

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the gradients from `backward` or `vjp`, with `state_dict`'s keys and shapes."""
        with self._locks.training:
            return self._by_hand.gradients()

    def step(self, optimizer: Optimizer = _DEFAULT_OPTIMIZER, *, rates: RatesLike = None) -> None:
        """Updates the parameters with the gradients from `backward` or `vjp`.

        `rates` are as for `fit`; the default is those of `forward`. A norm that is frozen only
        here gets back the statistics that it had before that `forward`.
        """
        with self._locks.training:
            self._by_hand.step(optimizer, rates)

    def as_njit(self, *, jacobian: bool = False, hessian: bool = False) -> Callable[..., None]:
        """A copy of `predict` for one row, as it is now, to call inside `@njit` and `prange` code.

        It is `f(x, out)`, for `(inputs,)` and `(outputs,)`, or with `jacobian`, `f(x, out, jac)`,
        where `jac` is `(outputs, inputs)`. With `hessian` it is `f(x, out, jac, hess)`, where
        `hess` is `(outputs, inputs, inputs)`. It runs on the CPU, with no GIL and no allocation.
        """
        jacobian, hessian = arguments.flag("jacobian", jacobian), arguments.flag("hessian", hessian)
        order = 2 if hessian else int(jacobian)
        return njit.compiled(self._folded(order == 1), order)

    def _folded(self, jacobian: bool = False) -> Folded:
        return Folded(self._layers, self.state_dict(), self._state.dtype, jacobian)
