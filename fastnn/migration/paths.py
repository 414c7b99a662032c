"""Every name in a pickle from 0.2.0, by its module then."""

import pkgutil
import sys
import types
from typing import Any

# The public classes, after the module that users import them from.
_PUBLIC = {
    "formulas.activations": "fastnn ELU GELU SELU LeakyReLU Mish ReLU SiLU Sigmoid Sine "
    "Softplus Tanh",
    "formulas.custom": "fastnn Activation Loss",
    "formulas.losses": "fastnn MAE MSE BinaryCrossEntropy CrossEntropy Huber Poisson Quantile",
    "formulas.optimizers": "fastnn SGD Adam AdamW",
    "nn.checkpoints": "fastnn Checkpoint",
    "nn.fitting": "fastnn History",
    "nn.fixed_layers": "fastnn Standardize Unstandardize Whiten",
    "nn.model": "fastnn Sequential",
    "nn.recorder": "fastnn Recorder",
    "plan.layers": "fastnn Dropout Linear Residual",
    "plan.norm_layers": "fastnn BatchNorm BatchRenorm BatchWhitening GroupNorm InstanceNorm "
    "LayerNorm RMSNorm",
    "schedules": "fastnn.schedules Cosine Exponential Step",
    "sklearn.encoder": "fastnn.sklearn TableEncoder",
    "sklearn.estimators": "fastnn.sklearn MLPClassifier MLPRegressor",
}


class Attributes:
    """Stands in for a private class. Converters read it with `vars`."""


class Fields(tuple[Any, ...]):
    """Stands in for a private NamedTuple. Converters read it by position."""

    def __new__(cls, *fields: Any) -> "Fields":
        return super().__new__(cls, fields)


def _member(value: str) -> types.SimpleNamespace:
    """Stands in for an Enum."""
    return types.SimpleNamespace(value=value)


def _custom(base: type, function: Any, derivative: Any, name: str) -> Any:
    return base(function, derivative, name=name, check=False)


_PRIVATE: dict[str, dict[str, Any]] = {
    "cpu.tables": {"Coding": Fields},
    "formulas.custom": {"_rebuild": _custom},
    "nn.state": {"Counters": Attributes, "Snapshot": Fields},
    "sklearn.categorical": {"CategoryEncoder": Attributes, "_Column": Attributes},
    "sklearn.columns": {"Kind": _member},
    "sklearn.ensemble": {"Ensemble": Attributes},
    "sklearn.labelled": {"Labelled": Fields},
    "sklearn.numeric": {"NumberEncoder": Attributes},
    "sklearn.parameters": {"Architecture": Fields},
    "sklearn.targets": {"Classes": Attributes, "Numbers": Attributes},
}


def install(estimators: bool) -> None:
    """Makes the estimators' paths importable, or the others, once today's modules are loaded.

    A path that is still in use keeps its class, which pickle then fills without calling it.
    """
    for path in _PUBLIC | _PRIVATE:
        if path.startswith(("sklearn.", "cpu.tables")) != estimators:
            continue
        home, *names = _PUBLIC.get(path, "-").split()
        public = {name: pkgutil.resolve_name(f"{home}:{name}") for name in names}
        name = f"fastnn.{path}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        for name, value in (public | _PRIVATE.get(path, {})).items():
            vars(module).setdefault(name, value)
