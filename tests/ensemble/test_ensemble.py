"""An ensemble's members equal the same models trained alone."""

import copy
import json
import pickle
import signal
import threading

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fastnn as nn
from fastnn.cpu.runtime import team
from fastnn.nn.data import datasets, streams
from fastnn.nn.ensemble import crew
from tests.helpers import assert_same_state

RNG = np.random.default_rng(0)
X = RNG.standard_normal((200, 4))
Y = np.sin(X.sum(1))
FOLDS = np.arange(200) % 3 == np.arange(3)[:, None]


def models(count=3, **options):
    return [nn.mlp([4, 8 + 8 * (i % 2), 1], seed=i, **options) for i in range(count)]


def assert_as_alone(make, common, each, x=X, y=Y):
    ensemble = nn.Ensemble(make())
    histories = ensemble.fit(x, y, **common, **each)
    for i, alone in enumerate(make()):
        own = {name: values[i] for name, values in each.items()}
        assert alone.fit(x, y, **common, **own) == histories[i]
        assert_same_state(ensemble[i].state_dict(), alone.state_dict())
        np.testing.assert_array_equal(ensemble.predict(x)[i], alone.predict(x))
    return histories


@pytest.mark.parametrize("cores", [1, 2, 7])
def test_members_have_their_own_optimizers_folds_and_stops(cores, monkeypatch):
    monkeypatch.setattr(team, "_threads", cores)
    monkeypatch.setattr(crew, "_TURN_SECONDS", 0)
    each = {
        "optimizer": [nn.Adam(0.3), nn.SGD(0.05, 0.9), nn.AdamW(nn.schedules.Cosine(0.01, 999))],
        "sample_weight": ~FOLDS * RNG.random(200),
        "validation_data": [(X, Y, FOLDS[0]), (X[:50], Y[:50]), None],
        "patience": [1, 3, None],
        "batch_size": [16, 32, 50],
    }
    common = {"loss": "mse", "epochs": 30}
    histories = assert_as_alone(lambda: models(norm="batch", dropout=0.1), common, each)
    assert len(histories[0].loss) < 30 == len(histories[2].loss)


def test_spare_cores_help_the_members(many_parts, monkeypatch):
    monkeypatch.setattr(team, "_threads", 4)
    ensemble, seen, before = nn.Ensemble(models(2)), [], set(threading.enumerate())
    ensemble.fit(X, Y, loss="mse", epochs=1, callbacks=lambda *_: seen.append(nn.get_num_threads()))
    assert seen == [2, 2] and nn.get_num_threads() == 4
    assert "fastnn-1" not in {thread.name for thread in set(threading.enumerate()) - before}
    monkeypatch.setattr(team, "_threads", 2)
    for member, alone in zip(ensemble, models(2)):
        alone.fit(X, Y, loss="mse", epochs=1)
        assert_same_state(member.state_dict(), alone.state_dict())


def test_class_weights_bootstraps_and_streams(tmp_path, monkeypatch):
    labels, counts = (Y > 0).astype(int) + (Y > 0.9), RNG.poisson(size=200)
    common = {"loss": nn.CrossEntropy(class_weight=[1, 2, 0]), "epochs": 2}
    each = {"sample_weight": [counts, None, counts.tolist()]}

    def make():
        return [nn.mlp([4, 8, 3], seed=i) for i in range(3)]

    assert_as_alone(make, common, each, y=labels)
    monkeypatch.setattr(streams, "WINDOW_BYTES", 2000)
    np.save(tmp_path / "x.npy", X)
    assert_as_alone(make, common, each, np.load(tmp_path / "x.npy", "r"), labels)


def test_quasi_newton_members_and_terms():
    common = {"loss": "mse", "epochs": 4, "terms": [nn.Term(X[:9], -Y[:9], loss="mse")]}
    assert_as_alone(lambda: models(2), common, {"optimizer": [nn.LBFGS(), nn.Adam()]})


def test_steps_and_rates():
    each = {"steps": [3, 7], "rates": [{"0": 0}, None], "optimizer": [nn.Adam(), nn.SGD()]}
    assert_as_alone(lambda: models(2), {"loss": "mse"}, each)


def test_each_table_has_the_codes_checked():
    tables = [nn.Embedding(1, {0: count}, 2) for count in (9, 3)]
    ensemble = nn.Ensemble(nn.Sequential(table, nn.Linear(2, 1)) for table in tables)
    with pytest.raises(ValueError, match="codes from 0 to 2"):
        ensemble.fit(np.arange(9), Y[:9], loss="mse", epochs=1)


def test_the_data_is_checked_once(monkeypatch):
    checks, check = [], datasets.check_inputs
    monkeypatch.setattr(datasets, "check_inputs", lambda *a: checks.append(check(*a)))
    x = X.tolist()
    held = [(x, Y, fold) for fold in FOLDS]
    nn.Ensemble(models()).fit(
        x, Y, loss="mse", epochs=1, sample_weight=~FOLDS, validation_data=held
    )
    assert len(checks) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": [nn.Adam()] * 2}, "or a list of 3, got a list of 2"),
        ({"sample_weight": [None, None, np.zeros(200)]}, "weight of 0"),
        ({"sample_weight": np.ones((3, 199))}, "each of 200 rows"),
        ({"validation_data": [(X, Y), (X, Y), None], "patience": 2}, "patience needs"),
        ({"validation_data": [(X, Y), (X, Y), (X, Y * np.nan)]}, "validation y must hold finite"),
        ({"callbacks": nn.Checkpoint("never")}, "cannot share a Checkpoint"),
    ],
)
def test_a_bad_argument_changes_no_member(options, message):
    ensemble = nn.Ensemble(models())
    with pytest.raises(ValueError, match=message):
        ensemble.fit(X, Y, loss="mse", epochs=1, **options)
    assert [member.steps for member in ensemble] == [0, 0, 0]


