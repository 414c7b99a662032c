"""Each matrix-product kernel against float64 NumPy, in the simulator and on a GPU."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import pointer
from fastnn.cuda.kernels import gemm
from fastnn.cuda.kernels.gemm import ampere, hopper, plain, splitting, tiling
from tests.cuda.harness import AMPERE, HOPPER, TURING, simulated_backend

ROUNDED, SPLIT = gemm.Form(np.float32, 1), gemm.Form(np.float32, 3)
SINGLE, DOUBLE = gemm.Form(np.float32, 0), gemm.Form(np.float64, 0)
FAMILIES = [
    (hopper, HOPPER, ROUNDED),
    (hopper, HOPPER, SPLIT),
    (splitting, HOPPER, SINGLE),
    (ampere, AMPERE, ROUNDED),
    (ampere, AMPERE, SPLIT),
    (plain, TURING, SINGLE),
    (plain, TURING, DOUBLE),
]
LAYOUTS = list(itertools.product([False, True], repeat=2))
LIMITS = {"bfloat16": 4e-3, "float32": 1.5e-6, "float64": 1e-14}


def case(family, capability, form, *more):
    words = [family.__name__.rpartition(".")[2], form.real.__name__, form.planes, *more]
    return pytest.param(family, capability, form, *more, id="-".join(map(str, words)))


def tiles_of(family, capability, form):
    return tiling.SPLITTING if family is splitting else tiling.candidates(capability, form)


each_family = pytest.mark.parametrize(
    ("family", "capability", "form"), [case(*family) for family in FAMILIES]
)
each_tile = pytest.mark.parametrize(
    ("family", "capability", "form", "tile"),
    [case(*family, tile) for family in FAMILIES for tile in tiles_of(*family)],
)


def require(gpu, capability):
    """Every card runs the kernels of older ones, but for Hopper's."""
    actual = gpu.device.capability
    if actual < capability or (capability == HOPPER and actual != HOPPER):
        pytest.skip(f"needs compute capability {capability}")


