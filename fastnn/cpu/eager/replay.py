"""Lets a call of an op skip its Python, if one with arguments of the same form went before it.

An op's checks and choices depend on its arguments' forms, and never on the data in its arrays. So
the first call is recorded: the routines that it ran, on which of its arguments and results. A later
one only allocates the results and runs those routines. A call in which NumPy copied an array, or
that ran on a GPU, is not recorded.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import address
from fastnn.cpu.eager import routines, templates
from fastnn.cpu.eager.templates import Arrays, Template
from fastnn.cpu.runtime import recycling, team

F = TypeVar("F", bound=Callable[..., Any])
Allocator = Callable[[Any], Any]  # from a call's `out` to its results, with nothing in them yet
Tape = list[tuple[Template, Arrays]]
_UNSEEN: Any = object()


class _Recording:
    """`copies` allocates those arguments that the routines first convert, if there are any."""

    def __init__(
        self, results: Allocator, copies: Allocator | None, places: bytes, tape: Tape
    ) -> None:
        self.results, self.copies, self.places = results, copies, places
        self.routines = [template for template, _ in tape]


def replayed(op: F) -> F:
    """For a function that returns arrays or tuples, and takes any `out` by keyword."""

    @functools.wraps(op)
    def replay(*args: Any, **options: Any) -> Any:
        given = (args, *options.items()) if options else args
        form = native.describe(given, not options)
        if form is None:
            return op(*args, **options)
        kept = templates.idle(op, form, team.get_num_threads())
        try:
            recording = kept.pop()
        except IndexError:
            recording = _UNSEEN
        if recording is _UNSEEN:
            result, tape = _taped(op, args, options)
            recording = _record(given, options.get("out"), result, tape)
        elif recording is None:
            result = op(*args, **options)
        else:
            result = recording.results(options.get("out"))
            copies = recording.copies and recording.copies(None)
            native.bind(recording.places, given, result, copies)
            for routine in recording.routines:
                team.run(routine.job, routine.parts)
        kept.append(recording)
        return result

    return cast(F, replay)


def _taped(op: Callable[..., Any], args: tuple, options: dict[str, Any]) -> tuple[Any, Tape]:
    tape: Tape = []
    token = templates.tape.set(tape)
    try:
        return op(*args, **options), tape
    finally:
        templates.tape.reset(token)


def _record(given: tuple, out: Any, result: Any, tape: Tape) -> _Recording | None:
    """How to repeat a call, or None if its tape does not hold all that it did."""
    copies = tuple(pair[1] for template, pair in tape if template.build is routines.convert)
    items = native.flattened(given, result, copies)
    arrays = {i: item for i, item in enumerate(items) if isinstance(item, np.ndarray)}
    indices = {address(array): i for i, array in arrays.items()}
    used = {address(array) for _, operands in tape for array in operands if array is not None}
    written = {address(item) for item in native.flattened(result) if isinstance(item, np.ndarray)}
    if not (
        written <= used <= indices.keys()
        and len(items) <= native.MOST_ITEMS
        and all(array.size for array in arrays.values())
        and all(template.worth_keeping for template, _ in tape)
    ):
        return None
    places = native.packed(
        (where, indices[address(operands[which])], offset)
        for template, operands in tape
        for where, which, offset in template.places
    )
    return _Recording(
        _allocator(result, out), _allocator(copies, None) if copies else None, places, tape
    )


def _allocator(result: Any, out: Any) -> Allocator:
    if result is out:
        return lambda out: out
    if isinstance(result, np.ndarray):
        empty, shape, dtype = recycling.empty_for(result), result.shape, result.dtype
        return lambda _: empty(shape, dtype)
    if isinstance(result, tuple):
        new, kind, parts = tuple.__new__, type(result), [_allocator(item, out) for item in result]
        return lambda out: new(kind, [part(out) for part in parts])
    return lambda _: result
