"""Every built-in CPU kernel. Run as a program, it compiles them for `runtime/compiling.py`."""

import importlib
import itertools
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fastnn.compiler.cpu import host, kernel
from fastnn.compiler.cpu.kernel import Job, Kernel
from fastnn.cpu import kernels
from fastnn.cpu.kernels import copies, elementwise, losses, transfer, update
from fastnn.cpu.kernels.gemm import bfloat16
from fastnn.cpu.kernels.inputs import lookups, scattering
from fastnn.cpu.kernels.norms import channel_norm
from fastnn.cpu.runtime import compiling
from fastnn.formulas import losses as loss_formulas
from fastnn.formulas.activations import ACTIVATIONS
from fastnn.formulas.optimizers import SGD, Adam, Muon
from fastnn.plan.smooth import InverseRoot

_REALS = _SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_SOURCES = [np.dtype(name) for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()]
_FLAGS = False, True


def variants() -> dict[Callable[..., Kernel], Iterable[tuple[Any, ...]]]:
    """The arguments of each function that makes kernels."""
    classes = (getattr(loss_formulas, name) for name in loss_formulas.__all__)
    scored = [(kind,) for kind in classes if issubclass(kind, loss_formulas.ElementwiseLoss)]
    rules = [each.rule for each in (SGD(), SGD(momentum=0.9), Adam())]
    muons = filter(None, (Muon(nesterov=flag).rule.muon for flag in _FLAGS))
    passes = [rule for muon in muons for rule in (muon.before, muon.after)]
    tables = {lookups.variant(axes, width) for axes in range(5) for width in range(1, 17)}
    return {
        elementwise.activate: [
            *itertools.product(ACTIVATIONS.values(), ["value", "both", "chain", "all"]),
            *[(None, "value"), (InverseRoot, "all")],
        ],
        losses.elementwise: scored,
        losses.elementwise_with_lanes: scored,
        update.update: itertools.product([*rules, *passes], _FLAGS),
        channel_norm.passes: itertools.product(_FLAGS, _FLAGS),
        **dict.fromkeys(
            [lookups.gather, scattering.keep, scattering.scatter], tuple(sorted(tables))
        ),
        scattering.learn: itertools.product(rules, {unrolled for _, unrolled in tables}),
        copies.convert: zip(_REALS),
        transfer.gather: zip(_SOURCES),
        transfer.scan: zip(_SOURCES),
    }


def modules() -> list[Any]:
    """Those that hold kernels."""
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    names = (
        *(each.name for each in found),
        "fastnn.cpu.runtime.walker",
        "fastnn.export.njit.kernels",
    )
    return list(map(importlib.import_module, names))


def jobs() -> Iterator[Job]:
    """Each kernel, in each dtype that it serves."""
    yield from compiling.BASICS
    plain = [each for m in modules() for each in vars(m).values() if isinstance(each, Kernel)]
    for each in plain:
        if each is bfloat16.multiply:
            yield from [(each, _SINGLE)] * (host.UNIT.name == "AVX-512")
        elif each is not compiling.BASICS[0][0]:
            yield from ((each, dtype) for dtype in _REALS)
    for make, arguments in variants().items():
        dtypes = [_DOUBLE] if make is transfer.scan else _REALS
        yield from itertools.product(itertools.starmap(make, arguments), dtypes)


def serve(requests: Any, answers: Any) -> None:
    """Says what it knows, and then answers each name and dtype with object code."""
    named = {(each.name, dtype): each for each, dtype in jobs()}
    transfer.dispatch.optimized(_SINGLE)  # Numba starts up now, before a job waits for that
    compiling.send(answers, (kernel.folder(), set(named)))
    while requests.peek(1):
        name, dtype = pickle.load(requests)
        compiling.send(answers, named[name, dtype].compile(dtype))


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
