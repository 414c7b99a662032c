"""How many threads a piece of work deserves, and how to cut a matrix product among them.

Work is counted in float32 multiply-adds.
"""

import math

from fastnn.cpu.team import get_num_threads
from fastnn.plan.network import ALIGNMENT, padded

VALUE_WORK = 64  # one pass over one value takes about as long as this many multiply-adds
_MEETING_WORK = 400_000  # what each further thread adds in waiting and in traffic between caches
_FETCH_ROWS = 12  # fetching and packing B takes about as long as multiplying this many rows by it
# The cost of moving a value between cores, against reading it from another one's cache.
_SUMMED = 2  # as a slice of a sum
_SHARED = 5  # writing it again, after others have read it
_BARRIER = 8192  # and that of a few more barriers
_LONGEST_SUM = 1 << 14  # a longer float32 sum would drift, so its pieces are added in float64


def parts_for(work: int) -> int:
    """The thread count that minimizes `work / threads + threads * _MEETING_WORK`."""
    return max(1, min(math.isqrt(work // _MEETING_WORK), get_num_threads()))


def product_work(m: int, n: int, k: int) -> int:
    return (m + _FETCH_ROWS) * padded(n) * k


def grid(m: int, n: int, parts: int) -> tuple[int, int]:
    """The cuts of m and of n that leave the least work in a cell. A near tie goes to rows."""
    if parts == 1:
        return 1, 1
    vectors = padded(n) // ALIGNMENT

    def cost(n_cuts: int) -> float:
        cell = (-(-m // (parts // n_cuts)) + _FETCH_ROWS) * (-(-vectors // n_cuts) + 0.5)
        return cell if n_cuts == 1 else 1.15 * cell

    n_cuts = min((cuts for cuts in range(1, parts + 1) if parts % cuts == 0), key=cost)
    return parts // n_cuts, n_cuts


def depth_cuts(m: int, n: int, k: int, parts: int) -> int:
    """The cuts of k: 1, or a multiple of `parts`.

    They pay where the parts' results are less to exchange than their operands.
    """
    if k > _LONGEST_SUM:
        # The slices take no more memory than the operands do.
        pieces = min(-(-k // _LONGEST_SUM), max(1, k * (m + n) // max(m * n, 1)))
        return -(-pieces // parts) * parts if pieces > 1 else 1
    return parts if _SUMMED * m * padded(n) < k * (_SHARED * (m + n) // parts + n) else 1


def keeps_weight(rows: int, inputs: int, outputs: int, parts: int, gathered: bool) -> bool:
    """Whether a layer in training moves less between cores with its weight's rows resident."""
    activations = rows * (
        (_SHARED + _SUMMED * parts) * outputs + (0 if gathered else 2 * _SHARED * inputs)
    )
    return parts > 1 and activations + _BARRIER * parts < (_SHARED + parts) * inputs * padded(
        outputs
    )
