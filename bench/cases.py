"""The one table of cases, with the data that every contender gets and the work that each holds."""

import itertools
import math
from typing import NamedTuple

import numpy as np

LEARNING_RATES = {"adam": 1e-3, "sgd": 0.02}
NORM_GROUPS = 4  # of group norm
ESTIMATOR_ROWS, ESTIMATOR_EPOCHS = 10_000, 5


def _notes(*notes: object) -> str:
    return "".join(f", {note}" for note in notes if note and note != "float32")


class Net(NamedTuple):
    """One output means squared error, and more mean cross-entropy."""

    sizes: tuple[int, ...]
    activation: str
    norm: str | None
    batch: int
    optimizer: str = "adam"
    precision: str = "float32"
    given: str = ""  # the input is "float64" or "strided", and not as the model would have it
    dropout: float = 0.0
    weighted: bool = False
    validated: bool = False  # on the first quarter of the rows, after each epoch

    @property
    def regression(self) -> bool:
        return self.sizes[-1] == 1

    @property
    def weights(self) -> int:
        return sum(a * b for a, b in itertools.pairwise(self.sizes))

    def __str__(self) -> str:
        runs = [(size, len(list(run))) for size, run in itertools.groupby(self.sizes)]
        widths = "-".join(f"{size}x{n}" if n > 1 else str(size) for size, n in runs)
        return f"{widths} {self.activation} @{self.batch}" + _notes(
            self.norm and f"{self.norm} norm",
            self.optimizer == "sgd" and "SGD",
            self.precision,
            self.given and f"{self.given} input",
            self.dropout and "dropout",
            self.weighted and "weights",
            self.validated and "validation",
        )


class Op(NamedTuple):
    """A function of `fastnn.ops`, with its backward if it has one. A product is `(m, k, n)`."""

    name: str
    shape: tuple[int, ...]
    precision: str = "float32"
    given: str = ""  # the first input is "transposed" or "strided"

    @property
    def is_product(self) -> bool:
        return self.name in ("matmul", "linear")

    def __str__(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))}{_notes(self.precision, self.given)}"


Case = Net | Op


class Group(NamedTuple):
    entry: str  # the test in `test_peers.py` that times it
    cases: dict[str, Case]


def _group(entry: str, *cases: Case) -> Group:
    return Group(entry, {str(case): case for case in cases})


def _ops(name: str, *shapes: tuple[int, ...], **options: str) -> list[Op]:
    return [Op(name, shape, **options) for shape in shapes]


NETS = {
    "approx": Net((2, 32, 32, 1), "tanh", None, 64),
    "small": Net((32, 128, 64, 2), "relu", "batch", 128),
    "paper": Net((784, 100, 100, 100, 10), "sigmoid", "batch", 60, "sgd"),
    "tabular": Net((54, 256, 256, 256, 7), "relu", "batch", 256),
    "wide": Net((784, 1024, 1024, 1024, 10), "relu", "batch", 1024),
    "field": Net((3, 64, 64, 64, 64, 1), "relu", None, 65536),
    "tall": Net((54, 256, 256, 256, 7), "relu", "batch", 16384),
    "huge": Net((1024, 4096, 4096, 4096, 1000), "relu", "batch", 4096),
}
_TINY = Net((3, 7, 5, 1), "tanh", None, 8)
_ODD = Net((37, 150, 75, 5), "relu", "batch", 200)
_DEEP = Net((16, *[48] * 12, 4), "silu", "batch", 96)
_BROAD = Net((300, 500, 500, 20), "gelu", None, 384)
_WIDEST = Net((100, 4096, 10), "relu", None, 64)
_PHYSICS = Net((6, 64, 64, 3), "tanh", None, 1)


_NARROW = (
    Net((3, *[18] * 5, 1), "tanh", None, 6000),
    Net((5, 12, 12, 3), "silu", None, 1000),
    Net((7, 36, 28, 1), "relu", None, 3000),
    Net((2, 9, 9, 9, 2), "gelu", None, 512),
)


def _at(net: Net, *batches: int) -> list[Net]:
    return [net._replace(batch=batch) for batch in batches]


