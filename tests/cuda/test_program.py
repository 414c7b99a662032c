"""The general program, against the float64 reference, with its shuffles and masks."""

from unittest import mock

import numpy as np
import pytest

import fastnn
from fastnn import BatchNorm, Dropout, Linear, Residual
from fastnn.cuda import fused, interop
from fastnn.cuda.kernels import table
from fastnn.cuda.schedule import general, matrices, order, streaming
from tests.nn.test_peers import ranks  # noqa: F401
from tests.plan import test_segments
from tests.twin import Twin

TOLERANCE = {"float32": 2e-5, "float64": 1e-11, "bfloat16": 3e-2}
TANGLED = (
    BatchNorm(5),
    Linear(5, 6),
    BatchNorm(6, affine=False),
    fastnn.Tanh(),
    Dropout(0.25),
    Residual(Linear(6, 6), Residual(fastnn.Sigmoid()), fastnn.Tanh()),
    Linear(6, 4, bias=False),
    fastnn.SiLU(),
    Dropout(0.25),
    Linear(4, 3),
)


@pytest.fixture
def card(backend, monkeypatch):
    """The back end behind "cuda", with its fused paths off."""
    monkeypatch.setitem(interop._backends, 0, backend)
    monkeypatch.setattr(fused, "schedule", lambda *_: None)
    return backend


def twins(layers, precision="float32"):
    """A model on the card, and the reference with the same start."""
    model = fastnn.Sequential(*layers, seed=0, device="cuda", precision=precision)
    return model, Twin(model)


def data(rows, inputs=5, outputs=3):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, inputs)), rng.random((rows, outputs))


def assert_close(actual, expected, precision="float32"):
    if isinstance(expected, dict):
        for key in expected:
            assert_close(actual[key], expected[key], precision)
        return
    limit = TOLERANCE[precision] * max(np.abs(expected).max(), 0.1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)


def test_a_few_rows_are_stored_alike_whatever_came_before(card, monkeypatch):
    """Another form would round differently, so a prediction would depend on the earlier ones."""
    if card.device.capability != (9, 0):
        pytest.skip("only Hopper has a form for few rows")
    multiply = mock.Mock(wraps=general.gemm.multiply)
    monkeypatch.setattr(general.gemm, "multiply", multiply)
    (model, _), (x, _) = twins([Linear(5, 70)]), data(65)
    first, _, again = (model.predict(x[:rows]) for rows in (2, 65, 2))
    forms = [call.args[1].form for call in multiply.call_args_list]
    assert forms[0] == forms[-1] != forms[1]
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fit_and_predict(card, precision):
    x, y = data(15)
    weight = np.arange(15) % 9  # rows of weight 0 leave an index behind
    options = {"loss": "cross_entropy", "epochs": 1, "batch_size": 8, "sample_weight": weight}
    optimizer = fastnn.SGD(0.1, momentum=0.9, weight_decay=0.1, clip_norm=0.5)
    ours, theirs = twins(TANGLED, precision)
    losses = [m.fit(x, y.argmax(1), optimizer=optimizer, **options).loss for m in (ours, theirs)]
    theirs.measure(x[weight > 0])
    assert_close(*losses, precision)
    assert_close(ours.state_dict(), theirs.state_dict(), precision)
    assert_close(ours.predict(x), theirs.predict(x), precision)


@pytest.mark.parametrize(("precision", "thin"), [("float32", 64), ("float32", 0), ("bfloat16", 0)])
def test_products_update_large_weights_themselves(card, monkeypatch, precision, thin):
    monkeypatch.setattr(order, "_LARGE_WEIGHT", 100)  # the second and third
    monkeypatch.setattr(matrices, "STRIP", thin)
    hidden = Linear(9, 9), BatchNorm(9), fastnn.Tanh(), Linear(9, 4), fastnn.GELU()
    ours, theirs = twins((Linear(5, 9), fastnn.SiLU(), Dropout(0.25), *hidden), precision)
    for model in ours, theirs:
        optimizer = fastnn.Adam(0.05, eps=0.1, weight_decay=0.1)
        model.fit(*data(14, 5, 4), loss="mse", optimizer=optimizer, epochs=1, batch_size=7)
    theirs.measure(data(14, 5, 4)[0])
    assert_close(ours.state_dict(), theirs.state_dict(), precision)


def test_frozen_statistics(card):
    layers = Linear(5, 3), BatchNorm(3), fastnn.Tanh()
    models = twins(layers)
    for model in models:
        model.fit(*data(9), loss="mse", epochs=1, optimizer=fastnn.SGD(1), freeze_statistics=True)
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    "layers",
    [
        (BatchNorm(5, ghost_size=3), fastnn.Tanh(), Dropout(0.25), Linear(5, 3)),
        (fastnn.BatchRenorm(5, warmup=0, r_max=1.2, d_max=0.3), Linear(5, 3)),
        (Linear(5, 6, weight_norm=True), fastnn.Tanh(), Linear(6, 3, weight_norm=True)),
        (Linear(5, 6), fastnn.LayerNorm(6), fastnn.Tanh(), Linear(6, 3), fastnn.RMSNorm(3)),
    ],
    ids=["ghost", "renorm", "weight", "row"],
)
def test_other_norms(card, layers):
    x, y = data(21)
    models = twins(layers)
    options = {"loss": "mse", "epochs": 1, "batch_size": 11, "recalibrate": False}
    assert_close(*(model.fit(x, y, optimizer=fastnn.SGD(0.5), **options).loss for model in models))
    assert_close(*(model.state_dict() for model in models))


