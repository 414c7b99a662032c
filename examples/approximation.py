"""One hidden layer of sigmoids fits a function better as it widens.

A stack of Linear layers with no nonlinearity stays a straight line, however large it is.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import fastnn
from fastnn import Linear, Sigmoid

STEPS = 2000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="approximation.png")
args = parser.parse_args()

x = np.linspace(-3, 3, 1024)
y = np.sin(x**2 + 2 * x) + 0.3 * x
options = {"seed": 0, "device": args.device, "precision": "float64"}


def sigmoids(width):
    """Each starts as a step somewhere along x. The usual start is too flat for this."""
    model = fastnn.Sequential(Linear(1, width), Sigmoid(), Linear(width, 1), **options)
    steepness, places = np.sqrt(width), np.linspace(-3, 3, width + 2)[1:-1]
    start = {"0.weight": np.full((width, 1), steepness), "0.bias": -steepness * places}
    model.load_state_dict(model.state_dict() | start)
    return model


line = fastnn.Sequential(Linear(1, 32), Linear(32, 32), Linear(32, 1), **options)
models = {"no nonlinearity": line} | {
    f"{width} sigmoids": sigmoids(width) for width in (2, 4, 8, 32)
}

figure, panels = plt.subplots(
    1, len(models), figsize=(12.5, 2.7), sharey=True, layout="constrained"
)
for axes, (label, model) in zip(panels, models.items()):
    model.fit(x, y, loss="mse", optimizer=fastnn.BFGS(), epochs=STEPS, progress=False)
    error = model.evaluate(x, y, loss="mse") ** 0.5
    print(f"{label:>15}: root mean square error {error:.2g}")
    axes.plot(x, y, color="0.8", linewidth=4)
    axes.plot(x, model.predict(x))
    axes.set_title(f"{label}: error {error:.2g}")
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
