"""The processes of one `fit`: the ranks of an MPI communicator, or this process alone."""

import contextlib
import os
import pickle
import signal
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from fastnn.cpu.runtime import team
from fastnn.formulas import norms
from fastnn.nn.state import Snapshot, State
from fastnn.plan.network import BatchNorm, Network

T = TypeVar("T")
RANK_STRIDE = 1 << 40  # a rank adds its number times this to its random keys, to make them its own
_NO_CONTEXT = contextlib.nullcontext()


class Group:
    """Every rank must make the same calls in the same order. It is the plan's `Ranks` too."""

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm must be an mpi4py communicator, got {comm!r}")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm, self._interrupted, self._added = comm, False, False
        self.ranks = self if self.size > 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and other._comm is self._comm

    def __hash__(self) -> int:
        return id(self._comm)

    def gather(self, value: T) -> list[T]:
        """Each rank's `value`."""
        return self._comm.allgather(value) if self.ranks else [value]

    def expect_same(self, **options: object) -> None:
        """Raises on all ranks unless they have the same `options`."""
        texts = {name: repr(value) for name, value in options.items() if self.ranks}
        first, *others = self.gather(texts)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if theirs[name] != first[name]):
                raise ValueError(
                    f"every rank must have the same {name}, "
                    f"but rank 0 has {first[name]} and rank {rank} has {theirs[name]}"
                )

    def together(self) -> contextlib.AbstractContextManager[None]:
        """An error within this block on any rank is raised on all. It must hold no collective."""
        return self._together() if self.ranks else _NO_CONTEXT

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        error = None
        try:
            yield
            if self._interrupted:
                raise KeyboardInterrupt
        except BaseException as caught:
            error = caught
        for rank, sent in enumerate(self.gather(error and _portable(error))):
            if sent is not None:
                raised = error if error and rank == self.rank else sent
                raised.add_note(f"This error is from rank {rank}.")
                raise raised

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Shares out each host's cores, and holds Ctrl-C back until the end of a `together`."""
        with contextlib.ExitStack() as stack:
            if self.ranks:
                stack.enter_context(team.share_of_cores(self._share()))
            if self.ranks and threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGINT, self._interrupt)
                stack.callback(signal.signal, signal.SIGINT, before)
            yield

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True

    def _share(self) -> float:
        """How much of the cores that this rank may use is its own."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        users = Counter(core for _, theirs in self.neighbours(cores) for core in theirs)
        return sum(1 / users[core] for core in cores) / len(cores)

    def neighbours(self, value: T) -> list[tuple[int, T]]:
        """The rank and `value` of each rank on this host."""
        host = socket.gethostname()
        return [(rank, v) for rank, (at, v) in enumerate(self.gather((host, value))) if at == host]

    def broadcast(self, state: State) -> None:
        """Gives every rank the state of rank 0."""
        if not self.ranks:
            return
        own: Any = None if self.rank else (state.counters, len(state.buffers.moments))
        counters, moments = self.gather(own)[0]
        state.reserve(moments)
        arrays = state.view().on_host().arrays[: 2 + moments]  # on the CPU, the buffers themselves
        for array in arrays:
            self._comm.Bcast(array)
        state.restore(Snapshot(counters, arrays))

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over the ranks, in place."""
        if self.ranks:
            from mpi4py import MPI

            self._comm.Allreduce(MPI.IN_PLACE, values)
        return values

    def merge(self, rows: int, mean: np.ndarray, var: np.ndarray) -> None:
        parts = np.zeros((self.size, 1 + mean.size + var.size))
        own = (
            np.concatenate([[rows], mean.ravel(), var.ravel() * rows]) if rows else parts[0].copy()
        )
        self._comm.Allgather(own, parts)
        moments: Any = 0.0, np.zeros(mean.shape), np.zeros(var.shape)
        for part in parts[parts[:, 0] > 0]:
            count, center, m2 = part[0], part[1 : 1 + mean.size], part[1 + mean.size :]
            theirs: Any = count, center.reshape(mean.shape), m2.reshape(var.shape)
            merge = norms.merge if var.ndim == mean.ndim else norms.merge_jointly
            moments = merge(*moments, *theirs)
        mean[...], var[...] = moments[1], moments[2] / moments[0]

    def add(self, sums: np.ndarray) -> None:
        sums[...], self._added = self.total(np.ascontiguousarray(sums)), True

    def add_gradients(self, network: Network, gradients: np.ndarray) -> None:
        if self._added and self.rank:  # with frozen statistics, no norm has added anything
            for norm in network.norms:
                if not (isinstance(norm, BatchNorm) and norm.ghost_size):
                    for slot in filter(None, (norm.weight, norm.bias)):
                        slot.view(gradients)[:] = 0
        self._added = False
        self.total(gradients)


ALONE = Group()


def _portable(error: BaseException) -> BaseException:
    """`error` if it survives being sent to another process, and otherwise its message."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
