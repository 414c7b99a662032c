"""Numbers as targets."""

from typing import Any, ClassVar, Self

import numpy as np
from scipy import special
from sklearn.utils import check_array

import fastnn
from fastnn import arguments
from fastnn.formulas.losses import LossFunction
from fastnn.sklearn.features.distribution import FEWEST_VALUES, Distribution, Reservoir, serves
from fastnn.sklearn.targets import absurd
from fastnn.sklearn.targets.base import GUIDES, Target, weighted_sum

LARGEST_EXPONENT = 80.0
_WILD = 5  # in units of the scale
_POWERS = {
    fastnn.Poisson: 1.0,
    fastnn.Tweedie: None,
    fastnn.Gamma: 2.0,
}  # the losses on a logarithm
LOSSES: dict[str, Any] = {
    "squared_error": fastnn.MSE,
    "absolute_error": fastnn.MAE,
    "huber": fastnn.Huber,
    "quantile": fastnn.Quantile,
    "poisson": fastnn.Poisson,
    "tweedie": fastnn.Tweedie,
    "gamma": fastnn.Gamma,
}


def _loss_named(name: str, quantile: Any, power: float) -> LossFunction:
    if name == "quantile":
        return fastnn.Quantile(arguments.numbers("quantile", quantile, "(0, 1)"))
    return fastnn.Tweedie(power) if name == "tweedie" else LOSSES[name]()


