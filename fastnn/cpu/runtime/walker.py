"""The compiled loop that walks a list of steps over many batches, alone or with other threads.

Steps are grouped into phases, and each phase into a fixed number of parts. The parts of a phase may
run at once; a phase starts when the one before it is done. What a part computes does not depend on
which thread runs it. So a thread takes its own part first and then any that nobody has taken, and
a thread that is asleep or descheduled delays the others little and changes no result.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import processor as cpu
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import Doubles, Words, advance, changed, present
from fastnn.formulas.elementary import formula
from fastnn.formulas.norms import ghost_count
from fastnn.formulas.random import IN_ORDER

SCRATCH_BYTES = 384 << 10  # for each thread
BATCH_ROWS = -1  # as a count: the batch's rows. A multiple of it takes so many rows to an item


class Batch(NamedTuple):
    """A row of the table `plan.backend.BATCH`."""

    start: int
    rows: int
    order: int
    noise: int
    clip_norm: float
    coefficients: tuple[float, float, float, float, float, float, float, float]
    tracked: int
    all_rows: int


class Part(NamedTuple):
    """What a kernel knows of its share of a step."""

    number: int
    parts: int
    first: int  # it does items [first, last) of the step's count
    last: int
    start: int  # the batch's
    rows: int
    all_rows: int  # with those of the plan's other ranks
    order: int
    batch: Annotated[Any, Batch]
    result: Doubles  # one number, which kernels add to
    scratch: int  # the address of `SCRATCH_BYTES` bytes that last for this step


def kernel(record: type, *variant: object) -> Callable[[Callable[[Ref, Ref], None]], Kernel]:
    """Makes a kernel of a function of pointers to its `record` of arguments and to a `Part`."""
    return lambda function: Kernel(function, (record, Part), variant)


class Job(NamedTuple):
    """A run of `batch_count` batches: those of a table, or else chunks of rows `[start, stop)`.

    `code` starts with the offset of each phase and of the end. Then each step has its kernel's
    address, its count of items and its own length in words, and its record of arguments.
    """

    code: Words
    spacing: int  # words from one part's copy of the code to the next, or 0 if they share one
    parts: int
    mode: int  # bits to set in the floating-point mode
    first_phase: int
    phases: int
    results: Doubles  # (parts, batch_count) for a table; (parts,) for chunks
    batch_count: int
    batches: Annotated[Any, Batch]
    start: int
    stop: int
    chunk: int
    apart: int  # whether each part takes its own stretch of all the chunks, as if in one batch


STEP_HEADER = 3


class Seat(NamedTuple):
    """A thread's place in a team. Seat 0 is the caller's."""

    board: Words
    number: int
    scratch: int
    yield_function: int


# The board is the team's shared memory. Each entry has 128 bytes, so that none shares a cache line.
SPACING = 16
PROGRESS = 0  # the current phase times _WHOLE, plus the credit of its finished parts
NOTICE = SPACING  # the first phase of the job, the phase after its last, and its parts
_END, _PARTS = NOTICE + 1, NOTICE + 2
OFFERS = 2 * SPACING  # for each part: the phase in which it is there to take, or TAKEN
TAKEN = -1
_WHOLE = 1 << 12
MAX_THREADS = 1024

# Waits, in turns of the spin loop. One takes tens of nanoseconds, or with a yield hundreds.
_STEAL_AFTER = 512
_LOOK_EVERY = 128  # each look at an offer takes its cache line from the thread that will need it
_YIELD_AFTER = 1024
_SLEEP_AFTER = _YIELD_AFTER + 16384


@formula
def span(count: int, parts: int, number: int) -> tuple[int, int]:
    """The items of one part, when `count` are shared out evenly."""
    if parts == 1:
        return 0, count
    size, share = np.uint64(count), np.uint64(parts)  # unsigned, which divides faster
    first, last = size * np.uint64(number) // share, size * np.uint64(number + 1) // share
    return int(np.int64(first)), int(np.int64(last))


@formula
def with_items(p: Part, number: int, parts: int, first: int, last: int) -> Part:
    """Another share of the same batch, for a kernel that calls a kernel."""
    p = changed(changed(p, "number", number), "parts", parts)
    return changed(changed(p, "first", first), "last", last)


class Ghosts(NamedTuple):
    """Comes right before the record of the kernel at `function`."""

    function: int
    size: int


@kernel(Ghosts)
def for_ghosts(step: Ref, part: Ref) -> None:
    """Runs a kernel on this part's ghost batches, as if each were a part of its own."""
    s, p = step[0], part[0]
    ghosts = ghost_count(p.rows, s.size)
    first, last = span(ghosts, p.parts, p.number)
    for ghost in range(first, last):
        top, bottom = span(p.rows, ghosts, ghost)
        cpu.invoke(s.function, advance(step, 1), with_items(p, ghost, ghosts, top, bottom))


