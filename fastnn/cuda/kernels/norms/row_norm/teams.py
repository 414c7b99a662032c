"""How threads share out the groups of a row norm.

A team of adjacent threads takes a group: a few lanes for a short one, a block for a long one. It
goes over the group twice, to sum and then to apply, and the second time finds it in the cache. If
the groups are too few to fill the card, each is cut into parts, and each pass is a launch.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel, device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, unroll
from fastnn.cuda.kernels.within_block import WARP, across, log2, plus, power_of_two
from fastnn.cuda.runtime.device import Device

THREADS = 256
_DEPTH = 4  # accesses that a thread has on their way from memory at once
_RESIDENT = 4  # blocks on each multiprocessor that keep the memory busy


class Groups(NamedTuple):
    """`total` runs of `size` columns, `per_row` in a row. `length` columns share a weight."""

    total: int
    per_row: int
    size: int
    length: int
    centered: int


class Teams(NamedTuple):
    lane_bits: int  # a team has 2**lane_bits threads
    parts: int  # of a group
    span: int  # the columns in a part
    partials: int = 0  # the address of two float64 sums for each part, if there are several
    applies: int = True  # if not, the launch only writes those


class Place(NamedTuple):
    """A thread's share: every `step`-th access of a row, from `column` up to `end`."""

    team: int
    lane: int
    group: int
    row: int
    first: int  # the group's first column
    column: int
    end: int
    step: int


def launch(device: Device, kernel: Kernel, groups: Groups, vector: int, *arguments: Any) -> None:
    """Queues a kernel that takes the groups and the teams as its first arguments."""
    teams = _teams(groups.total, groups.size, vector, device.processors)
    blocks = -(-(groups.total * teams.parts << teams.lane_bits) // THREADS)
    with device:
        if teams.parts > 1:
            partials = device.scratch(16 * blocks)
            teams = teams._replace(partials=partials.address)
            device.launch(kernel, blocks, groups, teams._replace(applies=False), *arguments)
        device.launch(kernel, blocks, groups, teams, *arguments)


@functools.lru_cache(256)
def _teams(count: int, size: int, vector: int, processors: int) -> Teams:
    rounds = -(-size // (vector * _DEPTH))  # of one thread alone
    if rounds < THREADS // 2:
        return Teams(log2(min(power_of_two(rounds), WARP)), 1, size)
    parts = max(min(_RESIDENT * processors // count, rounds // (4 * THREADS)), 1)
    span = -(-size // (parts * vector)) * vector
    return Teams(log2(THREADS), -(-size // span), span)


@device_function
def place_of(groups: Groups, teams: Teams, vector: int) -> Place:
    """Threads past the last group get no columns. They stay, since sums need the whole block."""
    thread, lanes = cuda.blockIdx.x * THREADS + cuda.threadIdx.x, 1 << teams.lane_bits
    team, lane = thread >> teams.lane_bits, thread & lanes - 1
    group = team // teams.parts
    part, row = team - group * teams.parts, group // groups.per_row
    first = (group - row * groups.per_row) * groups.size
    start = first + part * teams.span
    end = min(start + teams.span, first + groups.size) if group < groups.total else 0
    return Place(team, lane, group, row, first, start + lane * vector, end, lanes * vector)


@device_function
def leads(place: Place) -> bool:
    """Whether this thread writes its group's results."""
    return place.column == place.first and place.end > 0


def traversal(fetch: DeviceFunction, use: DeviceFunction) -> DeviceFunction:
    """`traverse(place, job, state)` calls `use(job, state, fetch(job, row, column), ...)`."""
    fetch_ahead = tabulated(_DEPTH, lambda i, a: fetch(a[0], a[1], a[2] + i * a[3]))

    @device_function
    def traverse(place: Place, job: Any, state: Any) -> None:
        row, column, step = place.row, place.column, place.step
        while column + (_DEPTH - 1) * step < place.end:
            fetched = fetch_ahead((job, row, column, step))
            for i in unroll(_DEPTH):
                use(job, state, fetched[i], row, column + i * step)
            column += _DEPTH * step
        while column < place.end:
            use(job, state, fetch(job, row, column), row, column)
            column += step

    return traverse


def summation(fetch: DeviceFunction, add: DeviceFunction) -> DeviceFunction:
    """`total(teams, place, job, shift)` gives every thread two float64 sums over its group.

    `add(job, (sums, shift), fetched, row, column)` adds to the thread's own.
    """
    traverse, team_sum = traversal(fetch, add), across(plus, np.float64, THREADS)

    @device_function
    def total(teams: Teams, place: Place, job: Any, shift: Any) -> tuple[float, float]:
        sums, partials = cuda.local.array(2, np.float64), pointer(teams.partials, np.float64)
        sums[0], sums[1] = 0.0, 0.0
        if teams.parts > 1 and teams.applies:
            for part in range(place.lane, teams.parts, THREADS):
                sums[0] += partials[2 * (place.group * teams.parts + part)]
                sums[1] += partials[2 * (place.group * teams.parts + part) + 1]
        else:
            traverse(place, job, (sums, shift))
        lanes = 1 << teams.lane_bits
        first, second = team_sum(sums[0], lanes), team_sum(sums[1], lanes)
        if not teams.applies and place.lane == 0:
            partials[2 * place.team], partials[2 * place.team + 1] = first, second
        return first, second

    return total
