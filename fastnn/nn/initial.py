"""A model's first state. The draws are the same for every device and precision."""

import numpy as np

from fastnn.formulas.activations import Sine
from fastnn.layers.linear import Constants
from fastnn.nn.state import Counters, Snapshot
from fastnn.plan.network import Affine, BatchNorm, Network, Table


def blank(network: Network, dtype: np.dtype) -> Snapshot:
    arrays = [np.zeros(network.size, dtype), np.zeros(network.statistics_size)]
    return Snapshot(Counters(0, 0, (0,) * len(network.norms)), arrays)


def initial(network: Network, dtype: np.dtype, seed: int | None) -> Snapshot:
    """PyTorch's initial distributions, and SIREN's (Sitzmann et al., 2020) before a `Sine`."""
    rng, start = np.random.default_rng(seed), blank(network, dtype)
    start.counters.order_key, start.counters.noise_key = rng.integers(2**62, size=2).tolist()
    parameters, statistics = start.arrays
    after_sine = False
    for info, following in zip(network.layers, [*network.layers[1:], None]):
        if isinstance(node := info.node, Affine):
            _, weight, bias, magnitude = node
            layer = following.layer if following and network.are_siblings(info, following) else None
            for slot, bound in zip((weight, bias), _bounds(info.inputs, layer, after_sine)):
                if slot:
                    slot.view(parameters)[:] = rng.uniform(-bound, bound, (slot.rows, slot.width))
            if magnitude:
                magnitude.view(parameters)[:] = np.linalg.norm(weight.view(parameters), axis=0)
        elif isinstance(node, Table):
            values, count = node.weight.view(parameters), node.weight.width
            values[:] = rng.uniform(-1e-4, 1e-4, count) if node.axes else rng.standard_normal(count)
        elif scale := getattr(node, "weight", None):
            scale.view(parameters)[:] = 1
        elif isinstance(info.layer, Constants) and network.constants:
            values = np.array(info.layer.values)
            if abs(values).max() > np.finfo(dtype).max:
                raise ValueError(f"the values of {info.layer} must be within the range of {dtype}")
            network.constants.view(parameters)[:] = values
        after_sine |= isinstance(info.layer, Sine)
    for norm in network.norms:
        if isinstance(norm, BatchNorm):
            norm.var.view(statistics)[:] = 1
        else:
            columns = np.arange(norm.projection.width)
            norm.projection.view(statistics)[columns % norm.size, columns] = 1
    return start


def _bounds(inputs: int, following: object, after_sine: bool) -> tuple[float, float]:
    """Of the uniform distributions of a weight and of a bias."""
    usual = inputs**-0.5
    if not isinstance(following, Sine) or not following.frequency:
        return usual, usual
    frequency = abs(following.frequency)
    if after_sine:  # keeps the variance of each sine's argument at 1, at any depth
        return 6**0.5 * usual / frequency, usual / frequency
    span = following.bandwidth / frequency
    return span / inputs, span * usual
