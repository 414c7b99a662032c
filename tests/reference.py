"""fastnn's maths in plain float64 NumPy. It reads layers' options, and shares no code."""

import itertools
from dataclasses import replace

import numpy as np
from scipy import linalg, special

from tests import reference_random

SELU_ALPHA, SELU_SCALE = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946


def _elu(x, alpha=1.0):
    left = np.minimum(x, 0)
    return np.where(x > 0, x, alpha * np.expm1(left)), np.where(x > 0, 1, alpha * np.exp(left))


def _sigmoid(x):
    return special.expit(x), special.expit(x) * special.expit(-x)


def _gelu(x):
    return x * special.ndtr(x), special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _mish(x):
    s = np.logaddexp(x, 0)
    return x * np.tanh(s), np.tanh(s) + x * special.expit(x) * 4 * _sigmoid(2 * s)[1]


def _leaky_relu(x, negative_slope=0.01):
    return np.where(x > 0, x, negative_slope * x), np.where(x > 0, 1, negative_slope)


ACTIVATIONS = {  # each gives the value and the slope
    "relu": lambda x: (np.maximum(x, 0), 1.0 * (x > 0)),
    "leaky_relu": _leaky_relu,
    "sigmoid": _sigmoid,
    "tanh": lambda x: (np.tanh(x), 4 * _sigmoid(2 * x)[1]),
    "gelu": _gelu,
    "silu": lambda x: (x * special.expit(x), special.expit(x) + x * _sigmoid(x)[1]),
    "elu": _elu,
    "selu": lambda x: tuple(SELU_SCALE * part for part in _elu(x, SELU_ALPHA)),
    "mish": _mish,
    "softplus": lambda x, beta=1.0: (np.logaddexp(beta * x, 0) / beta, special.expit(beta * x)),
    "sine": lambda x, frequency=1.0, **_: (
        np.sin(frequency * x),
        frequency * np.cos(frequency * x),
    ),
}


def batch_norm(x, weight, bias, eps=1e-5, statistics=None):
    """The result, the mean, the biased variance, and a function from dy to the three gradients."""
    x = np.asarray(x, np.float64)
    axes, along = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    rough = x.mean(axes, keepdims=True)  # NumPy sums down a column one by one, and drifts
    mean, var = statistics or (rough.ravel() + (x - rough).mean(axes), x.var(axes))
    rstd = 1 / np.sqrt(var + eps).reshape(along)
    unit, weight = (x - mean.reshape(along)) * rstd, np.reshape(weight, along)

    def backward(dy):
        dy = inner = np.asarray(dy, np.float64)
        if statistics is None:
            inner = dy - dy.mean(axes, keepdims=True) - unit * (dy * unit).mean(axes, keepdims=True)
        return inner * weight * rstd, (dy * unit).sum(axes), dy.sum(axes)

    return unit * weight + np.reshape(bias, along), mean, var, backward


def group_norm(x, groups, weight, bias, eps=1e-5, centered=True):
    """As `batch_norm`, for `(N, C, ...)` with a weight and a bias for each channel."""
    x = np.asarray(x, np.float64)
    along, axes = (-1, *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))
    runs, weight = x.reshape(len(x), groups, -1), np.reshape(weight, along)
    mean = runs.mean(2, keepdims=True) * centered
    var = np.square(runs - mean).mean(2, keepdims=True)
    unit = (runs - mean) / np.sqrt(var + eps)

    def backward(dy):
        dy = np.asarray(dy, np.float64)
        g = (dy * weight).reshape(runs.shape)
        dx = g - centered * g.mean(2, keepdims=True) - unit * (g * unit).mean(2, keepdims=True)
        dx /= np.sqrt(var + eps)
        return dx.reshape(x.shape), (dy * unit.reshape(x.shape)).sum(axes), dy.sum(axes)

    y = unit.reshape(x.shape) * weight + np.reshape(bias, along)
    return y, mean[..., 0], var[..., 0], backward


def whitening_matrix(covariance, iterations):
    """IterNorm's iteration, on the eigenvalues. Also gives its backward."""
    values, axes = np.linalg.eigh(covariance)
    trace = values.sum()
    s, p, dp = values / trace, np.ones_like(values), np.zeros_like(values)
    for _ in range(iterations):
        p, dp = 1.5 * p - 0.5 * p**3 * s, 1.5 * dp - 1.5 * p**2 * dp * s - 0.5 * p**3
    gaps = s[:, None] - s
    near = abs(gaps) < 1e-9
    slopes = np.where(near, (dp[:, None] + dp) / 2, (p[:, None] - p) / np.where(near, 1, gaps))

    def backward(dw):
        inner = axes.T @ dw @ axes / trace**1.5
        by_trace = np.diag(inner) @ (dp * s + p / 2)
        return axes @ (inner * slopes) @ axes.T - by_trace * np.eye(len(s))

    return axes * p @ axes.T / trace**0.5, backward


