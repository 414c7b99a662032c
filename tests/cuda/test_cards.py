"""What differs between cards: the architecture, the largest cluster, and the driver's version."""

from types import SimpleNamespace

import numpy as np
import pytest

import fastnn
from fastnn.compiler.cuda.kernel import Kernel
from fastnn.cuda.fused.small import exchange
from fastnn.cuda.kernels import gemm
from fastnn.cuda.kernels.gemm import Form, ampere, plain, tiling
from fastnn.cuda.kernels.gemm.tiling import Orientation, Tile
from fastnn.cuda.kernels.norms import batch_norm, neurons, pairs
from fastnn.cuda.runtime import driver
from tests.cuda import test_ops
from tests.cuda.harness import HOPPER, assemble, simulated_backend
from tests.cuda.test_device import add
from tests.cuda.test_fused import AWKWARD, FULL_SIZE, kernels_of, schedule_for

RTX_3090, B200, RTX_5090 = (8, 6), (10, 0), (12, 0)
PLAIN, ROUNDED, SPLIT = (Form(np.float32, planes) for planes in (0, 1, 3))


@pytest.mark.parametrize(
    ("target", "form"), [(RTX_3090, PLAIN), (B200, SPLIT), (RTX_5090, ROUNDED)], ids=str
)
def test_a_product_assembles_and_keeps_to_registers(target, form):
    variant, layout = neurons.Variant(fastnn.GELU.evaluate, False, PLAIN), Orientation(True, False)
    epilogue, tile = neurons.forward_epilogue(variant, form), tiling.candidates(target, form)[0]
    if form.planes:
        product = ampere.product_kernel(tile, form.planes, layout, epilogue)
    else:
        product = plain.product_kernel(Tile(64, 16), np.float32, layout, epilogue)
    assert product.shared <= simulated_backend(target).device.shared_limit
    built = assemble(product, target)
    assert built.stack == 0, built.report
    assert ".target sm_{}{}".format(*target) in built.ptx


@pytest.mark.parametrize("target", [RTX_3090, B200, RTX_5090], ids=str)
def test_a_fused_layer_assembles(target, monkeypatch):
    kernels = kernels_of(FULL_SIZE["small"], target, monkeypatch)
    kernel = next(each for each in kernels if each.name == "fastnn_forward_layer")
    assert (kernel.cluster > 1) == (target > HOPPER)
    assert assemble(kernel, target).stack <= 256


@pytest.mark.parametrize(
    ("capability", "planes"),
    [((8, 0), 3), ((8, 6), 0), ((8, 7), 3), ((8, 9), 0), ((9, 0), 3), ((10, 0), 3), ((12, 0), 0)],
)
def test_float32_is_split_only_where_tensor_cores_make_that_pay(capability, planes):
    device = SimpleNamespace(capability=capability)
    assert gemm.form(device, "float32").planes == planes
    assert gemm.form(device, "bfloat16").planes == 1


def test_a_geforce_card_multiplies_float32_as_it_is(monkeypatch):
    card, x = simulated_backend(RTX_3090), np.random.default_rng(0).standard_normal((9, 5))
    monkeypatch.setitem(fastnn.cuda.interop._backends, 0, card)
    model, exact = (
        fastnn.mlp([5, 6, 2], norm="renorm", seed=0, device="cuda", precision=precision)
        for precision in ("float32", "float64")
    )
    exact.load_vector(model.vector())
    for each in model, exact:
        each.train_step(x, x[:, :2], loss="mse", optimizer=fastnn.SGD(0.1))
    np.testing.assert_allclose(model.vector(), exact.vector(), rtol=0, atol=1e-6)
    products = {kernel.name for kernel in card.device.driver.launched if "product" in kernel.name}
    assert products == {"fastnn_product_plain"}


def test_a_norm_that_sums_in_pairs_assembles():
    variant = neurons.Variant(fastnn.ReLU.evaluate, True, PLAIN, paired=True)
    for kernel in (
        batch_norm.forward_kernel(variant, PLAIN),
        batch_norm.backward_kernel(variant, PLAIN, PLAIN),
    ):
        built = assemble(kernel, RTX_3090)
        assert built.stack == 0 and "neg.f32" in built.ptx, built.report


@pytest.fixture
def slow_float64(backend, monkeypatch):
    monkeypatch.setattr(pairs, "pay_on", lambda device: True)
    return backend


def test_pairs_serve_the_cards_with_slow_float64():
    capabilities = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)]
    fast = [each for each in capabilities if not pairs.pay_on(SimpleNamespace(capability=each))]
    assert fast == [(8, 0), (9, 0), (10, 0)]


