"""Every normalization on one task, at a batch of 4 and of 128.

The network has four hidden layers of 64 ReLUs, and learns scikit-learn's digits by SGD with
momentum. Each curve is the mean over a few seeds.
"""

import argparse

import images
import matplotlib.pyplot as plt
import numpy as np

import fastnn

NORMS = [
    "none",
    "batch",
    "ghost",
    "renorm",
    "whiten",
    "layer",
    "rms",
    "group",
    "instance",
    "weight",
]
RATES = {4: 0.003, 128: 0.05}  # by batch size

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="normalizations.png")
args = parser.parse_args()
x, x_test, y, y_test = images.digits()


def network(norm, seed):
    """`mlp` has no names for two of them, so those take the place of its batch or layer norm."""
    others = {
        "ghost": ("batch", fastnn.BatchNorm(64, ghost_size=16)),
        "instance": ("layer", fastnn.InstanceNorm(4, 16, affine=True)),
    }
    name, other = others.get(norm, (None if norm == "none" else norm, None))
    layers = list(fastnn.mlp([64] * 5 + [10], norm=name).layers)
    if other:
        layers[1::3] = [other] * 4
    return fastnn.Sequential(*layers, seed=seed, device=args.device)


def test_errors(model, batch):
    """After each epoch, in percent."""
    errors, steps = [], args.epochs * -(-len(x) // batch)
    model.fit(
        x,
        y,
        loss="cross_entropy",
        epochs=args.epochs,
        batch_size=batch,
        optimizer=fastnn.SGD(fastnn.schedules.Cosine(RATES[batch], steps), momentum=0.9),
        callbacks=[
            lambda model, _: errors.append(np.mean(model.predict(x_test).argmax(1) != y_test))
        ],
        progress=False,
    )
    return 100 * np.array(errors)


figure, panels = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
print(f"{'% wrong':>8}", *(f"batch {batch:<3}" for batch in RATES), sep="  ")
for norm in NORMS:
    curves = [
        np.mean([test_errors(network(norm, seed), batch) for seed in range(args.seeds)], axis=0)
        for batch in RATES
    ]
    print(f"{norm:>8}", *(f"{curve[-1]:9.1f}" for curve in curves), sep="  ")
    for axes, batch, curve in zip(panels, RATES, curves):
        axes.semilogy(range(1, args.epochs + 1), curve, label=norm)
        axes.set(title=f"batch of {batch}", xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
panels[0].set_ylabel("test error (%)")
panels[0].set_yticks([1, 2, 5, 10, 20, 50, 100], [1, 2, 5, 10, 20, 50, 100])
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
