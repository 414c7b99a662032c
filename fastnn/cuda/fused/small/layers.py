"""The kernels of a hidden layer. A block takes 16 features of some rows; a cluster, of all rows.

Activations and their gradients are stored transposed, with a feature in each row. A half warp
finishes one feature, so its statistics take a few shuffles.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, shared_pointer, unroll
from fastnn.cuda.fused import scoring, tiles
from fastnn.cuda.fused.neurons import NeuronOptions
from fastnn.cuda.fused.small import products
from fastnn.cuda.fused.small.exchange import MAILBOX_BYTES, exchange
from fastnn.cuda.fused.small.products import THREADS, WARPS, Side
from fastnn.cuda.fused.staging import Staged, pitch_of, step_of
from fastnn.cuda.fused.tiles import SIDE, ZERO, Matrix
from fastnn.cuda.kernels import table
from fastnn.formulas import norms
from fastnn.formulas.elementary import Real
from fastnn.plan.lowering import Objective
from fastnn.plan.operations import Statistics
from fastnn.plan.parameters import padded

_ONE = np.float32(1)
# Past the L1 cache, which may hold an earlier step's values if the kernel has started early.
_load, _load_double = ptx.loader(np.float32, hint="cg"), ptx.loader(np.float64, hint="cg")


class Variant(NamedTuple):
    """What a hidden layer's kernels are compiled for."""

    precision: str
    height: int  # the tiles of rows that a block takes
    bands: int  # of rows; with a norm, their blocks form a cluster
    features: int
    statistics: Statistics | None  # None without a norm

    @property
    def pitch(self) -> int:
        return SIDE * self.height * self.bands


class Norm(NamedTuple):
    """The addresses of a norm's vectors, or 0 for those that it lacks; and its options."""

    weight: int
    bias: int
    dweight: int
    dbias: int
    stored_mean: int
    stored_var: int
    mean: int  # and `rstd`, as the forward pass used them
    rstd: int
    eps: float
    momentum: float


class Layer(NamedTuple):
    """The addresses of a block's parameters and workspace, and its options."""

    weight: int
    bias: int
    norm: Norm
    neuron: NeuronOptions
    y: int
    z: int
    slopes: int
    dz: int


@device_function
def _entry(vector: int, feature: int, default: Real) -> Real:
    return _load(vector + 4 * feature) if vector else default


def _place(height: int) -> DeviceFunction:
    """The device function that gives this thread's feature, and the first of its `height` rows."""

    @device_function
    def place() -> tuple[int, int]:
        feature, row = products.position(cuda.threadIdx.x)
        return SIDE * cuda.blockIdx.y + feature, SIDE * height * cuda.blockIdx.x + row

    return place


def _matrix(rows: int, columns: int, pitch: int) -> DeviceFunction:
    """The device function from an address to the matrix of this shape there."""
    return device_function(lambda address: Matrix(address, pitch, rows, columns))


def _weights(inputs: int, outputs: int) -> DeviceFunction:
    return _matrix(inputs, padded(outputs), padded(outputs))


def _activations(features: int, variant: Variant) -> DeviceFunction:
    return _matrix(features, variant.pitch, variant.pitch)


@functools.cache
def forward_kernel(variant: Variant, activate: DeviceFunction, inputs: int, first: bool) -> Kernel:
    """`y = activate(norm(x @ weight + bias))`. The `first` layer's `x` is not transposed."""
    (precision, height, members, features, statistics), pitch = variant, variant.pitch
    normalizes, measures = statistics is not None, statistics is Statistics.TRACK
    (open_mailbox, add_up), place = exchange(members if measures else 1), _place(height)
    sides = Side(1, transposed=True), Side(height, transposed=not first)
    multiply = products.product(precision, *sides, inputs, awaits=not first)
    weights = _weights(inputs, features)
    below = _activations(inputs, variant)
    x_pitch = pitch_of(inputs)
    mailbox = products.scratch_bytes(height)

    @kernel(
        threads=THREADS,
        blocks=products.residents(height),
        shared=mailbox + MAILBOX_BYTES,
        cluster=members if measures else 1,
        overlaps=True,
        quick_division=True,
    )
    def forward_layer(layer: Layer, x: int, rows: int, batch: int) -> None:
        (feature, row), norm, z = place(), layer.norm, cuda.local.array(height, np.float32)
        open_mailbox(tiles.origin() + mailbox)
        if first:
            ptx.await_predecessor()  # which updates the parameters
        noise, bias = table.noise_of(batch), _entry(layer.bias, feature, ZERO)
        if normalizes:
            gain, offset = _entry(norm.weight, feature, _ONE), _entry(norm.bias, feature, ZERO)
            stored_mean = _load_double(norm.stored_mean + 8 * feature)
            stored_var = _load_double(norm.stored_var + 8 * feature)
        top, share = SIDE * height * cuda.blockIdx.x, 1.0 / rows
        source = Matrix(x, x_pitch, rows, inputs) if first else below(x)
        multiply(weights(layer.weight), SIDE * cuda.blockIdx.y, source, top)
        for i in unroll(height):
            z[i] = products.total(i) + bias

        if normalizes:
            mean, var, count, m2 = stored_mean, stored_var, np.float64(rows), 0.0
            if measures:
                # No shift is needed: these sums lose less than `z` did in being rounded to float32.
                total, squares = 0.0, 0.0
                for i in unroll(height):
                    value = np.float64(z[i] if row + SIDE * i < rows else ZERO)
                    total, squares = total + value, squares + value * value
                total, squares = add_up(tiles.origin() + mailbox, total, squares)
                _, mean, m2 = norms.from_shifted_sums(count, 0.0, total, squares)
                var = m2 * share
            rstd = norms.inverse_deviation(var, norm.eps)
            center, scale, shift = norms.forward_terms(mean, rstd, gain, offset)

        for i in unroll(height):
            value, at = z[i], feature * pitch + row + SIDE * i
            if normalizes:
                pointer(layer.z, np.float32)[at] = value
                value = norms.normalize(value, center, scale, shift)
            y, slope = activate(value, layer.neuron, noise, row + SIDE * i, feature)
            live = row + SIDE * i < rows
            pointer(layer.y, np.float32)[at] = y if live else ZERO
            pointer(layer.slopes, np.float32)[at] = slope if live else ZERO

        if normalizes and row == 0:
            pointer(norm.mean, np.float64)[feature] = mean
            pointer(norm.rstd, np.float64)[feature] = rstd
            if measures and feature < features:
                mean, var = norms.track(stored_mean, stored_var, count, mean, m2, norm.momentum)
                pointer(norm.stored_mean, np.float64)[feature] = mean
                pointer(norm.stored_var, np.float64)[feature] = var

    return forward_layer


