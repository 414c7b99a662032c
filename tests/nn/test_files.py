"""Saving, loading and resuming."""

import copy
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fastnn as nn
from fastnn.nn.files.architecture import _KINDS, MAX_LAYERS
from tests import zoo
from tests.helpers import assert_close, assert_same_state

DATA = Path(__file__).parent / "data"


def cubic(gain=0.01):
    return nn.Activation(lambda x: x + gain * x**3, lambda x: 1 + 3 * gain * x * x, name="cubic")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", zoo.STACKS)
def test_every_layer_resumes_to_the_same_bits(name, device, path):
    options = {"optimizer": nn.AdamW(nn.schedules.Cosine(0.01, 100, 3)), "recalibrate": False}
    whole, halves = (nn.Sequential(*zoo.STACKS[name], seed=0, device=device) for _ in range(2))
    for model in (whole, halves):
        zoo.train(
            model, name, 1, optimizer=nn.SGD(0.01, momentum=0.5)
        )  # so the schedule starts late
    losses = zoo.train(whole, name, 4, **options).loss
    zoo.train(halves, name, 2, **options)
    halves.save(path)
    loaded, (x, _) = nn.load(path, device), zoo.data(name)
    assert (loaded.layers, loaded.device) == (whole.layers, whole.device)
    np.testing.assert_array_equal(loaded.predict(x), halves.predict(x))
    assert_close(nn.load(path).predict(x), halves.predict(x), 1e-5)
    assert zoo.train(loaded, name, 2, **options).loss == losses[2:]
    assert_same_state(loaded.state_dict(), whole.state_dict())


@pytest.mark.parametrize("precision", ["float64", "bfloat16"])
def test_other_precisions_and_untrained_models(precision, path):
    model = nn.mlp([5, 7, 3], norm="batch", dropout=np.float32(0.1), precision=precision)
    model.save(str(path))
    loaded = nn.load(str(path))
    assert (loaded.precision, loaded.layers) == (precision, model.layers)
    assert zoo.train(loaded, "").loss == zoo.train(model, "").loss


@dataclasses.dataclass(frozen=True)
class Harmonic(nn.schedules.Schedule):
    def __call__(self, step):
        return self.lr / (1 + np.asarray(step))


