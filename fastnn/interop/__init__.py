"""Models to and from other libraries. Each function imports its library only when it is called.

What cannot be carried over exactly raises ValueError with its name.
"""

from typing import Any

from fastnn import __version__, atomic
from fastnn.errors import needing_extra
from fastnn.nn.model import Sequential
from fastnn.plan.backend import Precision

__all__ = ["from_sklearn", "from_torch", "to_onnx", "to_torch"]


def from_torch(
    module: Any, *, seed: int | None = None, device: str = "cpu", precision: Precision | None = None
) -> Sequential:
    """A copy of a `torch.nn.Sequential`, whose `predict` is the module's output in eval mode.

    `precision` is by default "float64" if the module is, and otherwise "float32".
    """
    from fastnn.interop import torch_import

    return torch_import.convert(module, seed, device, precision)


def to_torch(model: Sequential) -> Any:
    """A copy as a `torch.nn.Sequential` on the CPU, in eval mode."""
    from fastnn.interop import torch_export

    return torch_export.convert(_checked(model))


def from_sklearn(
    estimator: Any,
    *,
    seed: int | None = None,
    device: str = "cpu",
    precision: Precision | None = None,
) -> Sequential:
    """A copy of scikit-learn's fitted `MLPRegressor` or `MLPClassifier`.

    It may end a `Pipeline`, after a `StandardScaler`. The copy gives `(rows, outputs)`, which for a
    classifier are logits. `precision` is by default that of the estimator's weights.
    """
    from fastnn.interop import sklearn_import

    return sklearn_import.convert(estimator, seed, device, precision)


def to_onnx(model: Any, path: atomic.PathLike, *, input_dtype: Any = None) -> None:
    """Writes `predict` as an ONNX graph from `input` to `output`.

    Those are `(rows, inputs)` and `(rows, outputs)`, for any number of rows.

    `input_dtype` is float32 or float64, by default the model's. Choose float64 for data that
    `Standardize` or `Whiten` must see unrounded, such as Unix times.

    A fitted estimator of `fastnn.sklearn` has an input of `(rows,)` for each column, under its
    name, and its `output` is `predict_proba` or `predict`. Its numbers are by default float64.
    """
    with needing_extra("onnx", "ONNX"):
        from fastnn.export import onnx

    if hasattr(type(model), "_onnx"):
        atomic.write(path, model._onnx(input_dtype, __version__))
    else:
        atomic.write(path, onnx.convert(_checked(model)._folded(), input_dtype, __version__))


def _checked(model: object) -> Sequential:
    if isinstance(model, Sequential):
        return model
    hint = ""
    if hasattr(model, "get_params"):
        hint = (
            "; an estimator of fastnn.sklearn goes whole only to ONNX, and with no Pipeline around "
            "it. It keeps its models in `networks_`, which leave out how it reads a table"
        )
    elif hasattr(model, "members"):
        hint = "; export the members of an Ensemble one by one"
    kind = f"{type(model).__module__.partition('.')[0]}'s {type(model).__name__}"
    raise TypeError(f"model must be a fastnn.Sequential, got {kind}{hint}")
