"""JAX as a contender, at its best: all is compiled, and a whole epoch is one `lax.scan`."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bench import cases, with_fastnn

ACTIVATIONS = {"gelu": functools.partial(jax.nn.gelu, approximate=False), "sine": jnp.sin}
to_numpy = np.asarray


def wait(result, device):
    jax.block_until_ready(result)


def _allow(case):
    jax.config.update("jax_enable_x64", case.precision == "float64")


def _product(a, b, precision):
    if precision == "bfloat16":
        return (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(jnp.float32)
    return jnp.matmul(a, b, precision="highest")


def _activation(name):
    return ACTIVATIONS.get(name) or getattr(jax.nn, name)


def _per_channel(vector, x):
    return jnp.expand_dims(vector, (0, *range(2, x.ndim)))


def _batch_norm(x, weight, bias, statistics=None):
    axes = (0, *range(2, x.ndim))
    mean, var = statistics or (x.mean(axes), x.var(axes))
    scale = weight * jax.lax.rsqrt(var + 1e-5)
    return (x - _per_channel(mean, x)) * _per_channel(scale, x) + _per_channel(bias, x)


def _group_norm(x, weight, bias, groups=1):
    runs = x.reshape(len(x), groups, -1)
    unit = (runs - runs.mean(2, keepdims=True)) * jax.lax.rsqrt(runs.var(2, keepdims=True) + 1e-5)
    return unit.reshape(x.shape) * _per_channel(weight, x) + _per_channel(bias, x)


def _faster(*calls):
    """The one of the calls that takes the least time, once it is compiled."""

    def seconds(call):
        return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=4))

    return min(calls, key=seconds)


def kernel(op, arrays, device):
    if op.given:
        pytest.skip("JAX's arrays have no strides")
    _allow(op)
    x, dy, weight, bias = jax.device_put(arrays)
    function = {
        "matmul": lambda x, w, _: _product(x, w, op.precision),
        "linear": lambda x, w, b: _product(x, w.T, op.precision) + b,
        "batch_norm": _batch_norm,
        "batch_norm_inference": lambda x, w, b: _batch_norm(x, w, b, (b, w * w)),
        "layer_norm": _group_norm,
        "rms_norm": lambda x, w, _: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-5) * w,
        "group_norm": functools.partial(_group_norm, groups=cases.NORM_GROUPS),
        "instance_norm": functools.partial(_group_norm, groups=x.shape[1]),
    }.get(op.name)
    function, inputs = (function, (x, weight, bias)) if function else (_activation(op.name), (x,))
    forward = jax.jit(function)
    recomputing = jax.jit(lambda dy, *inputs: jax.vjp(function, *inputs)[1](dy))
    saving, pull = jax.jit(functools.partial(jax.vjp, function)), jax.jit(lambda back, dy: back(dy))
    if op.name in ("matmul", "batch_norm_inference"):
        call = functools.partial(forward, *inputs)
    else:
        call = _faster(
            lambda: (forward(*inputs), recomputing(dy, *inputs))[1][0],
            lambda: pull(saving(*inputs)[1], dy)[0],
        )
    return (lambda: call().block_until_ready()) if device == "cpu" else call


def _split(net, state):
    """A state dict as parameters, with weights as `(in, out)`, and statistics."""
    _allow(net)
    dtype = cases.dtype_of(net)
    arrays = {key: jnp.asarray(v.T, dtype) for key, v in state.items() if "tracked" not in key}
    statistics = {key: arrays.pop(key) for key in list(arrays) if "running" in key}
    return arrays, statistics


def _forward(net, parameters, statistics, x, training, noise=None):
    """The outputs, and the new statistics."""
    statistics, stride = dict(statistics), 2 + bool(net.norm) + bool(net.dropout)
    layers = range(0, stride * (len(net.sizes) - 1), stride)
    for i in layers:
        x = _product(x, parameters[f"{i}.weight"], net.precision) + parameters.get(f"{i}.bias", 0)
        if i == layers[-1]:
            break
        affine = [parameters.get(f"{i + 1}.{name}") for name in ("weight", "bias")]
        if net.norm == "batch":
            keys = f"{i + 1}.running_mean", f"{i + 1}.running_var"
            used = (x.mean(0), x.var(0)) if training else [statistics[key] for key in keys]
            statistics |= {key: 0.9 * statistics[key] + 0.1 * new for key, new in zip(keys, used)}
            x = _batch_norm(x, *affine, used)
        elif net.norm:
            x = _group_norm(x, *affine)
        x = _activation(net.activation)(x)
        if net.dropout and training:
            kept = jax.random.bernoulli(jax.random.fold_in(noise, i), 1 - net.dropout, x.shape)
            x = jnp.where(kept, x / (1 - net.dropout), 0)
    return x, statistics


def _learner(net, state_dict):
    """The first state, the loss, and `update(state, *batch)`, which gives both anew."""
    parameters, statistics = _split(net, state_dict)
    optimizer = getattr(optax, net.optimizer)(cases.LEARNING_RATES[net.optimizer])
    criterion = (
        optax.squared_error if net.regression else optax.softmax_cross_entropy_with_integer_labels
    )

    def loss_of(parameters, statistics, x, y, weight=1, noise=None, training=True):
        outputs, statistics = _forward(net, parameters, statistics, x, training, noise)
        return (criterion(outputs, y).ravel() * weight).mean(), statistics

    def update(state, *batch):
        parameters, statistics, moments = state
        differentiated = jax.value_and_grad(loss_of, has_aux=True)
        (loss, statistics), gradients = differentiated(parameters, statistics, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), statistics, moments), loss

    return (parameters, statistics, optimizer.init(parameters)), loss_of, update


def trainer(net, x, y, device):
    state, loss_of, update = _learner(net, with_fastnn.model_of(net).state_dict())

    @functools.partial(jax.jit, donate_argnums=0)
    def scan(state, batches, x, y, weight):
        def step(state, rows):
            noise = jax.random.key(rows[0]) if net.dropout else None
            return update(state, x[rows], y[rows], weight[rows] if net.weighted else 1, noise)

        state, losses = jax.lax.scan(step, state, batches)
        held = x[: len(x) // 4], y[: len(x) // 4]
        validation = loss_of(*state[:2], *held, training=False)[0] if net.validated else None
        return state, losses.mean(), validation

    batches = np.random.default_rng(0).permutation(len(x)).reshape(-1, net.batch)
    x = np.ascontiguousarray(x, cases.dtype_of(net))
    data = jax.device_put((batches, x, y, cases.row_weights(net, len(x))))

    def epoch():
        nonlocal state
        state, loss, _ = scan(state, *data)
        return [float(loss)]

    return epoch, len(batches)


def stepper(net, state_dict):
    state, _, update = _learner(net, state_dict)
    update = jax.jit(update, donate_argnums=0)

    def step(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return float(loss)

    return step


def differentiator(net, state):
    parameters, statistics = _split(net, state)

    @jax.jit
    def forward(parameters, x):
        return jax.vjp(
            lambda p, x: _forward(net, p, statistics, x, True), parameters, x, has_aux=True
        )

    backward = jax.jit(lambda pull, dy: pull(dy))

    def passes(x, dy):
        y, pull, _ = forward(parameters, x)
        np.asarray(y)
        return np.asarray(backward(pull, dy)[1])

    return passes


def _inference(net, state):
    weights = _split(net, state)
    return lambda x: _forward(net, *weights, x, False)[0]


def predictor(net, state):
    compiled = jax.jit(_inference(net, state))
    return lambda x: np.asarray(compiled(x))


def jacobian(net, state):
    rows, example = _inference(net, state), cases.rows_of_data(net, net.batch)[0]
    modes = [jax.jit(jax.vmap(m(lambda x: rows(x[None])[0]))) for m in (jax.jacrev, jax.jacfwd)]
    compiled = _faster(*(functools.partial(mode, example) for mode in modes)).func
    return lambda x: np.asarray(compiled(x))
