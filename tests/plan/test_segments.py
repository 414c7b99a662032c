"""A back end trains the segments of its plan's table, and leaves all others alone."""

import numpy as np
import pytest

import fastnn as nn
from fastnn.plan import lowering
from tests.helpers import assert_close, table
from tests.twin import Twin

LAYERS = nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 9, False), nn.BatchNorm(9), nn.Linear(9, 3)
FROZEN = [["0.weight", "0.bias"], ["2.weight", "3.bias"], ["4.weight", "3.weight", "0.bias"]]


def check(device, frozen, rows, monkeypatch):
    model = nn.Sequential(*LAYERS, seed=0, device=device)
    twin, start, network = Twin(model), model.state_dict(), model._state.network
    slots = [network.parameters[key] for key in frozen]
    segments = tuple(segment for segment in network.segments if segment.slot not in slots)
    training = lowering.training
    monkeypatch.setattr(lowering, "training", lambda *args: training(*args[:4], None, segments))
    (x, _), (y, _) = table(rows), table(rows, 3, seed=1)
    optimizer = nn.SGD(0.1, momentum=0.9, weight_decay=0.1)
    for _ in range(2):
        model.train_step(x, y, loss="mse", optimizer=optimizer)
        twin.backward(2 * (twin.forward(x) - y) / y.size)
        for key in frozen:
            del twin.gradients()[key]
        twin.step(optimizer)
    state = model.state_dict()
    np.testing.assert_equal([state[key] for key in frozen], [start[key] for key in frozen])
    for key, expected in twin.state_dict().items():
        assert_close(state[key], expected, 2e-5, floor=0.1)


@pytest.mark.parametrize("rows", [4, 70])
@pytest.mark.parametrize("frozen", FROZEN)
def test_segments_that_are_left_out_stay(device, frozen, rows, monkeypatch):
    check(device, frozen, rows, monkeypatch)
