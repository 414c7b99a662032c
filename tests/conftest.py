import contextlib
import functools
import importlib
import signal
import zlib

import numpy as np
import pytest

import fastnn
from fastnn import devices, replay
from fastnn.cpu.runtime import sharing, team


def pytest_addoption(parser):
    parser.addoption("--stress", type=int, default=1, help="run this many times the random cases")
    parser.addoption("--guard-pages", choices=["start", "end"], help="guard every test's arrays")


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it


@functools.cache
def _no_gpu():
    """Why there is no GPU, or None if there is one."""
    try:
        devices.backend_named("cuda")
    except fastnn.DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def many_parts(monkeypatch):
    """Shares even the smallest work among three threads, on any machine."""
    monkeypatch.setattr(sharing, "_MEETING_WORK", 1)
    monkeypatch.setattr(sharing, "_BARRIER", 0)
    monkeypatch.setattr(sharing, "_EXCHANGE_WORK", 0)
    monkeypatch.setattr(team, "_threads", 3)
    yield
    replay.idle.cache_clear()


@pytest.fixture(params=["one part", "three parts"])
def parts(request):
    if request.param == "three parts":
        request.getfixturevalue("many_parts")


@pytest.fixture(params=["cpu", "cpu-threads", "cuda"])
def device(request):
    """Each device. The CPU comes twice, since small work would otherwise never use threads."""
    if request.param == "cuda" and _no_gpu():
        pytest.skip(_no_gpu())
    if request.param == "cpu-threads":
        request.getfixturevalue("many_parts")
    return request.param.removesuffix("-threads")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def seeds(request):
    """Gives a function that yields a generator for each of `count` cases, times `--stress`."""

    def generators(count):
        for seed in range(count * request.config.getoption("--stress")):
            print("seed", seed)  # a failure's output ends with its own
            yield np.random.default_rng([seed, zlib.crc32(request.node.name.encode())])

    return generators


def _guarded(side):
    return importlib.import_module("tests.stress.guard_pages").guarded(side)  # it needs mprotect


@pytest.fixture(params=["start", "end"])
def guard_pages(request):
    """Puts each array flush against an unreadable page, at its start and then at its end."""
    with _guarded(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _guards_on_request(request):
    side = request.config.getoption("--guard-pages")
    with _guarded(side) if side else contextlib.nullcontext():
        yield
