"""No public call reads or writes outside an array, at any shape, layout or count of threads.

A failure here is a segmentation fault, for which pytest prints the Python stack.
"""

import copy
import signal
import sys

import numpy as np
import pytest

import fastnn as nn
from fastnn import ops
from fastnn.formulas.activations import ACTIVATIONS
from tests import reference
from tests.helpers import assert_close, start_python
from tests.stress import models

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect"),
    pytest.mark.usefixtures("guard_pages"),
]
SIZES = [0, 1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 48, 63, 64, 65, 100, 129]
LONG = [257, 520, 1025, 2100]
TOLERANCE = {"float32": 1e-3, "float64": 1e-9}  # of tiny random batches, which are ill-conditioned


def laid_out(rng, values):
    """A copy in a random layout, whose lowest and highest elements are its allocation's too."""
    values = np.asarray(values)
    if not values.size or rng.random() < 0.4:
        return values.copy()
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3], values.ndim)
    spans = (np.array(values.shape, int) - 1) * abs(steps) + 1
    memory = np.empty(spans[order], values.dtype).transpose(np.argsort(order))
    view = memory[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = values
    return view


class Arrays:
    """Random arguments for an op. Their forms come from `rng`, and their data from `values`."""

    def __init__(self, rng, values, dtype):
        self.rng, self.values, self.dtype, self.made = rng, values, dtype, []

    def shape(self, *least):
        """At most one axis is long."""
        shape = [max(low, int(self.rng.choice(SIZES))) for low in least]
        if len(shape) > 1 and np.prod(shape) < 20_000 and self.rng.random() < 0.3:
            shape[np.argmax(shape)] = int(self.rng.choice(LONG))
        return tuple(shape)

    def __call__(self, *shape):
        self.made.append(laid_out(self.rng, self.values.standard_normal(shape).astype(self.dtype)))
        return self.made[-1]

    def out(self, *shape):
        return self(*shape) if self.rng.random() < 0.5 else None

    def check(self, found, expected):
        for each, right in zip(found, expected, strict=True):
            assert_close(each, np.reshape(right, each.shape), TOLERANCE[self.dtype], floor=1)


def products(new):
    m, n, k = new.shape(0, 0, 0)
    a, b, bias, dy, vector = new(m, k), new(k, n), new(n), new(m, n), new(k)
    found = [ops.matmul(a, b, out=new.out(m, n)), ops.linear(a, b.T, bias, out=new.out(m, n))]
    found += [ops.matmul(a, vector, out=new.out(m)), ops.matmul(vector, b, out=new.out(n))]
    found += ops.linear_backward(dy, a, b.T, out=new.out(m, k))
    rounded = ops.matmul(a, b, precision="bfloat16")
    a, b, dy = (np.float64(x).reshape(x.shape) for x in (a, b, dy))
    new.check(found, [a @ b, a @ b + bias, a @ vector, vector @ b, dy @ b.T, dy.T @ a, dy.sum(0)])
    assert_close(rounded, a @ b, 2e-2, floor=np.sqrt(k))


def activations(new):
    name, shape = new.rng.choice(list(ACTIVATIONS)), new.shape(*[0] * new.rng.integers(3))
    x, dy = new(*shape), new(*shape)
    y = getattr(ops, name)(x, out=new.out(*shape))
    dx = getattr(ops, f"{name}_backward")(dy, x, out=new.out(*shape))
    value, slope = reference.ACTIVATIONS[name](x.astype(np.float64))
    new.check([y, dx], [value, dy * slope])


def batch_norm(new):
    shape = new.shape(2, 1, *[1] * new.rng.integers(2))
    x, dy, weight, bias = new(*shape), new(*shape), new(shape[1]), new(shape[1])
    y, stats = ops.batch_norm(x, weight, bias, 0.1, out=new.out(*shape))
    mean, var = (laid_out(new.rng, each) for each in stats[:2])
    again = ops.batch_norm_inference(x, weight, bias, mean, var, 0.1, out=new.out(*shape))
    gradients = ops.batch_norm_backward(dy, x, weight, stats, out=new.out(*shape))
    *expected, backward = reference.batch_norm(x, weight, bias, 0.1)
    new.check([y, mean, var, again, *gradients], [*expected, expected[0], *backward(dy)])


def row_norms(new):
    name = new.rng.choice(["layer_norm", "rms_norm", "group_norm", "instance_norm"])
    rows, size, length = new.shape(1, 2, 2)
    groups = {"group_norm": int(new.rng.integers(1, 4)), "instance_norm": size}.get(name, 1)
    channels = size * groups if name == "group_norm" else size
    planes = name == "instance_norm" or (name == "group_norm" and new.rng.random() < 0.5)
    shape, centered = (rows, channels, *[length] * planes), name != "rms_norm"
    x, dy, weight, bias = new(*shape), new(*shape), new(channels), new(channels)
    arguments = [*[groups] * (name == "group_norm"), weight, *[bias] * centered, 0.1]
    y, stats = getattr(ops, name)(x, *arguments, out=new.out(*shape))
    gradients = getattr(ops, f"{name}_backward")(dy, x, weight, stats, out=new.out(*shape))
    *expected, backward = reference.group_norm(x, groups, weight, bias * centered, 0.1, centered)
    new.check([y, *stats[:2], *gradients], [*expected, *backward(dy)[: 2 + centered]])


@pytest.mark.parametrize("call", [products, activations, batch_norm, row_norms])
def test_ops(call, dtype, parts, seeds):
    """A second call of one form is replayed, and must not go to the first one's arrays."""
    for rng in seeds(15):
        twins = [Arrays(copy.deepcopy(rng), values, dtype) for values in rng.spawn(2)]
        for arrays in twins:
            call(arrays)


def test_models(parts, seeds):
    for rng in seeds(20):
        model, loss = models.random_model(rng), models.pick(rng, models.LOSSES)
        inputs, outputs = models.widths(model)
        rows, stored = max(4, int(rng.choice(SIZES + LONG))), rng.choice(["f4", "f8", "i1", "i8"])
        x = laid_out(rng, rng.normal(0, 3, (rows, inputs)).astype(stored))
        y = laid_out(rng, models.targets(rng, loss, rows, outputs))
        weight = laid_out(rng, rng.permutation(np.arange(rows) % 5)) if rng.random() < 0.5 else None
        optimizer = models.pick(rng, models.OPTIMIZERS)
        options = {"loss": loss, "sample_weight": weight}
        model.fit(
            x, y, **options, optimizer=optimizer, epochs=1, validation_data=(x, y, weight),
            batch_size=max(2, rows // 6, int(rng.choice(SIZES))), shuffle=rng.random() < 0.5,
            freeze_statistics=rng.random() < 0.2,
        )  # fmt: skip
        found = [model.train_step(x, y, **options, optimizer=optimizer)]
        found += [model.backward(laid_out(rng, model.forward(x) / rows))]
        model.step(nn.SGD(1e-6))
        found += [model.evaluate(x, y, **options), model.jacobian(laid_out(rng, x[:9]))]
        found += [model.predict(x), model.predict(laid_out(rng, x[: rng.choice(SIZES)]))]
        assert all(np.isfinite(each).all() for each in found)


def test_a_model_inside_numba(seeds):
    """Each function compiles, so there are few of them."""
    for rng in seeds(1):
        model = models.random_model(rng, "float32")
        inputs, outputs = models.widths(model)
        x, out, slopes = rng.standard_normal(inputs), np.empty(outputs), np.empty((outputs, inputs))
        model.as_njit(jacobian=True)(x, out, slopes)
        assert_close(out, model.predict([x])[0], 1e-3, floor=1)
        assert_close(slopes, model.jacobian([x])[0], 1e-3, floor=1)


def test_the_guards_catch_one_value_too_many(guard_pages):
    code = f"""
        import resource, numpy as np, fastnn
        from tests.stress.guard_pages import guarded
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with guarded({guard_pages!r}):
            x, step = fastnn.devices.CPU.zeros(37, np.dtype("f4")), {guard_pages == "end"} or -1
            for size in (37, 38):
                fastnn.ops.relu(np.lib.stride_tricks.as_strided(x[::step], (size,))[::step])
                print(size, flush=True)
    """
    process = start_python(code)
    assert process.communicate()[0] == "37\n"
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)