def test_ghosts_with_several_blocks_each(card):
    x, dy = data(1301, 3)
    ours, theirs = twins([BatchNorm(3, ghost_size=600)])
    assert_close(ours.forward(x), theirs.forward(x))
    assert_close(ours.backward(dy), theirs.backward(dy))
    assert_close(ours.gradients(), theirs.gradients())


@pytest.mark.parametrize("first", [fastnn.Standardize, fastnn.Whiten])
def test_fixed_layers_and_jacobians(card, first):
    x, y = data(9, 5, 2)
    x, y = x + 1e9, y + 1e9
    layers = Linear(5, 6), BatchNorm(6), fastnn.Tanh(), Linear(6, 2)
    ours, theirs = twins((first.from_data(x), *layers, fastnn.Unstandardize.from_data(y)))
    options = {"loss": "mse", "optimizer": fastnn.SGD(0.1)}
    assert_close(ours.train_step(x, y, **options), theirs.train_step(x, y, **options))
    assert_close(ours.predict(x) - 1e9, theirs.predict(x) - 1e9)
    assert_close(ours.jacobian(x), theirs.jacobian(x))


def test_ranks_with_many_rows_one_row_and_none(card, ranks, monkeypatch):  # noqa: F811
    layers = (
        fastnn.BatchRenorm(5, warmup=0),
        fastnn.BatchWhitening(5, group_size=3, iterations=2),
        BatchNorm(5, ghost_size=2),
        Linear(5, 3),
        BatchNorm(3),
    )
    (x, y), shards = data(7), [slice(0), slice(6), slice(6, 7)]
    monkeypatch.setattr(card, "stage", lambda array: array)  # which makes every shard stream
    monkeypatch.setattr(fastnn.devices, "gpu_count", lambda: 1)

    def train(comm):
        (ours, theirs), rows = twins(layers, "float64"), shards[comm.rank]
        theirs.share_rows([6])
        options = {"loss": "mse", "epochs": 1, "optimizer": fastnn.SGD(0.5), "recalibrate": False}
        loss = ours.fit(x[rows], y[rows], comm=comm, shuffle=False, **options).loss
        assert_close(loss, theirs.fit(x, y, shuffle=False, **options).loss, "float64")
        assert_close(ours.state_dict(), theirs.state_dict(), "float64")

    assert ranks(3, train) == [None] * 3


def test_forward_backward_and_step(card):
    x, dy = data(7)
    ours, theirs = twins(TANGLED)
    assert_close(ours.forward(x), theirs.forward(x))
    assert_close(ours.backward(dy), theirs.backward(dy))
    assert_close(ours.gradients(), theirs.gradients())
    for model in ours, theirs:
        model.step(fastnn.AdamW(0.1, eps=1e-2))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("loss", "width", "labels"),
    [
        (fastnn.Quantile(np.linspace(0.1, 0.9, 7)), 7, False),
        ("binary_cross_entropy", 130, False),
        (fastnn.CrossEntropy(0.1, np.arange(1, 8)), 7, True),
        (fastnn.CrossEntropy(0.1), 130, False),
        ("cross_entropy", 2050, True),
    ],
)
def test_losses_and_their_gradients(card, loss, width, labels):
    x, y = data(3, width, width)
    y = y.argmax(1) if labels else y / y.sum(1, keepdims=True)
    models = twins([BatchNorm(width)])
    assert_close(*(m.train_step(x, y, loss=loss, optimizer=fastnn.SGD(100)) for m in models))
    assert_close(*(model.state_dict() for model in models))
    assert_close(*(model.evaluate(x, y, loss=loss) for model in models))


@pytest.mark.parametrize("dtype", "?bBhHiIqQfd")
def test_inputs_of_any_dtype_and_strides(card, dtype):
    x = (np.arange(60).reshape(10, 6) * 5 - 128).astype(dtype)
    ours, theirs = twins([BatchNorm(5)])
    assert_close(ours.predict(card.from_host(x).T[::-1, ::2]), theirs.predict(x.T[::-1, ::2]))


def test_long_tables_of_mixed_batches(card, monkeypatch):
    monkeypatch.setattr(general, "_LONGEST_WINDOW", 2)
    monkeypatch.setattr(table, "CAPACITY", 7)
    monkeypatch.setattr(fastnn.nn.training.fitting, "_CALL_SECONDS", 1e6)
    models = twins([BatchNorm(3), Dropout(0.5)])
    options = {"loss": "mse", "epochs": 3, "batch_size": 4, "recalibrate": False}
    assert_close(*(model.fit(*data(17, 3), **options).loss for model in models))
    assert_close(*(model.state_dict() for model in models))


