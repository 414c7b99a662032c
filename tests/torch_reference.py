"""A model and a user's function in float64 PyTorch, differentiated by nested autograd.

The norms are written out, since the third derivatives of PyTorch's own layer norm are wrong.
"""

import functools

import numpy as np
import pytest
import sympy

import fastnn as nn

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {
    nn.ReLU: lambda x, _: F.relu(x),
    nn.LeakyReLU: lambda x, layer: F.leaky_relu(x, layer.negative_slope),
    nn.Sigmoid: lambda x, _: torch.sigmoid(x),
    nn.Tanh: lambda x, _: torch.tanh(x),
    nn.GELU: lambda x, _: x * (1 + torch.erf(x / 2**0.5)) / 2,
    nn.SiLU: lambda x, _: x * torch.sigmoid(x),
    nn.ELU: lambda x, layer: torch.where(x > 0, x, layer.alpha * torch.expm1(x)),
    nn.SELU: lambda x, _: (
        1.0507009873554805 * torch.where(x > 0, x, 1.6732632423543772 * x.expm1())
    ),
    nn.Mish: lambda x, _: x * torch.tanh(torch.log1p(x.exp())),
    nn.Softplus: lambda x, layer: torch.log1p(torch.exp(layer.beta * x)) / layer.beta,
    nn.Sine: lambda x, layer: torch.sin(layer.frequency * x),
    nn.Dropout: lambda x, _: x,
}
_TORCH = [{"loggamma": torch.lgamma}, "torch"]


class Reference:
    def __init__(self, model):
        self.layers = model.layers
        self.state = {
            k: torch.tensor(v, dtype=torch.float64) for k, v in model.state_dict().items()
        }
        learned = (k for k in self.state if "running" not in k and "tracked" not in k)
        self.parameters = {key: self.state[key].requires_grad_() for key in learned}

    def __call__(self, x, layers=None, prefix=""):
        for i, layer in enumerate(layers or self.layers):
            key = f"{prefix}{i}."
            own = {k.removeprefix(key): v for k, v in self.state.items() if k.startswith(key)}
            is_skip = isinstance(layer, nn.Residual)
            x = x + self(x, layer.layers, key) if is_skip else _applied(layer, own, x)
        return x

    def values(self, function, x, y=None):
        """`(rows, expressions)`."""
        x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        y = torch.tensor(np.zeros((len(x), 0)) if y is None else y).double().reshape(len(x), -1)
        outputs = self(x)

        @functools.cache
        def derivative(column, axes):
            if not axes:
                return outputs[:, column]
            total = derivative(column, axes[:-1]).sum() + 0 * (x**3).sum()
            return torch.autograd.grad(total, x, create_graph=True)[0][:, axes[-1]]

        xs, ys = (sympy.symbols(f"{n}:{a.shape[1]}", real=True) for n, a in [("x", x), ("y", y)])
        us = [sympy.Function(f"u{k}", real=True)(*xs) for k in range(outputs.shape[1])]
        found = sympy.Tuple(*sympy.flatten([function(xs, tuple(us), ys)]))
        atoms = [*us, *found.atoms(sympy.Derivative)]
        needs = [(k, ()) for k in range(len(us))]
        needs += [(us.index(d.expr), tuple(map(xs.index, d.variables))) for d in atoms[len(us) :]]
        names = sympy.symbols(f"d:{len(atoms)}")
        plain = found.xreplace(dict(zip(atoms, names)) | {sympy.pi: np.pi})
        arguments = [*x.T, *y.T, *(derivative(*need) for need in needs)]
        columns = sympy.lambdify([*xs, *ys, *names], list(plain), _TORCH)(*arguments)
        return torch.stack([column + 0 * x[:, 0] for column in columns], 1)

    def loss(self, loss, x, y=None, weight=None):
        values = self.values(loss.function, x, y)
        rows = (values**2 if isinstance(loss, nn.LeastSquares) else values).mean(1)
        return (rows if weight is None else rows * torch.tensor(weight / weight.mean())).mean()

    def gradients(self, total):
        found = torch.autograd.grad(total, [*self.parameters.values()], materialize_grads=True)
        return {key: each.numpy() for key, each in zip(self.parameters, found)}

    def hessian(self, x):
        def seconds(x, u, y):
            return [v.diff(a).diff(b) for v in u for a in x for b in x]

        return self.values(seconds, x).detach().numpy().reshape(len(x), -1, *x.shape[1:] * 2)


def _applied(layer, own, x):
    match layer:
        case nn.Activation():
            symbol = sympy.Symbol("x", real=True)
            return sympy.lambdify(symbol, layer.function(symbol), _TORCH)(x)
        case nn.Linear(weight_norm=True):
            g, v = (own[f"parametrizations.weight.original{i}"] for i in "01")
            return F.linear(x, g * v / v.norm(dim=1, keepdim=True), own.get("bias"))
        case nn.Linear():
            return F.linear(x, own["weight"], own.get("bias"))
        case nn.Constants():
            return torch.cat([x, own["values"].expand(len(x), -1)], 1)
        case nn.Standardize() | nn.Whiten():
            x = (x - torch.tensor(layer.mean)) / torch.tensor(layer.std)
            return x @ torch.tensor(layer.matrix) if isinstance(layer, nn.Whiten) else x
        case nn.Unstandardize():
            return x * torch.tensor(layer.std) + torch.tensor(layer.mean)
        case nn.BatchNorm() | nn.BatchRenorm():
            x = (x - own["running_mean"]) / (own["running_var"] + layer.eps).sqrt()
        case nn.BatchWhitening():
            blocks = own["running_projection"].split(own["running_projection"].shape[1])
            x = (x - own["running_mean"]) @ torch.block_diag(*(b.T[: len(b)] for b in blocks))
        case nn.LayerNorm() | nn.RMSNorm() | nn.GroupNorm() | nn.InstanceNorm():
            x = x.unflatten(1, (getattr(layer, "groups", getattr(layer, "channels", 1)), -1))
            x = x if isinstance(layer, nn.RMSNorm) else x - x.mean(2, keepdim=True)
            x = (x / ((x * x).mean(2, keepdim=True) + layer.eps).sqrt()).flatten(1)
        case _:
            return ACTIVATIONS[type(layer)](x, layer)
    if "weight" in own:
        x = x * own["weight"].repeat_interleave(x.shape[1] // len(own["weight"]))
    if "bias" in own:
        x = x + own["bias"].repeat_interleave(x.shape[1] // len(own["bias"]))
    return x