# fmt: off
# The first three groups are the shapes that the kernels were developed on. The rest were not.
GROUPS = {
    "training": Group("fit", {n: NETS[n] for n in "approx small paper tabular wide".split()}),
    "inference": Group("predict", {
        f"{name}-{rows}": NETS[name]._replace(batch=rows)
        for name in ("approx", "paper", "tabular") for rows in (1, 16384)
    }),
    "kernels": _group(
        "op",
        *_ops("matmul", (128, 128, 128), (60, 784, 100), (2048, 2048, 2048)),
        *_ops("batch_norm", (256, 256), (16384, 512), (32, 64, 56, 56)),
        Op("tanh", (256, 1024)), Op("gelu", (256, 1024)),
    ),
    "fit": _group(
        "fit",
        _TINY, _ODD, _DEEP, _BROAD, _WIDEST,
        Net((20, 50, 3), "relu", None, 1, "sgd"),
        Net((10, 100, 1), "relu", None, 32),
        Net((9, 3, 3, 2), "tanh", "batch", 5000),
        Net((4, 33, 33, 1), "gelu", None, 100_000),
        Net((13, 65, 129, 17, 3), "elu", "layer", 500),
        Net((2000, 90, 2), "sigmoid", None, 50, "sgd"),
        Net((120, 200, 200, 1000), "relu", "batch", 100),
        Net((70, 720, 360, 1), "relu", "batch", 2500),
        Net((500, 2000, 1500, 30), "relu", None, 24),
    ),
    "fit-options": _group(
        "fit",
        _ODD._replace(given="float64"), _ODD._replace(given="strided"), _ODD._replace(dropout=0.2),
        _ODD._replace(weighted=True), _ODD._replace(validated=True),
        _ODD._replace(precision="float64"), _BROAD._replace(precision="float64"),
        _ODD._replace(precision="bfloat16"), _BROAD._replace(precision="bfloat16"),
    ),
    "train_step": _group("train_step", _TINY, _ODD, _DEEP, _BROAD, _ODD._replace(given="float64")),
    "backward": _group("backward", _TINY, _ODD, _DEEP, _BROAD),
    "predict": _group(
        "predict",
        *_at(_TINY, 1, 100_000), *_at(_ODD, 1, 30, 20_000), *_at(_DEEP, 1, 1000),
        *_at(_BROAD, 7, 3000), *_at(_WIDEST, 1, 500),
        _ODD._replace(batch=5000, given="float64"), _ODD._replace(batch=5000, given="strided"),
        _ODD._replace(batch=5000, precision="float64"),
    ),
    "narrow-fit": _group("fit", *_NARROW),
    "narrow-predict": _group("predict", *_NARROW),
    "jacobian": _group(
        "jacobian",
        *_at(_PHYSICS, 1, 10_000), *_at(_ODD, 300),
        Net((2, 50, 50, 40), "tanh", None, 1000), Net((100, 200, 1), "gelu", None, 2000),
    ),
    "estimator-fit": _group(
        "estimator_fit",
        *(Net((50, *hidden, outputs), "relu", None, 200)
          for hidden in [(100,), (128, 64, 64), (256, 256, 256)] for outputs in (5, 1)),
    ),
    "estimator-predict": _group(
        "estimator_predict",
        *(Net((50, *hidden, outputs), "relu", None, rows)
          for hidden in [(100,), (256, 256, 256)] for outputs in (5, 1) for rows in (1, 10_000)),
    ),
    "products": _group(
        "op",
        *_ops("matmul", (3, 5, 7), (33, 47, 29), (200, 300, 150), (1, 4096, 1000), (1000, 1000, 1),
              (100_000, 3, 17), (20, 50_000, 20), (1500, 12, 1500), (777, 1111, 999)),
        Op("matmul", (500, 700, 300), given="transposed"),
        Op("matmul", (300, 300, 300), given="strided"),
        *_ops("matmul", (70, 90, 110), (900, 1000, 1100), precision="float64"),
        Op("matmul", (900, 1000, 1100), "bfloat16"),
        *_ops("linear", (8, 20, 10), (1, 1000, 1000), (250, 130, 70), (3000, 400, 600)),
        Op("linear", (250, 130, 70), "float64"),
    ),
    "activations": _group(
        "op",
        *(Op(name, (300, 333)) for name in
          "relu leaky_relu sigmoid tanh gelu silu elu selu mish softplus sine".split()),
        *_ops("relu", (3, 7), (5000, 4096)), *_ops("gelu", (40, 50), (100_000, 100)),
        *(Op(name, (300, 333), "float64") for name in ("relu", "tanh", "gelu", "sine")),
        Op("silu", (300, 333), given="strided"),
    ),
    "batch-norms": _group(
        "op",
        *_ops("batch_norm", (8, 5), (100_000, 3), (20_000, 20), (500, 100), (30, 4096),
              (256, 100, 2), (64, 200, 3, 3), (48, 96, 7, 7), (10, 3, 224, 224), (4, 1, 100_000)),
        *_ops("batch_norm", (500, 100), (16, 24, 28, 28), precision="float64"),
        *_ops("batch_norm_inference", (1, 100), (100_000, 3), (500, 100), (48, 96, 7, 7)),
    ),
    "row-norms": _group(
        "op",
        *_ops("layer_norm", (4, 10), (100_000, 3), (500, 100), (3000, 768), (6, 50_000)),
        Op("layer_norm", (500, 100), "float64"),
        *_ops("rms_norm", (64, 64), (3000, 768)),
        *_ops("group_norm", (500, 100), (64, 200, 3, 3), (16, 24, 28, 28)),
        *_ops("instance_norm", (64, 200, 3, 3), (10, 3, 224, 224)),
    ),
}
_GPU_GROUPS = {
    "training": Group("fit", {n: NETS[n] for n in "approx paper tabular field tall huge".split()}),
    "kernels": _group(
        "op",
        *_ops("matmul", (1024, 1024, 1024), (4096, 4096, 4096)),
        *_ops("batch_norm", (65536, 1024), (128, 256, 56, 56)), Op("gelu", (65536, 1024)),
    ),
}
# fmt: on


