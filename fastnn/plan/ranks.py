"""What a plan asks of the MPI ranks that run it together."""

from typing import Protocol

import numpy as np

from fastnn.plan.network import Network


class Ranks(Protocol):
    """Processes that run one plan together, each on its own rows of every batch, which may be none.

    Each call works in place on host arrays, and leaves the same bits in every process. Wherever an
    operation would divide by the batch's rows, it divides by `all_rows`. A `Normalize` that
    `measures` calls `merge`, and its `NormGradient` calls `add`, once each and in the plan's order.
    Ghost batches stay within a process, so such a norm merges what it tracks, and adds nothing.
    """

    def merge(self, rows: int, mean: np.ndarray, var: np.ndarray) -> None:
        """From the float64 mean and biased variance of this process's `rows`, to those of all.

        With no rows they may hold anything. For whitening, `mean` is `(groups, size)`, and `var` is
        the `(groups, size, size)` covariances, before `eps` is added.
        """

    def add(self, sums: np.ndarray) -> None:
        """Adds up the float64 sums over rows that a norm's backward pass needs.

        The gradients of that norm's weight and bias are then made from these totals.
        """

    def add_gradients(self, network: Network, gradients: np.ndarray) -> None:
        """Adds up the gradient buffers. Those that were made from totals count once."""
