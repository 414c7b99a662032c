"""Lets a call of an op skip its Python, if one with arguments of the same form went before it.

An op's checks and choices depend on its arguments' forms, and never on the data in its arrays. So
the first call is recorded: the routines that it ran, on which of its arguments and results. A later
one only allocates the results and runs those routines. A call in which NumPy copied an array, or
that ran on a GPU, is not recorded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fastnn.cpu import native, op_routines, recycling, team, templates
from fastnn.cpu.pointers import address
from fastnn.cpu.templates import Arrays, Template

F = TypeVar("F", bound=Callable[..., Any])


class _Recording(NamedTuple):
    allocate: Callable[[Any], Any] | None  # None for a call that cannot be replayed
    copies: Callable[[Any], Any] | None  # allocates those of the arguments that are converted
    places: bytes
    routines: list[Template]


def replayed(op: F) -> F:
    """For a function that returns arrays or tuples, and takes any `out` by keyword."""
    functions, idle, threads, run = native.functions, templates.idle, team.get_num_threads, team.run

    @functools.wraps(op)
    def replay(*args: Any, **options: Any) -> Any:
        given = (args, *options.items()) if options else args
        form = functions.describe(given, not options)
        if form is None:
            return op(*args, **options)
        kept = idle(op, form, threads())
        try:
            recording = kept.pop()
        except IndexError:
            result, recording = _record(op, given, args, options)
        else:
            allocate, copies, places, routines = recording
            if allocate is None:
                result = op(*args, **options)
            else:
                result = allocate(options)
                room = copies(options) if copies else ()
                functions.bind(places, given, result, room)
                for routine in routines:
                    run(routine.job, routine.parts)
        kept.append(recording)
        return result

    return cast(F, replay)


def _record(op: F, given: tuple, args: tuple, options: dict[str, Any]) -> tuple[Any, _Recording]:
    """Calls the op. Returns its result, and how to get another."""
    tape: list[tuple[Template, Arrays]] = []
    token = templates.tape.set(tape)
    try:
        result = op(*args, **options)
    finally:
        templates.tape.reset(token)
    copies: Any = tuple(pair[1] for each, pair in tape if each.build is op_routines.convert)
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
        return result, _Recording(None, None, b"", [])
    places = native.packed(
        (where, indices[address(operands[which])], offset)
        for template, operands in tape
        for where, which, offset in template.places
    )
    allocate = _allocator(result, options.get("out"))
    room = _allocator(copies, None) if copies else None
    return result, _Recording(allocate, room, places, [template for template, _ in tape])


def _allocator(result: Any, out: Any) -> Callable[[Any], Any]:
    """A function from a call's options to another such result, with nothing in its arrays yet."""
    if result is out:
        return lambda options: options["out"]
    if isinstance(result, np.ndarray):
        empty, shape, dtype = recycling.empty_for(result), result.shape, result.dtype
        return lambda _: empty(shape, dtype)
    if isinstance(result, tuple):
        new, kind, parts = tuple.__new__, type(result), [_allocator(item, out) for item in result]
        return lambda options: new(kind, [part(options) for part in parts])
    return lambda _: result