@pytest.mark.parametrize("shape", [(1100, 8, 1), (600, 3, 1), (3, 2, 20)])
def test_a_norm_in_pairs_and_its_backward(slow_float64, shape):
    test_ops.test_batch_norm_and_its_backward(slow_float64, shape, np.float32, 0)


def test_a_norm_in_pairs_of_hard_columns(slow_float64):
    test_ops.test_batch_norm_of_hard_columns(slow_float64)


@pytest.mark.parametrize("scale", [1e-30, 1e-19, 1e-12, 1, 1e12, 1e19, 1e30])
def test_pairs_sum_nearly_as_float64_does_at_any_scale(slow_float64, scale):
    card, rng = slow_float64, np.random.default_rng(0)
    x, dy = (rng.normal(size=(2, 300, 4, 1)) * [[[[scale]]], [[[1]]]]).astype(np.float32)
    x[0, 1] *= 1e4  # the value that all others are taken from
    x[:, 2] += 1e4 * np.float32(scale)
    dy[0, 3], dy[-1, 3] = 1e6, -1e6
    norm = test_ops.normalize(card, x)[1]
    dx, dweight, dbias = (card.empty(shape, np.float32) for shape in (x.shape, (4,), (4,)))
    back = norm._replace(dy=card.from_host(dy), out=dx, dweight=dweight, dbias=dbias)
    card.batch_norm(back, test_ops.EPS, False)
    np.testing.assert_allclose(norm.var.numpy(), x.var((0, 2), float), rtol=1e-11)
    np.testing.assert_allclose(norm.mean.numpy() / scale, x.mean((0, 2), float) / scale, atol=1e-9)
    np.testing.assert_allclose(dbias.numpy(), dy.sum((0, 2), float), rtol=1e-7)


@pytest.mark.parametrize(("limit", "bands"), [(16, 8), (8, 8), (4, 4), (2, 2), (1, None)])
def test_a_norm_keeps_to_the_drivers_largest_cluster(limit, bands):
    card = simulated_backend(HOPPER, processors=132)
    card.device.driver.cluster_limit = limit
    schedule = schedule_for(AWKWARD["small"]._replace(batch=256), card)
    assert (schedule and schedule.split.bands) == bands


def test_a_whole_card_has_clusters_of_eight(gpu):
    if gpu.device.capability < HOPPER or "MIG" in gpu.description:
        pytest.skip("needs a whole card with clusters")
    assert exchange.most_members(gpu.device) == 8


def test_the_kernel_that_the_driver_is_asked_about_assembles():
    assert assemble(exchange._probe, HOPPER).cubin


@pytest.fixture
def opened(monkeypatch):
    """Opens a `Driver` on a Hopper card that gives these answers, and keeps the arguments."""
    cu, calls = driver.cu, {}

    def open_driver(**answers):
        answers = {"cuDeviceGetName": (0, b"card\0"), "cuDriverGetVersion": (0, 13000)} | answers
        plain = "DeviceGet DeviceTotalMem DevicePrimaryCtxRetain ModuleLoadData ModuleGetFunction"
        for name in (*plain.split(), "FuncSetAttribute", "LaunchKernelEx"):
            answers[f"cu{name}"] = 0, 1
        for name, answer in answers.items():
            monkeypatch.setattr(cu, name, lambda *a, n=name, r=answer: calls.update({n: a}) or r)
        values = {"MAJOR": 9, "MINOR": 0, "COUNT": 132, "OPTIN": 232448}
        monkeypatch.setattr(
            cu, "cuDeviceGetAttribute", lambda key, _: (0, values[key.name.split("_")[-1]])
        )
        monkeypatch.setattr(driver, "device_count", lambda: 1)
        monkeypatch.setattr(Kernel, "cubin", lambda *_: b"")
        return driver.Driver(0), calls

    return open_driver


@pytest.mark.parametrize(("version", "attributes"), [(12020, 0), (12030, 1)])
def test_launches_overlap_only_if_the_driver_can_capture_that(opened, version, attributes):
    card, calls = opened(cuDriverGetVersion=(0, version))
    card.load(add)(card.default_stream, 1, 0, 0, 0, 1.0)
    assert calls["cuLaunchKernelEx"][0].numAttrs == attributes


@pytest.mark.parametrize(("answer", "size"), [((0, 4), 4), ((0, 0), 1), ((801, None), 1)])
def test_the_driver_is_asked_for_clusters_of_the_largest_blocks(opened, answer, size):
    card, calls = opened(cuOccupancyMaxPotentialClusterSize=answer)
    assert card.largest_cluster(exchange._probe) == size
    config = calls["cuOccupancyMaxPotentialClusterSize"][1]
    assert config.sharedMemBytes == calls["cuFuncSetAttribute"][2] == 232448
