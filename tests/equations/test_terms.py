"""Several losses in one step, and numbers that are learned beside the network."""

import copy
import pickle

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn.data import streams
from tests.equations import cases
from tests.equations.cases import STACKS, rows, shaken
from tests.helpers import assert_close, assert_same_state
from tests.nn.test_peers import ranks  # noqa: F401
from tests.torch_reference import Reference, torch

VALUE = nn.LeastSquares(lambda x, u, y: [u[0] - y[0], u[1] - y[1]])
BURGERS, FORCES = nn.LeastSquares(cases.burgers), nn.LeastSquares(cases.forces)


def test_each_term_is_cut_into_as_many_batches(device):
    model, (x, y), many, few = shaken(STACKS["constants"], device), rows(10), rows(23), rows(2)
    weight, reference, expected = np.arange(23.0) + 1, Reference(model), []
    for _ in range(2):
        sums = np.zeros(3)
        for i, batch in enumerate([slice(0, 4), slice(4, 8), slice(8, 10)]):
            cut = slice(23 * i // 3, 23 * (i + 1) // 3)
            share = weight[cut].mean() / weight.mean()
            losses = [
                reference.loss(VALUE, x[batch], y[batch]),
                reference.loss(BURGERS, many[0][cut], many[1][cut], weight[cut]) * share,
                reference.loss(FORCES, *few),
            ]
            sums += np.multiply(
                [each.item() for each in losses], [len(x[batch]) / 10, len(weight[cut]) / 23, 1 / 3]
            )
            for key, gradient in reference.gradients(
                losses[0] + 0.3 * losses[1] + 2 * losses[2]
            ).items():
                reference.parameters[key].data -= 0.05 * torch.tensor(gradient)
        expected.append(sums)
    terms = [
        nn.Term(*many, loss=BURGERS, weight=0.3, sample_weight=weight),
        nn.Term(*few, loss=FORCES, weight=2),
    ]
    options = {"batch_size": 4, "shuffle": False, "optimizer": nn.SGD(0.05)}
    history = model.fit(x, y[:, :2], loss="mse", terms=terms, epochs=2, **options)
    assert_close(np.array(history.loss), np.array(expected) @ [1, 0.3, 2], 1e-11)
    assert_close(np.array(history.terms), np.array(expected).T[1:], 1e-11)
    for key, value in reference.parameters.items():
        assert_close(model.state_dict()[key], value.detach(), 1e-11)
    parts = [model.evaluate(x, y, loss=VALUE)]
    parts += [model.evaluate(t.X, t.y, loss=t.loss, sample_weight=t.sample_weight) for t in terms]
    assert model.evaluate(x, y, loss=VALUE, terms=terms) == pytest.approx(
        np.dot(parts, [1, 0.3, 2])
    )


def test_shuffled_terms_see_each_row_once_and_resume_to_the_same_bits(device):
    layers = nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)
    model, (x, y), terms = shaken(layers, device), rows(50), [nn.Term(*rows(77), loss=BURGERS)]
    twin, options = copy.deepcopy(model), {"loss": VALUE, "terms": terms, "batch_size": 16}
    whole = model.fit(x, y, epochs=3, **options)
    pieces = [twin.fit(x, y, epochs=1, **options).terms[0][0] for _ in range(3)]
    assert whole.terms == [pieces]
    assert_same_state(model.state_dict(), twin.state_dict())
    still = shaken(STACKS["deep"], device)
    history = still.fit(x, y, epochs=1, optimizer=nn.SGD(0.0), **options)
    assert history.terms[0][0] == pytest.approx(still.evaluate(*rows(77), loss=BURGERS), rel=1e-12)


def test_another_weight_needs_no_other_program(device):
    model, (x, y) = shaken(STACKS["deep"], device), rows(9)
    for weight in 0.0, 1.0, 5.0:
        terms = [nn.Term(x, y, loss=FORCES, weight=weight)]
        expected = cases.gradients_of_step(model, x, y, loss=VALUE, terms=terms)[1]
        before = model.state_dict()
        model.fit(x, y, loss=VALUE, terms=terms, epochs=1, optimizer=nn.SGD(1.0))
        cases.assert_gradients(
            {k: before[k] - v for k, v in model.state_dict().items()}, expected, 1e-12
        )


@pytest.mark.parametrize("optimizer", [nn.Adam(0.01), nn.BFGS(), nn.LBFGS(3)])
def test_streamed_rows_train_as_those_in_memory(device, optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 2000)
    arrays = [*rows(90), *rows(200)]
    for i, array in enumerate(arrays):
        np.save(tmp_path / f"{i}.npy", array)
    on_disk, states = [np.load(tmp_path / f"{i}.npy", mmap_mode="r") for i in range(4)], []
    for x, y, *others in arrays, on_disk:
        model, terms = shaken(STACKS["deep"], device), [nn.Term(*others, loss=BURGERS)]
        model.fit(
            x,
            y,
            loss=VALUE,
            terms=terms,
            optimizer=optimizer,
            epochs=4,
            batch_size=8,
            shuffle=False,
        )
        states.append(
            [*model.state_dict().values(), model.apply(BURGERS, *others), model.hessian(x)]
        )
    for found, expected in zip(*states):
        assert_close(found, expected, 1e-9)


