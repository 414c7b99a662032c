"""Fixtures for the CUDA back end. With no numba-cuda, this folder is skipped."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("numba_cuda") else ["*.py"]


def pytest_itemcollected(item):
    """Lets `-k with_card` choose the tests here that need a GPU."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "gpu" in item.fixturenames or parameters.get("backend") == "gpu":
        item.extra_keyword_matches.add("with_card")


@pytest.fixture
def simulated():
    from tests.cuda import harness

    return harness.simulated_backend()


@pytest.fixture
def gpu():
    import fastnn.cuda
    from tests.cuda import harness

    if not harness.has_gpu():
        pytest.skip("needs a GPU")
    return fastnn.cuda.backend(0)


@pytest.fixture(params=["simulated", "gpu"])
def backend(request):
    return request.getfixturevalue(request.param)
