"""An energy surface learned from energies and forces, and then dynamics on it in `@njit`.

Each sample's force is the energy's gradient, and so tells as much as two more samples would. A
force that is a network's own gradient also conserves that network's energy.
"""

import argparse

import matplotlib.pyplot as plt
import numba
import numpy as np

import fastnn

SAMPLES, STEPS, STEP = 80, 4000, 0.005

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="forces.png")
args = parser.parse_args()


@numba.njit
def surface(x, energy, gradient):
    """Two wells at the ends of a curved valley. It is called as a network's `as_njit` is."""
    wells, wall = x[0] ** 2 - 1, x[1] - 0.5 * np.cos(2 * x[0])
    energy[0] = wells**2 + 2 * wall**2
    gradient[0, 0], gradient[0, 1] = 4 * x[0] * wells + 4 * wall * np.sin(2 * x[0]), 4 * wall


@numba.njit
def trajectory(potential):
    """Leapfrog steps from the left well, with enough speed to cross to the right one."""
    x, velocity = np.array([-1.0, -0.2]), np.array([1.1, 1.2])
    path, energy, gradient = np.empty((STEPS, 2)), np.empty(1), np.empty((1, 2))
    for step in range(STEPS):
        x += STEP / 2 * velocity
        potential(x, energy, gradient)
        velocity -= STEP * gradient[0]
        x += STEP / 2 * velocity
        path[step] = x
    return path


def labelled(points):
    """A row of the energy and the two forces, for each point."""
    energies, gradients = np.empty((len(points), 1)), np.empty((len(points), 1, 2))
    for each in zip(points, energies, gradients):
        surface(*each)
    return np.c_[energies, -gradients[:, 0]]


def energy_and_forces(x, u, y):
    return [u[0] - y[0], *(-u[0].diff(s) - force for s, force in zip(x, y[1:]))]


points = np.random.default_rng(0).uniform([-1.7, -1.4], [1.7, 1.6], (SAMPLES, 2))
labels, exact = labelled(points), trajectory(surface)
across, up = np.linspace(-1.7, 1.7, 101), np.linspace(-1.4, 1.6, 101)
grid = np.stack(np.meshgrid(across, up), -1).reshape(-1, 2)
data = {
    "energies alone": (labels[:, 0], "mse"),
    "energies and forces": (labels, fastnn.LeastSquares(energy_and_forces)),
}

figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for axes, (title, (y, loss)) in zip(panels, data.items()):
    model = fastnn.mlp(
        [2, 16, 16, 1], activation="tanh", seed=0, device=args.device, precision="float64"
    )
    model.fit(points, y, loss=loss, optimizer=fastnn.BFGS(), epochs=3000, progress=False)
    forces = labelled(exact)[:, 1:]
    error = np.linalg.norm(model.jacobian(exact)[:, 0] + forces) / np.linalg.norm(forces)
    print(f"{title}: the forces along the path are off by {error:.1e}")
    axes.contour(
        across, up, model.predict(grid).reshape(101, 101), np.arange(0.25, 5, 0.5), colors="0.8"
    )
    axes.plot(*points.T, ".", color="0.4", markersize=4)
    axes.plot(*exact.T, color="tab:orange", linewidth=3, alpha=0.5, label="true path")
    axes.plot(*trajectory(model.as_njit(jacobian=True)).T, linewidth=1, label="on the network")
    axes.set(title=f"From {title}: force error {error:.0e}")
panels[0].legend(loc="upper left")
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
