"""PyTorch as a contender, at its best: a fused optimizer, torch.compile, and CUDA graphs."""

import itertools

import torch
from torch import nn

from bench.cases import LEARNING_RATES

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def to_numpy(result):
    return result.cpu().numpy()


def wait(result, device):
    if device != "cpu":
        torch.cuda.synchronize()


def kernel(op, arrays, device, precision):
    a, b, weight, bias = (torch.as_tensor(array, device=device) for array in arrays)
    if op == "matmul":
        low = getattr(torch, precision)
        return lambda: (a.to(low) @ b.to(low)).float()
    leaves = [t.requires_grad_() for t in ([a, weight, bias] if op == "batch_norm" else [a])]
    rest = (None, None, weight, bias, True) if op == "batch_norm" else ()
    function = getattr(nn.functional, op)
    return lambda: torch.autograd.grad(function(a, *rest), leaves, b)[0]


def model_of(net):
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(net.sizes[:-1]):
        model.append(nn.Linear(inputs, outputs, bias=net.norm is None))
        model.extend([nn.BatchNorm1d(outputs)] if net.norm else [])
        model.append(ACTIVATIONS[net.activation]())
    return model.append(nn.Linear(*net.sizes[-2:]))


def trainer(net, x, y, device, precision, compiled=False):
    model, gpu = model_of(net).to(device), device != "cpu"
    x, y = torch.as_tensor(x, device=device), torch.as_tensor(y, device=device)
    criterion = nn.MSELoss() if net.regression else nn.CrossEntropyLoss()
    kind, extra = (
        (torch.optim.Adam, {"capturable": gpu})
        if net.optimizer == "adam"
        else (torch.optim.SGD, {})
    )
    optimizer = kind(model.parameters(), LEARNING_RATES[net.optimizer], fused=True, **extra)

    def loss_of(inputs, targets):
        with torch.autocast(device, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
            return criterion(model(inputs).float(), targets)

    loss_of = torch.compile(loss_of, dynamic=False) if compiled else loss_of
    rows = torch.arange(net.batch, device=device)

    def step():
        optimizer.zero_grad()
        loss = loss_of(x[rows], y[rows])
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = _captured(step) if gpu else step

    def epoch():
        for batch in torch.randperm(len(x), device=device).split(net.batch):
            rows.copy_(batch)
            loss = step()
        return [loss.item()]

    return epoch


def _captured(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        step()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    return lambda: graph.replay() or loss


def predictor(net, state):
    model = model_of(net).eval()
    model.load_state_dict({key: torch.as_tensor(value) for key, value in state.items()})
    return torch.inference_mode()(lambda x: model(torch.from_numpy(x)).numpy())
