"""Takes an `Update` apart, where some of its segments need more than the optimizer's rule."""

from dataclasses import replace
from typing import NamedTuple

from fastnn.plan.network import Network
from fastnn.plan.operations import Update
from fastnn.plan.parameters import Segment, Slot


class Division(NamedTuple):
    """`plain` reads the gradient buffer, and `adjusted` a copy, so that the buffer stays as it is.

    The copy has each of `penalties`' slots: first clipped if the whole `clips`, and then with the
    slope of that L1 penalty. A `table` is in neither, and takes `formulas.inputs.where_used`.
    """

    plain: Update | None
    adjusted: Update | None
    penalties: dict[Slot, float]
    table: Segment | None
    clips: bool


def divide(update: Update, network: Network) -> Division:
    slot, clips = network.table and network.table.weight, update.kind.clip
    table = next((each for each in update.segments if each.slot == slot), None)
    segments = [each for each in update.segments if each is not table]
    if not (table or any(each.slot in network.penalties for each in segments)):
        return Division(update, None, {}, None, False)
    adjusted = tuple(each for each in segments if clips or each.slot in network.penalties)
    plain = tuple(each for each in segments if each not in adjusted)
    kind = update.kind._replace(clip=False)
    both = [replace(update, kind=kind, segments=own) if own else None for own in (plain, adjusted)]
    penalties = {each.slot: network.penalties.get(each.slot, 0.0) for each in adjusted}
    return Division(both[0], both[1], penalties, table, clips)
