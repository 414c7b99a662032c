"""Step for step beside PyTorch."""

import numpy as np
import pytest

import fastnn
from tests.helpers import assert_close, table

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim

CLASS_WEIGHT = [1.0, 2.0, 0.5]
CASES = [  # activation, loss and optimizer: ours, then PyTorch's
    (fastnn.ReLU(), "cross_entropy", fastnn.Adam(), nn.ReLU(), nn.CrossEntropyLoss(), optim.Adam),
    (fastnn.Sigmoid(), "mse", fastnn.SGD(), nn.Sigmoid(), nn.MSELoss(), optim.SGD),
    (fastnn.Tanh(), "mae", fastnn.AdamW(), nn.Tanh(), nn.L1Loss(), optim.AdamW),
    (fastnn.GELU(), "huber", fastnn.SGD(0.1, 0.9), nn.GELU(), nn.HuberLoss(), optim.SGD),
    (
        fastnn.SiLU(),
        "poisson",
        fastnn.SGD(0.1, 0.9, True),
        nn.SiLU(),
        nn.PoissonNLLLoss(),
        optim.SGD,
    ),
    (
        fastnn.ELU(),
        "binary_cross_entropy",
        fastnn.Adam(weight_decay=0.1),
        nn.ELU(),
        nn.BCEWithLogitsLoss(),
        optim.Adam,
    ),
    (
        fastnn.SELU(),
        "mse",
        fastnn.SGD(0.1, weight_decay=0.1, clip_norm=0.1),
        nn.SELU(),
        nn.MSELoss(),
        optim.SGD,
    ),
    (
        fastnn.LeakyReLU(),
        "mse",
        fastnn.Adam(0.01, (0.5, 0.9)),
        nn.LeakyReLU(),
        nn.MSELoss(),
        optim.Adam,
    ),
    (
        fastnn.Softplus(),
        "mse",
        fastnn.AdamW(clip_norm=0.1),
        nn.Softplus(),
        nn.MSELoss(),
        optim.AdamW,
    ),
    (
        fastnn.Mish(),
        fastnn.CrossEntropy(0.1, CLASS_WEIGHT),
        fastnn.Adam(),
        nn.Mish(),
        nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHT).double(), label_smoothing=0.1),
        optim.Adam,
    ),
]


def torch_mlp(activation):
    torch.manual_seed(0)
    hidden = nn.Linear(5, 20, bias=False), nn.BatchNorm1d(20), activation
    return nn.Sequential(*hidden, nn.Linear(20, 3)).double()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_ten_steps(device, case):
    activation, loss, optimizer, their_activation, their_loss, their_kind = case
    theirs = torch_mlp(their_activation)
    ours = fastnn.mlp(
        [5, 20, 3], activation=activation, norm="batch", device=device, precision="float64"
    )
    ours.load_state_dict(theirs.state_dict())
    options = {k: v for k, v in vars(optimizer).items() if k != "clip_norm"}
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == 2]},
        {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    their_optimizer = their_kind(groups, **options)
    for seed in range(10):
        x, y = table(30, seed=seed)
        x, y = x.astype(float), y if isinstance(their_loss, nn.CrossEntropyLoss) else np.eye(3)[y]
        their_optimizer.zero_grad()
        expected = their_loss(theirs(torch.from_numpy(x)), torch.from_numpy(y))
        expected.backward()
        if optimizer.clip_norm:
            nn.utils.clip_grad_norm_(theirs.parameters(), optimizer.clip_norm)
        their_optimizer.step()
        assert ours.train_step(x, y, loss=loss, optimizer=optimizer) == pytest.approx(
            expected.item(), 1e-10
        )
    state = ours.state_dict()
    assert list(state) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        assert_close(state[key], value.numpy(), 1e-9)
    assert_close(ours.predict(x), theirs.eval()(torch.from_numpy(x)).detach().numpy(), 1e-9)
    theirs.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fastnn.LayerNorm(12), nn.LayerNorm(12)),
        (fastnn.LayerNorm(12, 0.1, bias=False), nn.LayerNorm(12, 0.1, bias=False)),
        (fastnn.RMSNorm(12), nn.RMSNorm(12)),
        (fastnn.GroupNorm(3, 12), nn.GroupNorm(3, 12)),
        (fastnn.InstanceNorm(3, 4), nn.InstanceNorm1d(3)),
        (fastnn.InstanceNorm(3, 4, affine=True), nn.InstanceNorm1d(3, affine=True)),
        (
            fastnn.Linear(12, 12, weight_norm=True),
            nn.utils.parametrizations.weight_norm(nn.Linear(12, 12)),
        ),
    ],
)
def test_the_other_norms(device, ours, theirs):
    torch.manual_seed(0)
    model, theirs = (
        fastnn.Sequential(ours, device=device, precision="float64"),
        nn.Sequential(theirs).double(),
    )
    parameters = {key: nn.init.normal_(value) for key, value in theirs.named_parameters()}
    model.load_state_dict(theirs.state_dict())
    x, dy = torch.randn(2, 7, 12, dtype=torch.float64, requires_grad=True)
    y = theirs(x.view(7, 3, 4) if isinstance(ours, fastnn.InstanceNorm) else x).view(7, 12)
    assert_close(model.forward(x), y.detach().numpy(), 1e-12)
    found = [model.backward(dy), *(model.gradients()[key] for key in parameters)]
    for mine, expected in zip(
        found, torch.autograd.grad(y, [x, *parameters.values()], dy), strict=True
    ):
        assert_close(mine, expected.numpy(), 1e-12)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_optimizer_defaults(name):
    theirs = getattr(optim, name)([torch.zeros(1)]).defaults
    ours = vars(getattr(fastnn, name)())
    assert ours == {key: theirs.get(key) for key in ours}


def test_tensors_are_taken_as_they_are():
    model, x = fastnn.mlp([5, 3]), torch.randn(4, 5, requires_grad=True)
    np.testing.assert_array_equal(model.predict(x), model.predict(x.detach().numpy()))