@pytest.mark.parametrize("optimizer", [nn.Adam(0.01, clip_norm=1.0), nn.BFGS(), nn.LBFGS()])
@pytest.mark.parametrize("with_terms", [False, True])
def test_ranks_end_as_one_process_does(ranks, device, optimizer, with_terms):  # noqa: F811
    (x, y), (a, b) = rows(40), rows(2)  # the last rank has no rows of the term

    def train(rank=0, size=1, comm=None):
        model = nn.Sequential(*STACKS["deep"], seed=rank, device=device, precision="float64")
        terms = [nn.Term(a[rank::size], b[rank::size], loss=FORCES)] * with_terms
        options = {"optimizer": optimizer, "batch_size": 20, "shuffle": False, "comm": comm}
        for _ in range(2):
            history = model.fit(
                x[rank::size], y[rank::size], loss=BURGERS, terms=terms, epochs=3, **options
            )
        return model.state_dict(), history

    results, (alone, history) = ranks(3, lambda comm: train(comm.rank, 3, comm)), train()
    for state, theirs in results:
        assert_same_state(state, results[0][0])
        assert_close(np.array([theirs.loss, *theirs.terms]), [history.loss, *history.terms], 1e-8)
        cases.assert_gradients(state, alone, 1e-8)


def test_a_divergence_is_undone_with_its_terms():
    model, (x, y) = shaken(STACKS["deep"]), rows(9)
    before, terms = (
        model.state_dict(),
        [nn.Term(x, loss=nn.RowLoss(lambda x, u, y: (u[0] - 99) ** 0.5))],
    )
    for optimizer in nn.Adam(), nn.BFGS():
        with pytest.raises(nn.DivergenceError, match="not finite at step 1") as caught:
            model.fit(x, y, loss=VALUE, terms=terms, epochs=3, optimizer=optimizer)
        assert caught.value.history.terms == [[]] and model.steps == 0
        assert_same_state(model.state_dict(), before)


def test_a_term_on_a_constant_alone_beside_a_frozen_layer(device):
    model, (x, y) = shaken(STACKS["constants"], device), rows(9)
    prior = nn.Term(x[:1], loss=nn.LeastSquares(lambda x, u, y: u[-1] - 2))
    model.fit(x, y, loss=VALUE, terms=[prior], epochs=1, optimizer=nn.SGD(0.5), rates={"0": 0})
    assert model.predict(x)[0, -1] == pytest.approx(2)


def test_bad_terms():
    model, (x, y) = shaken(STACKS["deep"]), rows(9)
    with pytest.raises(ValueError, match="weight must be"):
        nn.Term(x, loss=VALUE, weight=-1)
    with pytest.raises(TypeError, match=r"list of fastnn\.Term, got one with a tuple"):
        model.fit(x, y, loss=VALUE, terms=[(x, y)], epochs=1)
    with pytest.raises(ValueError, match=r"terms\[1\].X must have shape \(rows, 3\)"):
        model.evaluate(
            x, y, loss=VALUE, terms=[nn.Term(x, y, loss=VALUE), nn.Term(y, y, loss=VALUE)]
        )
    assert model.steps == 0


@pytest.mark.parametrize("stack", ["constants", "scaled constants"])
@pytest.mark.parametrize("first", [(), (nn.Linear(9, 3),)])
def test_constants_in_every_pass(device, stack, first):
    model = shaken([*first, *STACKS[stack]], device)
    reference, x = Reference(model), rows(7, 9 if first else 3)[0]
    given = torch.tensor(x, requires_grad=True)
    out = reference(given)
    assert_close(model.predict(x), out.detach(), 1e-14)
    assert_close(model.forward(x), out.detach(), 1e-14)
    slopes = reference.values(lambda x, u, y: [v.diff(s) for v in u for s in x], x).detach()
    assert_close(model.jacobian(x), slopes.reshape(7, -1, x.shape[1]), 1e-13)
    dy = np.random.default_rng(0).standard_normal(out.shape)
    total = (out * torch.tensor(dy)).sum()
    assert_close(model.backward(dy), torch.autograd.grad(total, given, retain_graph=True)[0], 1e-13)
    cases.assert_gradients(model.gradients(), reference.gradients(total), 1e-13)
    row, jac = np.empty(out.shape[1]), np.empty((out.shape[1], x.shape[1]))
    model.as_njit(jacobian=True)(x[0], row, jac)
    assert_close(np.c_[row, jac], np.c_[out.detach()[0], model.jacobian(x)[0]], 1e-13)
    # A built-in loss does not see them, whatever gradients an earlier call has left.
    model.fit(x, dy[:, :2], loss="mse", epochs=2, optimizer=nn.SGD(0.1))
    assert_close(model.predict(x)[:, 2:], out.detach()[:, 2:], 0)


@pytest.mark.parametrize("stack", ["constants", "scaled constants"])
def test_constants_are_stored_and_exported(stack, dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from fastnn import interop

    model, x = shaken(STACKS[stack], precision=dtype), rows(7)[0].astype(dtype)
    model.save(tmp_path / "model")
    for twin in nn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert twin.layers == model.layers
        assert_close(twin.predict(x), model.predict(x), 0)
    interop.to_onnx(model, tmp_path / "onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "onnx").run(None, {"input": x})
    assert_close(found, model.predict(x), 1e-6)
    module = interop.to_torch(model)
    assert_close(module(torch.tensor(x)).detach().numpy(), model.predict(x), 1e-6)
    assert_close(interop.from_torch(module).predict(x), model.predict(x), 1e-6)
    assert "Constants" in repr(model)


def test_bad_constants():
    with pytest.raises(ValueError, match="very last"):
        nn.Sequential(nn.Linear(2, 2), nn.Constants(1.0), nn.Unstandardize([0, 0], [1, 1]))
    with pytest.raises(ValueError, match="very last"):
        nn.Sequential(nn.Residual(nn.Linear(2, 2), nn.Constants(1.0)))
    with pytest.raises(ValueError, match="range of float32"):
        nn.Sequential(nn.Linear(2, 2), nn.Constants(1e300))
    for values in [], [[1.0]], "1", [np.nan]:
        with pytest.raises((TypeError, ValueError), match="values must be"):
            nn.Constants(values)