def test_members_must_match():
    model = models(1)[0]
    for given, message in [([], "at least 1"), ([model] * 2, "twice")]:
        with pytest.raises(ValueError, match=message):
            nn.Ensemble(given)
    with pytest.raises(ValueError, match=r"member 1 has \(4, 2\)"):
        nn.Ensemble([model, nn.mlp([4, 2])])
    with pytest.raises(TypeError, match="list of Sequential"):
        nn.Ensemble(model)


def test_a_divergence_loses_no_other_member(tmp_path):
    ensemble, alone = nn.Ensemble(models()), models()[2]
    with pytest.warns(RuntimeWarning, match="member 1, training diverged"):
        ensemble.fit(X, Y, loss="mse", epochs=9, optimizer=[nn.Adam(), nn.SGD(1e9), nn.Adam()])
    alone.fit(X, Y, loss="mse", epochs=9)
    assert_same_state(ensemble[2].state_dict(), alone.state_dict())
    assert list(ensemble.diverged) == [1] and list(ensemble[1:].diverged) == [0]
    assert np.isfinite(ensemble.predict(X)).all()
    ensemble.save(tmp_path / "file")
    assert nn.load(tmp_path / "file").diverged == ensemble.diverged
    with pytest.raises(nn.DivergenceError, match="every member"):
        ensemble.fit(X, Y, loss="mse", epochs=9, optimizer=nn.SGD(1e9))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_stops_all_at_their_best(error, monkeypatch):
    monkeypatch.setattr(team, "_threads", 2)
    ensemble, begun, raised = nn.Ensemble(models()), set(), []

    def interrupt(model, history):
        begun.add(model)
        if len(begun) == 3 and not raised:  # so they advance together
            raised.append(error)
            signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    held = X, -Y
    options = {"validation_data": held, "patience": 10**6, "callbacks": interrupt}
    with pytest.raises(error) as caught:
        ensemble.fit(X, Y, loss="mse", epochs=10**6, **options)
    best = [min(history.val_loss) for history in caught.value.history]
    assert ensemble.evaluate(*held, loss="mse") == best


@pytest.mark.parametrize("cores", [1, 2])
def test_a_callback_may_save_all_members(cores, monkeypatch, tmp_path):
    monkeypatch.setattr(team, "_threads", cores)
    monkeypatch.setattr(crew, "_TURN_SECONDS", 0)
    ensemble = nn.Ensemble(models())
    ensemble.fit(X, Y, loss="mse", epochs=3, callbacks=lambda *_: ensemble.save(tmp_path / "file"))
    np.testing.assert_array_equal(nn.load(tmp_path / "file").predict(X), ensemble.predict(X))


def test_there_is_one_progress_bar(capsys):
    nn.Ensemble(models()).fit(X, Y, loss="mse", epochs=[1, 2, 3], progress=True)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "12/12" in shown and "epoch=3" in shown


def test_files_pickles_and_copies_resume(tmp_path):
    fixed = nn.Sequential(nn.Standardize.from_data(X), nn.Linear(4, 1), precision="float64")
    ensemble = nn.Ensemble([*models(11, norm="batch"), fixed])
    ensemble.fit(X, Y, loss="mse", epochs=1)
    ensemble.save(tmp_path / "file")
    twins = nn.load(tmp_path / "file"), pickle.loads(pickle.dumps(ensemble)), copy.copy(ensemble)
    expected = ensemble.fit(X, Y, loss="mse", epochs=1)
    for twin in twins:
        assert twin.to("cpu").fit(X, Y, loss="mse", epochs=1) == expected
    assert ensemble.predict(X[:0]).shape == (12, 0, 1) and ensemble.predict(X).dtype == np.float64
    assert ensemble[[0, -1]].members == (ensemble[0], fixed)
    assert repr(ensemble[-1:]) == "Ensemble of 1 on cpu: 4 inputs, 1 outputs, 5 parameters"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, t: t.pop("members.1.0.bias"), "needs a tensor 0.bias"),
        (lambda d, t: t.update({"members.0.extra": np.ones(1)}), "no place for"),
        (lambda d, t: d["members"].pop(), "no place for"),
        (lambda d, t: t.update({"members.1.0.bias": t["members.1.0.bias"] + 1}), "checksum"),
        (lambda d, t: (d.pop("crc32"), d.update(diverged=[1])), "must be a list"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    nn.Ensemble(models(2)).save(path := tmp_path / "file")
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["fastnn"])
    change(description, tensors := safetensors.numpy.load_file(path))
    safetensors.numpy.save_file(tensors, tmp_path / "other", {"fastnn": json.dumps(description)})
    with pytest.raises(ValueError, match=message):
        nn.load(tmp_path / "other")


def test_every_member_gets_terms_that_come_as_an_iterator():
    ensemble, terms = nn.Ensemble(models()), [nn.Term(X, -Y, loss="mse")]
    expected = [model.evaluate(X, Y, loss="mse", terms=terms) for model in ensemble]
    assert ensemble.evaluate(X, Y, loss="mse", terms=iter(terms)) == expected


def test_a_tuple_of_validation_sets_is_told_to_be_a_list():
    with pytest.raises(TypeError, match="goes in a list"):
        nn.Ensemble(models()).fit(X, Y, loss="mse", epochs=1, validation_data=((X, Y),) * 3)
