"""What has been reported as done stays done, whatever happens later."""

import copy
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import fastnn as nn
from fastnn import atomic
from fastnn.nn.state import State
from tests.helpers import assert_same_state, python_calls_in, start_python, wave

(X, Y), VALIDATION = wave(), wave(500, seed=1)
WARM_UP = nn.SGD(nn.schedules.Cosine(30.0, 40_000, warmup=30_000))  # which gets far too high


def network(device="cpu", **options):
    return nn.mlp([10, 64, 64, 1], seed=0, device=device, **options)


def assert_same_model(first, second):
    """With their moments, random state and counters, which show in a further training."""
    assert first.steps == second.steps
    assert_same_state(first.state_dict(), second.state_dict())
    first, second = copy.deepcopy((first, second))
    for model in first, second:
        model.fit(X[:300], Y[:300], loss="mse", epochs=1)
    assert_same_state(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("rows", [16, 2000], ids=["batches kept", "snapshots only"])
def test_a_refused_step_leaves_the_good_ones(device, rows):
    model, twin = (network(device, norm="batch", dropout=0.1) for _ in "ab")
    x, y = np.empty((rows, 10), np.float32), np.empty(rows, np.float32)  # which are used again
    for step in range(300 if rows < 100 else 12):
        x[:], y[:] = X[step : step + rows], Y[step : step + rows]
        if step % (140 if rows < 100 else 5) in (0, 3, 4, 131):
            y[1] = 1e20
            with pytest.raises(nn.DivergenceError, match="as it was before this call"):
                model.train_step(x, y, loss="mse")
        else:
            assert model.train_step(x, y, loss="mse") == twin.train_step(x, y, loss="mse")
    assert_same_model(model, twin)


def test_a_refused_update_leaves_the_passes_before_it_and_the_gradients(device):
    model, twin = (network(device, norm="batch", dropout=0.1) for _ in "ab")
    for each in model, twin:
        each.train_step(X[:50], Y[:50], loss="mse")
        for start in range(5):
            each.backward(each.forward(X[start : start + 20]))
            each.step()
        each.backward(1e6 * each.forward(X[:20]))
    with pytest.raises(nn.DivergenceError):
        model.step(nn.SGD(1e38))
    assert_same_state(model.gradients(), twin.gradients())
    assert_same_model(model, twin)


def test_divergence_ends_at_the_best_epoch_with_the_history(device):
    model, options = network(device), {"validation_data": VALIDATION, "patience": 300}
    with pytest.raises(nn.DivergenceError, match="best epoch") as caught:
        model.fit(X, Y, loss="mse", epochs=1000, optimizer=WARM_UP, **options)
    history = pickle.loads(pickle.dumps(caught.value)).history
    assert len(history.loss) == len(history.val_loss) > history.best_epoch
    assert model.evaluate(*VALIDATION, loss="mse") == min(history.val_loss) < 0.5


@pytest.mark.parametrize("watched", [True, False])
def test_divergence_keeps_the_epochs_of_its_history(device, watched):
    model, seen = network(device), []
    callbacks = [lambda model, _: seen.append(model.state_dict())] * watched
    with pytest.raises(nn.DivergenceError) as caught:
        model.fit(X, Y, loss="mse", epochs=1000, optimizer=WARM_UP, callbacks=callbacks)
    assert len(caught.value.history.loss) == model.steps // 32
    if watched:
        assert_same_state(model.state_dict(), seen[-1])


def test_any_error_carries_the_history():
    with pytest.raises(ZeroDivisionError) as caught:
        network().fit(X, Y, loss="mse", epochs=5, callbacks=lambda _, h: 1 / (3 - len(h.loss)))
    assert len(caught.value.history.loss) == 3


def best_only(model, path, epochs, validation=VALIDATION):
    options = {"validation_data": validation, "callbacks": nn.Checkpoint(path, best_only=True)}
    return model.fit(X[:, : model.layers[0].in_features], Y, loss="mse", epochs=epochs, **options)


def test_a_second_run_replaces_the_best_file_only_with_a_better_one(device, tmp_path):
    path, model = tmp_path / "best", network(device)
    best = min(best_only(model, path, 5).val_loss)
    assert min(best_only(nn.mlp([10, 3, 1], device=device), path, 2).val_loss) > best
    assert nn.load(path, device).evaluate(*VALIDATION, loss="mse") == best
    better = min(best_only(model, path, 10).val_loss)
    assert nn.load(path, device).evaluate(*VALIDATION, loss="mse") == better < best


def test_a_best_file_is_judged_on_todays_validation_rows(tmp_path):
    path, (x, y) = tmp_path / "best", VALIDATION
    best_only(network(), path, 5)
    best_only(nn.mlp([10, 3, 1], seed=0), path, 1, (x, -y))
    assert nn.load(path).layers[0] == nn.Linear(10, 3)
    best_only(nn.mlp([4, 1]), path, 1, (x[:, :4], y))  # the file's model cannot read these rows
    assert nn.load(path).layers == (nn.Linear(4, 1),)


def test_a_resumed_run_goes_on_counting_epochs(tmp_path):
    options = {"loss": "mse", "callbacks": nn.Checkpoint(tmp_path / "{epoch}", every=2)}
    network().fit(X, Y, epochs=3, **options)
    first, resumed = (tmp_path / "2").read_bytes(), nn.load(tmp_path / "2")
    for _ in range(4):
        resumed.fit(X, Y, epochs=1, **options)
    assert sorted(os.listdir(tmp_path)) == ["2", "4", "6"]
    assert (tmp_path / "2").read_bytes() == first


def test_a_short_schedule_ends_a_training_that_may_stop_early(device):
    model, optimizer, seen = network(device), nn.Adam(nn.schedules.Cosine(0.01, 620)), []
    options = {"loss": "mse", "epochs": 100, "optimizer": optimizer}
    with pytest.raises(ValueError, match=r"after 620 steps, .* take it to 3200"):
        model.fit(X, Y, **options)
    assert model.steps == 0
    history = model.fit(X, Y, callbacks=lambda model, _: seen.append(model.steps), **options)
    assert len(history.loss) == 20 and seen[-1] == model.steps == 640
    with pytest.raises(ValueError, match="after 640 steps"):
        model.fit(X, Y, callbacks=print, **options)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda path: nn.Checkpoint(path, best_only=True), "needs validation_data"),
        (lambda _: nn.Recorder(X[:, :3]), "must have shape"),
        (lambda _: nn.Recorder(X, layers=99), "each of layers"),
    ],
)
def test_callbacks_are_checked_before_the_first_step(callback, message, tmp_path):
    model = network()
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, loss="mse", epochs=1, callbacks=callback(tmp_path / "model"))
    assert model.steps == 0


