"""What a newcomer meets first: docstrings, and the messages about missing packages."""

import collections
import dataclasses
import importlib
import inspect

import pytest

from fastnn.compiler.cpu import structs
from tests.helpers import ROOT, run_python

PUBLIC = ["", ".ops", ".schedules", ".sklearn", ".interop", ".plot"]


def documented(thing):
    """A dataclass or a named tuple with no docstring is given its signature as one."""
    text = inspect.getdoc(thing) if not inspect.isclass(thing) else thing.__doc__
    return bool(text) and not text.startswith(f"{getattr(thing, '__name__', '')}(")


def members(kind):
    """A class's own methods and properties, but for attributes that it or its page lists."""
    for key, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        ours = inspect.isroutine(function) and "<module 'fastnn" in str(inspect.getmodule(function))
        # Layers, losses and optimizers are dataclasses. Only back ends call their methods.
        for_users = inspect.ismethod(member) or not dataclasses.is_dataclass(kind)
        if ours and for_users and key.strip("_") == key and f" {key}: " not in kind.__doc__:
            yield key, member


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(f"fastnn{name}")
    things = {name: getattr(module, name) for name in module.__all__}
    for kind in filter(inspect.isclass, list(things.values())):
        things |= {f"{kind.__name__}.{key}": member for key, member in members(kind)}
    missing = [name for name, thing in things.items() if not documented(thing)]
    assert not missing, " ".join(missing)


def test_a_missing_package_is_named():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(
            "sklearn pandas narwhals matplotlib onnx torch mpi4py numba_cuda".split()
        ))
        import fastnn, fastnn.interop
        model = fastnn.mlp([2, 1])
        for use in [
            "import fastnn.sklearn", "import fastnn.plot", "fastnn.interop.to_onnx(model, 'x')",
            "fastnn.interop.to_torch(model)",
        ]:
            try:
                exec(use)
            except ModuleNotFoundError as error:
                print(error)
    """
    estimators, plot, onnx, torch = run_python(code).splitlines()
    assert "scikit-learn" in estimators and "fastnn-numba[sklearn]" in estimators
    assert "matplotlib" in plot and "fastnn-numba[plot]" in plot
    assert "fastnn-numba[onnx]" in onnx
    assert "torch" in torch


def test_no_folder_is_crowded():
    folders = collections.Counter(path.parent for path in (ROOT / "fastnn").rglob("*.py"))
    assert max(folders.values()) <= 16, folders.most_common(1)


@pytest.mark.parametrize("field", ["DATA", "NDIM", "DTYPE", "ITEMSIZE"])
def test_another_layout_of_numpys_arrays_is_refused(field, monkeypatch):
    structs.check_layout()
    monkeypatch.setattr(structs, field, getattr(structs, field) - 1)
    with pytest.raises(ImportError, match="lays out its arrays"):
        structs.check_layout()
