"""Memory, and the work of building programs, follow the job."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import fastnn as nn
from fastnn import interop
from fastnn.cpu.eager import templates
from fastnn.cpu.schedule import program
from tests.helpers import assert_close, wave

WIDE = 6000  # whose square takes 144 MB in float32


def peak_of(action):
    action()  # which may compile
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def whitened(*before):
    layers = nn.Linear(8, WIDE), *before, nn.BatchWhitening(WIDE), nn.Tanh(), nn.Linear(WIDE, 1)
    return nn.Sequential(*layers, seed=0)


@pytest.mark.parametrize("before", [(), (nn.Tanh(),)], ids=["folded", "apart"])
def test_a_wide_whitening_makes_no_square_matrix(before, tmp_path):
    assert peak_of(lambda: whitened(*before).predict(np.ones((1, 8)))) < 30e6
    assert peak_of(lambda: whitened(*before).as_njit()) < 30e6
    assert peak_of(lambda: interop.to_onnx(whitened(*before), tmp_path / "model.onnx")) < 30e6


@pytest.mark.parametrize("norm", [nn.LayerNorm(16), nn.BatchWhitening(16)], ids=str)
def test_a_jacobian_with_many_outputs_makes_no_square_matrix(norm):
    layers = nn.Linear(8, 16), nn.Tanh(), norm, nn.Tanh(), nn.Linear(16, WIDE)
    assert peak_of(lambda: nn.Sequential(*layers).jacobian(np.ones((1, 8)))) < 30e6


def test_a_jacobian_by_inputs_goes_through_every_norm(device):
    norms = [nn.LayerNorm(12), nn.RMSNorm(12), nn.GroupNorm(3, 12), nn.BatchNorm(12)]
    norms += [nn.InstanceNorm(2, 6, affine=True), nn.BatchWhitening(12, group_size=5)]
    norms += [nn.LayerNorm(12, elementwise_affine=False)]
    hidden = [each for norm in norms for each in (nn.Tanh(), nn.Residual(norm, nn.Tanh()))]
    rng, x = np.random.default_rng(0), wave(40)[0][:, :3].astype(float)
    layers = nn.Whiten.from_data(x + 1e3), nn.Linear(3, 12), *hidden, nn.Linear(12, 5)
    model = nn.Sequential(*layers, precision="float64", device=device)
    model.load_state_dict(
        {k: rng.uniform(0.1, 0.6, v.shape) for k, v in model.state_dict().items()}
    )
    x, steps = x + 1e3, 2.0**-17 * np.eye(3)
    slopes = [(model.predict(x + step) - model.predict(x - step)) * 2.0**16 for step in steps]
    assert_close(model.jacobian(x), np.stack(slopes, 2), 1e-7)


def test_steps_of_any_number_of_sizes_build_nothing_twice(monkeypatch):
    model, (x, y) = nn.mlp([10, 8, 1]), wave(300)
    for rows in range(1, 300):
        model.train_step(x[:rows], y[:rows], loss="mse")
        nn.ops.relu(x[:rows])
    for module, name in (program, "Schedule"), (templates, "Template"):
        monkeypatch.setattr(module, name, mock.Mock(side_effect=AssertionError))
    for rows in range(1, 300):
        model.train_step(x[:rows], y[:rows], loss="mse")
        nn.ops.relu(x[:rows])
    assert model.steps == 2 * 299
