"""What a call of `fit` reports: its history, and a progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastnn.pickles import Picklable


@dataclass
class History(Picklable):
    """What one call of `fit` did, with a float for each epoch.

    `loss` is the mean over the epoch's rows, as each batch had it before its update. `val_loss` is
    empty with no validation data. `best_epoch` is the index of the least `val_loss`. `rank` is this
    process's in `comm`, so that a callback can act on one rank only.

    With `terms=`, `loss` is the weighted sum of all losses, and `terms` has a list for each `Term`,
    of its own loss with no weight. `converged` says that `BFGS` or `LBFGS` has ended early, since
    no step lowers the loss.

    Behind `Unstandardize`, a built-in loss is in standardized units, and your own in those of `y`.
    Whatever exception ends a training has the history so far as its attribute `history`.
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    rank: int = field(default=0, compare=False, repr=False)
    terms: list[list[float]] = field(default_factory=list)
    converged: bool = False


@contextlib.contextmanager
def progress_bar(
    wanted: bool | None, total: int, history: History
) -> Iterator[Callable[[int], Any]]:
    """Gives a function that shows how many steps are done."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted:
        yield lambda done: None
        return
    from tqdm import tqdm

    def show(done: int) -> None:
        latest = {
            name: values[-1] for name in ("loss", "val_loss") if (values := getattr(history, name))
        }
        bar.set_postfix({"epoch": len(history.loss), **latest}, refresh=False)
        bar.update(done - bar.n)

    with tqdm(total=total, unit="step") as bar:
        yield show
        show(int(bar.n))
