"""Most tests here set a small `max_iter` to be quick, and are told so."""

from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(quiet, append=False)