class Numbers(Target):
    """Real targets, moved to about unit scale in float64. It has none until it is `extended`."""

    parts: ClassVar[dict[str, Any]] = {"_reservoir": Reservoir}

    quantiles: np.ndarray | None = None  # those of the outputs, if they were given as a list

    def __init__(self, columns: int, loss: str, quantile: Any, power: float = 1.5) -> None:
        """With a list of quantiles, the one column of `y` counts once for each."""
        self.loss = _loss_named(loss, quantile, power)
        if loss == "quantile" and np.ndim(quantile):
            self.quantiles, columns = np.array(quantile, np.float64), len(quantile)
        self.columns = self.outputs = columns
        self.activation = "exp" if type(self.loss) in _POWERS else "identity"
        self.center = self.scale = np.empty(0)
        self._reservoir: Reservoir | None = None
        self._suspects: list[list[float]] = [[] for _ in range(columns)]

    def encode(self, y: np.ndarray) -> np.ndarray:
        return self._scaled(self._tamed(y)[0])

    def _scaled(self, y: np.ndarray) -> np.ndarray:
        return np.maximum((y - self.center) / self.scale, self.loss.target_range[0])

    def extended(self, y: np.ndarray, settled: bool) -> tuple[Self, np.ndarray]:
        y, suspects = self._tamed(y)
        reservoir = (self._reservoir or Reservoir()).extended(y)
        new = self.replaced(_reservoir=reservoir, _suspects=suspects)
        if not len(self.scale):
            new.center, new.scale = self._units(y)
        elif reservoir.due and (len(reservoir.values) >= FEWEST_VALUES or not settled):
            values = reservoir.values  # of which the first had too few beside them to be judged
            tamed = np.column_stack([absurd.tamed(column, np.empty(0)) for column in values.T])
            center, scale = self._units(tamed)
            stale = (values[0] < values[-1]) & ~serves(self.center, self.scale, center, scale)
            if stale.any():
                new.center = np.where(stale, center, self.center)
                new.scale = np.where(stale, scale, self.scale)
        return new, new._scaled(y)

    def conversion(self, old: Self) -> tuple[np.ndarray, np.ndarray] | None:
        if self.scale is old.scale:
            return None
        if self.activation == "exp":
            return np.ones(self.outputs), np.log(old.scale / self.scale)
        return old.scale / self.scale, (old.center - self.center) / self.scale

    def _units(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's center and scale. Those of a loss that ignores outliers must do so too."""
        if self._is_robust:
            robust = Distribution(y)
            return robust.median, robust.scale
        spread: Any = fastnn.Unstandardize.from_data(y)
        if self.activation == "exp":
            return np.zeros(self.columns), np.where(spread.mean > 0, spread.mean, 1)
        return spread.mean, spread.std

    def _tamed(self, y: np.ndarray) -> tuple[np.ndarray, list[list[float]]]:
        """`y` in float64 with no absurd value, and the latest such values of each column."""
        if self.quantiles is not None:
            if y.shape[1] > 1:
                raise ValueError(f"a list of quantiles needs y of 1 column, got {y.shape[1]}")
            y = y.repeat(self.columns, 1)
        self._check_width(y)
        y = _real(y)
        if y.min() < (least := self.loss.target_range[0]):
            name, bound = type(self.loss).__name__.lower(), "above 0" if least else "of at least 0"
            raise ValueError(f"loss={name!r} needs y {bound}, got {y.min()}")
        return absurd.judged(
            y, self._reservoir.values if self._reservoir else y[:0], self._suspects
        )

    def activate(self, outputs: np.ndarray) -> np.ndarray:
        if self.activation == "exp":
            return np.exp(np.minimum(outputs, LARGEST_EXPONENT))
        return outputs

    def decode(self, mean: np.ndarray) -> np.ndarray:
        values = mean * self.scale + self.center
        if (quantiles := self.quantiles) is not None:  # which must not cross
            return np.sort(values)[:, quantiles.argsort().argsort()]
        return values if self.columns > 1 else values[:, 0]

    def bias(self, encoded: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        if self._is_robust:
            pairs = zip(encoded.T, np.broadcast_to(self._quantile, self.columns))
            return np.array([np.quantile(*p, method="inverted_cdf", weights=weight) for p in pairs])
        mean = np.average(encoded, 0, weight)
        return np.log(np.maximum(mean, 1 / len(encoded))) if self.activation == "exp" else mean

    @property
    def _is_robust(self) -> bool:
        return not isinstance(self.loss, fastnn.MSE) and self.activation != "exp"

    @property
    def _quantile(self) -> np.ndarray:
        return np.asarray(getattr(self.loss, "q", 0.5))

    def indicators(self, encoded: np.ndarray) -> np.ndarray:
        return encoded.clip(-_WILD, _WILD) if self._is_robust else encoded

    def row_losses(self, outputs: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        return self.misses(self.activate(outputs), encoded)

    def misses(self, mean: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """`row_losses` of activated outputs.

        Huber's counts as the absolute error. Wild targets must not drown the others' losses.
        """
        if self.activation == "exp":
            power = _POWERS[type(self.loss)] or vars(self.loss)["power"]
            return _half_deviance(encoded, mean + 1e-30, power)
        errors = self.indicators(encoded) - mean
        return errors * (self._quantile - (errors < 0)) if self._is_robust else np.square(errors)

    def pooled_losses(
        self, outputs: np.ndarray, weights: np.ndarray, encoded: np.ndarray
    ) -> np.ndarray:
        return self.misses(weighted_sum(weights, self.activate(outputs)), encoded)

    def surprise(self, losses: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """For Laplace or else normal errors, of whichever size in each column is likeliest."""
        power = 1 if self._is_robust else 2
        return weight.sum() / power * np.log(abs(weight @ losses) + 1e-30).sum(-1)

    def guides(self, encoded: np.ndarray) -> np.ndarray:
        return encoded[:, : GUIDES if self.quantiles is None else 1].clip(-_WILD, _WILD)

    def score(self, outputs: np.ndarray, encoded: np.ndarray, weight: np.ndarray | None) -> float:
        errors = np.average(np.square(self.activate(outputs) - encoded), 0, weight)
        spreads = np.average(np.square(encoded - np.average(encoded, 0, weight)), 0, weight)
        return float(1 - np.divide(errors, spreads, out=np.sign(errors), where=spreads > 0).mean())


def _half_deviance(y: np.ndarray, mean: np.ndarray, power: float) -> np.ndarray:
    if power == 1:
        return special.kl_div(y, mean)
    if power == 2:
        return np.log(mean / y) + y / mean - 1
    rising, falling = 2 - power, power - 1
    return mean**rising / rising + y / mean**falling / falling - y**rising / (rising * falling)


def _real(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "mM":
        raise TypeError(f"y must hold numbers, got dtype {y.dtype}")
    if y.dtype.kind in "biuf":
        return y.astype(np.float64, copy=False)
    return check_array(y, dtype=np.float64, input_name="y")
