"""`python -m fastnn compile --gpu` fills the cache that a process with a card reads."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fastnn
from fastnn import __main__ as command
from fastnn import cache
from fastnn.compiler.cuda import toolchain
from fastnn.cuda import catalogue, interop
from fastnn.formulas.losses import LOSSES
from fastnn.nn import rehearsal
from tests.cuda.harness import HOPPER, TURING, simulated_backend
from tests.helpers import ROOT, run_python, table


@pytest.fixture
def saved(tmp_path):
    def save(model):
        model.save(tmp_path / "model.npz")
        return str(tmp_path / "model.npz")

    return save


def test_a_process_with_a_card_compiles_nothing_afterwards(saved, tmp_path, monkeypatch):
    path = saved(fastnn.mlp([5, 3]))
    done = subprocess.run(
        [sys.executable, "-m", "fastnn", "compile", "--gpu", "sm_75:2", "--model", path],
        env=os.environ | {"PYTHONPATH": str(ROOT), "FASTNN_CACHE_DIR": str(tmp_path / "built")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "built").glob("cuda-*")
    assert done.stdout == f"{len(list(folder.iterdir()))} kernels for sm_75:2 are in {folder}\n"

    card, moved = simulated_backend(TURING, processors=2), tmp_path / "moved"
    (tmp_path / "built").rename(moved)
    name = cache.folder("cuda", *toolchain.versions()).name
    monkeypatch.setattr(cache, "folder", lambda *_: moved / name)
    monkeypatch.setitem(interop._backends, 0, card)
    monkeypatch.delattr(toolchain, "to_ptx")
    fastnn.load(path, "cuda").predict(table(7)[0])
    codes = [kernel.cubin(TURING) for kernel in card.device.driver.launched]
    assert len(codes) >= 3 and all(code.startswith(b"\x7fELF") for code in codes)


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_another_process_finds_the_kernels_of_a_training(norm, saved, monkeypatch):
    path = saved(fastnn.mlp([5, 8, 3], norm=norm))
    code = f"""
        from fastnn.nn.rehearsal import Request, wanted
        request = Request("sm_90:4", model=({path!r},), loss=("cross_entropy",), batch_size=(8,))
        print(*(path.name for path in wanted(request)))
    """
    found, card = set(run_python(code).split()), simulated_backend(HOPPER, processors=4)
    monkeypatch.setitem(interop._backends, 0, card)
    x, y = table(11)
    model = fastnn.load(path, "cuda")
    options = {"loss": "cross_entropy", "batch_size": 8, "validation_data": (x[:3], y[:3])}
    model.fit(x.astype(float), y, epochs=1, **options)
    launched = {kernel.path(HOPPER).name for kernel in card.device.driver.launched}
    assert len(launched) >= 6 and launched <= found


def test_the_usual_models_cover_others_but_for_fused_steps(monkeypatch):
    found = rehearsal.wanted(rehearsal.Request("sm_80"))
    card = catalogue.AbsentCard(*catalogue.targets("sm_80"))
    monkeypatch.setitem(interop._backends, 0, card)
    x, y = table(5000, 70, 200)
    for options in {"activation": "tanh"}, {"norm": "batch"}:
        model = fastnn.mlp([70, 900, 300, 200], **options, device="cuda")
        model.fit(x, y, loss="cross_entropy", epochs=1, batch_size=1000)
        model.predict(x)
    assert card.kernels and {kernel.path((8, 0)) for kernel in card.kernels} <= set(found)
    assert not any(path.name.startswith("train_narrow") for path in found)


def test_every_loss_and_optimizer_of_a_trained_model_is_rehearsed(saved):
    model = fastnn.mlp([5, 4, 2], norm="batch")
    model._state.counters.steps = 1
    options = {"loss": tuple(LOSSES), "optimizer": tuple(rehearsal.OPTIMIZERS), "batch_size": (2,)}
    request = rehearsal.Request("sm_75", model=(saved(fastnn.Ensemble([model])),), **options)
    names = [path.name.split("-")[0] for path in rehearsal.wanted(request)]
    assert names.count("score") >= len(LOSSES) and names.count("update") >= 2


def test_an_architecture_stands_for_its_cards():
    assert catalogue.targets("sm_90") == [((9, 0), 132, 232448), ((9, 0), 114, 232448)]
    assert catalogue.targets("sm_120:84") == [((12, 0), 84, 101376)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu sm_70", "must be one of sm_75"),
        ("--gpu sm_90:0", "number of multiprocessors"),
        ("--loss mse", "need --gpu"),
        ("--gpu sm_90 --batch-size 0", "at least 2"),
        ("--gpu sm_90 --model missing.npz", "missing.npz"),
        ("--gpu sm_90 --model foreign.npz", "foreign.npz"),
        ("--gpu sm_90 --model foreign.npz --batch-size 8", "name its --loss"),
        ("--gpu sm_90 --model foreign.npz --precision float64", "its own precision"),
    ],
)
def test_mistakes_are_explained(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("foreign.npz", x=[1])
    monkeypatch.setattr(sys, "argv", ["fastnn", "compile", *arguments.split()])
    with pytest.raises(SystemExit) as ended:
        command.main()
    assert message in f"{ended.value} {capsys.readouterr().err}"
