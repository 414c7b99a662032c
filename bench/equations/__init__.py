"""Training on derivatives: the cases, which fastnn and JAX get from the same weights."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy

VISCOSITY = 0.01 / np.pi
LOOK_EVERY, PATIENCE = 50, 60  # steps between looks at the error, and seconds for one run


def value(x, u, y):
    return u[0] - y[0]


def poisson(x, u, y):
    return sum(u[0].diff(s, 2) for s in x) - y[0]


def burgers(x, u, y):
    return u[0].diff(x[1]) + u[0] * u[0].diff(x[0]) - VISCOSITY * u[0].diff(x[0], 2) - y[0]


def flow(x, u, y):
    """The steady Navier-Stokes equations, for two velocities and the pressure."""
    transport = [sum(w * v.diff(s) - v.diff(s, 2) / 40 for w, s in zip(u, x)) for v in u[:2]]
    momentum = [each + u[2].diff(s) - force for each, s, force in zip(transport, x, y)]
    return [*momentum, u[0].diff(x[0]) + u[1].diff(x[1])]


def forces(x, u, y):
    return [u[0] - y[0], *(u[0].diff(s) + force for s, force in zip(x, y[1:]))]


def beam(x, u, y):
    """A stiffness that varies, and a mixed derivative."""
    return (sympy.exp(x[0]) * u[0].diff(x[0])).diff(x[0]) + u[0].diff(x[1], x[2]) - y[0]


class Step(NamedTuple):
    equation: Callable
    sizes: list[int]
    batch: int
    targets: int = 1
    activation: str = "tanh"

    def epoch(self):
        """Some whole batches in float32, and how many."""
        weights = sum(a * b for a, b in itertools.pairwise(self.sizes))
        steps, rng = int(np.clip(1e8 / weights / self.batch, 4, 200)), np.random.default_rng(0)
        x = rng.uniform(-1, 1, (steps * self.batch, self.sizes[0])).astype(np.float32)
        return x, np.sin(x @ rng.standard_normal((self.sizes[0], self.targets), np.float32)), steps


STEPS = {
    "Poisson": Step(poisson, [2, 32, 32, 1], 1024),
    "Burgers": Step(burgers, [2, *[20] * 8, 1], 10_000),
    "Navier-Stokes": Step(flow, [2, 64, 64, 64, 64, 3], 2600, targets=2),
    "forces": Step(forces, [30, 128, 128, 1], 128, targets=31, activation="silu"),
    "Poisson in 6 dimensions": Step(poisson, [6, 50, 50, 50, 1], 500, activation="gelu"),
    "mixed derivatives": Step(beam, [3, 100, 100, 1], 300, activation="silu"),
}


class Problem(NamedTuple):
    """It is solved once the relative error on the test rows is under `goal`."""

    sizes: list[int]
    terms: list[tuple]  # of (x, y, equation)
    test: tuple[np.ndarray, np.ndarray]
    goal: float

    def seconds(self, advance, predict):
        spent, (x, y) = 0.0, self.test
        while spent < PATIENCE and np.linalg.norm(predict(x) - y) > self.goal * np.linalg.norm(y):
            start = time.perf_counter()
            advance()
            spent += time.perf_counter() - start
        return spent


def borehole_problem(rng):
    """The flow through a borehole (Morris, Mitchell and Ylvisaker, 1993), from its 8 inputs."""
    x = rng.uniform(-1, 1, (2, 4096, 8))
    middle = np.array([0.1, 25050, 89335, 1050, 89.55, 760, 1400, 10950])
    half = np.array([0.05, 24950, 26265, 60, 26.45, 60, 280, 1095])
    radius, reach, upper, top, lower, bottom, length, soil = np.moveaxis(middle + half * x, 2, 0)
    resistance = np.log(reach / radius) * (1 / upper + 1 / lower) + 2 * length / (radius**2 * soil)
    y = (2 * np.pi * (top - bottom) / resistance - 77)[..., None] / 45
    return Problem([8, 24, 24, 1], [(x[0], y[0], value)], (x[1], y[1]), 3e-5)


def poisson_problem(rng):
    inside, edge, test = points = [rng.uniform(-1, 1, (rows, 2)) for rows in (2000, 400, 4096)]
    edge[:200, 0], edge[200:, 1] = np.sign(edge[:200, 0]), np.sign(edge[200:, 1])
    within, on_edge, truth = (np.sin(np.pi * x).prod(1, keepdims=True) for x in points)
    terms = [(edge, on_edge, value), (inside, -2 * np.pi**2 * within, poisson)]
    return Problem([2, 24, 24, 1], terms, (test, truth), 1e-5)


def burgers_problem(rng):
    inside, edge, test = (rng.uniform([-1, 0], 1, (rows, 2)) for rows in (6000, 400, 8192))
    inside[:2000, 0] /= 10
    edge[:200, 1], edge[200:, 0] = 0, np.sign(edge[200:, 0])
    nodes, weights = np.polynomial.hermite.hermgauss(150)  # for the Cole-Hopf solution
    origin = np.pi * (test[:, :1] - np.sqrt(4 * VISCOSITY * test[:, 1:]) * nodes)
    mass = weights * np.exp(-np.cos(origin) / (2 * np.pi * VISCOSITY))
    truth = np.average(-np.sin(origin), 1, mass, keepdims=True)
    terms = [(edge, -np.sin(np.pi * edge[:, :1]), value), (inside, 0 * inside[:, :1], burgers)]
    return Problem([2, 20, 20, 20, 1], terms, (test, truth), 1e-3)


PROBLEMS = {"borehole": borehole_problem, "Poisson": poisson_problem, "Burgers": burgers_problem}


def start(sizes, seed):
    """Each layer's `(inputs, outputs)` weight and its bias."""
    rng = np.random.default_rng(seed)
    return [
        (rng.standard_normal((a, b)) * np.sqrt(2 / (a + b)), rng.uniform(-1, 1, b) / np.sqrt(a))
        for a, b in itertools.pairwise(sizes)
    ]


def median_seconds(call):
    call()
    times = []
    while sum(times) < 1 or len(times) < 5:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return float(np.median(times))