def row_losses(loss, z, y):
    """Each row's loss, its gradient, and the weight of the row's class."""
    kind, y = type(loss).__name__, np.asarray(y, np.float64)
    if kind == "CrossEntropy":
        classes = z.shape[1]
        target = np.eye(classes)[y.astype(int)] if y.ndim == 1 else y
        weights = np.ones(classes) * (1 if loss.class_weight is None else loss.class_weight)
        mass = weights * ((1 - loss.label_smoothing) * target + loss.label_smoothing / classes)
        gradient = special.softmax(z, 1) * mass.sum(1, keepdims=True) - mass
        return -(mass * special.log_softmax(z, 1)).sum(1), gradient, target @ weights
    y = y.reshape(z.shape)
    e = z - y
    if kind == "MSE":
        value, slope = e**2, 2 * e
    elif kind == "MAE":
        value, slope = abs(e), np.sign(e)
    elif kind == "Huber":
        d = loss.delta
        value, slope = np.where(abs(e) < d, e**2 / 2, d * (abs(e) - d / 2)), np.clip(e, -d, d)
    elif kind == "Quantile":
        q = np.array(loss.q)
        value, slope = np.maximum(-q * e, (1 - q) * e), np.where(e > 0, 1 - q, -q)
    elif kind == "Poisson":
        value, slope = np.exp(z) - y * z, np.exp(z) - y
    else:
        positive = np.array(loss.pos_weight) * y
        value = positive * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
        slope = (1 - y) * special.expit(z) - positive * special.expit(-z)
    return value.mean(1), slope / z.shape[1], np.ones(len(z))


MAGNITUDE, DIRECTION = (f"parametrizations.weight.original{i}" for i in (0, 1))


def _linear(layer, x, own, tracks):
    v = own.get(DIRECTION, own.get("weight"))
    length = np.linalg.norm(v, axis=1, keepdims=True) if layer.weight_norm else 1
    scale = own.get(MAGNITUDE, 1) / length

    def backward(dy):
        dw = dy.T @ x
        along = (dw * v).sum(1, keepdims=True) / length
        return dy @ (v * scale), dw, dy.sum(0), along, scale * (dw - along * v / length)

    return x @ (v * scale).T + own.get("bias", 0), backward


