"""How many threads a piece of work deserves, and how to cut a matrix product among them.

Work is counted in float32 multiply-adds.
"""

import math

from fastnn.cpu.runtime.team import get_num_threads
from fastnn.plan import operations as op
from fastnn.plan.inputs.lookups import Gather, Scatter
from fastnn.plan.parameters import ALIGNMENT, padded
from fastnn.plan.passes import Plan

VALUE_WORK = 64  # one pass over one value takes about as long as this many multiply-adds
_PASS_WORK = 8  # or this many, for the simplest one over a value in the cache
_ROW_WORK = 1000  # selecting, gathering and scoring a row
_MEETING_WORK = 400_000  # what each further thread adds in waiting and in traffic between caches
_FETCH_ROWS = 12  # fetching and packing B takes about as long as multiplying this many rows by it
_RESIDENT_ROWS = 32  # with fewer, weights tend to stay with their parts, which takes more barriers
_CACHED_BYTES = 1 << 20  # fewer weights than this are fetched from the L2 cache, and so sooner
_EXCHANGE_WORK = 200  # a value that goes to other cores, and is written again afterwards
# The cost of moving a value between cores, against reading it from another one's cache.
_SUMMED = 2  # as a slice of a sum
_SHARED = 5  # writing it again, after others have read it
_BARRIER = 8192  # and that of a few more barriers
LONGEST_SUM = 1 << 14  # a longer float32 sum would drift, so its pieces are added in float64


def parts_for(work: int, meetings: float = 1) -> int:
    """The thread count that minimizes `work / threads + threads * meetings * _MEETING_WORK`."""
    return max(1, min(int(math.sqrt(work / (meetings * _MEETING_WORK))), get_num_threads()))


def plan_meetings(plan: Plan, rows: int) -> float:
    """Threads that learn exchange each layer's weights, or with a few rows its activations too."""
    if not plan.every(op.Update):
        return 1
    return max(2, len(plan.network.affines) * 2 / 3) * (2 if rows < _RESIDENT_ROWS else 1)


def plan_work(plan: Plan, itemsize: int) -> tuple[int, int]:
    """The work of a batch, and that of each of its rows."""
    size, updates = plan.network.dense_size, plan.every(op.Update)
    weights = sum(each.affine.weight.size for each in plan.every(op.Product | op.WeightGradient))
    fixed = weights * (_FETCH_ROWS if size * itemsize > _CACHED_BYTES else _FETCH_ROWS // 4)
    fixed += sum(size * _PASS_WORK * (1 + each.kind.rule.moments) * 3 // 4 for each in updates)
    for each in updates:
        shapes = (sorted(segment.slot[1:]) for segment in each.segments if segment.orthogonal)
        if muon := each.kind.rule.muon:
            fixed += muon.steps * sum(short**2 * (2 * long + short) for short, long in shapes)
    return fixed, _ROW_WORK + weights + _PASS_WORK * sum(map(_values, plan.every(op.Operation)))


def _values(operation: op.Operation) -> int:
    """How many values of a row it goes over, with the dearer ones counted twice."""
    match operation:
        case op.Product(out=tensor, transposed=False) | op.WeightGradient(dy=tensor):
            return padded(tensor.width)
        case op.Normalize(x=tensor) | op.NormGradient(x=tensor):
            return 2 * padded(tensor.width)
        case op.Activate(x=tensor, neuron=neuron) | op.Slope(dy=tensor, neuron=neuron):
            curved = bool(neuron.activation) and not neuron.gates
            return (2 * curved + bool(neuron.dropout)) * padded(tensor.width)
        case op.Derive(x=tensor):
            return 4 * padded(tensor.width)
        case op.Polynomial(terms, tensor):
            return len(terms) * padded(tensor.width)
        case Gather(out=tensor) | Scatter(dy=tensor):  # each far from the last, in several passes
            return (tensor.width << operation.table.axes) * (4 if operation.writes else 16)
        case op.Evaluate(table=table):
            return len(table)
    return 0


def product_work(m: int, n: int, k: int) -> int:
    return (m + _FETCH_ROWS) * padded(n) * k


def grid(m: int, n: int, k: int, parts: int, exchanges: bool = False) -> tuple[int, int]:
    """The cuts of m and of n that leave the least work in a cell. A near tie goes to rows.

    With `exchanges`, the steps before and after the product keep to their own rows.
    """
    vectors = padded(n) // ALIGNMENT

    def cost(n_cuts: int) -> float:
        rows, columns = -(-m // (parts // n_cuts)), (-(-vectors // n_cuts) + 0.5) * ALIGNMENT
        cell = (rows + _FETCH_ROWS) * columns * k
        exchange = _EXCHANGE_WORK * m / parts * (n + k) + _MEETING_WORK / 4 if exchanges else 0
        return cell if n_cuts == 1 else 1.15 * cell + exchange

    n_cuts = min((cuts for cuts in range(1, parts + 1) if parts % cuts == 0), key=cost)
    return parts // n_cuts, n_cuts


def depth_cuts(m: int, n: int, k: int, parts: int) -> int:
    """The cuts of k: 1, or a multiple of `parts`.

    They pay where the parts' results are less to exchange than their operands.
    """
    if k > LONGEST_SUM:
        # The slices take no more memory than the operands do.
        pieces = min(-(-k // LONGEST_SUM), max(1, k * (m + n) // max(m * n, 1)))
        return -(-pieces // parts) * parts if pieces > 1 else 1
    return parts if _SUMMED * m * padded(n) < k * (_SHARED * (m + n) // parts + n) else 1


def keeps_weight(rows: int, inputs: int, outputs: int, parts: int, gathered: bool) -> bool:
    """Whether a layer in training moves less between cores with its weight's rows resident."""
    of_inputs = 0 if gathered else 2 * _SHARED * inputs
    activations = rows * ((_SHARED + _SUMMED * parts) * outputs + of_inputs)
    weights = (_SHARED + parts) * inputs * padded(outputs)
    return parts > 1 and activations + _BARRIER * parts < weights
