"""Burgers' equation, solved by a network that has seen only its start and its two ends.

u_t + u u_s = nu u_ss on [-1, 1], from u = -sin(pi s), steepens into a shock at s = 0. This is the
test problem of Raissi, Perdikaris and Karniadakis (2019).
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import fastnn

VISCOSITY = 0.01 / np.pi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--figure", default="burgers.png")
args = parser.parse_args()


def burgers(x, u, y):
    (s, t), (v,) = x, u
    return v.diff(t) + v * v.diff(s) - VISCOSITY * v.diff(s, 2)


def exact(points):
    """By the Cole-Hopf transform, whose integrals are Gauss-Hermite sums."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    origin = points[:, :1] - np.sqrt(4 * VISCOSITY * points[:, 1:]) * nodes
    log_mass = -np.cos(np.pi * origin) / (2 * np.pi * VISCOSITY)
    mass = weights * np.exp(log_mass - log_mass.max(1, keepdims=True))
    return np.average(-np.sin(np.pi * origin), 1, mass)


rng = np.random.default_rng(0)
inside, edge = (rng.uniform([-1, 0], 1, (rows, 2)) for rows in (6000, 400))
inside[:2000, 0] /= 10  # more points where the shock forms
edge[:200, 1], edge[200:, 0] = 0, np.sign(edge[200:, 0])

model = fastnn.mlp(
    [2, 20, 20, 20, 1], activation="tanh", seed=0, device=args.device, precision="float64"
)
problem = {
    "X": edge,
    "y": -np.sin(np.pi * edge[:, 0]),
    "loss": "mse",
    "terms": [fastnn.Term(inside, loss=fastnn.LeastSquares(burgers))],
    "optimizer": fastnn.BFGS(),
}
model.fit(**problem, epochs=1)  # compiles
start = time.perf_counter()
history = model.fit(**problem, epochs=args.steps)
seconds = time.perf_counter() - start

s, t = np.linspace(-1, 1, 401), np.linspace(0, 1, 101)
grid = np.stack(np.meshgrid(s, t, indexing="ij"), -1).reshape(-1, 2)
found, truth = model.predict(grid).reshape(len(s), -1), exact(grid).reshape(len(s), -1)
error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
print(f"relative error {error:.1e} after {seconds:.1f} s")

figure, (field, cuts, losses) = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
figure.colorbar(field.pcolormesh(t, s, found, cmap="RdBu_r", vmin=-1, vmax=1), label="u")
field.set(xlabel="t", ylabel="s", title="The network's solution")
for i in 10, 30, 90:
    cuts.plot(s, truth[:, i], color="0.85", linewidth=5)
    cuts.plot(s, found[:, i], label=f"t = {t[i]:.1f}")
cuts.set(xlabel="s", ylabel="u", title=f"Over the exact one (grey): error {error:.0e}")
cuts.legend()
losses.semilogy(history.terms[0], label="equation")
losses.semilogy(np.subtract(history.loss, history.terms[0]), label="start and ends")
losses.set(xlabel="BFGS step", title=f"Mean squared residual, in {seconds:.1f} s")
losses.legend()
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