def test_a_users_schedule_and_the_rows_fitted_are_remembered(path):
    model = nn.mlp([5, 7, 3], norm="batch", seed=0)
    zoo.train(model, "", optimizer=nn.Adam(Harmonic(1)))
    model.save(path)
    loaded = nn.load(path)
    for each, lr in [(model, 1), (loaded, 1.0)]:
        each.fit(zoo.X[:8], zoo.Y[:8], loss="mse", epochs=1, optimizer=nn.Adam(Harmonic(lr)))
    assert_same_state(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("recalibrate", [True, False])
def test_a_checkpoint_predicts_and_resumes_as_the_run_did(recalibrate, device, tmp_path):
    name, seen = "batch norm", []
    model = nn.Sequential(*zoo.STACKS[name], seed=0, device=device)
    callbacks = [
        nn.Checkpoint(tmp_path / "{epoch:02d}-{step}", every=2),
        lambda model, _: seen.append((model.predict(zoo.X), copy.deepcopy(model))),
    ]
    zoo.train(model, name, 4, callbacks=callbacks, recalibrate=recalibrate)
    assert sorted(os.listdir(tmp_path)) == ["02-10", "04-20"]
    for resumed in (nn.load(tmp_path / "02-10", device), seen[1][1]):
        np.testing.assert_array_equal(resumed.predict(zoo.X), seen[1][0])
        zoo.train(resumed, name, 2, callbacks=lambda *_: None, recalibrate=recalibrate)
        assert_same_state(resumed.state_dict(), model.state_dict())


def test_a_checkpoint_of_the_best_epoch(path):
    model, checkpoint = nn.mlp([5, 3], seed=0), nn.Checkpoint(path, best_only=True)
    with pytest.raises(ValueError, match="best_only needs validation_data"):
        zoo.train(model, "", callbacks=checkpoint)
    options = {"callbacks": checkpoint, "validation_data": (zoo.X, -zoo.Y)}
    losses = zoo.train(model, "", 3, **options).val_loss + zoo.train(model, "", **options).val_loss
    assert nn.load(path).evaluate(zoo.X, -zoo.Y, loss="mse") == min(losses) < min(losses[3:])


def test_a_bad_checkpoint_path_fails_before_training(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        nn.Checkpoint(tmp_path / "absent" / "model")
    with pytest.raises(IsADirectoryError):
        nn.Checkpoint(tmp_path)
    with pytest.raises(ValueError, match="epoch"):
        nn.Checkpoint(tmp_path / "{loss}")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    nn.mlp([2, 1]).save(path)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        nn.mlp([3, 1]).save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    link, plain = path.with_name("latest"), path.with_name("plain")
    plain.touch()
    nn.mlp([2, 1]).save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    nn.mlp([3, 1]).save(link)
    assert nn.load(path).layers == (nn.Linear(3, 1),)
    assert path.stat().st_mode & 0o777 == 0o600


def test_other_programs_see_the_state_dict(path):
    model, _ = zoo.trained("batch norm")
    model.save(path)
    found = safetensors.numpy.load_file(path)
    assert_same_state({key: found[key] for key in model.state_dict()}, model.state_dict())


def test_a_file_names_a_custom_activation(path):
    model = nn.mlp([5, 4, 4, 3], activation=cubic())
    model.save(path)
    with pytest.raises(ValueError, match=r"custom activation named 'cubic'.*custom=\["):
        nn.load(path)
    with pytest.raises(ValueError, match="'cubic' is not the one that was saved"):
        nn.load(path, custom=[cubic(0.02)])
    with pytest.raises(TypeError, match="custom must be a list of fastnn"):
        nn.load(path, custom=[abs])
    np.testing.assert_array_equal(
        nn.load(path, custom=cubic()).predict(zoo.X), model.predict(zoo.X)
    )
    both = nn.Sequential(cubic(), nn.Linear(5, 3), cubic(0.02))
    both.save(path)
    assert nn.load(path, custom=[cubic(0.02), cubic()]).layers == both.layers


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["fastnn"]), safetensors.numpy.load_file(path)


def nested(depth):
    layer = {"type": "Tanh"}
    for _ in range(depth):
        layer = {"type": "Residual", "layers": [layer]}
    return layer


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d, t: d.update(version=3, new=1), "format version 3.*newer"),
        (lambda d, t: d.update(precision="int8"), "precision must be one of"),
        (lambda d, t: d.pop("training"), "must have the keys"),
        (lambda d, t: d.update(layers=[]), "empty"),
        (lambda d, t: d.update(layers=[3]), "layer 0 must be an object"),
        (lambda d, t: d["layers"][0].update(in_features=10**15), r"needs 0.weight .*10{15}\)"),
        (lambda d, t: d["layers"][0].update(in_features=5.5), "layer 0, a Linear: in_features"),
        (lambda d, t: d["layers"][0].update(bias="no"), "bias must be true or false"),
        (lambda d, t: d["layers"][0].update(colour=1), "must have the keys"),
        (lambda d, t: d["layers"][2].update(type="Conv"), "unknown type 'Conv'"),
        (lambda d, t: d["layers"].extend([{"type": "Tanh"}] * MAX_LAYERS), "at most 4096 layers"),
        (lambda d, t: d["layers"].append(nested(33)), "at most 32 deep"),
        (lambda d, t: d["training"].update(moments=10**9), "moments must be at most 2"),
        (lambda d, t: d["training"].update(noise_key=2**64), "noise_key must be at most"),
        (lambda d, t: t.pop("3.bias"), "3.bias, which is missing"),
        (lambda d, t: t.update(extra=t["3.bias"]), "no place for the tensors .'extra'"),
        (lambda d, t: t.update({"0.weight": t["0.weight"].T.copy()}), r"shape \(5, 7\)"),
        (lambda d, t: t.update({"3.bias": np.float16(t["3.bias"])}), "as F32 .* is F16"),
        (lambda d, t: t["3.bias"].fill(np.inf), "3.bias must be finite"),
        (lambda d, t: t["1.running_var"].fill(-1), "not negative"),
        (lambda d, t: t["training.moment1.3.bias"].fill(np.nan), "holds NaN"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(damage, message, path):
    model = nn.mlp([5, 7, 3], norm="batch")
    zoo.train(model, "", 1)
    model.save(path)
    description, tensors = contents(path)
    damage(description, tensors)
    safetensors.numpy.save_file(tensors, path, {"fastnn": json.dumps(description)})
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        nn.load(path)


def test_damaged_and_foreign_files_are_refused(path):
    nn.mlp([5, 7, 3]).save(path)
    whole, tensors = path.read_bytes(), {"0.weight": np.ones((1, 1))}
    for content, message in [
        *((whole[:length], "damaged") for length in (0, 5, 100, len(whole) - 1)),
        (b"PK\x03\x04" + whole, "not a safetensors file"),
        (safetensors.numpy.save(tensors), "no fastnn model"),
        (safetensors.numpy.save(tensors, {"fastnn": "[" * 100_000}), "not valid JSON"),
        (safetensors.numpy.save(tensors, {"fastnn": " " * 5_000_000}), "characters"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            nn.load(path)
    with pytest.raises(FileNotFoundError):
        nn.load(path.with_name("absent"))


def test_what_could_not_be_loaded_is_not_saved(path):
    class Own(nn.Linear):
        pass

    with pytest.raises(ValueError, match="at most 4096 layers"):
        nn.Sequential(nn.Linear(1, 1), *[nn.Tanh()] * MAX_LAYERS).save(path)
    with pytest.raises(TypeError, match="cannot describe"):
        nn.Sequential(Own(1, 1)).save(path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["every-layer", "standardize"])
def test_version_1_files_open_and_resume(name):
    """The files and their results come from the first release. Never make them again."""
    model = nn.load(DATA / f"version-1-{name}.safetensors", custom=[cubic()])
    kept = safetensors.numpy.load_file(DATA / f"version-1-{name}-results.safetensors")
    assert_close(model.predict(kept["x"]), kept["before"], 1e-5)
    optimizer = nn.Adam(nn.schedules.Cosine(0.01, 40, 3), eps=1e-3)
    options = {"epochs": 1, "batch_size": 16, "optimizer": optimizer, "recalibrate": False}
    model.fit(kept["x"], kept["y"], loss="mse", **options)
    assert_close(model.predict(kept["x"]), kept["after"], 1e-4)


@pytest.mark.parametrize("name", ["embedding", "hash-grid"])
def test_version_2_files_open_and_resume(name):
    """As for version 1, these are never to be made again."""
    model = nn.load(DATA / f"version-2-{name}.safetensors")
    kept = safetensors.numpy.load_file(DATA / f"version-2-{name}-results.safetensors")
    assert_close(model.predict(kept["x"]), kept["before"], 1e-12)
    optimizer = nn.BFGS() if name == "embedding" else nn.LBFGS(2)
    model.fit(kept["x"], kept["y"], loss="mse", epochs=2, optimizer=optimizer)
    assert_close(model.predict(kept["x"]), kept["after"], 1e-9)


def test_the_kept_files_have_every_layer():
    models = (path for path in DATA.glob("*.safetensors") if "results" not in path.name)
    text = "".join(str(contents(path)[0]) for path in models)
    assert [name for name in _KINDS if f"'type': '{name}'" not in text] == []
