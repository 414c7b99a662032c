"""fastnn's maths in plain float64 NumPy. It reads layer descriptions, and shares no code with them."""

import numpy as np
from scipy import special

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
    "sine": lambda x, frequency=1.0: (np.sin(frequency * x), frequency * np.cos(frequency * x)),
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


class Model:
    """Follows a fastnn model from its present weights, but has no dropout."""

    def __init__(self, model):
        self.layers = model.layers
        self.state = {key: value.astype(np.float64) for key, value in model.state_dict().items()}
        self.moments, self.steps = {}, 0

    def predict(self, x):
        return self.forward(x, tracks=False)[0]

    def forward(self, x, tracks=True, layers=None, prefix=""):
        """The output, and a function that fills a dict of gradients and returns the input's."""
        x, pullbacks = np.asarray(x, np.float64), []
        for i, layer in enumerate(layers or self.layers):
            x, pullback = self._layer(layer, f"{prefix}{i}.", x, tracks)
            pullbacks.append(pullback)

        def backward(dy, gradients):
            for pullback in reversed(pullbacks):
                dy = pullback(dy, gradients)
            return dy

        return x, backward

    def _layer(self, layer, key, x, tracks):
        kind, state = type(layer).__name__, self.state
        if kind == "Dropout":
            return x, lambda dy, _: dy
        if kind == "Residual":
            inner, pullback = self.forward(x, tracks, layer.layers, key)
            return x + inner, lambda dy, gradients: dy + pullback(dy, gradients)
        if kind not in ("Linear", "BatchNorm"):
            y, slope = ACTIVATIONS[layer.name](x, **vars(layer))
            return y, lambda dy, _: dy * slope
        weight, bias = state.get(key + "weight", 1.0), state.get(key + "bias", 0.0)
        if kind == "Linear":
            y, backward = x @ weight.T + bias, lambda dy: (dy @ weight, dy.T @ x, dy.sum(0))
        else:
            stored = state[key + "running_mean"], state[key + "running_var"]
            y, mean, var, backward = batch_norm(
                x, weight, bias, layer.eps, None if tracks else stored
            )
            if tracks:
                for old, new in zip(stored, (mean, var * len(x) / (len(x) - 1))):
                    old += layer.momentum * (new - old)
                state[key + "num_batches_tracked"] += 1

        def pullback(dy, gradients):
            dx, *found = backward(dy)
            gradients |= {key + n: g for n, g in zip(("weight", "bias"), found) if key + n in state}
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
            decay = o.weight_decay if p.ndim == 2 else 0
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