def groups_on(device: str) -> dict[str, Group]:
    """A GPU has larger headline cases, and only the entry points that queue their work."""
    if device == "cpu":
        return GROUPS
    return {name: g for name, g in (GROUPS | _GPU_GROUPS).items() if g.entry in ("fit", "op")}


def find(key: str, device: str, precision: str) -> tuple[str, Case]:
    """The entry point and the case of "group/case". `precision` stands in for float32."""
    title, name = key.split("/")
    entry, cases = groups_on(device)[title]
    case = cases[name]
    return entry, case._replace(precision=precision) if case.precision == "float32" else case


def dtype_of(case: Case) -> type:
    return np.float64 if case.precision == "float64" else np.float32


def as_given(case: Case, x: np.ndarray) -> np.ndarray:
    """The same values, laid out as the case gives them."""
    if case.given == "strided":
        return np.repeat(x, 2, axis=-1)[..., ::2]
    if case.given == "transposed":
        return np.asfortranarray(x)
    return x.astype(case.given or x.dtype, copy=False)


def operands(op: Op) -> list[np.ndarray]:
    """`x`, `dy`, a weight and a bias. A `matmul` multiplies `x` by the weight."""
    shapes = [op.shape, op.shape, op.shape[1], op.shape[1]]
    if op.is_product:
        m, k, n = op.shape
        shapes = [(m, k), (m, n), (k, n) if op.name == "matmul" else (n, k), n]
    rng = np.random.default_rng(0)
    x, *rest = (rng.standard_normal(shape, dtype_of(op)) for shape in shapes)
    return [as_given(op, x), *rest]


def rows_of_data(net: Net, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets of a task that can be learned."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, net.sizes[0]), dtype_of(net))
    scores = x @ rng.standard_normal((net.sizes[0], net.sizes[-1]), x.dtype)
    y = np.sin(scores / net.sizes[0] ** 0.5) if net.regression else scores.argmax(1)
    return as_given(net, x), y


def epoch_of_data(net: Net, device: str) -> tuple[np.ndarray, np.ndarray]:
    """Whole batches, few enough for an epoch to be short."""
    affordable, fewest = (1e9, 4) if device == "cpu" else (6e11, 8)
    steps = min(affordable / (net.weights * net.batch), 5e7 / (net.batch * net.sizes[0]))
    steps = min(steps, 5e5 / net.batch) if device == "cpu" else steps
    return rows_of_data(net, int(np.clip(steps, fewest, 1000)) * net.batch)


def row_weights(net: Net, rows: int) -> np.ndarray | None:
    return np.random.default_rng(0).uniform(0.5, 1.5, rows).astype("f4") if net.weighted else None


def work(entry: str, case: Case) -> tuple[int, int]:
    """The multiply-adds in a call's or a step's products, and the values that it must touch."""
    if isinstance(case, Op):
        if case.is_product:
            (m, k, n), products = case.shape, 1 if case.name == "matmul" else 3
            return products * m * k * n, products * (m * k + k * n + m * n)
        return 0, math.prod(case.shape) * (2 if case.name.endswith("inference") else 5)
    (inputs, *_, outputs), rows, weights = case.sizes, case.batch, case.weights
    data = rows * (inputs + outputs)
    if entry == "jacobian":  # in the cheaper direction, where the first product is only a copy
        reverse = outputs * (weights - outputs * case.sizes[-2])
        forward = inputs * (weights - inputs * case.sizes[1])
        return rows * (weights + min(reverse, forward)), weights + rows * inputs * (1 + outputs)
    if entry.endswith("predict"):
        return rows * weights, weights + data
    if entry == "backward":
        return 3 * rows * weights, 3 * weights + 2 * data
    moments = 2 if case.optimizer == "adam" else 0
    return rows * (3 * weights - inputs * case.sizes[1]), (3 + 2 * moments) * weights + data
