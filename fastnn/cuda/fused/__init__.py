"""Training steps in few kernels, for the shapes where launches or memory traffic would dominate."""

from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.base import FusedSchedule
from fastnn.cuda.fused.chain import recognize
from fastnn.cuda.fused.narrow.layout import fit
from fastnn.cuda.fused.narrow.schedule import NarrowSchedule
from fastnn.cuda.fused.small.schedule import SmallSchedule, divide
from fastnn.cuda.runtime.array import Card
from fastnn.plan.backend import Buffers
from fastnn.plan.passes import Plan


def schedule(card: Card, plan: Plan, buffers: Buffers, rows: int) -> FusedSchedule | None:
    """The fused schedule for `plan` on batches of up to `rows` rows, or None if none suits it."""
    device, chain = card.device, recognize(plan)
    if chain is None or device.capability < (8, 0) or buffers.precision not in tiles.FORMATS:
        return None
    if layout := fit(chain, buffers.precision, rows, device.processors, device.shared_limit):
        return NarrowSchedule(card, chain, buffers, rows, layout)
    if split := divide(chain, buffers.precision, rows, device):
        return SmallSchedule(card, chain, buffers, rows, split)
    return None
