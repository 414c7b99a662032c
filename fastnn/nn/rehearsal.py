"""Finds the kernels that models need on a GPU, by using them on a card that runs nothing.

There are too many to list: a product is compiled for its tile, layout, activation and optimizer,
and a fused step for its shapes.
"""

import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastnn import devices
from fastnn.cpu.runtime import team
from fastnn.formulas import optimizers
from fastnn.nn.checkpoints import load
from fastnn.nn.ensemble import Ensemble
from fastnn.nn.mlp import mlp
from fastnn.nn.model import Sequential

OPTIMIZERS = {
    name.lower(): kind
    for name in optimizers.__all__
    if issubclass(kind := getattr(optimizers, name), optimizers.Optimizer)
    and kind is not optimizers.Optimizer
}
_USUAL_SIZES = ((20, 64, 64, 3), (100, 256, 256, 1), (784, 1024, 1024, 10))
_USUAL_BLOCKS = (
    ("relu", None),
    ("tanh", None),
    ("gelu", None),
    ("relu", "batch"),
    ("gelu", "layer"),
)
_USUAL_BATCHES = (256, 4096)
_MOST_VALUES = 1 << 24  # in the widest layer of a prediction; more rows go through in pieces


class Request(NamedTuple):
    """The options of `python -m fastnn compile` for one architecture. Empty ones have defaults."""

    gpu: str
    precision: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    loss: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    batch_size: tuple[int, ...] = ()


Use = tuple[Sequential, Sequence[str], Sequence[int]]  # a model, its losses and its batch sizes


def _usual(request: Request) -> Iterator[Use]:
    precisions: Sequence[Any] = request.precision or ["float32"]
    for precision, sizes, block in itertools.product(precisions, _USUAL_SIZES, _USUAL_BLOCKS):
        model = mlp(sizes, activation=block[0], norm=block[1], seed=0, precision=precision)
        losses = request.loss or ["mse" if sizes[-1] == 1 else "cross_entropy"]
        yield model, losses, request.batch_size or _USUAL_BATCHES


def _saved(request: Request) -> Iterator[Use]:
    for path in request.model:
        found = load(path)
        if not isinstance(found, Sequential | Ensemble):
            raise ValueError(f"{path} must hold a model or an ensemble, not an estimator")
        for model in found if isinstance(found, Ensemble) else [found]:
            yield model, request.loss, request.batch_size or [128]


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _rehearse(model: Sequential, ways: Iterable[tuple[str, str, int]]) -> None:
    """Predicts for any number of rows, and trains with each loss, optimizer and batch size."""
    network, card, own = model._state.network, model._state.backend, model._state.dtype
    sweeps = _powers_of_two(2 * _MOST_VALUES // max(network.widest, 64))
    freezing = (None, False, True) if model.steps else (None,)  # None goes by the real data
    for rows in sweeps:
        model.predict(card.empty((rows, network.inputs), own))
    for dtype in own, np.dtype(float):
        model.predict(np.zeros((2, network.inputs), dtype))

    def data(rows: int, loss: str, dtype: np.dtype = own) -> tuple[Any, Any]:
        labels = loss == "cross_entropy"
        y = np.zeros(rows, int) if labels else np.ones((rows, network.scored), dtype)
        return card.empty((rows, network.inputs), dtype), y

    for loss, optimizer, batch_size in ways:
        fit = functools.partial(model.fit, loss=loss, epochs=1, progress=False)
        fit = functools.partial(fit, optimizer=OPTIMIZERS[optimizer](), batch_size=batch_size)
        fit(*data(batch_size, loss, np.dtype(float)))
        for rest, freeze in itertools.product(_powers_of_two(batch_size), freezing):
            fit(*data(batch_size + rest, loss), freeze_statistics=freeze)
        for rows in sweeps:
            model.evaluate(*data(rows, loss), loss=loss)


@functools.cache
def wanted(request: Request) -> dict[Path, Callable[[], bytes]]:
    """For each kernel's place in the cache, the function that compiles it into there."""
    catalogue = devices.cuda().catalogue
    cards = [catalogue.AbsentCard(target) for target in catalogue.targets(request.gpu)]
    for model, losses, batches in (_saved if request.model else _usual)(request):
        ways = list(itertools.product(losses, request.optimizer or ["adam"], batches))
        for card in cards:
            _rehearse(model._of(model.layers, card, model.precision, model._state.view()), ways)
    capability = cards[0].device.capability
    return {
        kernel.path(capability): functools.partial(kernel.cubin, capability)
        for kernel in dict.fromkeys(kernel for card in cards for kernel in card.kernels)
        if request.model or not catalogue.serves_one_shape(kernel)
    }


def _compile(request: Request, path: Path) -> None:
    wanted(request)[path]()


def compile_all(request: Request, paths: Sequence[Path], done: Callable[[], object]) -> None:
    """Compiles on all cores. Kernels cannot be pickled, so each process finds them for itself."""
    count, work = min(team.get_num_threads(), len(paths)), functools.partial(_compile, request)
    if count < 2:
        for _ in map(work, paths):
            done()
        return
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes:
        for _ in processes.map(work, paths):
            done()
