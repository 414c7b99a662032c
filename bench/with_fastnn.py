"""fastnn as a contender. Each contender's module has these functions.

`kernel`, `trainer` and `predictor` return the call to time. A kernel call is a product, or an op's
forward and backward; it returns the product or the input's gradient. A training call runs whole
epochs, and returns the loss of each.
"""

import numpy as np

import fastnn
from bench.cases import LEARNING_RATES
from fastnn import devices, ops

to_numpy = devices.to_host


def wait(result, device):
    if device != "cpu":
        devices.backend_named(device).device.synchronize()


def kernel(op, arrays, device, precision):
    a, b, weight, bias = map(devices.backend_named(device).from_host, arrays)
    if op == "matmul":
        return lambda: ops.matmul(a, b, precision=precision)
    if op == "batch_norm":
        return lambda: ops.batch_norm_backward(b, a, weight, ops.batch_norm(a, weight, bias)[1])[0]
    forward, backward = getattr(ops, op), getattr(ops, f"{op}_backward")
    return lambda: (forward(a), backward(b, a))[1]


def model_of(net, **options):
    return fastnn.mlp(net.sizes, activation=net.activation, norm=net.norm, seed=0, **options)


def trainer(net, x, y, device, precision):
    model = model_of(net, device=device, precision=precision)
    x, y = map(devices.backend_named(device).from_host, (x, y))
    kind = fastnn.Adam if net.optimizer == "adam" else fastnn.SGD
    options = {
        "loss": "mse" if net.regression else "cross_entropy",
        "optimizer": kind(LEARNING_RATES[net.optimizer]),
        "batch_size": net.batch,
        "recalibrate": False,  # no peer measures population statistics
        "progress": False,
    }
    return lambda: model.fit(x, y, epochs=4, **options).loss


def predictor(net, state: dict[str, np.ndarray]):
    model = model_of(net)
    model.load_state_dict(state)
    return model.predict
