import warnings

import numpy as np
import pytest

from fastnn import ops
from tests import reference
from tests.helpers import TOLERANCE, assert_close, host, on

GROUPED = [
    ((3, 4), 2),
    ((5, 33), 3),
    ((70, 256), 8),
    ((70000, 4), 2),
    ((2, 70000), 1),
    ((37, 48), 16),
]
GROUPED += [((2, 6, 5), 3), ((1, 4, 7, 9), 2), ((3, 5, 4100), 5), ((19, 8, 2), 8), ((2, 4, 1), 2)]


def arrays(dtype, shape, weight_shape):
    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal((2, *shape)) + 1).astype(dtype)
    return x, dy, *rng.standard_normal((2, *weight_shape)).astype(dtype)


def check(dtype, y, stats, gradients, expected, dy):
    right, mean, var, backward = expected
    assert (y.dtype, stats.mean.dtype) == (dtype, np.float64)
    for ours, theirs in zip((y, stats.mean, stats.var), (right, mean, var)):
        assert_close(host(ours).ravel(), theirs.ravel(), TOLERANCE[dtype])
    for ours, theirs in zip(gradients, backward(dy.reshape(right.shape))):
        assert_close(host(ours).ravel(), theirs.ravel(), 20 * TOLERANCE[dtype], floor=1)


@pytest.mark.parametrize(("shape", "groups"), GROUPED)
def test_group_and_instance_norm(device, dtype, shape, groups):
    given = x, dy, w, b = arrays(dtype, shape, shape[1:2])
    x_, dy_, w_, b_ = (on(device, array) for array in given)
    y, stats = ops.group_norm(x_, groups, w_, b_, eps=0.01)
    assert (y.shape, stats.var.shape) == (shape, (shape[0], groups))
    gradients = ops.group_norm_backward(dy_, x_, w_, stats)
    check(dtype, y, stats, gradients, reference.group_norm(x, groups, w, b, 0.01), dy)
    if x[0, 0].size > 1:
        y, stats = ops.instance_norm(x_, eps=0.01)
        gradients = ops.instance_norm_backward(dy_, x_, None, stats)
        check(dtype, y, stats, gradients, reference.group_norm(x, shape[1], 1, 0, 0.01), dy)


@pytest.mark.parametrize(
    ("shape", "axes"), [((9,), 1), ((129, 33), 1), ((3, 1000), 1), ((2, 3, 4, 5), 2), ((4, 5), 2)]
)
def test_layer_and_rms_norm(device, dtype, shape, axes):
    given = x, dy, w, b = arrays(dtype, shape, shape[-axes:])
    x_, dy_, w_, b_ = (on(device, array) for array in given)
    rows = x.reshape(-1, w.size)
    y, stats = ops.layer_norm(x_, w_, b_)
    gradients = ops.layer_norm_backward(dy_, x_, w_, stats)
    assert [a.shape for a in (y, stats.mean, *gradients)] == [
        shape,
        shape[:-axes],
        shape,
        w.shape,
        w.shape,
    ]
    check(dtype, y, stats, gradients, reference.group_norm(rows, 1, w, b), dy)
    y, stats = ops.rms_norm(x_, w_)
    expected = reference.group_norm(rows, 1, w, 0, np.finfo(dtype).eps, centered=False)
    check(dtype, y, stats, ops.rms_norm_backward(dy_, x_, w_, stats), expected, dy)


@pytest.mark.parametrize("values", [[30000, 30001, 30001], [-3e19, 3e19], [1000.1] * 100, [0, 0]])
def test_hard_rows(device, values):
    x = np.float32([values])
    assert_close(ops.layer_norm(on(device, x))[0], reference.group_norm(x, 1, 1, 0)[0], 1e-6)
    assert_close(
        ops.rms_norm(on(device, x), eps=1e-5)[0],
        reference.group_norm(x, 1, 1, 0, centered=False)[0],
        1e-6,
    )


