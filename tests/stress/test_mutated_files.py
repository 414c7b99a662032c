"""A mutated model file gives a clear error or a model that works, and takes little memory."""

import contextlib
import json
import struct
import tracemalloc

import numpy as np
import pytest

import fastnn as nn
from tests import zoo
from tests.stress import models

MOST_BYTES = 4 << 20  # for files of up to 250 kB
NUMBERS = [0, 1, 2, 3, -1, 64, 65, 2**31, 2**32 + 5, 2**62, 2**63, 2**64 + 1, 10**30, 10**400]
NUMBERS += [0.5, -0.5, 5.0, 1e-320, 1e-50, 1e39, 1e308, float("inf"), float("nan")]
OTHERS = [None, True, False, "", "7", "\ud800", "F16", "BF16", "I64", "float64", [], [[]], {}]
OTHERS += ["SGD", "Linear", "Residual", "Activation", "Whiten", "Tanh", "BatchRenorm", "RMSNorm"]
BENT = nn.Activation(lambda x: x + 0.1 * x * x, lambda x: 1 + 0.2 * x, name="bent")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    path = tmp_path_factory.mktemp("originals") / "model.safetensors"
    trained = [zoo.trained(name)[0] for name in zoo.STACKS]
    scheduled = nn.mlp([5, 4, 3], activation=BENT, norm="batch", seed=0)
    zoo.train(scheduled, "", optimizer=nn.SGD(nn.schedules.Step(0.01, 3), momentum=0.5))
    return [model.save(path) or path.read_bytes() for model in [*trained, scheduled]]


def split(content):
    """The header, the description and the tensors' bytes. With no checksum, edits get further."""
    (length,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + length])
    description = json.loads(header["__metadata__"]["fastnn"])
    del description["crc32"]
    return described(header, description), description, content[8 + length :]


def described(header, description):
    return header | {"__metadata__": {"fastnn": json.dumps(description)}}


def joined(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def places(tree):
    """Each container in a JSON tree, with each of its keys."""
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def edit(rng, tree):
    every = list(places(tree))
    (parent, key), (other, other_key) = (every[i] for i in rng.integers(len(every), size=2))
    match rng.integers(8):
        case 0:
            del parent[key]
        case 1:
            parent[key] = json.loads(json.dumps(other[other_key]))
        case 2:
            parent[key] = models.pick(rng, OTHERS)
        case 3 if isinstance(parent, list):
            parent.insert(rng.integers(len(parent)), parent[key])
        case _:
            parent[key] = models.pick(rng, NUMBERS)


def of_the_description(rng, content):
    header, description, data = split(content)
    edit(rng, description)
    return joined(described(header, description), data)


def of_the_header(rng, content):
    header, _, data = split(content)
    edit(rng, header)
    return joined(header, data)


def of_a_value(rng, content):
    header, _, data = split(content)
    entry = models.pick(rng, [entry for entry in header.values() if "dtype" in entry])
    dtype = np.dtype(f"{entry['dtype'][0].lower()}{int(entry['dtype'][1:]) // 8}")
    limits = np.iinfo(dtype) if dtype.kind == "i" else np.finfo(dtype)
    odd = [0, -1, limits.min, limits.max, *[np.nan, np.inf, 1e-42] * (dtype.kind == "f")]
    start, value = entry["data_offsets"][0], np.array(models.pick(rng, odd), dtype).tobytes()
    return joined(header, data[:start] + value + data[start + len(value) :])


def of_the_bytes(rng, content):
    in_header = 8 + struct.unpack_from("<Q", content)[0]
    at = int(rng.integers(models.pick(rng, [8, in_header, in_header, len(content)])))
    noise = rng.bytes(rng.integers(1, 9))
    before, after = content[:at], content[at:]
    flipped = bytes([after[0] ^ 1 << rng.integers(8)]) + after[1:]
    tails = [b"", flipped, flipped, noise + after, noise + after[len(noise) :], after[len(noise) :]]
    return before + models.pick(rng, tails)


def use(model, path):
    """Absurd weights may well diverge, but nothing else may go wrong."""
    x, y = (np.random.default_rng(0).standard_normal((8, width)) for width in models.widths(model))
    assert model.predict(x).shape == y.shape
    with contextlib.suppress(nn.DivergenceError):
        model.fit(x, y, loss="mse", epochs=1, freeze_statistics=False)
    model.save(path)
    assert nn.load(path, custom=BENT).layers == model.layers


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mutation", [of_the_description, of_the_header, of_a_value, of_the_bytes])
def test_a_mutated_file(mutation, originals, seeds, tmp_path):
    path, refusals = tmp_path / "model.safetensors", 0
    for rng in seeds(150 if mutation is of_a_value else 650):
        original = models.pick(rng, originals)
        path.write_bytes(mutation(rng, original))
        tracemalloc.start()
        try:
            model = nn.load(path, custom=BENT)
        except ValueError as error:
            model, refusals = None, refusals + 1
            assert str(error).startswith(f"cannot load {path}: ")
            assert len(str(error)) < 1000
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < MOST_BYTES
        if model and mutation is of_the_bytes:  # only what carries no meaning may have changed
            model.save(path)
            assert path.read_bytes() == original
        elif model:
            use(model, path)
    assert refusals
