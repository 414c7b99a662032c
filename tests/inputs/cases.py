"""Models that learn how to read their inputs, and their twins in float64 PyTorch."""

import copy
import itertools

import numpy as np

import fastnn as nn
from tests.equations.cases import assert_gradients, gradients_of_step, shaken
from tests.helpers import assert_close
from tests.torch_reference import Reference, _applied, torch

# Few rows visit the entries of the larger groups, and sweep through the smaller ones.
FIRST = {
    "embedding": nn.Embedding(5, {3: 300, 0: 2}, width=3),
    "grid": nn.HashGrid(2, levels=3, table_size=512, resolution=(2, 50)),
    "four axes": nn.HashGrid(4, levels=2, features=5, table_size=1024, resolution=(2, 9)),
    "scale": nn.Scale(3),
}


def model_of(first, device="cpu", precision="float64", outputs=2):
    first = FIRST.get(first, first)
    width = getattr(first, "out_features", None) or first.features
    layers = first, nn.Linear(width, 6), nn.Tanh(), nn.Linear(6, outputs)
    return shaken(layers, device, precision)


def rows_for(model, count, seed=0):
    """Inputs, of which two are the same, and targets."""
    rng, first = np.random.default_rng([count, seed]), model.layers[0]
    x = rng.uniform(size=(count, getattr(first, "in_features", None) or first.features))
    for column, codes in getattr(first, "columns", ()):
        x[:, column] = rng.integers(codes, size=count)
    x[-1] = x[0]
    return x, rng.standard_normal((count, 2))


def _embedded(layer, table, x):
    counts = dict(layer.columns)
    tables = dict(zip(counts, table.split(list(counts.values()))))
    pieces = [tables[j][c.long()] if j in tables else c[:, None] for j, c in enumerate(x.T)]
    return torch.cat(pieces, 1)


def _encoded(layer, table, x):
    (low, high), axes, start, levels = layer.resolution, layer.in_features, 0, []
    for cells in np.floor(np.geomspace(low, high, layer.levels) + 1e-9).astype(int).tolist():
        position, total = x.clamp(0, 1) * cells, 0
        cell = position.detach().floor().clamp(max=cells - 1)
        for sides in itertools.product([0, 1], repeat=axes):
            corner = (cell + torch.tensor(sides)).numpy().astype(np.uint32)
            if (cells + 1) ** axes <= layer.table_size:
                entry = np.ravel_multi_index(corner.T, (cells + 1,) * axes, order="F")
            else:
                primes = np.uint32([1, 2654435761, 805459861, 3674653429])[:axes]
                entry = np.bitwise_xor.reduce(corner * primes, 1) % layer.table_size
            shares = torch.where(torch.tensor(sides) == 1, position - cell, 1 - position + cell)
            total = total + shares.prod(1, keepdim=True) * table[start + entry.astype(int)]
        start += min((cells + 1) ** axes, layer.table_size)
        levels.append(total)
    assert start == len(table)
    return torch.cat(levels, 1)


class Twin(Reference):
    def __call__(self, x):
        for i, layer in enumerate(self.layers):
            own = {k.split(".")[1]: v for k, v in self.state.items() if k.startswith(f"{i}.")}
            if isinstance(layer, nn.Embedding | nn.HashGrid):
                lookup = _embedded if isinstance(layer, nn.Embedding) else _encoded
                x = lookup(layer, own["weight"], x)
            else:
                x = x * own["weight"] if isinstance(layer, nn.Scale) else _applied(layer, own, x)
        return x

    def predict(self, x):
        return self(torch.tensor(x)).detach().numpy()

    def jacobian(self, x):
        found = self.values(lambda x, u, y: [v.diff(s) for v in u for s in x], x)
        return found.detach().numpy().reshape(len(x), -1, x.shape[1])

    def mse(self, x, y):
        return (self(torch.tensor(x)) - torch.tensor(y)).square().mean()


def flux(x, u, y):
    """It takes one pass forward."""
    return u[0].diff(x[1]) * u[1] + u[1].diff(x[1]) - y[0]


def eikonal(x, u, y):
    """It takes one pass back."""
    return sum(u[0].diff(s) ** 2 for s in x) / 100 - u[1]


def check_step(model, x, y, function=None, tolerance=1e-9):
    twin, loss = Twin(model), nn.LeastSquares(function) if function else "mse"
    expected = twin.loss(loss, x, y) if function else twin.mse(x, y)
    value, gradients = gradients_of_step(model, x, y, loss=loss)
    assert abs(value - expected.item()) < tolerance * expected.item()
    assert_gradients(gradients, twin.gradients(expected), tolerance)


