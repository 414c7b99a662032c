"""fastnn's targets for starting, stopping and sharing a machine. Each prints what it measured."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import fastnn
from tests.helpers import output_of, run_python, start_python, table

FIRST_RUN = """
    import numpy as np, fastnn
    x = np.random.default_rng(0).standard_normal((4096, {sizes}[0]), np.float32)
    model = fastnn.mlp({sizes}, activation={activation!r}, norm="batch", device={device!r})
    model.fit(x, x[:, :3].argmax(1), loss="cross_entropy", epochs=1, optimizer=fastnn.{optimizer})
    model.predict(x)
"""
FIRST_ESTIMATOR = """
    import numpy as np
    from fastnn.sklearn import MLPClassifier
    x = np.random.default_rng(0).standard_normal((2000, 20))
    MLPClassifier(random_state=0).fit(x, x[:, :3].argmax(1)).predict(x)
"""
COMPILE = """
    import runpy, sys
    sys.argv[1:] = ["compile"]
    runpy.run_module("fastnn", run_name="__main__")
"""
TRAINING = """
    import numpy as np, fastnn
    x = np.random.default_rng(0).standard_normal((25600, 32), np.float32)
    fastnn.mlp([32, 128, 64, 32], norm="batch").fit(x, x, loss="mse", epochs=200)
"""


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def test_start(tmp_path, device, report):
    def run(sizes=(20, 64, 3), activation="relu", optimizer="Adam()"):
        code = FIRST_RUN.format(
            sizes=sizes, activation=activation, optimizer=optimizer, device=device
        )
        return seconds(lambda: run_python(code, FASTNN_CACHE_DIR=str(tmp_path)))

    cold, warm = run(), run()
    if device != "cpu":
        report("Import, build, fit and predict, with the cache filled (s)", warm, 3)
        return
    report("Import, build, fit and predict, with an empty cache (s)", cold, 6)
    report("Added by the first use of another activation (s)", run(activation="gelu") - warm, 2)
    report("Added by the first use of another optimizer (s)", run(optimizer="SGD()") - warm, 2)


def test_start_of_an_estimator(tmp_path, on_the_cpu, report):
    cold = seconds(lambda: run_python(FIRST_ESTIMATOR, FASTNN_CACHE_DIR=str(tmp_path)))
    report("An estimator's import, fit and prediction, with an empty cache (s)", cold, 10)


def test_start_after_compiling(tmp_path, on_the_cpu, report):
    def run(code):
        return seconds(lambda: run_python(code, FASTNN_CACHE_DIR=str(tmp_path)))

    building = run(COMPILE)
    models = [
        ((20, 50, 70, 3), "relu", "Adam()"),
        ((7, 300, 45, 9, 3), "gelu", "SGD(momentum=0.9)"),
        ((3, 9, 9, 3), "tanh", "Muon()"),
    ]
    slowest = max(
        run(FIRST_RUN.format(sizes=sizes, activation=activation, optimizer=optimizer, device="cpu"))
        for sizes, activation, optimizer in models
    )
    report("`python -m fastnn compile` (s)", building, 180)
    report("After it: import, build, fit and predict, the slowest of three (s)", slowest, 1)


def test_crowding(report):
    def together(count):
        for process in [start_python(TRAINING) for _ in range(count)]:
            output_of(process)

    together(1)
    in_turn = sum(seconds(lambda: together(1)) for _ in range(4))
    report(
        "Four trainings at once, against one after another",
        seconds(lambda: together(4)) / in_turn,
        1.5,
    )


def test_idling(report):
    fastnn.mlp([5, 256, 256, 3]).fit(*table(4096), loss="cross_entropy", epochs=1)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(1)
    report("CPU used while idle (%)", 100 * (time.process_time() - start), 1)


def test_interrupting(device, report):
    model, (x, y), sent = fastnn.mlp([5, 512, 512, 3], device=device), table(100_000), []
    model.fit(x[:128], y[:128], loss="cross_entropy", epochs=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(
        1, lambda: (sent.append(time.perf_counter()), os.kill(os.getpid(), signal.SIGINT))
    ).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, loss="cross_entropy", epochs=10**6)
    report("From Ctrl-C to KeyboardInterrupt (s)", time.perf_counter() - sent[0], 0.2)


def test_dead_units(report):
    model, (x, y) = fastnn.mlp([5, 64, 64, 3], seed=0), table(64 * 100)

    def epoch():
        return seconds(lambda: model.fit(x, y, loss="cross_entropy", epochs=1, batch_size=64))

    alive = min(epoch() for _ in range(5))
    model.load_state_dict(model.state_dict() | {"0.bias": np.full(64, -100)})
    late = [epoch() for _ in range(50)][-5:]
    report("A step after 5,000 with dead ReLUs, against an early one", min(late) / alive, 1.2)
