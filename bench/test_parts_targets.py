"""The speed targets of `blend` and of `Muon`."""

import copy

import numpy as np
import pytest

import fastnn
from bench.test_embedding_targets import least_seconds
from fastnn import interop

CALLS, STEPS, ROWS = 1000, 20, 128


def test_blend(on_the_cpu, report):
    online = fastnn.mlp([4, 64, 64, 2], seed=0)
    target = copy.deepcopy(online)

    def blend():
        for _ in range(CALLS):
            target.blend(online, 0.005)

    (seconds,) = least_seconds(blend, rounds=30) / CALLS
    report("`blend` of 4-64-64-2, in µs", 1e6 * seconds, 5)


def test_a_muon_step_against_pytorch(on_the_cpu, report):
    torch = pytest.importorskip("torch")
    model, optimizer = fastnn.mlp([100, 128, 64, 64, 1], seed=0), fastnn.Muon(1e-3)
    x = np.random.default_rng(0).standard_normal((ROWS, 100), np.float32)
    y, module = np.sin(x[:, :3].sum(1, keepdims=True)), interop.to_torch(model).train()
    hidden = [layer.weight for layer in module[:-1:2]]
    optimizers = [
        torch.optim.Muon(hidden, 1e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([module[-1].weight, *(each.bias for each in module[::2])], fused=True),
    ]
    inputs, targets = torch.from_numpy(x), torch.from_numpy(y)

    def with_fastnn():
        return [model.train_step(x, y, loss="mse", optimizer=optimizer) for _ in range(STEPS)]

    def with_torch():
        for _ in range(STEPS):
            module.zero_grad()
            (loss := torch.nn.functional.mse_loss(module(inputs), targets)).backward()
            for each in optimizers:
                each.step()
        return loss.item()

    assert with_fastnn()[-1] == pytest.approx(with_torch(), 0.1)
    default, peers = torch.get_num_threads(), []
    for threads in {1, default}:  # apart from fastnn's, since its threads go on spinning
        torch.set_num_threads(threads)
        peers += list(least_seconds(with_torch, rounds=15))
    torch.set_num_threads(default)
    own, peer = least_seconds(with_fastnn, rounds=50)[0] / STEPS, min(peers) / STEPS
    print(f"fastnn: {1e6 * own:.0f} µs a step; PyTorch: {1e6 * peer:.0f} µs")
    report("A `Muon` step of 100-128-64-64-1, against PyTorch", own / peer, 0.5)
