"""fastnn as a contender. Another contender's module has those of these functions that it can.

Each returns the call to time. Those that take a `state` start from that state dict, and their calls
take and give NumPy arrays.
"""

import functools

import fastnn
from bench import cases
from fastnn import devices, ops

EPOCHS = 4
to_numpy = devices.to_host


def wait(result, device):
    """Returns once a GPU has computed `result`."""
    devices.backend_named(device).device.synchronize()


def kernel(op, arrays, device):
    """The op and its backward. The call returns the input's gradient, or else the op's result."""
    x, dy, weight, bias = map(devices.backend_named(device).from_host, arrays)
    forward, backward = getattr(ops, op.name), getattr(ops, f"{op.name}_backward", None)
    precision = op.precision if op.precision == "bfloat16" else None
    if op.name == "matmul":
        return lambda: forward(x, weight, precision=precision)
    if op.name == "linear":
        return lambda: (
            forward(x, weight, bias, precision=precision),
            backward(dy, x, weight, precision=precision),
        )[1][0]
    if op.name == "batch_norm_inference":
        var = devices.backend_named(device).from_host(arrays[2] ** 2)
        return lambda: forward(x, weight, bias, bias, var)
    if op.name.endswith("norm"):
        rest = {"group_norm": (cases.NORM_GROUPS, weight, bias), "rms_norm": (weight, 1e-5)}
        arguments = rest.get(op.name, (weight, bias))
        return lambda: backward(dy, x, weight, forward(x, *arguments)[1])[0]
    return lambda: (forward(x), backward(dy, x))[1]


def model_of(net, state=None, device="cpu"):
    options = {name: getattr(net, name) for name in ("activation", "norm", "dropout", "precision")}
    model = fastnn.mlp(net.sizes, **options, seed=0, device=device)
    if state:
        model.load_state_dict(state)
    return model


def optimizer_of(net):
    kind = fastnn.Adam if net.optimizer == "adam" else fastnn.SGD
    return kind(cases.LEARNING_RATES[net.optimizer])


def _training(net):
    return {"loss": "mse" if net.regression else "cross_entropy", "optimizer": optimizer_of(net)}


def trainer(net, x, y, device):
    """A call that runs whole epochs and returns the loss of each, and the steps in an epoch."""
    model, rows = model_of(net, device=device), len(x)
    there = devices.backend_named(device).from_host
    fit = functools.partial(
        model.fit,
        there(x),
        there(y),
        **_training(net),
        epochs=EPOCHS,
        batch_size=net.batch,
        sample_weight=cases.row_weights(net, rows),
        validation_data=(there(x[: rows // 4]), there(y[: rows // 4])) if net.validated else None,
        recalibrate=False,  # no peer measures population statistics
        progress=False,
    )
    return lambda: fit().loss, rows // net.batch


def stepper(net, state):
    """`step(x, y)` makes one update, and returns the loss before it."""
    return functools.partial(model_of(net, state).train_step, **_training(net))


def differentiator(net, state):
    """`passes(x, dy)` goes forward and then backward, to all gradients. It returns the input's."""
    model = model_of(net, state)
    return lambda x, dy: (model.forward(x), model.backward(dy))[1]


def predictor(net, state):
    return model_of(net, state).predict


def jacobian(net, state):
    return model_of(net, state).jacobian


def estimator(kind, **options):
    """An estimator that is not fitted."""
    import fastnn.sklearn

    return getattr(fastnn.sklearn, kind)(**options, dropout=0)
