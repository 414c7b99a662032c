"""scikit-learn's own tests of its MLP, from the installed package, with only the import changed."""

import importlib.util
import re
import types
from pathlib import Path

import pytest

_SOURCE = (
    Path(importlib.util.find_spec("sklearn.neural_network").origin).parent / "tests/test_mlp.py"
)
_OTHERWISE = {}


def _their_tests():
    if not _SOURCE.exists():
        pytest.skip("this scikit-learn was installed without its tests", allow_module_level=True)
    text = _SOURCE.read_text("utf-8")
    text, count = re.subn(
        r"from sklearn\.neural_network import", "from fastnn.sklearn import", text
    )
    assert count == 1
    module = types.ModuleType("their_tests")
    exec(compile(text, _SOURCE, "exec"), vars(module))
    tests = {name: test for name, test in vars(module).items() if name.startswith("test_")}
    for reason, names in _OTHERWISE.items():
        for name in {f"test_{name}" for name in names.split()} & tests.keys():
            tests[name] = pytest.mark.xfail(reason=reason, run=False)(tests[name])
    return tests


@pytest.fixture
def global_random_seed():
    return 42


globals().update(_their_tests())
