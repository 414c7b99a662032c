"""Records which routines an op ran, on which of its arguments and results; see `fastnn.replay`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn import replay
from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import address
from fastnn.cpu.eager import routines, templates
from fastnn.cpu.runtime.recording import recording


def record(op: Callable[..., Any], given: tuple, args: tuple, options: dict) -> tuple[Any, Any]:
    """The call's result; and its recording, unless NumPy did some of the work."""
    tape: list[tuple[templates.Template, templates.Arrays]] = []
    token = templates.tape.set(tape)
    try:
        result = op(*args, **options)
    finally:
        templates.tape.reset(token)
    copies = tuple(pair[1] for template, pair in tape if template.build is routines.convert)
    items = native.flattened(given, result, copies)
    arrays = {i: item for i, item in enumerate(items) if isinstance(item, np.ndarray)}
    indices = {address(array): i for i, array in arrays.items()}  # a routine may have had a view
    used = {address(array) for _, operands in tape for array in operands if array is not None}
    written = {address(item) for item in native.flattened(result) if isinstance(item, np.ndarray)}
    if not (
        written <= used <= indices.keys()
        and len(items) <= native.MOST_ITEMS
        and all(array.size for array in arrays.values())
        and all(template.worth_keeping for template, _ in tape)
    ):
        return result, None
    places = native.packed(
        replay.Place(where, indices[address(operands[owner])], offset)
        for template, operands in tape
        for where, owner, offset in template.places
    )
    jobs = [(template.job, template.parts) for template, _ in tape]
    found: Any = recording(places, jobs, result, options.get("out"), copies)
    found.templates = [template for template, _ in tape]  # whose memory the jobs point to
    return result, found