def to_bfloat16(x):
    words = x.view(np.uint32)
    return (words + 0x7FFF + (words >> 16 & 1) & 0xFFFF0000).view(np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def operand(backend, form, matrix, transposed):
    shape = matrix.shape[:: -1 if transposed else 1]
    made = gemm.Operand.allocate(backend.device, form, *shape)
    made = made.T if transposed else made
    gemm.convert(backend.device, (backend.from_host(matrix), made))
    return made


def product(backend, family, form, tile, a, b, layout=(False, False), slices=1):
    """`a @ b` by exactly this kernel."""
    (m, k), n = a.shape, b.shape[1]
    work = tiling.divide(tile, m, n, k, slices)
    out = backend.from_host(np.full((work.slices, m, -(-n // 4) * 4), np.nan, form.real))
    arguments = gemm.Output(gemm.Stored(out.address, out.strides[1], 0))
    left, right = operand(backend, form, a, layout[0]), operand(backend, form, b, layout[1])
    epilogue = gemm.store(gemm.Form(form.real, 0))
    family.launch(backend.device, left, right, tile, work, epilogue, arguments)
    return out.numpy().sum(0, np.float64)[:, :n]


def check_product(backend, family, form, tile, shape, layout, slices=1, draw="standard_normal"):
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b = (getattr(rng, draw)(size, dtype=form.real) for size in [(m, k), (k, n)])
    actual = product(backend, family, form, tile, a, b, layout, slices)
    a, b = (to_bfloat16(a), to_bfloat16(b)) if form.planes == 1 else (a, b)
    limit = 2e-5 if form.planes == 1 else LIMITS[form.real.__name__]
    assert relative_error(actual, a.astype(np.float64) @ b) < limit


@each_family
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_layouts_with_tails_on_every_axis(family, capability, form, layout):
    tile = tiling.candidates(capability, form)[0]
    shape = (67, tile.depth + 3, 45)
    check_product(simulated_backend(capability), family, form, tile, shape, layout)


@each_tile
def test_several_tiles_and_slices(family, capability, form, tile):
    # On Hopper, each block takes several units, and more steps than its ring has stages.
    steps = 3 if capability == HOPPER else 1
    shape = (tile.rows + 1, steps * tile.depth + 1, tile.columns + 1)
    backend = simulated_backend(capability, processors=2)
    check_product(backend, family, form, tile, shape, (True, False), slices=2)


@each_tile
def test_small_sizes_on_a_gpu(gpu, family, capability, form, tile):
    """Small enough for `compute-sanitizer`, but with more steps than a ring has stages."""
    require(gpu, capability)
    check_product(gpu, family, form, tile, (131, 19 * tile.depth + 1, 67), (False, True), slices=2)


@each_tile
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_kernel_on_a_gpu(gpu, family, capability, form, tile, layout):
    require(gpu, capability)
    check_product(gpu, family, form, tile, (1, 1, 1), layout)
    check_product(gpu, family, form, tile, (33, 7, 129), layout)
    check_product(gpu, family, form, tile, (2500, 1003, 1301), layout, slices=3)
    for draw in ("standard_normal", "random"):
        check_product(gpu, family, form, tile, (200, 4096, 300), layout, draw=draw)


def check_extremes(backend, family, capability, form):
    largest = np.finfo(np.float32).max
    values = np.array([np.inf, -np.inf, np.nan, largest, -largest, 1.2345678e-30, 0.3], form.real)
    factors = np.array([1, -0.5, 0.70710677, 0, np.inf], form.real)
    tile = tiling.candidates(capability, form)[0]
    actual = product(backend, family, form, tile, values[:, None], factors[None])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual, np.outer(values, factors), rtol=3e-7)


exact_families = pytest.mark.parametrize(
    ("family", "capability", "form"), [case(*f) for f in FAMILIES if f[2] in (SPLIT, SINGLE)]
)


@exact_families
def test_extreme_values_survive(family, capability, form):
    check_extremes(simulated_backend(capability), family, capability, form)


@exact_families
def test_extreme_values_survive_on_a_gpu(gpu, family, capability, form):
    require(gpu, capability)
    check_extremes(gpu, family, capability, form)


def matmul(backend, a, b, bias, precision):
    out = backend.empty((a.shape[0], b.shape[1]), a.dtype)
    backend.matmul(a, b, bias, out, precision)
    return out.numpy()


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("columns", [12, 13])
@pytest.mark.parametrize("rows", [slice(1, None, 2), slice(3, 22)], ids=["converted", "in place"])
def test_matmul_takes_any_strides_and_a_bias(backend, precision, columns, rows):
    rng, dtype = np.random.default_rng(0), np.float64 if precision == "float64" else np.float32
    a, b, bias = (rng.standard_normal(s, dtype) for s in [(41, 20), (columns, 39), columns])
    left, right = backend.from_host(a)[::-2, 1:], backend.from_host(b).T[rows]
    actual = matmul(backend, left, right, backend.from_host(bias), precision)
    expected = a[::-2, 1:].astype(np.float64) @ b.T[rows] + bias
    assert relative_error(actual, expected) < LIMITS[precision]


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
def test_empty_axes(backend, shape):
    a, b = (backend.from_host(np.ones(s, np.float32)) for s in (shape[:2], shape[1:]))
    bias, zeros = np.arange(shape[2], dtype=np.float32), np.zeros(shape[::2])
    np.testing.assert_array_equal(matmul(backend, a, b, None, "float32"), zeros)
    with_bias = matmul(backend, a, b, backend.from_host(bias), "float32")
    np.testing.assert_array_equal(with_bias, zeros + bias)


@pytest.mark.parametrize("slices", [2, 9, 37])
def test_slices_are_added_up_before_the_epilogue(backend, slices):
    device, rng, k = backend.device, np.random.default_rng(0), 64 * slices - 3
    a, b, bias = (rng.standard_normal(s, np.float32) for s in [(9, k), (k, 12), 12])
    form = gemm.form(device, "bfloat16")
    a, b, tile = to_bfloat16(a), to_bfloat16(b), tiling.candidates(device.capability, form)[0]
    choice = tiling.Choice(0, tile, tiling.divide(tile, 9, 12, k, slices))
    left, right = operand(backend, form, a, False), operand(backend, form, b, False)
    out, added = backend.empty((9, 12), np.float32), backend.from_host(bias)
    output = gemm.Output(gemm.Stored(out.address, 48, 0), added.address)
    gemm.multiply(device, left, right, gemm.store(SINGLE), output, choice)
    assert relative_error(out.numpy(), a.astype(np.float64) @ b + bias) < LIMITS["float32"]


def test_a_small_result_is_sliced_to_fill_the_card():
    device = simulated_backend(processors=132).device
    assert 120 <= tiling.choose(device, SPLIT, 200, 200, 50_000).work.units


@pytest.mark.parametrize("shape", [(1, 40, 1), (33, 1, 5), (1, 9, 130), (130, 9, 1)])
def test_vectors_and_broadcasts_are_read_in_place(simulated, shape):
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, row = rng.standard_normal((2 * m, k), np.float32), rng.standard_normal(n, np.float32)
    repeated = simulated.from_host(row[None])
    repeated.shape, repeated.strides = (k, n), (0, 4)
    actual = matmul(simulated, simulated.from_host(a)[::2], repeated, None, "float32")
    np.testing.assert_allclose(actual, np.outer(a[::2].sum(1, np.float64), row), atol=1e-5)
    assert "fastnn_convert_operands" not in {k.name for k in simulated.device.driver.launched}


class Masked(NamedTuple):
    mask: int
    columns: int
    out: gemm.Stored


def test_an_epilogue_reads_another_matrix_and_feeds_the_next_product(backend):
    device, rng = backend.device, np.random.default_rng(0)
    form = gemm.form(device, "float32")
    write = gemm.writer(form, 4)
    four = tabulated(4, lambda i, at: pointer(at[0], np.float32)[at[1] + i])
    times = tabulated(4, lambda i, factors: factors[0][i] * factors[1][i])
    masking = gemm.Epilogue(
        Masked,
        device_function(lambda a, row, column: four((a.mask, row * a.columns + column))),
        device_function(
            lambda a, mask, row, column, v: write(a.out, row, column, times((mask, v)))
        ),
    )
    x, w, mask = (rng.standard_normal(s, np.float32) for s in [(19, 12), (12, 12), (19, 12)])
    left, right = operand(backend, form, x, False), operand(backend, form, w, False)
    hidden, on_device = gemm.Operand.allocate(device, form, 19, 12), backend.from_host(mask)
    gemm.multiply(device, left, right, masking, Masked(on_device.address, 12, hidden.stored))
    out = backend.empty((19, 12), np.float32)
    output = gemm.Output(gemm.Stored(out.address, 48, 0))
    gemm.multiply(device, hidden, right.T, gemm.store(SINGLE), output)
    assert relative_error(out.numpy(), (x.astype(np.float64) @ w * mask) @ w.T) < LIMITS["float32"]


@pytest.mark.parametrize("form", [ROUNDED, SPLIT, DOUBLE])
@pytest.mark.parametrize("capability", [AMPERE, HOPPER])
def test_slices_cover_k_and_stay_smaller_than_the_operands(capability, form):
    device = simulated_backend(capability, processors=132).device
    for m, n, k in itertools.product([1, 129, 70000], [7, 4096, 70000], [1, 4097, 2**27]):
        _, tile, work = tiling.choose(device, form, m, n, k)
        assert work.span % tile.depth == 0
        assert (work.slices - 1) * work.span < k <= work.slices * work.span
        assert work.slices == 1 or work.slices * m * n <= max((m + n) * k, 2**24)


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("shape", [(70000, 2, 3), (3, 2, 70000), (2, 70000, 2), (70000, 257, 130)])
def test_long_axes(gpu, precision, shape):
    rng, dtype = np.random.default_rng(0), np.float64 if precision == "float64" else np.float32
    a, b = rng.random(shape[:2], dtype), rng.random(shape[1:], dtype)
    actual = matmul(gpu, gpu.from_host(a), gpu.from_host(b), None, precision)
    assert relative_error(actual, a.astype(np.float64) @ b) < LIMITS[precision]


def test_a_very_long_sum_does_not_drift(gpu):
    x = np.random.default_rng(0).random((2, 30_000_000), np.float32)
    x[1] = 0.1
    on_device, exact = gpu.from_host(x), x.astype(np.float64)
    actual = matmul(gpu, on_device, on_device.T, None, "float32")
    np.testing.assert_allclose(actual, exact @ exact.T, rtol=1e-6)
    np.testing.assert_array_equal(actual, matmul(gpu, on_device, on_device.T, None, "float32"))


def test_more_than_2_to_the_31_elements(gpu):
    if gpu.device.free_memory() < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    rng, size = np.random.default_rng(0), 46400
    a, b = rng.random((size, 3), np.float32), rng.random((3, size), np.float32)
    large = gpu.empty((size, size), np.float32)
    gpu.matmul(gpu.from_host(a), gpu.from_host(b), None, large, "float32")
    actual = matmul(gpu, large, gpu.from_host(a), None, "float32")
    np.testing.assert_allclose(actual, a @ (b.astype(np.float64) @ a), rtol=2e-6)