def test_new_arrays_need_no_new_graph(card, monkeypatch):
    ours, theirs = twins([BatchNorm(3)])
    captures, capture = [], card.device.capture
    monkeypatch.setattr(card.device, "capture", lambda f: captures.append(f) or capture(f))
    x, y = data(16, 3)
    for batch in zip(np.split(x, 4), np.split(y, 4)):
        assert_close(*(model.train_step(*batch, loss="mse") for model in (ours, theirs)))
    assert len(captures) == 1


@pytest.mark.parametrize("streamed", ["all", "x"])
def test_streaming_gives_the_same_bits(card, monkeypatch, streamed):
    x, y = data(22, 6)
    x, weight = x[:, ::2], np.arange(22) % 7

    def results():
        model = twins([BatchNorm(3)])[0]
        history = model.fit(x, y, loss="mse", epochs=2, batch_size=4, sample_weight=weight)
        return history.loss, model.state_dict(), model.predict(x)

    monkeypatch.setattr(fastnn.nn.training.fitting, "_CALL_SECONDS", 1e6)
    monkeypatch.setattr(fastnn.cuda.schedule.program, "_SWEEP_VALUES", 16 * 8)
    expected, stage = results(), card.stage
    monkeypatch.setattr(streaming, "PIECE_BYTES", 250 if streamed == "x" else 500)
    kept = lambda array: streamed == "all" or np.shares_memory(array, x)  # noqa: E731
    monkeypatch.setattr(card, "stage", lambda array: array if kept(array) else stage(array))
    np.testing.assert_equal(results(), expected)


def test_a_weight_that_overflows_in_the_last_step_is_noticed(card):
    x, y = data(4, 3)
    model = twins([BatchNorm(3)])[0]
    with pytest.raises(fastnn.DivergenceError):
        model.train_step(x, 1e10 * y, loss="mse", optimizer=fastnn.SGD(1e35))
    assert (model.state_dict()["0.weight"] == 1).all()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("sizes", "rows"),
    [([54, 256, 200, 7], 20_000), *(([300, 2048, 1500, 3000], rows) for rows in (1500, 300))],
)
def test_large_steps_replay_as_they_first_ran(gpu, monkeypatch, sizes, rows, precision):
    monkeypatch.setattr(fused, "schedule", lambda *_: None)
    x, y = data(4 * rows + 100, sizes[0], sizes[-1])
    options = {"activation": "gelu", "norm": "batch", "dropout": 0.1, "seed": 0}
    first, second = (fastnn.mlp(sizes, device="cuda", precision=precision, **options) for _ in "12")
    exact = Twin(first)
    options = {"loss": "cross_entropy", "batch_size": rows, "optimizer": fastnn.SGD(0.1, 0.9)}
    for model, calls in (exact, [3]), (first, [3]), (second, [1, 1, 1]):
        for epochs in calls:
            model.fit(x, y.argmax(1), epochs=epochs, recalibrate=False, **options)
    np.testing.assert_equal(first.state_dict(), second.state_dict())
    assert_close(first.state_dict(), exact.state_dict(), precision)


def test_a_users_loss_in_the_users_units(card):
    x, y = data(9)
    loss = fastnn.Loss(lambda p, t: (p - t) ** 2, lambda p, t: 2 * (p - t))
    ours, theirs = twins((Linear(5, 3), fastnn.Unstandardize.from_data(y + 1e9)))
    theirs.in_user_units, pairs = True, [(ours, loss), (theirs, "mse")]
    y, options = y + 1e9, {"sample_weight": np.arange(1, 10)}
    assert_close(
        *(m.train_step(x, y, loss=f, optimizer=fastnn.SGD(1), **options) for m, f in pairs)
    )
    assert_close(*(m.evaluate(x, y, loss=f, **options) for m, f in pairs))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_refused_step_and_the_choice_of_statistics(card):
    x, y = data(6)
    ours, theirs = twins((Linear(5, 3, bias=False), BatchNorm(3)))
    for model in ours, theirs:
        model.train_step(x, y, loss="mse")
    with pytest.raises(fastnn.DivergenceError):
        ours.train_step(x, 1e30 * y, loss="mse")
    for model in ours, theirs:
        model.fit(x[:4] + 50, y[:4], loss="mse", epochs=1, optimizer=fastnn.SGD(0.1))
    theirs.measure(x[:4] + 50)  # the old statistics are far off
    assert_close(ours.predict(x + 50), theirs.predict(x + 50))
    assert ours.steps == 2


@pytest.mark.parametrize(("frozen", "large"), [(1, 1 << 21), (2, 100)])
def test_segments_that_are_left_out_stay(card, monkeypatch, frozen, large):
    monkeypatch.setattr(order, "_LARGE_WEIGHT", large)
    test_segments.check("cuda", test_segments.FROZEN[frozen], 4, monkeypatch)
