"""The first experiment of the Batch Normalization paper (Ioffe and Szegedy, 2015).

Three hidden layers of 100 sigmoids learn to classify images by plain SGD on batches of 60, with and
without batch norm. The figure's top row is the paper's Figure 1. The bottom row shows which
learning rates and initial scales train, and how much gradient gets through a deep stack.
"""

import argparse
import time
from pathlib import Path

import images
import matplotlib.pyplot as plt
import numpy as np

import fastnn

NORMS = {"without batch norm": None, "with batch norm": "batch"}
RATES, SCALES = [0.01, 0.1, 0.3, 1, 3, 10], [0.01, 0.1, 1, 10, 100]
BATCH, DEPTH = 60, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder of MNIST-format files")
parser.add_argument("--steps", type=int, help="default: 50,000 with --data, or else 4,800")
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="batch_norm.png")
args = parser.parse_args()
x, x_test, y, y_test = images.mnist(args.data) if args.data else images.digits()
steps = args.steps or (50_000 if args.data else 4_800)


def network(norm, depth=3):
    sizes = [x.shape[1], *[100] * depth, int(y.max()) + 1]
    return fastnn.mlp(sizes, activation="sigmoid", norm=norm, seed=0, device=args.device)


def train(model, steps, lr=0.1, **options):
    epochs, optimizer = max(1, round(steps * BATCH / len(x))), fastnn.SGD(lr)
    model.fit(
        x, y, loss="cross_entropy", epochs=epochs, batch_size=BATCH, optimizer=optimizer, **options
    )


def accuracy(model):
    return np.mean(model.predict(x_test).argmax(1) == y_test)


def draw_training(label, norm, accuracy_axes, input_axes):
    """Trains again, now watching the test accuracy and the input of one of the last sigmoids."""
    recorder, curve = fastnn.Recorder(x_test[:1000], layers=[-2]), []
    watchers = [recorder, lambda model, _: curve.append(accuracy(model))]
    train(network(norm), steps, callbacks=watchers, progress=False)
    accuracy_axes.plot(recorder.steps, curve, label=label)
    (percentiles,) = recorder.percentiles.values()
    input_axes.plot(recorder.steps, percentiles[:, :, 0], label=["15%", "50%", "85%"])
    input_axes.set(title=f"a sigmoid's input, {label}", xlabel="step")


def short_run(norm, lr, scale):
    model = network(norm)
    model.load_state_dict(
        {k: v * scale if v.ndim == 2 else v for k, v in model.state_dict().items()}
    )
    try:
        train(model, 1000, lr, progress=False)
    except fastnn.DivergenceError:
        return 0.0
    return accuracy(model)


def draw_settings(label, norm, axes):
    grid = np.array([[short_run(norm, lr, scale) for lr in RATES] for scale in SCALES])
    axes.imshow(grid, vmin=0, vmax=1, cmap="Blues", origin="lower", aspect="auto")
    for (i, j), value in np.ndenumerate(grid):
        axes.text(
            j, i, f"{100 * value:.0f}", ha="center", va="center", color="w" if value > 0.5 else "k"
        )
    axes.set_xticks(range(len(RATES)), RATES)
    axes.set_yticks(range(len(SCALES)), SCALES)
    axes.set(
        title=f"% right at step 1,000, {label}", xlabel="learning rate", ylabel="initial scale"
    )
    return np.sum(grid > 0.75)


def draw_gradients(label, norm, axes):
    recorder = fastnn.Recorder(x[:1000], y[:1000], loss="cross_entropy")
    recorder(network(norm, DEPTH))
    norms = [records[0] for records in recorder.gradient_norms.values()]
    axes.semilogy(range(1, DEPTH + 1), norms, "o-", markersize=3, label=label)
    return norms[0] / norms[-1]


print(f"{len(x):,} images, {steps:,} steps")
for label, norm in NORMS.items():
    train(network(norm), 1, progress=False)  # the first use of a kernel compiles it
    model, start = network(norm), time.perf_counter()
    train(model, steps)
    seconds = time.perf_counter() - start
    print(f"{label:>18}: test accuracy {accuracy(model):.1%} after {seconds:.2f} s")

figure, (top, bottom) = plt.subplots(2, 3, figsize=(12.5, 6.6), layout="constrained")
top[2].sharey(top[1])
for column, (label, norm) in enumerate(NORMS.items(), 1):
    draw_training(label, norm, top[0], top[column])
    good, share = draw_settings(label, norm, bottom[column]), draw_gradients(label, norm, bottom[0])
    print(
        f"{label:>18}: {good} of {len(RATES) * len(SCALES)} settings get three quarters right; "
        f"the first of {DEPTH} sigmoids gets {share:.1g} times the last one's gradient"
    )
top[0].set(title="test accuracy", xlabel="step")
bottom[0].set(
    title=f"gradient norm in {DEPTH} untrained layers", xlabel="layer", xticks=[1, 5, 10, 15, 20]
)
top[0].legend()
top[2].legend(loc="center", ncols=3, bbox_to_anchor=(0.5, 0.3))
bottom[0].legend()
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
