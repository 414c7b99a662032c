"""JAX with the epoch in one `lax.scan`, and the self-scaled Broyden method over its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sympy
from jax.flatten_util import ravel_pytree
from scipy.linalg import blas

from bench.equations import LOOK_EVERY, median_seconds, start

jax.config.update("jax_default_matmul_precision", "highest")


def network(layers, x, activation="tanh"):
    *hidden, (weight, bias) = layers
    functions = {"gelu": functools.partial(jax.nn.gelu, approximate=False)}
    for w, b in hidden:
        x = functions.get(activation, getattr(jax.nn, activation))(x @ w + b)
    return x @ weight + bias


def loss_of(equation, sizes, targets, activation="tanh", backward=False):
    """Each derivative is a `jvp`, but with `backward` the innermost is a gradient."""
    xs, ys = sympy.symbols(f"x:{sizes[0]}"), sympy.symbols(f"y:{targets}")
    us = [sympy.Function(f"u{k}")(*xs) for k in range(sizes[-1])]
    residuals = sympy.Tuple(*sympy.flatten([equation(xs, us, ys)]))
    needs = {u: (k, ()) for k, u in enumerate(us)}
    for each in residuals.atoms(sympy.Derivative):
        needs[each] = us.index(each.expr), tuple(map(xs.index, each.variables))
    names = sympy.symbols(f"d:{len(needs)}")
    formula = sympy.lambdify(
        [xs, ys, names], list(residuals.xreplace(dict(zip(needs, names)))), "jax"
    )

    def loss(layers, x, y):
        def function(column, axes):
            if axes:
                inner = function(column, axes[1:])
                return lambda x: jax.jvp(inner, [x], [jnp.zeros_like(x).at[:, axes[0]].set(1)])[1]
            if column is None:
                return lambda x: network(layers, x, activation)
            return jax.grad(lambda x: network(layers, x, activation)[:, column].sum())

        matrix = functools.cache(lambda *key: function(*key)(x))
        found = [
            matrix(k, axes[:-1])[:, axes[-1]] if backward and axes else matrix(None, axes)[:, k]
            for k, axes in needs.values()
        ]
        return jnp.square(jnp.stack(formula(x.T, y.T, found))).mean()

    return loss


def step(case, device):
    """As fastnn's, by the faster of the two ways."""
    (*data, steps), adam = case.epoch(), optax.adam(1e-3)
    batches = jax.device_put([each.reshape(steps, case.batch, -1) for each in data])
    first = jax.tree.map(lambda each: jnp.asarray(each, jnp.float32), start(case.sizes, 0))

    def timed(backward):
        loss = loss_of(case.equation, case.sizes, case.targets, case.activation, backward)

        def one(state, batch):
            value, gradients = jax.value_and_grad(loss)(state[0], *batch)
            moves, moments = adam.update(gradients, state[1])
            return (optax.apply_updates(state[0], moves), moments), value

        epoch = functools.partial(
            jax.jit(lambda *a: jax.lax.scan(one, *a)), (first, adam.init(first)), batches
        )
        return median_seconds(lambda: jax.block_until_ready(epoch())) / steps, epoch()[
            1
        ].mean().item()

    return min(timed(False), timed(True))


def broyden_steps(look, x):
    """Yields each new `x`. H is `scale` times `matrix`, of which BLAS keeps a triangle."""
    (value, gradient), matrix, scale = look(x), np.eye(len(x), order="F"), 1.0
    while True:
        direction, (length, low, high) = blas.dsymv(-scale, matrix, gradient), (1.0, 0.0, np.inf)
        slope = gradient @ direction
        for _ in range(30):  # bisection, to the weak Wolfe conditions
            new_value, new_gradient = look(x + (s := length * direction))
            lowers = new_value <= value + 1e-4 * length * slope
            if lowers and new_gradient @ direction >= 0.9 * slope:
                break
            low, high = (length, high) if lowers else (low, length)
            length = min(2 * length, (low + high) / 2)
        if (ys := (y := new_gradient - gradient) @ s) > 0:
            hy = blas.dsymv(scale, matrix, y)
            h, b = y @ hy / ys, -length * (s @ gradient) / ys
            a = max(b * h - 1, 1e-12)
            rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
            theta = np.clip((1 - b) / b, (rho - 1) / a, 1 / rho)
            sigma = 1 + a * theta
            root = sigma ** (1 / (1 - len(x)))
            tau = min(root / max(b, 1), sigma) if theta <= 0 else min(root, 1 / theta) / max(b, 1)
            for size, v in (-1 / h, hy), ((1 - theta) / sigma * h, s - hy / h), (tau, s):
                blas.dsyr(size / ys / scale, v, a=matrix, overwrite_a=True)
            scale /= tau
        x, value, gradient = x + s, new_value, new_gradient
        yield x


def solve(problem, seed):
    jax.config.update("jax_enable_x64", True)
    flat, layers_of = ravel_pytree(start(problem.sizes, seed))
    terms = [(loss_of(f, problem.sizes, 1), jax.device_put((x, y))) for x, y, f in problem.terms]
    total = jax.jit(jax.value_and_grad(lambda p: sum(f(layers_of(p), *xy) for f, xy in terms)))
    steps = broyden_steps(lambda p: jax.device_get(total(p)), np.array(flat))
    latest = [next(steps)]

    def advance():
        *_, latest[0] = (next(steps) for _ in range(LOOK_EVERY))

    return problem.seconds(advance, lambda x: network(layers_of(latest[0]), x))
