"""Which PyTorch module is which layer, and modules for a few layers that PyTorch lacks."""

from typing import Any

import torch
from torch import nn

import fastnn
from fastnn.layers.fixed import FirstLayer, FixedLayer


class Residual(nn.Sequential):
    """`x + layers(x)`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Sine(nn.Module):
    """`sin(frequency * x)`. It keeps `bandwidth` for the way back to fastnn."""

    bandwidth = fastnn.Sine.bandwidth

    def __init__(self, frequency: float = 1.0, bandwidth: float = bandwidth) -> None:
        super().__init__()
        self.frequency, self.bandwidth = frequency, bandwidth

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sin(self.frequency * x)


class Constants(nn.Module):
    """Appends its parameter `values` to every row."""

    def __init__(self, values: tuple[float, ...]) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values, dtype=torch.float64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.values.to(x.dtype).expand(len(x), -1)], 1)


class InstanceNorm(nn.InstanceNorm1d):
    """`InstanceNorm1d` on `(rows, channels * length)`."""

    def __init__(self, channels: int, length: int, eps: float, affine: bool) -> None:
        super().__init__(channels, eps, affine=affine)
        self.length = length

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.unflatten(1, (self.num_features, self.length))).flatten(1)


class Fixed(nn.Module):
    """A `Standardize`, `Whiten` or `Unstandardize`. It works in float64 and gives `result`."""

    def __init__(self, layer: FixedLayer, result: torch.dtype) -> None:
        super().__init__()
        self.layer, self._inverse = layer, isinstance(layer, fastnn.Unstandardize)
        factor = layer.factor if isinstance(layer, FirstLayer) else layer.std
        # As integers, the numbers follow `.to(device)` and are not rounded by `.float()`.
        for name, array in [("mean", layer.mean), ("factor", factor)]:
            self.register_buffer(name, torch.tensor(array).view(torch.int64), persistent=False)
        self.register_buffer("like", torch.empty(0, dtype=result), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, factor = (self.get_buffer(name).view(torch.float64) for name in ("mean", "factor"))
        if self._inverse:
            y = x * factor + mean
        else:
            y = (x - mean) * factor if factor.ndim == 1 else (x - mean) @ factor
        return y.to(self.get_buffer("like").dtype)

    def extra_repr(self) -> str:
        return repr(self.layer)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# For each layer: its module, and the module's attribute for each field. That is also the order of
# the module's arguments.
TWINS: dict[type, tuple[Any, dict[str, str]]] = {
    fastnn.Linear: (nn.Linear, _same("in_features", "out_features", "bias")),
    fastnn.Dropout: (nn.Dropout, _same("p")),
    fastnn.Constants: (Constants, _same("values")),
    fastnn.ReLU: (nn.ReLU, {}),
    fastnn.LeakyReLU: (nn.LeakyReLU, _same("negative_slope")),
    fastnn.Sigmoid: (nn.Sigmoid, {}),
    fastnn.Tanh: (nn.Tanh, {}),
    fastnn.GELU: (nn.GELU, {}),
    fastnn.SiLU: (nn.SiLU, {}),
    fastnn.ELU: (nn.ELU, _same("alpha")),
    fastnn.SELU: (nn.SELU, {}),
    fastnn.Mish: (nn.Mish, {}),
    fastnn.Softplus: (nn.Softplus, _same("beta")),
    fastnn.Sine: (Sine, _same("frequency", "bandwidth")),
    fastnn.BatchNorm: (nn.BatchNorm1d, _same("num_features", "eps", "momentum", "affine")),
    fastnn.LayerNorm: (
        nn.LayerNorm,
        {"features": "normalized_shape"} | _same("eps", "elementwise_affine", "bias"),
    ),
    fastnn.RMSNorm: (
        nn.RMSNorm,
        {"features": "normalized_shape"} | _same("eps", "elementwise_affine"),
    ),
    fastnn.GroupNorm: (
        nn.GroupNorm,
        {"groups": "num_groups", "features": "num_channels"} | _same("eps", "affine"),
    ),
    fastnn.InstanceNorm: (
        InstanceNorm,
        {"channels": "num_features"} | _same("length", "eps", "affine"),
    ),
}
