import functools

import pytest

import fastnn
from fastnn import devices
from fastnn.cpu import sharing, team, templates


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
    monkeypatch.setattr(team, "_threads", 3)
    yield
    templates._idle.cache_clear()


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