def _batch_norm(layer, x, own, tracks, shard_edges=()):
    weight, bias = own.get("weight", 1.0), own.get("bias", 0.0)
    stored = own["running_mean"], own["running_var"]
    if not tracks:
        return batch_norm(x, weight, bias, layer.eps, stored)[::3]
    r, d, momentum, mean, var = 1, 0, layer.momentum, x.mean(0), x.var(0)
    if hasattr(layer, "warmup"):
        seen, std = own["num_batches_tracked"], np.sqrt(stored[1] + layer.eps)
        share = np.clip(seen / layer.warmup - 1, 0, 1) if layer.warmup else 1
        r_max, d_max = 1 + share * (layer.r_max - 1), share * layer.d_max
        r = np.clip(np.sqrt(var + layer.eps) / std, 1 / r_max, r_max)
        d, momentum = (
            np.clip((mean - stored[0]) / std, -d_max, d_max),
            max(momentum, 10 / (seen + 10)),
        )
    for old, new in zip(stored, (mean, var * len(x) / (len(x) - 1))):
        old += momentum * (new - old)
    edges = []
    if size := getattr(layer, "ghost_size", None):
        for start, stop in itertools.pairwise([0, *shard_edges, len(x)]):
            count = max(1, (stop - start) // size)
            edges += [start + (stop - start) * i // count for i in range(count) if start or i]
    ghosts = [
        batch_norm(part, weight * r, bias + weight * d, layer.eps) for part in np.split(x, edges)
    ]

    def backward(dy):
        dx, dweight, dbias = zip(
            *(ghost[3](part) for ghost, part in zip(ghosts, np.split(dy, edges)))
        )
        return np.vstack(dx), r * sum(dweight) + d * sum(dbias), sum(dbias)

    return np.vstack([ghost[0] for ghost in ghosts]), backward


def _batch_whitening(layer, x, own, tracks):
    weight, stored, pullbacks = own.get("weight", 1.0), own["running_projection"], []
    groups = [slice(i, i + layer.group_size) for i in range(0, x.shape[1], layer.group_size)]
    centered = x - (x.mean(0) if tracks else own["running_mean"])
    matrices = [stored[group, : len(stored[group])].T for group in groups]
    if tracks:
        own["running_mean"] += layer.momentum * (x.mean(0) - own["running_mean"])
        for i, part in enumerate(centered[:, group] for group in groups):
            covariance = part.T @ part / len(x) + layer.eps * np.eye(part.shape[1])
            new, pullback = whitening_matrix(covariance, layer.iterations)
            matrices[i] += layer.momentum * (new - matrices[i])
            matrices[i] = new
            pullbacks.append(pullback)
    w = linalg.block_diag(*matrices)

    def backward(dy):
        dx, dw = dy * weight @ w.T, centered.T @ (dy * weight)
        if tracks:
            ds = linalg.block_diag(
                *(back(dw[group, group]) for back, group in zip(pullbacks, groups))
            )
            dx += centered @ (ds + ds.T) / len(x) - dx.mean(0)
        return dx, (dy * (centered @ w)).sum(0), dy.sum(0)

    return centered @ w * weight + own.get("bias", 0.0), backward


def _row_norm(layer, x, own, tracks):
    length, kind = getattr(layer, "length", 1), type(layer).__name__
    groups, shape = getattr(layer, "groups", getattr(layer, "channels", 1)), (len(x), -1, length)
    affine, centered = (own.get("weight", 1.0), own.get("bias", 0.0)), kind != "RMSNorm"
    y, _, _, pullback = group_norm(x.reshape(shape), groups, *affine, layer.eps, centered)

    def backward(dy):
        dx, *rest = pullback(dy.reshape(shape))
        return dx.reshape(x.shape), *rest

    return y.reshape(x.shape), backward


LAYERS = {"Linear": _linear, "BatchWhitening": _batch_whitening}
LAYERS |= dict.fromkeys(["BatchNorm", "BatchRenorm"], _batch_norm)
LAYERS |= dict.fromkeys(["LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"], _row_norm)


class Model:
    """Follows a fastnn model from its present weights. Dropout needs a batch's `noise`."""

    def __init__(self, model):
        self.eps = float(np.finfo("f8" if model.precision == "float64" else "f4").eps)
        self.layers = model.layers
        self.state = {key: value.astype(np.float64) for key, value in model.state_dict().items()}
        self.moments, self.steps, self.shard_edges = {}, 0, ()

    def predict(self, x):
        return self.forward(x, tracks=False)[0]

    def jacobian(self, x):
        y, backward = self.forward(x, tracks=False)
        return np.stack(
            [backward(np.broadcast_to(seed, y.shape), {}) for seed in np.eye(y.shape[1])], 1
        )

    def forward(self, x, tracks=True, layers=None, prefix="", noise=None):
        """The output, and a function that fills a dict of gradients and returns the input's."""
        x, pullbacks = np.asarray(x, np.float64), []
        for i, layer in enumerate(layers or self.layers):
            x, pullback = self._layer(layer, f"{prefix}{i}.", x, tracks, noise)
            pullbacks.append(pullback)

        def backward(dy, gradients):
            for pullback in reversed(pullbacks):
                dy = pullback(dy, gradients)
            return dy

        return x, backward

    def _layer(self, layer, key, x, tracks, noise):
        kind, state = type(layer).__name__, self.state
        if kind == "Dropout":
            salt = noise and reference_random.salts(self.layers)[key]
            mask = 1 if noise is None else reference_random.mask(x.shape, layer.p, noise, salt)
            return x * mask, lambda dy, _: dy * mask
        if kind == "Residual":
            inner, pullback = self.forward(x, tracks, layer.layers, key, noise)
            return x + inner, lambda dy, gradients: dy + pullback(dy, gradients)
        if kind in ("Standardize", "Whiten"):
            matrix = getattr(layer, "matrix", np.eye(layer.width)) / layer.std[:, None]
            return (x - layer.mean) @ matrix, lambda dy, _: dy @ matrix.T
        if kind == "Unstandardize":
            return x * layer.std + layer.mean, lambda dy, _: dy * layer.std
        if hasattr(layer, "evaluate"):
            y, slope = ACTIVATIONS[layer.name](x, **vars(layer))
            return y, lambda dy, _: dy * slope
        own = {
            name.removeprefix(key): value for name, value in state.items() if name.startswith(key)
        }
        layer = replace(layer, eps=self.eps) if getattr(layer, "eps", 0) is None else layer
        shards = [self.shard_edges] * (kind == "BatchNorm")
        y, backward = LAYERS[kind](layer, x, own, tracks, *shards)
        if tracks and "num_batches_tracked" in own:
            own["num_batches_tracked"] += 1

        def pullback(dy, gradients):
            dx, *found = backward(dy)
            names = ("weight", "bias", MAGNITUDE, DIRECTION)
            gradients |= {key + name: g for name, g in zip(names, found) if name in own}
            return dx

        return y, pullback

    def train_step(self, x, y, loss, optimizer, weight=1.0, tracks=True):
        """`weight` is already divided by its mean."""
        z, backward = self.forward(x, tracks)
        values, slopes, _ = row_losses(loss, z, y)
        gradients = {}
        backward(slopes * np.reshape(weight, (-1, 1)) / len(z), gradients)
        self.step(gradients, optimizer)
        return np.mean(values * weight)

    def step(self, gradients, o):
        kind, lr = type(o).__name__, o.lr(self.steps) if callable(o.lr) else o.lr
        self.steps += 1
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for key, g in gradients.items():
            p = self.state[key]
            g = g * min(1, o.clip_norm / (norm + 1e-6)) if o.clip_norm else g
            decay = o.weight_decay if p.ndim == 2 and MAGNITUDE not in key else 0
            if kind == "AdamW":
                p *= 1 - lr * decay
            else:
                g = g + decay * p
            m, v = self.moments.get(key, (0, 0))
            if kind == "SGD":
                m = o.momentum * m + g
                p -= lr * (g + o.momentum * m if o.nesterov else m)
            else:
                (b1, b2), t = o.betas, self.steps
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
                p -= lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + o.eps)
            self.moments[key] = m, v
