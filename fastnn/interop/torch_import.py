"""Copies a `torch.nn.Sequential`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

import fastnn
from fastnn.interop import torch_modules
from fastnn.layers.linear import Layer
from fastnn.plan.backend import Precision

_LAYERS = {module: (layer, names) for layer, (module, names) in torch_modules.TWINS.items()}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def convert(
    module: Any, seed: int | None, device: str, precision: Precision | None
) -> fastnn.Sequential:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Sequential, got {type(module).__name__}")
    state: dict[str, torch.Tensor] = {}
    layers = _layers([("", module)], "", state)
    _check_parameters(module)
    double = any(tensor.dtype == torch.float64 for tensor in state.values())
    precision = precision or ("float64" if double else "float32")
    if double != (precision == "float64"):
        layers = _with_epsilon(layers, torch.finfo(torch.float64 if double else torch.float32).eps)
    model = fastnn.Sequential(*layers, seed=seed, device=device, precision=precision)
    model.load_state_dict(state)
    return model


def _with_epsilon(layers: Iterable[Layer], eps: float) -> list[Layer]:
    """An `RMSNorm`'s None means the epsilon of the module's dtype, whatever the copy's is."""

    def resolved(layer: Layer) -> Layer:
        if isinstance(layer, fastnn.Residual):
            return fastnn.Residual(*_with_epsilon(layer.layers, eps))
        return replace(layer, eps=layer.eps or eps) if isinstance(layer, fastnn.RMSNorm) else layer

    return [resolved(layer) for layer in layers]


def _children(name: str, module: nn.Module) -> list[tuple[str, Any]]:
    # `named_children` would skip the second use of a module, such as one ReLU for all layers.
    return [(f"{name}.{key}".lstrip("."), child) for key, child in module._modules.items()]


def _leaves(modules: list[tuple[str, Any]]) -> Iterator[tuple[str, nn.Module]]:
    """Without the modules that only group others, or do nothing to `(rows, features)`."""
    for name, module in modules:
        _check_unaltered(name, module)
        flattens = type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
        if isinstance(module, nn.Sequential) and _only_groups(type(module)):
            yield from _leaves(_children(name, module))
        elif not (flattens or type(module) is nn.Identity):
            yield name, module


def _only_groups(kind: type[nn.Sequential]) -> bool:
    methods = ("forward", "__call__", "__iter__")
    return all(getattr(kind, name) is getattr(nn.Sequential, name) for name in methods)


def _layers(modules: list[tuple[str, Any]], prefix: str, state: dict[str, Any]) -> list[Layer]:
    """Also adds the modules' tensors to `state`, under the keys that their layers will have."""
    layers: list[Layer] = []
    for name, module in _leaves(modules):
        key = f"{prefix}{len(layers)}."
        if type(module) is torch_modules.Residual:
            layers.append(fastnn.Residual(*_layers(_children(name, module), key, state)))
            continue
        try:
            layers.append(_layer(module))
        except (TypeError, ValueError) as error:
            raise _refusal(name, module, str(error)) from None
        state |= module.state_dict(prefix=key)
    return layers


def _refusal(name: str, module: nn.Module, reason: str) -> ValueError:
    which = f"module {name}" if name else "the module"
    return ValueError(f"cannot carry over {which}, a {type(module).__name__}: {reason}")


def _check_unaltered(name: str, module: nn.Module) -> None:
    for hook in (hook for hooks in _HOOKS for hook in getattr(module, hooks).values()):
        title = getattr(hook, "__name__", type(hook).__name__)
        raise _refusal(name, module, f"it has the hook {title}")
    if "forward" in vars(module):
        raise _refusal(name, module, "its forward has been replaced")


def _check_parameters(module: nn.Module) -> None:
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    frozen = [name for name, tensor in tensors.items() if not tensor.requires_grad]
    if 0 < len(frozen) < len(tensors):
        raise ValueError(
            f"cannot carry over requires_grad=False on {frozen}: fastnn trains all parameters; "
            "call module.requires_grad_() first"
        )
    tensors |= dict(module.named_buffers(remove_duplicate=False))
    uses = Counter(map(id, tensors.values()))
    if tied := [name for name, tensor in tensors.items() if uses[id(tensor)] > 1]:
        raise ValueError(f"cannot carry over the tied tensors {tied}: each layer has its own")


def _layer(module: Any) -> Layer:
    kind = parametrize.type_before_parametrizations(module)
    if kind is torch_modules.Fixed:
        return module.layer
    if kind is torch_modules.Constants:
        return fastnn.Constants(module.values.tolist())
    if kind not in _LAYERS:
        raise ValueError(f"fastnn has no such layer{_advice(module)}")
    if option := _foreign_option(module):
        raise ValueError(f"fastnn has no {option}")
    layer, attributes = _LAYERS[kind]
    options = {field: getattr(module, attribute) for field, attribute in attributes.items()}
    if "bias" in options:
        options["bias"] = module.bias is not None or not options.get("elementwise_affine", True)
    if attributes.get("features") == "normalized_shape":
        (options["features"],) = module.normalized_shape
    if parametrize.is_parametrized(module):
        options["weight_norm"] = True
    return layer(**options)


def _advice(module: nn.Module) -> str:
    if isinstance(module, nn.Softmax | nn.LogSoftmax):
        return "; its losses take logits, so leave a last one out, as in module[:-1]"
    if next(module.children(), None):
        return "; put its layers in a torch.nn.Sequential, in the order that its forward has"
    return ""


def _foreign_option(module: Any) -> str | None:
    """An option that the module's layer cannot match."""
    for tensor, steps in getattr(module, "parametrizations", {}).items():
        found = [(type(step).__name__, getattr(step, "dim", None)) for step in steps]
        if not isinstance(module, nn.Linear) or (tensor, found) != ("weight", [("_WeightNorm", 0)]):
            return (
                f"parametrization {found} of {tensor}; it has weight_norm of a Linear, with dim=0"
            )
    match module:
        case nn.GELU(approximate=how) if how != "none":
            return f"approximate={how!r}"
        case nn.Softplus(threshold=threshold) if threshold < 20:  # from there, within 2e-9 of exact
            return f"threshold={threshold}"
        case nn.BatchNorm1d(momentum=None):
            return "momentum=None"
        case nn.BatchNorm1d(track_running_stats=False):
            return "track_running_stats=False"
        case nn.BatchNorm1d(affine=True, bias=None) | nn.GroupNorm(affine=True, bias=None):
            return "bias=False for it"
        case nn.LayerNorm() | nn.RMSNorm() if len(module.normalized_shape) != 1:
            return f"normalized_shape={module.normalized_shape}, with several axes"
    return None
