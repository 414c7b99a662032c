"""Copies a model into PyTorch."""

import torch
from torch import nn

import fastnn
from fastnn.interop import torch_modules
from fastnn.layers.fixed import FixedLayer
from fastnn.layers.linear import Layer


def convert(model: fastnn.Sequential) -> nn.Sequential:
    dtype = torch.float64 if model.precision == "float64" else torch.float32
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # new modules draw weights
        module = nn.Sequential(*_modules(model.layers, "", dtype))
    module.load_state_dict({k: torch.from_numpy(v) for k, v in model.state_dict().items()})
    return module.eval()


def _modules(layers: tuple[Layer, ...], prefix: str, dtype: torch.dtype) -> list[nn.Module]:
    return [_module(layer, f"{prefix}{i}", dtype) for i, layer in enumerate(layers)]


def _module(layer: Layer, key: str, dtype: torch.dtype) -> nn.Module:
    if isinstance(layer, fastnn.Residual):
        return torch_modules.Residual(*_modules(layer.layers, f"{key}.", dtype))
    if isinstance(layer, FixedLayer):
        double = isinstance(layer, fastnn.Unstandardize) and layer.double
        return torch_modules.Fixed(layer, torch.float64 if double else dtype)
    if type(layer) not in torch_modules.TWINS:
        raise ValueError(f"the export to PyTorch has no module for layer {key}, {layer}")
    if isinstance(layer, fastnn.BatchNorm) and layer.ghost_size:
        raise ValueError(f"PyTorch's BatchNorm1d has no ghost_size, which layer {key} has")
    kind, attributes = torch_modules.TWINS[type(layer)]
    module = kind(*(getattr(layer, field) for field in attributes)).to(dtype)
    if isinstance(layer, fastnn.Linear) and layer.weight_norm:
        return nn.utils.parametrizations.weight_norm(module)
    return module
