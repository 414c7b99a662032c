"""An inverse problem: a rod's diffusivity, from sixty noisy readings of its temperature.

The network is the temperature, and a `Constants` layer holds the logarithm of the unknown in
u_t = k u_ss. Nothing is known of the start; the ends are held at 0.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import sympy

import fastnn

DIFFUSIVITY, NOISE = 0.07, 0.01

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="inverse.png")
args = parser.parse_args()


def temperature(points):
    s, t = points.T
    modes = [(np.pi, 1.0), (2 * np.pi, 0.6)]
    return sum(size * np.sin(k * s) * np.exp(-DIFFUSIVITY * k**2 * t) for k, size in modes)


def heat(x, u, y):
    (s, t), (v, log_diffusivity) = x, u
    return v.diff(t) - sympy.exp(log_diffusivity) * v.diff(s, 2)


rng = np.random.default_rng(0)
sensors, inside, ends = (rng.random((rows, 2)) for rows in (60, 1000, 100))
ends[:, 0] = ends[:, 0].round()
readings = temperature(sensors) + rng.normal(0, NOISE, len(sensors))

layers = *fastnn.mlp([2, 16, 16, 1], activation="tanh").layers, fastnn.Constants([np.log(0.5)])
model, estimates = fastnn.Sequential(*layers, seed=0, device=args.device, precision="float64"), []
model.fit(
    sensors,
    readings,
    loss="mse",  # which sees only the outputs before the constants
    terms=[
        fastnn.Term(inside, loss=fastnn.LeastSquares(heat)),
        fastnn.Term(ends, np.zeros(len(ends)), loss="mse"),
    ],
    optimizer=fastnn.BFGS(),
    epochs=600,
    callbacks=[lambda model, _: estimates.append(np.exp(model.predict(sensors[:1])[0, 1]))],
)
print(f"diffusivity {estimates[-1]:.4f}, where the truth is {DIFFUSIVITY}")

figure, (field, path) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
axis = np.linspace(0, 1, 101)
grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)
colours = {"cmap": "inferno", "vmin": 0, "vmax": 1.4}
shown = field.pcolormesh(axis, axis, model.predict(grid)[:, 0].reshape(101, 101), **colours)
field.scatter(*sensors.T[::-1], c=readings, edgecolors="white", **colours)
field.set(xlabel="t", ylabel="s", title="The learned temperature, and the readings")
figure.colorbar(shown)
path.axhline(DIFFUSIVITY, color="0.85", linewidth=5, label="true")
path.semilogy(estimates, label=f"learned: {estimates[-1]:.4f}")
path.set(xlabel="BFGS step", title="The diffusivity")
path.legend()
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