def by_hand(model, x, y, optimizer):
    model.backward(2 * (model.forward(x) - y) / y.size)
    model.step(optimizer)


def at_once(model, x, y, optimizer):
    model.train_step(x, y, loss="mse", optimizer=optimizer)


def as_terms(model, x, y, optimizer):
    """The same mean, from two terms with some of the rows each, beside a loss that is flat."""
    runs = np.split(np.arange(len(x)), [1])
    terms = [nn.Term(x[own], y[own], loss="mse", weight=len(own) / len(x)) for own in runs]
    model.fit(x[:1], loss=_FLAT, terms=terms, optimizer=optimizer, epochs=1)


_FLAT = nn.RowLoss(lambda x, u, y: abs(u[0] - 100) + u[0])


def check_adam(model, take_step, clip_norm, rows=7, steps=3):
    """Against AdamW in NumPy, which skips a table's unused values and adds the L1 slopes."""
    optimizer = nn.AdamW(0.05, weight_decay=0.2, clip_norm=clip_norm)
    shadow, state = copy.deepcopy(model).to("cpu"), model.state_dict()
    moments = {key: np.zeros((2, *value.shape)) for key, value in state.items()}
    for step in range(1, steps + 1):
        x, y = rows_for(model, rows, step)
        take_step(model, x, y, optimizer)
        shadow.load_state_dict(state)
        twin = Twin(shadow)
        gradients = twin.gradients(twin.mse(x, y))
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        assert not clip_norm or norm > clip_norm
        for key, value in state.items():
            layer, (mean, square) = model.layers[int(key[0])], moments[key]
            gradient = gradients[key] * (clip_norm / (norm + 1e-6) if clip_norm else 1)
            gradient += getattr(layer, "l1", 0) * np.sign(value)
            used = (gradient != 0) | (not isinstance(layer, nn.Embedding | nn.HashGrid))
            value *= 1 - 0.05 * 0.2 * (isinstance(layer, nn.Linear) and value.ndim == 2)
            mean += used * 0.1 * (gradient - mean)
            square += used * 0.001 * (gradient**2 - square)
            spread = np.sqrt(square / (1 - 0.999**step)) + 1e-8
            value -= used * 0.05 * mean / (1 - 0.9**step) / spread
    for key, value in model.state_dict().items():
        assert_close(value, state[key], 1e-8)


def penalized(device="cpu", first=FIRST["embedding"]):
    """A table and two penalties."""
    width = first.out_features
    layers = nn.Scale(width, 0.1), nn.Linear(width, 6), nn.Tanh(), nn.Scale(6, 0.02)
    model = shaken([first, *layers, nn.Linear(6, 2)])
    state = model.state_dict()
    state["1.weight"][:2] = -0.5, 0
    model.load_state_dict(state)
    return model.to(device)


def with_bad_rows(model):
    """Inputs of which all but the first two are no codes, or outside the grid."""
    x, _ = rows_for(model, 10)
    if isinstance(model.layers[0], nn.Embedding):
        x[:, 3] = 0, 299, 300, -1, 0.5, np.nan, np.inf, -np.inf, 1e30, 2**32
    else:
        x[:, 1] = 0, 1, 1.01, -0.01, 2**32, np.nan, np.inf, -np.inf, 1e30, -1e30
    return x


def check_bad_rows(model, predict):
    x = with_bad_rows(model)
    lost = np.arange(10) > 1 if isinstance(model.layers[0], nn.Embedding) else np.isnan(x[:, 1])
    found = predict(x)
    assert np.isnan(found[lost]).all()
    assert_close(found[~lost], Twin(model).predict(x[~lost]), 1e-12)


def check_rates(model):
    """SGD moves each layer by its rate, and Muon treats a table and a `Scale` as AdamW does."""
    (x, y), before = rows_for(model, 4), model.state_dict()

    def moves(optimizer, **rates):
        twin = copy.deepcopy(model)
        twin.train_step(x, y, loss="mse", optimizer=optimizer, **rates)
        return [twin.state_dict()[key] - before[key] for key in ("0.weight", "1.weight")]

    table, scale = moves(nn.SGD(0.1))
    for rates in {"0": 3, "1": 0}, {"0": 0, "1": 0.5}:
        found = moves(nn.SGD(0.1), rates=rates)
        assert_close(found[0], rates["0"] * table, 1e-12)
        assert_close(found[1], rates["1"] * scale, 1e-12)
    for ours, theirs in zip(moves(nn.Muon(0.1)), moves(nn.AdamW(0.1))):
        assert_close(ours, theirs, 1e-12)
