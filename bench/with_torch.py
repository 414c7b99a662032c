"""PyTorch as a contender, at its best: a fused optimizer, torch.compile, and CUDA graphs."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bench import cases, with_fastnn

ACTIVATIONS = {
    kind.__name__.lower(): kind for kind in (nn.ELU, nn.GELU, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh)
}
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
MOST_STEPS = 100  # in an epoch; more would take longer and show the same


def to_numpy(result):
    return result.detach().cpu().numpy()


def wait(result, device):
    torch.cuda.synchronize()


def _mixed(case, device, function):
    """`function`, with its products in bfloat16 if the case has them so."""
    if case.precision != "bfloat16":
        return function
    cast = torch.autocast(device, torch.bfloat16, cache_enabled=False)(function)
    return lambda *args: cast(*args).float()


def kernel(op, arrays, device):
    x, dy, weight, bias = (torch.as_tensor(array, device=device) for array in arrays)
    if op.name == "matmul":
        product = _mixed(op, device, torch.matmul)
        return lambda: product(x, weight)
    if op.name == "batch_norm_inference":
        var = weight**2
        return lambda: functional.batch_norm(x, bias, var, weight, bias)
    rest = {
        "linear": (weight, bias),
        "batch_norm": (None, None, weight, bias, True),
        "layer_norm": (weight.shape, weight, bias),
        "rms_norm": (weight.shape, weight, 1e-5),
        "group_norm": (cases.NORM_GROUPS, weight, bias),
        "instance_norm": (None, None, weight, bias),
    }.get(op.name, ())
    leaves = [t.requires_grad_() for t in (x, *rest) if isinstance(t, torch.Tensor)]
    function = _mixed(op, device, torch.sin if op.name == "sine" else getattr(functional, op.name))
    return lambda: torch.autograd.grad(function(x, *rest), leaves, dy)[0]


def model_of(net, state):
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(net.sizes[:-1]):
        model.append(nn.Linear(inputs, outputs, bias=net.norm != "batch"))
        model.extend([NORMS[net.norm](outputs)] if net.norm else [])
        model.append(ACTIVATIONS[net.activation]())
        model.extend([nn.Dropout(net.dropout)] if net.dropout else [])
    model.append(nn.Linear(*net.sizes[-2:]))
    model.to(torch.float64 if net.precision == "float64" else torch.float32)
    model.load_state_dict({key: torch.as_tensor(value) for key, value in state.items()})
    return model


def _reader(net):
    """A function from the input as it is given to a tensor for the model."""
    if net.given:
        return lambda x: torch.from_numpy(np.asarray(x, cases.dtype_of(net)))
    return torch.from_numpy


def _learner(net, model, device, compiled=False):
    """`loss_of(x, y, weight)`, and an `update` with the same arguments that returns the loss."""
    forward = _mixed(net, device, model)
    criterion = functional.mse_loss if net.regression else functional.cross_entropy
    rate, parameters = cases.LEARNING_RATES[net.optimizer], model.parameters()
    if net.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, rate, fused=True, capturable=device != "cpu")
    else:
        optimizer = torch.optim.SGD(parameters, rate, fused=True)

    def loss_of(x, y, weight=None):
        if weight is None:
            return criterion(forward(x), y)
        return (criterion(forward(x), y, reduction="none").ravel() * weight).mean()

    differentiated = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def update(*batch):
        optimizer.zero_grad()
        loss = differentiated(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return loss_of, update


def trainer(net, x, y, device, compiled=False):
    torch.compiler.reset()  # or it stops compiling after a few networks
    model = model_of(net, with_fastnn.model_of(net).state_dict()).to(device)
    loss_of, update = _learner(net, model, device, compiled)
    count = min(len(x), MOST_STEPS * net.batch)
    arrays = np.ascontiguousarray(x, cases.dtype_of(net)), y, cases.row_weights(net, count)
    data = [torch.as_tensor(array[:count], device=device) for array in arrays if array is not None]
    rows, total = torch.arange(net.batch, device=device), torch.zeros((), device=device)

    def step():
        total.add_(update(*(tensor[rows] for tensor in data)))

    step = step if device == "cpu" else _captured(step)

    def epoch():
        total.zero_()
        for batch in torch.randperm(count, device=device).split(net.batch):
            rows.copy_(batch)
            step()
        if net.validated:
            model.eval()
            with torch.no_grad():
                loss_of(*(tensor[: count // 4] for tensor in data[:2])).item()
            model.train()
        return [total.item()]

    return epoch, count // net.batch


def _captured(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        step()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def stepper(net, state):
    update, read = _learner(net, model_of(net, state), "cpu")[1], _reader(net)
    return lambda x, y: update(read(x), torch.from_numpy(y)).item()


def differentiator(net, state):
    model = model_of(net, state)
    forward, parameters = _mixed(net, "cpu", model), list(model.parameters())

    def passes(x, dy):
        x = torch.from_numpy(x).requires_grad_()
        return torch.autograd.grad(forward(x), [x, *parameters], torch.from_numpy(dy))[0].numpy()

    return passes


def predictor(net, state):
    forward, read = _mixed(net, "cpu", model_of(net, state).eval()), _reader(net)
    return torch.inference_mode()(lambda x: forward(read(x)).numpy())


def jacobian(net, state):
    forward = _mixed(net, "cpu", model_of(net, state).eval().requires_grad_(False))
    mode = torch.func.jacrev if net.sizes[-1] <= net.sizes[0] else torch.func.jacfwd
    function = torch.func.vmap(mode(lambda row: forward(row[None])[0]))
    return lambda x: function(torch.from_numpy(x)).numpy()
