"""Other threads and forked children see a model as it is between two changes."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

import fastnn as nn
from tests.helpers import run_python, wave

X, Y = wave(64)
READERS = {
    "predict": lambda model: model.predict(X).tobytes(),
    "jacobian": lambda model: model.jacobian(X[:4]).tobytes(),
    "evaluate": lambda model: model.evaluate(X, Y, loss="mse"),
    "state_dict": lambda model: b"".join(map(bytes, model.state_dict().values())),
}


@contextlib.contextmanager
def beside(action):
    """Another thread calls `action` again and again."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            action()

    thread = threading.Thread(target=repeat)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("norm", ["batch", "weight"], ids=["in place", "folded"])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_gets_one_set_of_weights_or_the_other(device, reader, norm):
    read = READERS[reader]
    models = [nn.mlp([10, 128, 128, 1], norm=norm, seed=seed, device=device) for seed in (0, 1)]
    for seed, model in enumerate(models):
        model.forward(X + seed)
    expected, states = {*map(read, models)}, itertools.cycle([m.state_dict() for m in models])
    with beside(lambda: model.load_state_dict(next(states))):
        assert {read(model) for _ in range(300)} <= expected


def test_a_reader_gets_a_state_from_between_two_steps():
    model, twin = (nn.mlp([10, 128, 128, 1], norm="batch", seed=0) for _ in "ab")
    read, expected = READERS["predict"], set()
    twin.train_step(X, Y, loss="mse")
    model.train_step(X, Y, loss="mse")
    with beside(lambda: model.train_step(X, Y, loss="mse")):
        seen = {read(model) for _ in range(200)}
    while twin.steps <= model.steps:
        expected.add(read(twin))
        twin.train_step(X, Y, loss="mse")
    assert seen <= expected


def test_a_reader_does_not_wait_for_the_end_of_fit():
    model, started, answered = nn.mlp([10, 8, 1]), threading.Event(), threading.Event()
    options = {"callbacks": lambda *_: started.set() or answered.is_set(), "epochs": 10**9}
    with beside(lambda: model.fit(X, Y, loss="mse", **options)):
        started.wait()
        assert all(np.isfinite(model.predict(X)).all() for _ in range(50))
        answered.set()


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
def test_a_child_forked_during_training_has_a_whole_model(tmp_path):
    code = f"""
        import os, signal, threading, time, numpy as np, fastnn
        from tests.helpers import assert_same_state, wave
        x, y = wave(512)
        model, twin = (fastnn.mlp([10, 256, 256, 1], norm="weight", seed=0) for _ in "ab")
        options = dict(loss="mse", batch_size=512)
        twin.fit(x, y, epochs=1, **options)
        endless = lambda: model.fit(x, y, epochs=10**9, **options)
        threading.Thread(target=endless, daemon=True).start()
        while not model.steps:
            time.sleep(0.01)
        if not os.fork():
            signal.alarm(100)
            model.save({str(tmp_path / "model")!r})
            twin.fit(x, y, epochs=model.steps - 1, **options)
            for each in model, twin:
                each.train_step(x, y, loss="mse")
            print(np.array_equal(model.predict(x), twin.predict(x)), flush=True)
            os._exit(0)
        os.wait()
        os._exit(0)
    """
    assert run_python(code) == "True"
