import importlib

import pytest

import fastnn
from bench import cases


def pytest_addoption(parser):
    parser.addoption("--contender", default="fastnn", help="NAME of a module bench/with_NAME.py")
    parser.addoption("--case", action="append", help="GROUP/CASE; the default is all of them")
    parser.addoption("--threads", action="append", type=int, help="fastnn's; 0 is its default")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--precision", default="float32", choices=["float32", "bfloat16"])


def pytest_generate_tests(metafunc):
    """Gives a test the cases of its entry point. One case's thread counts are timed in a row."""
    if "case" not in metafunc.fixturenames:
        return
    option = metafunc.config.option
    chosen = {
        f"{title}/{name}": case
        for title, group in cases.groups_on(option.device).items()
        for name, case in group.cases.items()
        if metafunc.function.__name__ == f"test_{group.entry}"
        and (not option.case or f"{title}/{name}" in option.case)
    }
    metafunc.parametrize("key", chosen)
    metafunc.parametrize("threads", option.threads or [0])


@pytest.fixture
def device(request):
    return request.config.option.device


@pytest.fixture
def precision(request):
    return request.config.option.precision


@pytest.fixture
def case(key, threads, device, precision):
    """The case of `key`, with fastnn on that many threads while it runs."""
    default = fastnn.get_num_threads()
    fastnn.set_num_threads(threads or default)
    yield cases.find(key, device, precision)[1]
    fastnn.set_num_threads(default)


@pytest.fixture
def contender(request):
    """The contender's module. A test that asks it for a function that it lacks is skipped."""
    module = importlib.import_module(f"bench.with_{request.config.option.contender}")

    class Skipping:
        def __getattr__(self, name):
            return getattr(module, name, None) or pytest.skip(f"it has no {name}")

    return Skipping()


@pytest.fixture
def on_the_cpu(device, precision):
    if (device, precision) != ("cpu", "float32"):
        pytest.skip("this target is for the CPU in float32")


@pytest.fixture
def report(record_property):
    """Gives a function that records a figure, and fails in the end if any reached its limit."""
    missed = []

    def check(label, value, limit):
        record_property(label, f"{value:.2f} | {limit}")
        print(f"{label}: {value:.2f}")
        if not value < limit:
            missed.append(label)

    yield check
    assert not missed
