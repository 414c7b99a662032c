"""An estimator as a file of several models. `docs/files.md` defines the format."""

import json
from typing import Any

import numpy as np

from fastnn import Sequential, arguments, atomic, pickles
from fastnn.nn import files
from fastnn.nn.files.contents import fields_of
from fastnn.sklearn.shipping import values

_STATE = "estimator.state"  # a tensor of JSON, which has no limit on its length


def save(path: atomic.PathLike, estimator: Any, networks: list[Sequential]) -> None:
    writer = values.Writer(networks)
    text = json.dumps(writer(estimator), allow_nan=False, separators=(",", ":"))
    arrays = {f"estimator.{number}": array for number, array in enumerate(writer.arrays)}
    arrays[_STATE] = np.frombuffer(text.encode(), np.uint8)
    files.save_members(path, networks, {"estimator": {"version": pickles.VERSION}}, arrays)


def restore(about: Any, arrays: dict[str, np.ndarray], networks: list[Sequential]) -> Any:
    """For `fastnn.load`."""
    version = fields_of("estimator", about, ["version"])["version"]
    if arguments.integer("the estimator's version", version) > pickles.VERSION:
        raise ValueError(f"its estimator has version {version}, and needs a newer fastnn")
    try:
        reader = values.Reader(lambda number: arrays[f"estimator.{number}"], networks)
        estimator = reader(json.loads(arrays[_STATE].tobytes()))
        estimator.preprocessor_._check()
    except (ArithmeticError, AttributeError, LookupError) as error:
        raise ValueError(f"its estimator is malformed ({error!r})") from None
    if networks[0].device.partition(":")[0] != str(estimator.device).partition(":")[0]:
        estimator.device = networks[0].device
    return estimator
