"""A photograph as a function from a pixel's place to its colour.

Three networks train for the same number of steps. A hash grid holds the detail in a table, of which
a step reads and updates only a little, so the network behind it can be small.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import fastnn
from fastnn import HashGrid, Linear, ReLU, Sine

SIDE, BATCH = 256, 4096

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--figure", default="neural_field.png")
args = parser.parse_args()

image = load_sample_image("china.jpg")[100 : 100 + SIDE, 100 : 100 + SIDE] / 255
places = (np.indices((SIDE, SIDE)).reshape(2, -1).T + 0.5) / SIDE
colours = image.reshape(-1, 3)


def network(inputs, activation):
    return Linear(inputs, 64), activation, Linear(64, 64), activation, Linear(64, 3)


grid = HashGrid(2, resolution=(16, SIDE))
stacks = {
    "ReLU": network(2, ReLU()),
    "Sine": network(2, Sine(bandwidth=120)),
    "HashGrid": (grid, *network(grid.out_features, ReLU())),
}
# A small eps, since each of the table's values gets only a small share of the mean's gradient.
optimizer = fastnn.Adam(0.01, betas=(0.9, 0.99), eps=1e-15)
options = {"loss": "mse", "batch_size": BATCH, "optimizer": optimizer, "progress": False}

figure, panels = plt.subplots(1, len(stacks) + 1, figsize=(11, 3.05), layout="constrained")
for axes, (name, layers) in zip(panels, stacks.items()):
    model = fastnn.Sequential(*layers, seed=0, device=args.device)
    model.fit(places, colours, epochs=1, **options)  # which may have kernels to compile
    model, start = fastnn.Sequential(*layers, seed=0, device=args.device), time.perf_counter()
    model.fit(places, colours, epochs=args.epochs, **options)
    seconds = time.perf_counter() - start
    decibels = -10 * np.log10(model.evaluate(places, colours, loss="mse"))
    print(title := f"{name}: {decibels:.1f} dB in {seconds:.2f} s")
    axes.imshow(model.predict(places).reshape(image.shape).clip(0, 1))
    axes.set(title=title, xticks=[], yticks=[])
panels[-1].imshow(image)
panels[-1].set(title="The photograph", xticks=[], yticks=[])
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
