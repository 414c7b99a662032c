"""JAX as a contender, at its best: the whole epoch is one compiled `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench import with_fastnn
from bench.cases import LEARNING_RATES

to_numpy = np.asarray


def wait(result, device):
    jax.block_until_ready(result)


def _product(a, b, precision):
    if precision == "bfloat16":
        return (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(jnp.float32)
    return jnp.matmul(a, b, precision="highest")


def _activation(name):
    return (
        functools.partial(jax.nn.gelu, approximate=False)
        if name == "gelu"
        else getattr(jax.nn, name)
    )


def _batch_norm(x, weight, bias, statistics=None):
    axes = (0, *range(2, x.ndim))
    mean, var = statistics or (x.mean(axes), x.var(axes))
    column = functools.partial(jnp.expand_dims, axis=axes)
    return (x - column(mean)) * column(weight * jax.lax.rsqrt(var + 1e-5)) + column(bias)


def kernel(op, arrays, device, precision):
    a, b, *vectors = jax.device_put(arrays)
    if op == "matmul":
        return functools.partial(jax.jit(_product, static_argnums=2), a, b, precision)
    function, inputs = (
        (_batch_norm, [a, *vectors]) if op == "batch_norm" else (_activation(op), [a])
    )
    forward = jax.jit(function)
    backward = jax.jit(lambda dy, *inputs: jax.vjp(function, *inputs)[1](dy))
    return lambda: (forward(*inputs), backward(b, *inputs))[1][0]


def split(state):
    """A state dict as parameters, with weights as `(in, out)`, and statistics."""
    arrays = {
        key: jnp.asarray(v.T, jnp.float32) for key, v in state.items() if "tracked" not in key
    }
    statistics = {key: arrays.pop(key) for key in list(arrays) if "running" in key}
    return arrays, statistics


def forward(net, parameters, statistics, x, training, precision):
    statistics, stride = dict(statistics), 3 if net.norm else 2
    layers = range(0, stride * (len(net.sizes) - 1), stride)
    for i in layers:
        x = _product(x, parameters[f"{i}.weight"], precision) + parameters.get(f"{i}.bias", 0)
        if i != layers[-1] and net.norm:
            keys = f"{i + 1}.running_mean", f"{i + 1}.running_var"
            used = (x.mean(0), x.var(0)) if training else [statistics[key] for key in keys]
            statistics |= {key: 0.9 * statistics[key] + 0.1 * new for key, new in zip(keys, used)}
            x = _batch_norm(x, parameters[f"{i + 1}.weight"], parameters[f"{i + 1}.bias"], used)
        x = x if i == layers[-1] else _activation(net.activation)(x)
    return x, statistics


def trainer(net, x, y, device, precision):
    parameters, statistics = split(with_fastnn.model_of(net).state_dict())
    optimizer = getattr(optax, net.optimizer)(LEARNING_RATES[net.optimizer])
    criterion = (
        optax.squared_error if net.regression else optax.softmax_cross_entropy_with_integer_labels
    )

    def loss_of(parameters, statistics, inputs, targets):
        outputs, statistics = forward(net, parameters, statistics, inputs, True, precision)
        return criterion(outputs, targets).mean(), statistics

    @functools.partial(jax.jit, donate_argnums=0)
    def scan(state, batches, x, y):
        def step(state, rows):
            parameters, statistics, moments = state
            differentiated = jax.value_and_grad(loss_of, has_aux=True)
            (loss, statistics), gradients = differentiated(parameters, statistics, x[rows], y[rows])
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(parameters, updates), statistics, moments), loss

        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean()

    state = parameters, statistics, optimizer.init(parameters)
    data = jax.device_put(
        (np.random.default_rng(0).permutation(len(x)).reshape(-1, net.batch), x, y)
    )

    def epoch():
        nonlocal state
        state, loss = scan(state, *data)
        return [float(loss)]

    return epoch


def predictor(net, state):
    weights = split(state)
    compiled = jax.jit(lambda x: forward(net, *weights, x, False, "float32")[0])
    return lambda x: np.asarray(compiled(x))
