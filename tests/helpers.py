"""What many tests need: arrays on a device, small data sets, comparisons and fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from fastnn import devices

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float32": 2e-6, "float64": 1e-13}


def on(device, array):
    """A NumPy array where `device` keeps its own. Column-major order is kept."""
    backend = devices.backend_named(device)
    if device != "cpu" and array.ndim == 2 and not array.flags.c_contiguous:
        return backend.from_host(np.ascontiguousarray(array.T)).T
    return backend.from_host(array)


host = devices.to_host


def assert_close(actual, expected, tolerance, floor=0.0):
    """Each element is within `tolerance` times the largest expected one, or times `floor`."""
    actual, expected = host(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = max(np.abs(expected).max(initial=0), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same_state(first, second):
    """Two state dicts have the same bits."""
    assert list(first) == list(second)
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], key)


def table(rows, features=5, classes=3, seed=0):
    """Features, and labels that can be learned from them."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, features), np.float32)
    return x, (x @ np.random.default_rng(0).standard_normal((features, classes))).argmax(1)


def start_python(code, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, out + errors
    return out.strip()


def run_python(code, **environment):
    """What `code` prints in a fresh process."""
    return output_of(start_python(code, **environment))


def wave(rows=4000, seed=0):
    """Ten normal columns, and a smooth target of the first four."""
    x = np.random.default_rng(seed).standard_normal((rows, 10), np.float32)
    return x, np.sin(x[:, :3].sum(1)) + x[:, 3]


def python_calls_in(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls
