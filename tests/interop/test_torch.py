"""Models to and from PyTorch."""

import numpy as np
import pytest

import fastnn
from fastnn.interop import from_torch, to_torch
from tests import zoo
from tests.helpers import assert_close, assert_same_state

torch = pytest.importorskip("torch")
nn = torch.nn
TOLERANCE = {"float32": 1e-5, "float64": 1e-9}


@pytest.mark.parametrize("name", [name for name in zoo.STACKS if name != "other batch norms"])
def test_a_round_trip_keeps_layers_and_predictions(name, dtype):
    model, x = zoo.trained(name, dtype)
    x, draws = x if x is zoo.TIMES else x.astype(dtype), torch.get_rng_state()
    module = to_torch(model)
    assert torch.equal(draws, torch.get_rng_state())
    result = module(torch.from_numpy(x)).detach().numpy()
    assert result.dtype == model.predict(x).dtype
    assert_close(result, model.predict(x), TOLERANCE[dtype])
    back = from_torch(module)
    assert (back.layers, back.precision) == (model.layers, dtype)
    assert_close(back.predict(x), model.predict(x), TOLERANCE[dtype])


def test_a_module_as_users_write_it(device):
    class Net(nn.Sequential):
        def __init__(self):
            relu = nn.ReLU(inplace=True)
            block = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), relu, nn.Identity())
            super().__init__(nn.Flatten(), block, nn.Dropout(0.1), nn.Linear(8, 8), relu)
            self.add_module("head", nn.Linear(8, 3))

    module, x = Net(), torch.from_numpy(zoo.X).float()
    module(x + 1)
    model = from_torch(module, device=device)
    assert module.training
    assert model.state_dict()["1.num_batches_tracked"] == 1
    assert_close(model.predict(x.numpy()), module.eval()(x).detach(), 1e-5)
    rounded = from_torch(module.bfloat16().requires_grad_(False))
    assert_close(rounded.predict(x.numpy()), module.float()(x), 1e-5)


def test_bfloat16_tensors_are_data_too():
    model, x = fastnn.mlp([5, 2]), torch.from_numpy(zoo.X).bfloat16()
    assert (model.predict(x) == model.predict(x.float().numpy())).all()


def test_torch_layers_in_a_model_get_advice():
    with pytest.raises(TypeError, match="from_torch"):
        fastnn.Sequential(nn.Linear(2, 2))


def test_the_copies_share_no_memory():
    model = fastnn.mlp([2, 1])
    before, module = model.state_dict(), to_torch(model)
    back = from_torch(module)
    nn.init.zeros_(module[0].weight)
    assert_same_state(model.state_dict(), before)
    assert_same_state(back.state_dict(), before)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Skipping(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def hooked():
    module = nn.ReLU()
    module.register_forward_hook(print)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nn.Softmax, "module 1, a Softmax.*logits"),
        (lambda: nn.Sequential(nn.PReLU()), "module 1.0, a PReLU"),
        (lambda: Doubled(4, 4), "Doubled"),
        (lambda: Skipping(nn.Tanh()), "Skipping.*put its layers in a torch.nn.Sequential"),
        (lambda: nn.Flatten(0), "Flatten"),
        (lambda: nn.LazyLinear(4), "LazyLinear"),
        (lambda: nn.GELU("tanh"), "approximate='tanh'"),
        (lambda: nn.Softplus(threshold=1), "threshold=1"),
        (lambda: nn.Dropout(1.0), "Dropout: p must be"),
        (lambda: nn.BatchNorm1d(4, momentum=None), "momentum=None"),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "track_running_stats=False"),
        (lambda: nn.LayerNorm((2, 4)), "normalized_shape"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "SpectralNorm"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4), dim=1), "dim=0"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "hook SpectralNorm"),
        (hooked, "hook print"),
        (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2), "tied"),
        (lambda: nn.Linear(4, 4).requires_grad_(False), "requires_grad=False on .'1.weight'"),
    ],
)
def test_what_fastnn_lacks_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        from_torch(nn.Sequential(nn.Linear(4, 4), make()))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (fastnn.BatchRenorm(4), "layer 1.0, BatchRenorm"),
        (fastnn.BatchWhitening(4), "BatchWhitening"),
        (fastnn.BatchNorm(4, ghost_size=2), "ghost_size"),
    ],
)
def test_what_torch_lacks_is_refused_by_name(layer, message):
    with pytest.raises(ValueError, match=message):
        to_torch(fastnn.Sequential(fastnn.Linear(4, 4), fastnn.Residual(layer)))


def test_swapped_arguments():
    with pytest.raises(TypeError, match="torch's Sequential"):
        to_torch(nn.Sequential())
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Sequential"):
        from_torch(fastnn.mlp([2, 1]))


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "float64"), (torch.float64, "float32")]
)
def test_an_rms_norm_keeps_the_epsilon_of_its_module(dtype, precision):
    module = torch.nn.Sequential(torch.nn.RMSNorm(4)).to(dtype)
    x = 1e-4 * torch.linspace(-1, 2, 12, dtype=dtype).reshape(3, 4)
    copy = from_torch(module, precision=precision)
    assert_close(copy.predict(x), module(x).detach().numpy(), 1e-6)


class Elsewhere(torch.Tensor):
    """Behaves as a tensor on an accelerator that fastnn cannot reach."""

    is_cuda = False

    def __array__(self, *_, **__):
        raise TypeError("can't convert mps:0 device type tensor to numpy")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("is_cuda", [False, True])
def test_weights_come_from_any_accelerator(is_cuda, monkeypatch):
    source, model = fastnn.mlp([3, 4, 1], norm="batch"), fastnn.mlp([3, 4, 1], norm="batch")
    x = torch.ones(2, 3).as_subclass(Elsewhere)
    expected = source.predict(x)
    monkeypatch.setattr(Elsewhere, "is_cuda", is_cuda)
    state = source.state_dict()
    model.load_state_dict({k: torch.tensor(v).as_subclass(Elsewhere) for k, v in state.items()})
    np.testing.assert_array_equal(model.predict(x.cpu()), expected)
