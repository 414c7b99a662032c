"""What a block does to each value after its product and norm: the activation, then dropout."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction
from fastnn.cuda.fused.chain import Block
from fastnn.cuda.fused.tiles import ZERO
from fastnn.cuda.kernels.norms.neurons import identity
from fastnn.formulas.elementary import Formula, Real
from fastnn.formulas.random import drop_threshold, keeps, row_key


class NeuronOptions(NamedTuple):
    """A block's options, which a kernel may take as an argument or as a constant."""

    parameter: np.float32
    salt: int
    threshold: int
    boost: np.float32  # for the values that dropout keeps

    @classmethod
    def of(cls, block: Block) -> "NeuronOptions":
        parameter = np.float32(block.activation.parameter if block.activation else 0)
        boost = np.float32(1 / (1 - block.dropout))
        return cls(parameter, block.salt, drop_threshold(block.dropout), boost)


def activator(block: Block) -> DeviceFunction:
    """`activate(x, neuron, noise, row, column)` gives the block's output and its slope in `x`."""
    evaluate = type(block.activation).evaluate if block.activation else identity
    return _activator(evaluate, block.dropout > 0)


@functools.cache
def _activator(evaluate: Formula, drops: bool) -> DeviceFunction:
    @device_function
    def activate(
        x: Real, neuron: NeuronOptions, noise: int, row: int, column: int
    ) -> tuple[Real, Real]:
        y, slope = evaluate(x, neuron.parameter)
        if drops:
            kept = keeps(row_key(noise, neuron.salt, row), column, neuron.threshold)
            factor = neuron.boost if kept else ZERO
            y, slope = y * factor, slope * factor
        return y, slope

    return activate
