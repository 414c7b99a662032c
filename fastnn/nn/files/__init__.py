"""A model, or several, as one safetensors file. `docs/files.md` defines the format."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from fastnn import arguments, atomic, devices
from fastnn.formulas.custom import Activation
from fastnn.layers.linear import Layer
from fastnn.migration import models as migration
from fastnn.nn import tensors
from fastnn.nn.files import architecture, progress
from fastnn.nn.files.contents import Contents, expect, fields_of
from fastnn.nn.initial import blank
from fastnn.nn.state import Snapshot, State
from fastnn.plan.backend import DTYPES, Precision
from fastnn.plan.network import Network

T = TypeVar("T")

VERSION = 2
_MODEL: tuple[str, ...] = "precision", "layers", "training"
_GROUPS = "diverged", "estimator"  # the key beside "members", for an ensemble and for an estimator
_KEY = "fastnn"  # of the description, in the safetensors metadata
_CHECKSUM = "crc32"  # a key of the description, which a file need not have
_MAX_DESCRIPTION = 1 << 22  # characters
_MAX_CAUSE = 500  # likewise; an error may quote any part of the file


Stored = tuple[tuple[Layer, ...], Precision, Snapshot]


class Group(NamedTuple):
    """Several models from one file. `kind` is a key of `_GROUPS`, and `about` is that key's value.

    `arrays` are the tensors that are no member's.
    """

    members: list[Stored]
    kind: str
    about: Any
    arrays: dict[str, np.ndarray]


def save(path: atomic.PathLike, layers: tuple[Layer, ...], state: State) -> None:
    _write(path, *_encoded(layers, state))


def save_members(
    path: atomic.PathLike,
    members: Iterable[Any],
    about: dict[str, Any],
    arrays: Mapping[str, np.ndarray] | None = None,
) -> None:
    """`about` has one of the keys `_GROUPS`, and `arrays` are further tensors."""
    described, every = [], dict(arrays or {})
    for position, model in enumerate(members):
        with model._locks.training:
            description, own = _encoded(model.layers, model._state)
            every |= {f"members.{position}.{key}": np.array(array) for key, array in own.items()}
        described.append(description)
    _write(path, {"members": described} | about, every)


def _encoded(
    layers: tuple[Layer, ...], state: State
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    described, fixed = architecture.encode(layers)
    training, trained = encode_state(state)
    description = {"precision": state.buffers.precision, "layers": described, "training": training}
    return description, trained | fixed


def _write(
    path: atomic.PathLike, description: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    description = {"version": VERSION} | description
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    text = json.dumps(description | {_CHECKSUM: _checksum(description, arrays)}, allow_nan=False)
    _check_length(text)
    atomic.write(path, safetensors.numpy.save(arrays, {_KEY: text}))


def read(
    path: atomic.PathLike, custom: Iterable[Activation], build: Callable[[Stored | Group], T]
) -> T:
    """What `build` makes of the file's model, or of its several, once the checksum has matched."""
    file = Path(path).expanduser()
    file.open("rb").close()  # for the usual errors about a missing file or a folder
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            description, contents = _description(opened.metadata()), Contents.of_file(opened)
            found = _decoded(description, contents, list(custom))
            _verify(description, contents)
        return build(found)
    except safetensors.SafetensorError as error:
        cause = f"it is damaged, or is not a safetensors file ({error})"
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = str(error)
    shown = cause if len(cause) < _MAX_CAUSE else f"{cause[:_MAX_CAUSE]}..."
    raise ValueError(f"cannot load {path}: {shown}")


def _checksum(description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    rest = {key: value for key, value in description.items() if key != _CHECKSUM}
    total = zlib.crc32(json.dumps(rest).encode())
    for key in sorted(arrays):
        total = zlib.crc32(arrays[key].data, total)
    return total


def _check_length(text: str) -> None:
    if len(text) > _MAX_DESCRIPTION:
        raise ValueError(
            f"a description may have {_MAX_DESCRIPTION:,} characters, but has {len(text):,}"
        )


def _description(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata or {}):
        raise ValueError(
            "it has tensors but no fastnn model; for weights alone, build the model and call "
            "load_state_dict(safetensors.numpy.load_file(path))"
        )
    text = (metadata or {})[_KEY]
    _check_length(text)
    try:
        description = expect("the description", json.loads(text), dict)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"its description is not valid JSON ({error})") from None
    version = arguments.integer("the format version", description.get("version"))
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this fastnn reads up to {VERSION}; "
            "it needs a newer fastnn"
        )
    own = _MODEL
    if version > 1 and "members" in description:
        own = ("members", next((kind for kind in _GROUPS if kind in description), _GROUPS[0]))
    keys = ["version", *own, *{_CHECKSUM} & description.keys()]
    return fields_of("the description", description, keys)


def _decoded(
    description: dict[str, Any], contents: Contents, custom: list[Activation]
) -> Stored | Group:
    if "members" not in description:
        return _model(migration.upgraded(description), contents, custom)
    entries = expect("members", description["members"], list)
    members = [
        _model(fields_of(f"member {i}", entry, _MODEL), part, custom)
        for (i, entry), part in zip(enumerate(entries), contents.parts("members", len(entries)))
    ]
    kind = next(kind for kind in _GROUPS if kind in description)
    arrays = contents.take_all("estimator.") if kind == "estimator" else {}
    contents.expect_no_more()
    return Group(members, kind, description[kind], arrays)


def _model(description: dict[str, Any], contents: Contents, custom: list[Activation]) -> Stored:
    precision = description["precision"]
    dtype = DTYPES[arguments.choice("precision", precision, DTYPES)]
    layers = architecture.decode(description["layers"], contents, custom)
    snapshot = decode_state(Network(layers, dtype), precision, description["training"], contents)
    return layers, precision, snapshot


def _verify(description: dict[str, Any], contents: Contents) -> None:
    if _CHECKSUM in description and description[_CHECKSUM] != _checksum(
        description, contents.taken
    ):
        raise ValueError(
            "it has changed since it was saved, for its checksum does not match; if that was "
            f"meant, remove the key {_CHECKSUM!r} from its description"
        )


def encode_state(state: State) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """All that training changes, as a file and a pickle hold it: the counters, and the tensors."""
    training, resumed = progress.encode(state)
    return training, tensors.export(state) | resumed


def decode_state(
    network: Network, precision: Precision, training: Any, contents: Contents
) -> Snapshot:
    dtype = DTYPES[precision]
    # Nothing has been allocated from the description's sizes, and they must first match the file's.
    parameters = contents.take_slots("", network, network.parameters, dtype)
    statistics = contents.take_slots("", network, network.statistics, DTYPES["float64"])
    counts = {
        key: progress.count(key, contents.take(key, (), np.dtype(np.int64)).item())
        for key in tensors.count_keys(network)
    }
    saved = progress.decode(training, contents, network, dtype)
    contents.expect_no_more()
    state = State(network, devices.CPU, precision, blank(network, dtype))
    tensors.load(state, parameters | statistics | counts)
    saved.counters.batches_tracked = state.counters.batches_tracked
    return Snapshot(saved.counters, state.view().arrays + saved.arrays)