def test_nan_stays_in_its_group(device):
    x = np.random.default_rng(1).standard_normal((20, 12), np.float32)
    x[5, 4] = np.nan
    assert np.argwhere(np.isnan(host(ops.group_norm(on(device, x), 4)[0]))).tolist() == [
        [5, 3],
        [5, 4],
        [5, 5],
    ]


def test_sums_do_not_drift(device):
    values = 100 + np.random.default_rng(2).random(20_000_000, np.float32)
    stats = ops.layer_norm(on(device, values))[1]
    np.testing.assert_allclose(host(stats.var), values.var(dtype=float), 1e-6)
    x = on(device, values.reshape(-1, 4))
    dbias = ops.layer_norm_backward(x, x, None, ops.layer_norm(x)[1])[2]
    np.testing.assert_allclose(host(dbias), values.reshape(-1, 4).sum(0, float), 1e-6)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_in_empty_out(device, shape):
    x = on(device, np.zeros(shape, np.float32))
    y, stats = ops.layer_norm(x)
    dx, dweight, _ = ops.layer_norm_backward(x, x, None, stats)
    assert y.shape == dx.shape == shape
    assert np.array_equal(host(dweight), np.zeros(shape[1]))


def test_bad_arguments():
    x = np.ones((4, 6))
    for call in (
        lambda: ops.group_norm(x, 6),
        lambda: ops.instance_norm(x),
        lambda: ops.rms_norm(x[:, :1]),
    ):
        with pytest.raises(ValueError, match="group of one value"):
            call()
    with pytest.raises(ValueError, match="6 channels cannot be cut into 4"):
        ops.group_norm(x, 4)
    with pytest.raises(ValueError, match=r"weight must have shape \(6,\), got \(4,\)"):
        ops.layer_norm(x, np.ones(4))
    with pytest.raises(ValueError, match="no axis 2"):
        ops.layer_norm(x, axis=2)
    with pytest.raises(ValueError, match=r"stats.mean must have shape \(4,\)"):
        ops.layer_norm_backward(x, x, None, ops.layer_norm(x[:3])[1])


@pytest.fixture(scope="module")
def onnx_cases():
    nodes = pytest.importorskip("onnx.backend.test.case.node")
    with warnings.catch_warnings(action="ignore"):
        return [case for case in nodes.collect_testcases(None) if len(case.model.graph.node) == 1]


ONNX_OPS = {
    "LayerNormalization": lambda *a, epsilon=1e-5, axis=-1: ops.layer_norm(*a, epsilon, axis=axis)[
        0
    ],
    "RMSNormalization": lambda *a, epsilon=1e-5, axis=-1: ops.rms_norm(*a, epsilon, axis=axis)[0],
    "GroupNormalization": lambda x, *a, num_groups, epsilon=1e-5: ops.group_norm(
        x, num_groups, *a, epsilon
    )[0],
    "InstanceNormalization": lambda *a, epsilon=1e-5: ops.instance_norm(*a, epsilon)[0],
    "BatchNormalization": lambda *a, epsilon=1e-5, training_mode=0: (
        ops.batch_norm(*a[:3], epsilon)[0]
        if training_mode
        else ops.batch_norm_inference(*a, epsilon)
    ),
}


@pytest.mark.parametrize("name", ONNX_OPS)
def test_the_conformance_cases_of_onnx(device, onnx_cases, name):
    from onnx.helper import get_attribute_value

    cases = [case for case in onnx_cases if case.model.graph.node[0].op_type == name]
    assert len(cases) >= 2
    for case in cases:
        options = {a.name: get_attribute_value(a) for a in case.model.graph.node[0].attribute}
        ((inputs, outputs),) = case.data_sets
        assert_close(
            ONNX_OPS[name](*(on(device, x) for x in inputs), **options),
            outputs[0],
            1e-3 if outputs[0].dtype == np.float16 else 2e-6,
        )
