"""Figures of trainings and estimators. They need Matplotlib, which the extra `plot` installs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn import arguments
from fastnn.errors import needing_extra
from fastnn.nn.recorder import Recorder
from fastnn.nn.training.history import History

with needing_extra("plot", "Matplotlib"):
    from matplotlib import colormaps, pyplot
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

__all__ = ["activations", "history", "importances"]

_COLUMNS = 4


def history(history: History | Mapping[str, History]) -> Figure:
    """The training and validation loss by epoch, for one history or for several by name."""
    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    named = history if isinstance(history, Mapping) else {"": history}
    for number, (name, run) in enumerate(named.items()):
        for losses, label, style in [
            (run.loss, "training", "-"),
            (run.val_loss, "validation", "--"),
        ]:
            if losses:
                epochs, marker = range(1, len(losses) + 1), "o" if len(losses) == 1 else ""
                axes.plot(
                    epochs,
                    losses,
                    style + marker,
                    color=f"C{number}",
                    label=f"{name} {label}".strip(),
                )
    values = [value for run in named.values() for value in run.loss + run.val_loss]
    if not values:
        raise ValueError("the history has no epochs")
    if 0 < 10 * min(values) < max(values):
        axes.set_yscale("log")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def activations(recorder: Recorder, unit: int | None = None) -> Figure:
    """A panel for each recorded layer with its input's percentiles, and one of the gradient norms.

    The percentiles are those of one `unit` of each layer, or else their means over the units.
    """
    percentiles = recorder.percentiles
    gradient_norms = recorder.gradient_norms
    steps = recorder.steps
    if not steps:
        raise ValueError("the recorder has no records; pass it to fit in callbacks")
    count = len(percentiles) + bool(gradient_norms)
    rows, columns = -(-count // _COLUMNS), min(count, _COLUMNS)
    figure = pyplot.figure(figsize=(3.2 * columns, 2.8 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, i + 1, xlabel="step") for i in range(count)]
    for axes, (key, values) in zip(panels, percentiles.items()):
        lines = values.mean(2) if unit is None else values[:, :, unit]
        axes.plot(steps, lines, label=[f"{q:g}%" for q in recorder.q])
        axes.set_title(f"input of layer {key}")
    panels[0].legend()
    if gradient_norms:
        colors = colormaps["viridis"](np.linspace(0, 0.9, len(gradient_norms)))
        for color, (key, values) in zip(colors, gradient_norms.items()):
            panels[-1].semilogy(steps, values, color=color, label=f"layer {key}")
        panels[-1].set_title("gradient norm")
        panels[-1].legend(fontsize="small", ncols=-(-len(colors) // 8))
    return figure


def importances(estimator: Any, top: int = 20) -> Figure:
    """A bar for each of the `top` columns of a fitted estimator, by `feature_importances_`."""
    shares = estimator.feature_importances_
    names = getattr(estimator, "feature_names_in_", None)
    order = np.argsort(-shares, kind="stable")[: arguments.integer("top", top)]
    figure, axes = pyplot.subplots(figsize=(6, 0.9 + 0.25 * len(order)), layout="constrained")
    axes.barh(range(len(order)), shares[order])
    labels = [f"x{i}" if names is None else names[i] for i in order]
    axes.set_yticks(range(len(order)), labels, parse_math=False)
    axes.set(xlabel="share of the effect on the outputs", ylim=(len(order) - 0.4, -0.6))
    return figure
