"""A call's compiled jobs, to run again on other arrays; see `fastnn.replay`."""

from typing import Any

import numpy as np

from fastnn import replay
from fastnn.compiler.cpu import native
from fastnn.cpu.runtime import recycling, team


def recording(
    places: bytes, jobs: list[tuple[bytes, int]], result: Any, out: Any = None, copies: Any = ()
) -> replay.Recording:
    """`places` are among `native.flattened(arguments, result, copies)`, and each job has its parts.

    `copies` are the arrays that the jobs first convert some arguments to.
    """

    def allocator(array: np.ndarray) -> replay.Builder:
        empty, shape, dtype = recycling.empty_for(array), array.shape, array.dtype
        return (lambda out: out) if array is out else lambda _: empty(shape, dtype)

    new_result, new_copies = replay.builder(result, allocator), replay.builder(copies, allocator)
    converts = bool(copies)

    def run(arguments: Any, out: Any) -> Any:
        result, copies = new_result(out), new_copies(None) if converts else ()
        native.bind(places, arguments, result, copies)
        for job, parts in jobs:
            team.run(job, parts)
        return result

    return run