@formula
def run_phase(code: Words, phase: int, p: Part) -> None:
    """Runs one part's share of each step in a phase of `code`, as `Job` describes that."""
    own_rows, at = span(p.rows, p.parts, p.number), code[phase]
    while at < code[phase + 1]:
        function, count, length = code[at], code[at + 1], code[at + 2]
        if count < BATCH_ROWS:
            count = int(np.int64(np.uint32(p.rows - count - 1) // np.uint32(-count)))
        first, last = own_rows if count == BATCH_ROWS else span(count, p.parts, p.number)
        share = with_items(p, p.number, p.parts, first, last)
        cpu.invoke(function, advance(code, at + STEP_HEADER), share)
        at += length


@formula
def _run_part(job: Job, turn: int, number: int, scratch: int) -> None:
    """Runs one part of the job's phase `turn`, which counts on through the batches."""
    index, phase = divmod(turn, job.phases)
    batch, result, parts = job.batches, advance(job.results, number), job.parts
    if present(batch):
        batch = advance(batch, index)
        result = advance(job.results, number * job.batch_count + index)
        start, rows, order = batch[0].start, batch[0].rows, batch[0].order
        all_rows = max(batch[0].all_rows, rows)
    else:
        start, order = job.start + index * job.chunk, IN_ORDER
        all_rows = rows = min(job.chunk, job.stop - start)
    chunks, own = 1, 0
    if job.apart:  # this part's share of each chunk then follows on from that of the one before
        chunks, own = (job.stop - job.start) // rows, rows // parts
        start += number * (chunks - 1) * own
    mode = cpu.float_mode()
    cpu.set_float_mode(mode | job.mode)
    for _ in range(chunks):
        part = Part(number, parts, 0, 0, start, rows, all_rows, order, batch, result, scratch)
        run_phase(advance(job.code, number * job.spacing), job.first_phase + phase, part)
        start += own
    cpu.set_float_mode(mode)


@formula
def _take(board: Words, number: int, phase: int) -> bool:
    offer = OFFERS + number * SPACING
    return cpu.read(board, offer) == phase and cpu.replace(board, offer, phase, TAKEN)


def _walk(job: Ref, seat: Ref) -> None:
    """With no board, runs the job. In seat 0, puts it on the board and works until it is done.

    In another seat, works on whatever `job` holds whenever it is on the board, and returns once
    there has been nothing to do for a while. Only a thread that has taken a part reads the job.
    """
    board, me, scratch, yield_function = seat[0]
    if not present(board):
        for turn in range(job[0].batch_count * job[0].phases):
            for number in range(job[0].parts):
                _run_part(job[0], turn, number, scratch)
        return
    if me == 0 and job[0].batch_count * job[0].phases:
        phase = cpu.read(board, PROGRESS) // _WHOLE
        cpu.write(board, NOTICE, phase)
        cpu.write(board, _END, phase + job[0].batch_count * job[0].phases)
        cpu.write(board, _PARTS, job[0].parts)
        for number in range(job[0].parts):
            cpu.write(board, OFFERS + number * SPACING, phase)
    waited, patience = 0, _STEAL_AFTER
    while True:
        phase = cpu.read(board, PROGRESS) // _WHOLE
        parts = cpu.read(board, _PARTS)
        needed = phase < cpu.read(board, _END) and me < parts
        number = TAKEN
        if _take(board, me, phase):
            number = me
        elif needed and waited >= patience and waited % _LOOK_EVERY == 0:
            for other in range(parts):
                if _take(board, other, phase):
                    number = other
                    break
            patience = _STEAL_AFTER if number == TAKEN else 0  # an absent thread tends to stay so
        if number != TAKEN:
            _run_part(job[0], phase - board[NOTICE], number, scratch)
            if phase + 1 < board[_END]:
                cpu.write(board, OFFERS + number * SPACING, phase + 1)
            # The credits add up to a whole phase only once all of them are in.
            cpu.add(board, PROGRESS, 1 if number else _WHOLE - (job[0].parts - 1))
            waited = 0
        elif not needed and (me == 0 or waited > _SLEEP_AFTER):
            return
        else:
            waited += 1
            if waited > _YIELD_AFTER:
                cpu.invoke(yield_function)
            else:
                cpu.pause()


walk = Kernel(_walk, (Job, Seat), ())
