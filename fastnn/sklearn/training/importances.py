"""How far each column moves the outputs, by expected gradients (Erion et al., 2021).

From one row to another, a column adds its features' changes times their gradients at a random point
on the way. So all columns together cost one backward pass. With several outputs, each pair of rows
looks along a random direction.
"""

import numpy as np

from fastnn.sklearn.encoder import Packed
from fastnn.sklearn.ensemble import Ensemble

_PAIRS, _FEWEST_PAIRS, _MOST_VALUES = 384, 32, 1 << 19


def importances(ensemble: Ensemble, packed: Packed, weight: np.ndarray | None) -> np.ndarray:
    """A share for each column of the table, or all 0 if nothing moves the outputs."""
    encoder, networks, rng = ensemble.encoder, ensemble.networks, np.random.default_rng(0)
    count = min(_PAIRS, max(encoder.rows_in(_MOST_VALUES), _FEWEST_PAIRS))
    chances = None if weight is None else weight / weight.sum()
    first, second = map(packed.take, rng.choice(packed.rows, (2, count), p=chances))
    start = encoder.expand(first, np.float32)
    change = encoder.expand(second, np.float32) - start
    between = start + rng.random((count, 1), np.float32) * change
    directions = rng.choice([-1.0, 1.0], (count, ensemble.target.outputs))
    if ensemble.target.activation == "softmax":  # which ignores a shift of all its inputs
        directions -= directions.mean(1, keepdims=True)
    weights = (
        np.ones(len(networks)) / len(networks) if ensemble.weights is None else ensemble.weights
    )
    slopes = sum(each.vjp(between, w * directions) for each, w in zip(networks, weights))
    terms = [(change * slopes, encoder.sources())]
    if blend := ensemble.blend:
        terms = [(blend._share * terms[0][0], terms[0][1])]
        terms.append(blend._ridge.effects(encoder, first, second, directions))
    width = encoder.n_features_in_ + 1
    effects = np.zeros(count * width)
    for values, columns in terms:
        places = np.arange(count)[:, None] * width + columns + 1
        effects += np.bincount(places.ravel(), values.ravel(), len(effects))
    sizes = abs(effects).reshape(count, width).mean(0)[1:]
    return sizes / (sizes.sum() or 1)
