"""The code in the GPU's page of the docs, and ranks that `mpiexec` starts on one card."""

import re
import sys
from types import SimpleNamespace

import numpy as np

from fastnn.cuda import interop
from tests.helpers import ROOT
from tests.nn import test_mpi


def simulated_torch(backend):
    """As much of PyTorch as the page uses, on the simulator's memory."""

    def randn(*shape, device):
        return backend.from_host(np.random.default_rng(0).standard_normal(shape, np.float32))

    def as_tensor(array, device):
        return array.__cuda_array_interface__

    cuda = SimpleNamespace(is_initialized=lambda: False)
    return SimpleNamespace(Tensor=(), cuda=cuda, randn=randn, as_tensor=as_tensor)


def test_the_code_in_the_docs_runs(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)
    if backend.device.driver.name == "Simulator":
        monkeypatch.setitem(sys.modules, "torch", simulated_torch(backend))
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text("utf-8"), re.S)
    names = {}
    exec("\n".join(samples), names)
    assert names["history"].loss[-1] < names["history"].loss[0]
    assert names["y"].device == "cuda:0"


@test_mpi.pytestmark
def test_ranks_that_share_a_card_end_with_the_weights_of_one_process(gpu):
    code = """
        together, alone = new(comm.rank).to("cuda"), new()
        options |= {"epochs": 3, "shuffle": False, "optimizer": fastnn.Adam(eps=1e-4)}
        together.fit(x, y, **options, comm=comm)
        alone.fit(X, Y, **options)
        report([flat(together), flat(alone)])
    """
    (first, alone), (second, _) = test_mpi.job(2, code)
    assert first == second
    np.testing.assert_allclose(first, alone, rtol=0, atol=1e-4)
