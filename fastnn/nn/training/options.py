"""Checks those options of `fit` that depend on neither the model nor the data."""

from typing import Any

from fastnn.arguments import flag, integer
from fastnn.formulas.optimizers import QuasiNewton
from fastnn.nn.training.trainer import update_of


def checked_options(
    *,
    optimizer: Any,
    epochs: int | None,
    steps: int | None,
    batch_size: int,
    shuffle: bool,
    patience: int | None,
    recalibrate: bool,
    freeze_statistics: bool | None,
) -> dict[str, Any]:
    if not isinstance(optimizer, QuasiNewton):
        update_of(optimizer)
    if freeze_statistics is not None:
        freeze_statistics = flag("freeze_statistics", freeze_statistics)
    if (epochs is None) == (steps is None):
        raise TypeError("fit needs either epochs or steps, and takes only one of them")
    return {
        "optimizer": optimizer,
        "epochs": integer("epochs", epochs, 0) if steps is None else integer("steps", steps, 0),
        "by_steps": steps is not None,
        "batch_size": integer("batch_size", batch_size),
        "shuffle": flag("shuffle", shuffle),
        "patience": None if patience is None else integer("patience", patience, 0),
        "recalibrate": flag("recalibrate", recalibrate),
        "freeze_statistics": freeze_statistics,
    }
