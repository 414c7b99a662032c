"""The parameters that both estimators have, and the networks that they come to for a table."""

import contextlib
import functools
import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import joblib
import numpy as np
from sklearn.utils._param_validation import (
    Interval,
    Options,
    StrOptions,
    validate_parameter_constraints,
)

import fastnn
from fastnn import arguments
from fastnn.cpu.runtime import team
from fastnn.formulas.activations import ACTIVATIONS, ActivationLayer
from fastnn.plan.backend import DTYPES, Precision
from fastnn.sklearn import styles
from fastnn.sklearn.styles import PLAIN, Style

_FOLDS = 5
_FEWER_FOLDS = {30_000: 2, 8000: 3, 4000: 4}  # from so many rows on, where styles are mixed
_MIXED_ROWS, _MIXED_FEATURES = 300, 4096  # the fewest and the most
_HELD_OUT_ROWS = 100  # that "auto" aims for, between a tenth and a fifth
_MOST_HELD_OUT = 10_000
_FEWEST_VALIDATED = 10  # with fewer rows, each is needed for training

_AUTO = StrOptions({"auto"})
_COUNT, _SHARE = Interval(Integral, 1, None, closed="left"), Interval(Real, 0, 1, closed="left")
_SIZE = Interval(Real, 0, None, closed="left")


@dataclass(eq=False, repr=False)
class Parameters:
    """They are stored as given, and checked by `fit`."""

    hidden_layer_sizes: Any = "auto"
    activation: Any = "gelu"
    _: KW_ONLY
    norm: str | None = None
    dropout: float | str = "auto"
    n_bins: int | str = "auto"
    n_networks: int | str = "auto"
    linear: bool = True
    solver: str = "auto"
    alpha: float | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: str = "cosine"
    learning_rate_init: float | str = "auto"
    power_t: float = 0.5
    max_iter: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    tol: float = 0.0
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = True
    validation_fraction: float | str = "auto"
    beta_1: float = 0.9
    beta_2: float = 0.99
    epsilon: float = 1e-8
    n_iter_no_change: float | str = "auto"
    max_fun: int = 15000
    n_jobs: int | None = None
    device: str = "cpu"
    precision: Precision = "float32"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", _COUNT, _AUTO],
        "activation": [StrOptions({"identity", "logistic", *ACTIVATIONS}), ActivationLayer],
        "norm": [str, None],  # `fastnn.mlp` knows the names
        "dropout": [_SHARE, _AUTO],
        "n_bins": [Interval(Integral, 0, None, closed="left"), _AUTO],
        "solver": [StrOptions({"auto", "adam", "sgd", "lbfgs"})],
        "alpha": [_SIZE, _AUTO],
        "learning_rate": [StrOptions({"cosine", "constant", "invscaling", "adaptive"})],
        "learning_rate_init": [Interval(Real, 0, None, closed="neither"), _AUTO],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "validation_fraction": [_SHARE, _AUTO],
        "epsilon": [Interval(Real, 1e-30, None, closed="left")],
        "n_iter_no_change": [_COUNT, Options(Real, {math.inf}), _AUTO],
        "max_fun": [_COUNT],
        "n_jobs": [_COUNT, Interval(Integral, None, -1, closed="right"), None],
        "device": "no_validation",  # type: ignore[dict-item]
        "precision": [StrOptions(set(DTYPES))],
        **{name: [_COUNT, _AUTO] for name in ("n_networks", "batch_size", "max_iter")},
        **{name: [_SIZE] for name in ("power_t", "tol")},
        **{name: [_SHARE] for name in ("momentum", "beta_1", "beta_2")},
        **{name: ["boolean"] for name in ("linear", "shuffle", "warm_start", "early_stopping")},
        "nesterovs_momentum": ["boolean"],
    }


def check(p: Parameters) -> None:
    """Raises scikit-learn's error for a bad parameter."""
    for name in p._parameter_constraints:
        value = getattr(p, name)
        known = type(value) in (str, int, float, bool) or value is None
        (_check_known if known else _check)(type(p), name, value)


def _check(kind: Any, name: str, value: Any) -> None:
    validate_parameter_constraints(kind._parameter_constraints, {name: value}, kind.__name__)


_check_known: Any = functools.lru_cache(512, typed=True)(_check)  # for `partial_fit` of a few rows


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def chosen(value: Any, auto: Any) -> Any:
    return auto if is_auto(value) else value


def threads(p: Parameters) -> contextlib.AbstractContextManager[None]:
    """Keeps to `n_jobs`."""
    if p.n_jobs is None:
        return contextlib.nullcontext()
    return team.at_most(
        int(p.n_jobs if p.n_jobs > 0 else max(joblib.cpu_count() + 1 + p.n_jobs, 1))
    )


def stops_early(p: Parameters) -> bool:
    return p.early_stopping and p.solver != "lbfgs"


def bins(p: Parameters, validated: bool) -> int | None:
    """Ramps make it easy to fit noise, so "auto" has them only beside early stopping."""
    return chosen(p.n_bins, None if validated else 0)


def lineup(p: Parameters, rows: int, features: int, validated: bool) -> tuple[list[Style], int]:
    """The styles that each fold has a network of, and the count of all networks."""
    suits = rows >= _MIXED_ROWS and features <= _MIXED_FEATURES and p.solver in ("auto", "adam")
    if validated and suits and p.learning_rate == "cosine":
        mixed = styles.mixed(rows)
        folds = next((count for least, count in _FEWER_FOLDS.items() if rows >= least), _FOLDS)
        if (count := chosen(p.n_networks, folds * len(mixed))) >= 2 * len(mixed):
            return mixed, count
    return [PLAIN], chosen(p.n_networks, _FOLDS if validated else 1)


def held_out_fraction(p: Parameters, rows: int) -> float:
    """At a fifth, each row of a small table is held out in one of the five folds."""
    if not stops_early(p) or not p.validation_fraction or rows < _FEWEST_VALIDATED:
        return 0.0
    if is_auto(p.validation_fraction):
        return min(max(_HELD_OUT_ROWS / rows, 0.1), 1 / _FOLDS, _MOST_HELD_OUT / rows)
    return max(float(p.validation_fraction), 2 / rows)


class Architecture(NamedTuple):
    """The widths and the dropout may be "auto"."""

    hidden_layer_sizes: Any
    activation: Any
    norm: str | None
    dropout: Any
    precision: Precision

    @classmethod
    def of(cls, p: Parameters) -> "Architecture":
        sizes = p.hidden_layer_sizes
        if not is_auto(sizes):
            listed = sizes if np.iterable(sizes) else [sizes]
            sizes = tuple(arguments.integer("each of hidden_layer_sizes", size) for size in listed)
        return cls(sizes, p.activation, p.norm, p.dropout, p.precision)

    def build(
        self, inputs: int, outputs: int, style: Style, seed: int, device: str
    ) -> fastnn.Sequential:
        renamed: dict[Any, Any] = {"logistic": "sigmoid", "identity": fastnn.LeakyReLU(1.0)}
        return fastnn.mlp(
            [inputs, *chosen(self.hidden_layer_sizes, style.widths), outputs],
            activation=renamed.get(self.activation, self.activation),
            norm=self.norm,
            dropout=chosen(self.dropout, style.dropout),
            seed=seed,
            device=device,
            precision=self.precision,
        )
