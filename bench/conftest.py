import importlib

import pytest

from bench import cases


def pytest_addoption(parser):
    parser.addoption("--contender", default="fastnn", help="NAME of a module bench/with_NAME.py")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--precision", default="float32", choices=["float32", "bfloat16"])


def pytest_generate_tests(metafunc):
    device = metafunc.config.option.device
    if "trained" in metafunc.fixturenames:
        metafunc.parametrize("trained", cases.TRAINED[device])
    if "op" in metafunc.fixturenames:
        names = [f"{op} {'x'.join(map(str, shape))}" for op, shape in cases.KERNELS[device]]
        metafunc.parametrize(("op", "shape"), cases.KERNELS[device], ids=names)


@pytest.fixture
def where(request):
    """The device and the precision."""
    return request.config.option.device, request.config.option.precision


@pytest.fixture
def contender(request):
    """Gives the contender's module, if it has the function of that name."""
    module = importlib.import_module(f"bench.with_{request.config.option.contender}")
    return lambda name: module if hasattr(module, name) else pytest.skip(f"it has no {name}")


@pytest.fixture
def report(record_property):
    """Gives a function that records a figure, and fails unless it is below its limit."""

    def check(label, value, limit):
        record_property(label, f"{value:.2f} | {limit}")
        print(f"{label}: {value:.2f}")
        assert value < limit

    return check
