"""Stand-ins for the instructions that only the fused kernels use."""

import numpy as np

from tests.cuda.simulator import current
from tests.cuda.stand_ins import MBarrier, bits, from_bfloat16, from_bits, plain_stand_in


def _flattened(operands):
    return [x for part in operands for x in (part if type(part) is tuple else (part,))]


def _mma(product_of):
    """`d = mma(a, b, c)`, where `product_of` makes a 16 x 8 product of the lanes' `a` and `b`."""

    def combine(fragments):
        operands = [fragments[lane] for lane in range(32)]
        product = product_of([lane[:6] for lane in operands])
        shared_out = np.hstack([product[:8].reshape(32, 2), product[8:].reshape(32, 2)])
        return (shared_out + np.array([lane[6:] for lane in operands])).astype(np.float32)

    def mma(*operands):
        thread = current()
        return tuple(thread.warp.meet(thread.lane, _flattened(operands), combine)[thread.lane])

    return mma


def _product(values):
    """`values` is by register, then by `lane // 4`, and then along the depth."""
    a = np.block([[values[0], values[2]], [values[1], values[3]]]).astype(np.float64)
    return a @ np.hstack(values[4:]).T


def _bfloat16_product(registers):
    halves = np.array(registers).astype(np.uint32).T.copy().view(np.uint16)
    return _product(from_bfloat16(halves).reshape(6, 8, 8))


def _tf32_product(registers):
    words = np.array(registers, np.float32).T.copy().view(np.uint32)
    return _product((words & 0xFFFFE000).view(np.float32).reshape(6, 8, 4))


plain_stand_in(r"^mma\S*m16n8k16\S*bf16.*\$13\}")(_mma(_bfloat16_product))
plain_stand_in(r"mma\S*m16n8k8\S*tf32")(_mma(_tf32_product))
plain_stand_in(r"0x1000; and\.b32 .* 0xffffe000")(lambda x: from_bits(bits(x) + 0x1000 & ~0x1FFF))
plain_stand_in(r"^mov\.b64 \$0, \$1;")(int)


@plain_stand_in(r"^st\.async\S*v2\.f64")
def _send(address, a, b, barrier):
    block, local = current().block.resolve(address)
    block.shared.view(local, np.float64, 2)[:] = a, b
    MBarrier.at(barrier).update(landed=16)
