"""The whitening kernels, against the same layer in float64 on the CPU."""

import numpy as np
import pytest

import fastnn
from fastnn import BatchWhitening
from fastnn.cuda import interop
from fastnn.cuda.kernels.norms.whitening import groups, passes
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble
from tests.twin import Twin

TOLERANCES = {"float32": 2e-6, "float64": 1e-10}


@pytest.fixture
def on_cuda(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)


def outcomes(layer, x, precision, follow=lambda model: model):
    """All that the layer gives: with the batch's statistics, and then with stored ones."""
    rng = np.random.default_rng(1)
    model = fastnn.Sequential(layer, seed=0, device="cuda", precision=precision)
    state = model.state_dict()
    if layer.affine:
        state["0.weight"], state["0.bias"] = rng.uniform(0.5, 2, (2, layer.width)).astype(
            np.float32
        )
    model.load_state_dict(state)
    model = follow(model)
    dy = rng.standard_normal(x.shape, np.float32)
    results = {"y": model.forward(x), "dx": model.backward(dy)}
    results |= {f"d{key}": value for key, value in model.gradients().items()}
    results |= {"inference": model.predict(x[:5]), "jacobian": model.jacobian(x[:1])}
    if layer.affine:
        options = {"loss": "mse", "optimizer": fastnn.SGD(lr=0.1), "epochs": 1}
        model.fit(x[:9], dy[:9], freeze_statistics=True, **options)
    return results | model.state_dict()


def check(layer, x, precision):
    expected = outcomes(layer, x, precision, Twin)
    for key, value in outcomes(layer, x, precision).items():
        error = np.linalg.norm(value - expected[key].astype(np.float64))
        assert error <= TOLERANCES[precision] * np.linalg.norm(expected[key]), key


def correlated(rows, width):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((rows, width)) @ rng.standard_normal((width, width))).astype("f4")


@pytest.mark.parametrize(
    "layer, rows, precision",
    [
        (BatchWhitening(7, group_size=5, momentum=0.3), 37, "float32"),
        (BatchWhitening(3, group_size=1, iterations=1, affine=False), 9, "float64"),
        (BatchWhitening(17, group_size=17, iterations=2), 19, "float64"),
    ],
)
def test_whitening_matches_float64(layer, rows, precision, on_cuda):
    check(layer, correlated(rows, layer.width), precision)


@pytest.mark.parametrize("scale, shift", [(1, 30000), (3e19, 0)])
def test_large_values_neither_cancel_nor_overflow(scale, shift, on_cuda):
    x = correlated(20, 3) * np.float32(scale) + np.float32(shift)
    model = fastnn.Sequential(BatchWhitening(3), device="cuda")
    expected, actual = Twin(model).forward(x), model.forward(x)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("rows, width, size", [(70_000, 40, 16), (300, 150, 64)])
def test_whitening_at_full_size(rows, width, size, on_cuda):
    check(BatchWhitening(width, group_size=size), correlated(rows, width), "float32")


@pytest.mark.parametrize(
    "real, capability", [(np.float32, TURING), (np.float64, AMPERE), (np.float32, HOPPER)]
)
def test_kernels_assemble_without_spills(real, capability):
    for make in (
        passes.cross_kernel,
        passes.mix_kernel,
        groups.forward_kernel,
        groups.backward_kernel,
    ):
        assert assemble(make(real), capability).stack == 0
