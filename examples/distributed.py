"""Fits a surrogate to simulation runs that are spread over MPI ranks.

    mpiexec -n 4 python -m mpi4py examples/distributed.py

Run it again after it was killed, and it goes on from its checkpoint.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fastnn

EPOCHS, BATCH = 20, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=200_000, help="of all ranks together")
parser.add_argument("--checkpoint", type=Path, default=Path("distributed.safetensors"))
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
comm = MPI.COMM_WORLD
rng = np.random.default_rng(comm.rank)


def simulate(rows):
    """This rank's share of `rows` runs: where a damped oscillator is after some time."""
    x = rng.uniform(-1, 1, (len(range(comm.rank, rows, comm.size)), 3))
    frequency, damping, time = 2 + x[:, 0], 0.3 + 0.2 * x[:, 1], 1.5 + 1.5 * x[:, 2]
    return x, np.exp(-damping * time) * np.cos(frequency * time)


if comm.bcast(args.checkpoint.exists()):
    model = fastnn.load(args.checkpoint, args.device)
else:
    model = fastnn.mlp([3, 256, 256, 1], activation="silu", norm="batch", device=args.device)

epoch_steps, training, validation = (
    math.ceil(args.rows / BATCH),
    simulate(args.rows),
    simulate(2000),
)
history = model.fit(
    *training,
    loss="mse",
    epochs=EPOCHS - round(model.steps / epoch_steps),
    batch_size=BATCH,
    optimizer=fastnn.Adam(fastnn.schedules.Cosine(3e-3, EPOCHS * epoch_steps)),
    validation_data=validation,
    callbacks=[fastnn.Checkpoint(args.checkpoint)],
    comm=comm,
)
if comm.rank == 0 and history.loss:
    print(
        f"{comm.size} ranks, {len(history.loss)} epochs: validation loss {history.val_loss[-1]:.2g}"
    )
elif comm.rank == 0:
    print(f"{args.checkpoint} has had all its {EPOCHS} epochs")
