"""A network as a surrogate inside a compiled simulation.

A star orbits through a barred galaxy. Its acceleration is a sum over 10,000 other stars, which a
small network learns. The same `@njit` leapfrog loop then runs with each of the two.
"""

import math
import time

import numba
import numpy as np

import fastnn

rng = np.random.default_rng(0)
STARS = rng.standard_normal((10_000, 2)) * [0.6, 0.3]
SOFTENING = 0.3
REACH = 2.0  # the network is fitted within this square, and is no good outside it
STEPS, STEP = 10_000, 0.002


@numba.njit(fastmath=True, error_model="numpy")
def gravity(position, out):
    ax = ay = 0.0
    for i in range(len(STARS)):
        dx, dy = STARS[i, 0] - position[0], STARS[i, 1] - position[1]
        square = dx * dx + dy * dy + SOFTENING**2
        pull = 1 / (square * math.sqrt(square))
        ax, ay = ax + pull * dx, ay + pull * dy
    out[0], out[1] = ax / len(STARS), ay / len(STARS)


@numba.njit
def orbit(accelerate):
    path = np.empty((STEPS, 2))
    position, velocity, acceleration = np.array([1.2, 0.0]), np.array([0.0, 0.7]), np.empty(2)
    for step in range(STEPS):
        for axis in range(2):
            position[axis] += STEP / 2 * velocity[axis]
        accelerate(position, acceleration)
        for axis in range(2):
            velocity[axis] += STEP * acceleration[axis]
            position[axis] += STEP / 2 * velocity[axis]
            path[step, axis] = position[axis]
    return path


def samples(rows: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = rng.uniform(-REACH, REACH, (rows, 2)), np.empty((rows, 2))
    for position, acceleration in zip(x, y):
        gravity(position, acceleration)
    return x, y


def timed_orbit(accelerate) -> tuple[np.ndarray, float]:
    orbit(accelerate)  # compiles
    start = time.perf_counter()
    return orbit(accelerate), time.perf_counter() - start


def main() -> None:
    (x, y), (x_test, y_test) = samples(4096), samples(1024)
    model = fastnn.mlp([2, 24, 24, 2], activation="tanh", seed=0, precision="float64")
    model.fit(x, y, loss="mse", optimizer=fastnn.BFGS(), epochs=2000)
    error = np.linalg.norm(model.predict(x_test) - y_test) / np.linalg.norm(y_test)
    print(f"error of the acceleration: {error:.4%}")

    (exact, slow), (learned, fast) = timed_orbit(gravity), timed_orbit(model.as_njit())
    drift = np.linalg.norm(learned - exact, axis=1).max() / np.linalg.norm(exact, axis=1).max()
    print(f"largest error of the orbit over {STEPS:,} steps: {drift:.3%} of its radius")
    print(
        f"a step takes {1e6 * slow / STEPS:.2f} µs exactly and {1e6 * fast / STEPS:.2f} µs", end=""
    )
    print(f" with the network: {slow / fast:.0f} times as fast")


if __name__ == "__main__":
    main()