class _NormBackward(NamedTuple):
    """The way back from a layer's `dy` to its `dz`.

    `recall(layer, saved, rows)` starts to load what the forward pass left, partly into a local
    array of `2 * height` floats. `finish(layer, dy, saved, recalled, rows, mailbox)` stores `dz`.
    """

    cluster: int
    open: DeviceFunction
    recall: DeviceFunction
    finish: DeviceFunction


@functools.cache
def _norm_backward(variant: Variant) -> _NormBackward:
    (_, height, members, _, statistics), pitch = variant, variant.pitch
    normalizes, measures = statistics is not None, statistics is Statistics.TRACK
    cluster = members if normalizes else 1
    (open_mailbox, add_up), place = exchange(cluster), _place(height)

    @device_function
    def recall(layer: Layer, saved: np.ndarray, rows: int) -> tuple[Real, ...]:
        (feature, row), norm = place(), layer.norm
        for i in unroll(height):
            at = 4 * (feature * pitch + row + SIDE * i)
            saved[i] = _load(layer.slopes + at)
            saved[height + i] = _load(layer.z + at) if normalizes else ZERO
        if not normalizes:
            return 0.0, 1.0, _ONE, 0.0
        mean, rstd = _load_double(norm.mean + 8 * feature), _load_double(norm.rstd + 8 * feature)
        return mean, rstd, _entry(norm.weight, feature, _ONE), 1.0 / rows if measures else 0.0

    @device_function
    def finish(
        layer: Layer, dy: np.ndarray, saved: np.ndarray, recalled: tuple, rows: int, mailbox: int
    ) -> None:
        (feature, row), norm, (mean, rstd, gain, share) = place(), layer.norm, recalled
        for i in unroll(height):
            dy[i] *= saved[i]
        if normalizes:
            center, scale, _ = norms.forward_terms(mean, rstd, gain, ZERO)
            total, moment = 0.0, 0.0
            for i in unroll(height):
                total += np.float64(dy[i])
                moment += np.float64(dy[i]) * np.float64(saved[height + i] - center)
            total, moment = add_up(mailbox, total, moment)
            dweight, dbias, offset, tilt = norms.backward_terms(
                total, moment, share, mean, rstd, center
            )
            for i in unroll(height):
                dz = norms.normalize_backward(dy[i], saved[height + i], center, scale, offset, tilt)
                dy[i] = dz if row + SIDE * i < rows else ZERO
            if norm.dweight != 0 and row == 0:
                pointer(norm.dweight, np.float32)[feature] = dweight
                pointer(norm.dbias, np.float32)[feature] = dbias
        for i in unroll(height):
            pointer(layer.dz, np.float32)[feature * pitch + row + SIDE * i] = dy[i]

    return _NormBackward(cluster, open_mailbox, recall, finish)


