"""A deep ensemble (Lakshminarayanan et al., 2017) says how far to trust its prediction.

Each member predicts a mean and a variance. The mean of the variances is the noise in the data, and
the variance of the means is what the data leaves open.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import fastnn

MEMBERS, EPOCHS, BATCH = 16, 150, 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--figure", default="ensemble.png")
args = parser.parse_args()
rng = np.random.default_rng(0)


def draw(rows):
    """There is a gap in the middle, and the noise grows to the right."""
    x = rng.uniform(1, 3, rows) * rng.choice([-1, 1], rows)
    return x, np.sin(2 * x) + (0.18 + 0.05 * x) * rng.standard_normal(rows)


def predict(x):
    """The mean, the variance of the noise, and that between the members."""
    means, log_variances = np.moveaxis(ensemble.predict(x), 2, 0)
    return means.mean(0), np.exp(log_variances).mean(0), means.var(0)


x, y = draw(800)
ensemble = fastnn.Ensemble(
    fastnn.mlp([1, 64, 64, 2], seed=seed, device=args.device) for seed in range(MEMBERS)
)
ensemble.fit(
    x,
    y,
    loss=fastnn.GaussianNLL(),
    epochs=EPOCHS,
    batch_size=BATCH,
    optimizer=fastnn.Adam(fastnn.schedules.Cosine(0.005, EPOCHS * len(x) // BATCH)),
    sample_weight=rng.exponential(size=(MEMBERS, len(x))),  # a Bayesian bootstrap
)

new_x, new_y = draw(5000)
mean, noise, doubt = predict(new_x)
covered = np.mean(abs(new_y - mean) < 1.96 * np.sqrt(noise + doubt))
print(f"the 95 percent band covers {covered:.1%} of new rows")
in_gap = predict(np.zeros(1))[2].item() / doubt.mean()
print(f"in the gap, the members differ {in_gap**0.5:.1f} times as much as on the data")

grid = np.linspace(-4, 4, 400)
mean, noise, doubt = predict(grid)
figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
for variance, alpha, label in [(noise + doubt, 0.2, "95% band"), (doubt, 0.4, "without the noise")]:
    reach = 1.96 * np.sqrt(variance)
    axes.fill_between(grid, mean - reach, mean + reach, color="C0", alpha=alpha, lw=0, label=label)
axes.plot(x, y, ".", color="0.3", markersize=3, label="training rows")
axes.plot(grid, mean, label=f"mean of {MEMBERS} members")
axes.plot(grid, np.sin(2 * grid), "--", color="C1", label="truth")
axes.set(xlim=(-4, 4), ylim=(-2.5, 2.5), xlabel="x", ylabel="y")
figure.legend(loc="outside upper center", ncols=5, frameon=False)
figure.savefig(args.figure, dpi=100)
print(f"saved {args.figure}")
