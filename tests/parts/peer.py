"""PyTorch's parameter groups and its Muon, as the reference for `rates=` and for fastnn's Muon."""

from unittest import mock

import numpy as np
import pytest

import fastnn as nn
from fastnn import interop
from tests.helpers import assert_close

torch = pytest.importorskip("torch")


def data(rows, inputs=5, outputs=3):
    rng = np.random.default_rng(rows)
    return rng.standard_normal((rows, inputs)), rng.standard_normal((rows, outputs))


class Peer:
    """Follows a model from its present state, in float64 unless Muon is to round as usual."""

    def __init__(self, model, optimizer, rates=None, rounds=False):
        self.module, self._clip = interop.to_torch(model).double().train(), optimizer.clip_norm
        self._rounds, self._optimizers = rounds, []
        linears = [m for m in self.module.modules() if isinstance(m, torch.nn.Linear)]
        for key, layer in self.module.named_children():
            if not (rate := (rates or {}).get(key, 1)):
                layer.requires_grad_(False).eval()
            for name, parameter in layer.named_parameters() if rate else ():
                decays = isinstance(layer, torch.nn.Linear) and name.endswith(("weight", "1"))
                hidden = decays and layer is not linears[-1]
                made = _optimizer(optimizer, parameter, rate, decays, hidden)
                self._optimizers.append(made)

    def step(self, x, y):
        self.module.zero_grad()
        loss = torch.nn.functional.mse_loss(self.module(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), self._clip)
        rounding = torch.Tensor.bfloat16 if self._rounds else torch.Tensor.clone
        with mock.patch.object(torch.Tensor, "bfloat16", rounding):
            for optimizer in self._optimizers:
                optimizer.step()
        return loss.item()

    def check(self, model, tolerance=1e-10):
        expected = self.module.state_dict()
        for key, value in model.state_dict().items():
            assert_close(value, expected[key].numpy(), tolerance, floor=0.1)


def _optimizer(ours, parameter, rate, decays, hidden):
    given = {"params": [parameter], "lr": ours.lr * rate}
    given["weight_decay"] = ours.weight_decay * decays
    if isinstance(ours, nn.SGD):
        return torch.optim.SGD(**given, momentum=ours.momentum)
    if isinstance(ours, nn.Muon) and hidden:
        if not hasattr(torch.optim, "Muon"):
            pytest.skip("this PyTorch has no Muon")
        own = {name: getattr(ours, name) for name in ("momentum", "nesterov", "ns_steps")}
        return torch.optim.Muon(**given, **own, adjust_lr_fn="match_rms_adamw")
    kind = torch.optim.Adam if type(ours) is nn.Adam else torch.optim.AdamW
    return kind(**given, betas=ours.betas)


def check_steps(model, optimizer, rates=None, rows=9, steps=3, tolerance=1e-10, rounds=False):
    peer, network = Peer(model, optimizer, rates, rounds), model._state.network
    for step in range(steps):
        x, y = data(rows + step % 2, network.inputs, network.outputs)
        loss = model.train_step(x, y, loss="mse", optimizer=optimizer, rates=rates)
        assert loss == pytest.approx(peer.step(x, y), tolerance)
        peer.check(model, tolerance)