@functools.cache
def backward_kernel(variant: Variant, outputs: int) -> Kernel:
    """A layer's `dz`, from the weights and the `dz` of the layer above, which has `outputs`."""
    (cluster, open_mailbox, recall, finish), height = _norm_backward(variant), variant.height
    mailbox, saves = products.scratch_bytes(height), 2 * height
    sides = Side(1, transposed=False), Side(height, transposed=True)
    multiply = products.product(variant.precision, *sides, outputs, awaits=True)
    weights, above = _weights(variant.features, outputs), _activations(outputs, variant)

    @kernel(
        threads=THREADS,
        blocks=products.residents(height),
        shared=mailbox + MAILBOX_BYTES,
        cluster=cluster,
        overlaps=True,
    )
    def backward_layer(layer: Layer, weight: int, dz: int, rows: int) -> None:
        dy, saved = cuda.local.array(height, np.float32), cuda.local.array(saves, np.float32)
        open_mailbox(tiles.origin() + mailbox)
        recalled = recall(layer, saved, rows)
        top = SIDE * height * cuda.blockIdx.x
        multiply(weights(weight), SIDE * cuda.blockIdx.y, above(dz), top)
        for i in unroll(height):
            dy[i] = products.total(i)
        finish(layer, dy, saved, recalled, rows, tiles.origin() + mailbox)

    return backward_layer


def last_layer_bytes(height: int, outputs: int) -> int:
    """The shared memory of `last_layer_kernel`."""
    width = tiles.count(outputs)
    pitch = SIDE * width + 1
    return products.scratch_bytes(height * width) + MAILBOX_BYTES + 4 * pitch * SIDE * (height + 1)


@functools.cache
def last_layer_kernel(
    variant: Variant, activate: DeviceFunction, objective: Objective, outputs: int
) -> Kernel:
    """The last layer, the loss, and the way back to the `dz` of the last hidden layer.

    Each block computes its rows' outputs for itself, which is quicker than waiting for another's.
    """
    (cluster, open_mailbox, recall, finish), height = _norm_backward(variant), variant.height
    width, wants, fetch_targets, score = scoring.scorer(objective, outputs, lanes=SIDE)
    sides = Side(height, transposed=True), Side(width, transposed=True)
    inputs, rows = variant.features, variant.pitch
    multiply = products.product(variant.precision, *sides, inputs, awaits=False)
    last_weights, below = _weights(inputs, outputs), _activations(inputs, variant)
    # Shared memory holds the outputs' gradients for the block's rows, then its features' weights.
    mailbox, pitch = products.scratch_bytes(height * width), SIDE * width + 1
    saves, wanted_shape = 2 * height, (height, wants)

    @kernel(
        threads=THREADS,
        blocks=products.residents(height * width),
        shared=last_layer_bytes(height, outputs),
        cluster=cluster,
        overlaps=True,
        quick_division=True,
    )
    def turn_around(layer: Layer, last: Layer, staged: Staged, number: int) -> None:
        dy, saved = cuda.local.array(height, np.float32), cuda.local.array(saves, np.float32)
        x, slopes = cuda.local.array(width, np.float32), cuda.local.array(width, np.float32)
        bias = cuda.local.array(width, np.float32)
        wanted = cuda.local.array(wanted_shape, np.float32)
        gradients = shared_pointer(tiles.origin() + mailbox + MAILBOX_BYTES, np.float32)
        step, top = step_of(staged, number), SIDE * height * cuda.blockIdx.x
        major, minor = products.position(cuda.threadIdx.x)
        feature, weights = SIDE * cuda.blockIdx.y + major, (SIDE * height + major) * pitch

        open_mailbox(tiles.origin() + mailbox)
        for i in unroll(height):
            fetch_targets(wanted[i], step, top + SIDE * i + major)
        for j in unroll(width):
            bias[j] = _entry(last.bias, SIDE * j + minor, ZERO)
            at = last.weight + 4 * (SIDE * (feature * width + j) + minor)
            gradients[weights + SIDE * j + minor] = _load(at) if feature < inputs else ZERO
        ptx.await_predecessor()
        recalled = recall(layer, saved, step.rows)
        multiply(below(layer.y), top, last_weights(last.weight), 0)

        # Here a half warp has a row, and in `finish` a feature.
        loss = 0.0
        for i in unroll(height):
            row = top + SIDE * i + major
            for j in unroll(width):
                value = products.total(i * width + j) + bias[j]
                x[j], slopes[j] = activate(value, last.neuron, 0, 0, 0)
            loss += score(x, wanted[i], step, row)
            for j in unroll(width):
                column, dz = SIDE * j + minor, x[j] * slopes[j]
                gradients[(SIDE * i + major) * pitch + column] = dz
                if cuda.blockIdx.y == 0:
                    pointer(last.dz, np.float32)[column * rows + row] = dz
        cuda.syncthreads()

        for i in unroll(height):
            dy[i] = ZERO
        for column in unroll(outputs):
            weight = gradients[weights + column]
            for i in unroll(height):
                dy[i] += gradients[(SIDE * i + minor) * pitch + column] * weight
        finish(layer, dy, saved, recalled, step.rows, tiles.origin() + mailbox)
        if cuda.blockIdx.y == 0:
            loss = tiles.lane_sum(loss, 32)
            if cuda.threadIdx.x & 31 == 0:
                slot = WARPS * cuda.blockIdx.x + (cuda.threadIdx.x >> 5)
                pointer(step.result, np.float64)[slot] = loss

    return turn_around
