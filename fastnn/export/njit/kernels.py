"""The kernels that one row needs beyond those for batches: its product, and its own walker."""

from typing import NamedTuple

from fastnn.compiler.cpu import processor as cpu
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import Reals, Words, advance, pointer_like
from fastnn.compiler.cpu.simd import lanes, load, splat, store
from fastnn.cpu.runtime.walker import Part, kernel

PART_WORDS = len(Part._fields)
STEP_HEADER = 2


class RowProduct(NamedTuple):
    """`out = x @ matrix + bias`. The matrix is in panels of a vector's columns, one after another.

    It, `bias` and `out` are padded to whole vectors. A panel has `inputs` rows, from the start of
    the `block` that its first column is in, but no later than from `last_top`.
    """

    x: Reals
    out: Reals
    panels: Reals
    bias: Reals
    inputs: int
    outputs: int
    block: int
    last_top: int


@kernel(RowProduct)
def product(step: Ref, _: Ref) -> None:
    s = step[0]
    n, x, whole = lanes(s.x), s.x, s.inputs & -4
    for j in range(0, s.outputs, n):
        panel = advance(s.panels, j * s.inputs)
        if s.last_top:
            x = advance(s.x, min(j // s.block * s.block, s.last_top))
        # Four sums, so that a multiply-add need not wait for the one before it.
        a, b, c, d = load(s.bias, j, n), splat(x, 0), splat(x, 0), splat(x, 0)
        for i in range(0, whole, 4):
            a += load(panel, i * n, n) * x[i]
            b += load(panel, (i + 1) * n, n) * x[i + 1]
            c += load(panel, (i + 2) * n, n) * x[i + 2]
            d += load(panel, (i + 3) * n, n) * x[i + 3]
        for i in range(whole, s.inputs):
            d += load(panel, i * n, n) * x[i]
        store(s.out, j, n, (a + b) + (c + d))


class Code(NamedTuple):
    """`words` has a `Part`, and then each step's kernel, its length in words and its record.

    Where `relative` is -1 and not 0, the word is an address within the caller's frame. The frame
    has room for a copy of the words, `copy_at` bytes in.
    """

    words: Words
    relative: Words
    length: int
    copy_at: int


class Frame(NamedTuple):
    base: int


def _walk(code: Ref, frame: Ref) -> None:
    c, base = code[0], frame[0].base
    own = pointer_like(c.words, base + c.copy_at)
    for i in range(c.length):
        own[i] = c.words[i] + (base & c.relative[i])
    at = PART_WORDS
    while at < c.length:
        cpu.invoke(c.words[at], advance(own, at + STEP_HEADER), own)
        at += c.words[at + 1]


walk = Kernel(_walk, (Code, Frame), ())