def interrupting(monkeypatch, owner, name, how, call=1):
    """Ctrl-C comes right after a call of a method."""
    method, calls = getattr(owner, name), []

    def interrupted(*args):
        result = method(*args)
        calls.append(None)
        if len(calls) == call:
            how()
        return result

    monkeypatch.setattr(owner, name, interrupted)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("call", ["forward", "train_step"])
def test_an_interrupted_call_changes_nothing(call, monkeypatch):
    model = network(norm="batch")
    model.train_step(X[:50], Y[:50], loss="mse")
    model.predict(X)
    twin = copy.deepcopy(model)
    interrupting(monkeypatch, nn.cpu.schedule.program.Program, "run", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        model.forward(X + 3) if call == "forward" else model.train_step(X, Y, loss="mse")
    np.testing.assert_array_equal(model.predict(X), copy.deepcopy(model).predict(X))
    assert_same_model(model, twin)


def test_an_interrupted_load_is_whole(monkeypatch):
    model, other = network(norm="batch"), network(norm="batch")
    other.train_step(X, Y, loss="mse")
    interrupting(monkeypatch, State, "write", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        model.load_state_dict(other.state_dict())
    assert_same_state(model.state_dict(), other.state_dict())


def test_an_interrupted_fit_keeps_exactly_the_steps_that_it_took(monkeypatch):
    model, twin, handler = network(), network(), signal.getsignal(signal.SIGINT)
    monkeypatch.setattr("fastnn.nn.training.fitting._CALL_STEPS", 1)
    interrupting(monkeypatch, nn.cpu.schedule.program.Program, "run", ctrl_c, call=64)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.fit(X, Y, loss="mse", epochs=5)
    assert caught.value.history == twin.fit(X, Y, loss="mse", epochs=2)
    assert signal.getsignal(signal.SIGINT) is handler
    assert_same_model(model, twin)


def test_dropping_a_result_runs_no_python_that_could_swallow_ctrl_c():
    x = np.ones((512, 512), np.float32)
    results = [nn.ops.relu(x)]
    address = results[0].ctypes.data
    assert python_calls_in(results.clear) == []
    assert nn.ops.relu(x).ctypes.data == address


def test_the_draft_of_a_killed_save_goes_at_the_next_one(tmp_path):
    code = f"""
        import os, time, fastnn
        os.fsync = lambda _: (print(flush=True), time.sleep(100))
        fastnn.atomic.write({str(tmp_path / "first")!r}, b"weights")
    """
    with start_python(code) as writer:
        try:
            writer.stdout.readline()
            network().save(tmp_path / "second")
            assert [path.is_file() for path in tmp_path.iterdir()] == [True, True]  # it is in use
        finally:
            writer.kill()
    network().save(tmp_path / "second")
    assert os.listdir(tmp_path) == ["second"]


def test_a_folder_that_denies_writing_is_an_error_before_the_first_step(tmp_path, monkeypatch):
    def denied(path, mode):
        raise PermissionError(13, "Permission denied", str(path))

    model, checkpoint = network(), nn.Checkpoint(tmp_path / "model")
    model.predict(X)
    monkeypatch.setattr(Path, "open", denied)
    with pytest.raises(PermissionError, match=r"model'$"):
        atomic.write(tmp_path / "model", b"")
    with pytest.raises(PermissionError):
        model.fit(X, Y, loss="mse", epochs=1, callbacks=checkpoint)
    assert model.steps == 0
