"""What the classifier and the regressor share: fitting."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state

from fastnn.cpu.schedule.program import expect_wide_layers
from fastnn.plan.backend import DTYPES
from fastnn.sklearn import parameters
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.fitted import FittedMLP, is_single
from fastnn.sklearn.labelled import Labelled
from fastnn.sklearn.linear import trend
from fastnn.sklearn.parameters import Architecture
from fastnn.sklearn.styles import PLAIN, Style
from fastnn.sklearn.targets import Target
from fastnn.sklearn.training import running
from fastnn.sklearn.training.rows import Examples, Features, Validation
from fastnn.sklearn.training.running import Curves
from fastnn.sklearn.training.session import Session

_SETTLING_ROWS = 128  # a network that has been trained on fewer has learned nothing worth keeping


class BaseMLP(FittedMLP):
    _started_with: dict[str, Any]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Trains on `X` of `(rows, columns)`: a frame, an array or a sparse matrix.

        `y` is `(rows,)` or `(rows, targets)`, and `sample_weight` is `(rows,)`.

        With `X_val` and `y_val`, those rows choose each network's best epoch, and all of `X` is
        trained on. Rows of weight 0 are left out of everything.
        """
        validation = None
        if X_val is not None and y_val is not None:
            validation = Labelled.checked(X_val, y_val, sample_weight_val, "_val")
        elif any(part is not None for part in (X_val, y_val, sample_weight_val)):
            raise ValueError("a validation set needs both X_val and y_val")
        return self._fit(Labelled.checked(X, y, sample_weight), validation)

    def _takes_streams(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit needs a solver that takes batches, and not 'lbfgs'")
        return True

    def _new_target(self, data: Labelled) -> Target:
        raise NotImplementedError

    def _check_warm_start(self, data: Labelled) -> None:
        """Raises if these targets cannot follow those so far."""

    def _weighted(self, target: Any, sets: list[Labelled]) -> list[Labelled]:
        """The training set and any validation set, with their final weights."""
        return sets

    def _strata(self, encoded: np.ndarray) -> np.ndarray:
        """A whole number for each row. Rows that share one are held out in proportion."""
        return np.zeros(len(encoded), int)

    def _fit(
        self,
        data: Labelled,
        validation: Labelled | None = None,
        partial: bool = False,
        target: Target | None = None,
    ) -> Self:
        parameters.check(self)
        with parameters.threads(self):
            if self.device == "cpu":  # they compile while the table is read
                expect_wide_layers(DTYPES[self.precision], DTYPES["float64"])
            curves = self._train(data, validation, partial, target)
        capped = self.solver == "lbfgs" and self.n_iter_ == self.max_fun
        limited = not partial and (capped or not parameters.is_auto(self.max_iter))
        if limited and 2 * sum(each.cut_short for each in curves) > len(curves):
            warnings.warn(
                f"Maximum iterations ({self.n_iter_}) reached while the loss was still falling; "
                f"raise {'max_fun' if capped else 'max_iter'}",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _train(
        self, data: Labelled, validation: Labelled | None, partial: bool, target: Target | None
    ) -> list[Curves]:
        resumes = hasattr(self, "_ensemble") and (partial or self.warm_start)
        seen, old = (self.t_, self._resumed()) if resumes else (0, None)
        target = old.target if old else target or self._new_target(data)
        if old and not partial:
            self._check_warm_start(data)
        data, *own = self._weighted(target, [data, validation] if validation else [data])
        (rows, y, weight), settled = data.counted(), seen >= _SETTLING_ROWS
        target, y = target.extended(y, settled)
        if old:
            encoder, packed = old.encoder.extended(data.X, rows, settled)
            ensemble, styles = old.extended(encoder, target, len(y)), [PLAIN]
        else:
            early = parameters.stops_early(self) and not partial
            encoder = TableEncoder(parameters.bins(self, early))
            packed = encoder.fit_pack(data.X, target.guides(y), rows)
            bias = (target.opening_bias if partial else target.bias)(y, weight)
            ensemble, styles = self._new_ensemble(encoder, target, bias, len(y), early, bool(own))
            ensemble.single = is_single(data.X)
        examples = Examples(self._features(encoder, packed, len(ensemble.networks)), y, weight)
        checks = self._validation(ensemble, *own) if own else None
        session = Session(self, ensemble, packed, examples, self._strata(y), checks, partial, seen)
        curves, epoch_rows = session.train(styles)
        shares = ensemble.weights
        losses = [each.kept_loss for each in curves]
        loss = sum(losses) / len(losses) if shares is None else float(shares @ losses)
        ensemble.note_loss(loss, min(len(y) / _SETTLING_ROWS, 1) if partial else 1)
        self._ensemble, self._started_with = ensemble, self._fixed()
        self._record(curves, resumes)
        self.t_: int = seen + self.n_iter_ * epoch_rows
        return curves

    def _new_ensemble(
        self,
        encoder: TableEncoder,
        target: Target,
        bias: np.ndarray,
        rows: int,
        early: bool,
        validated: bool,
    ) -> tuple[Ensemble, list[Style]]:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        ensemble = Ensemble(encoder, target, Architecture.of(self), seed)
        compared = rows if validated or parameters.held_out_fraction(self, rows) else 0
        styles, count = parameters.lineup(self, compared, encoder.n_features_out_, early)
        ensemble.styles = len(styles)
        for position in range(count):
            ensemble.add_network(styles[position % len(styles)], bias, self.device, self.solver)
        return ensemble, styles

    def _fixed(self) -> dict[str, Any]:
        """The parameters that cannot change while training goes on."""
        return Architecture.of(self)._asdict() | {
            "n_bins": self.n_bins,
            "n_networks": self.n_networks,
        }

    def _resumed(self) -> Ensemble:
        for name, new in self._fixed().items():
            if new != (old := self._started_with.get(name, new)):
                raise ValueError(
                    f"training cannot go on with {name} changed from {old!r} to {new!r}; "
                    "call fit with warm_start=False to start afresh"
                )
        return self._ensemble

    def _features(
        self, encoder: TableEncoder, packed: Packed, networks: int = 1
    ) -> np.ndarray | Features:
        return Features(encoder, packed, DTYPES[self.precision]).compact(networks)

    def _validation(self, ensemble: Ensemble, data: Labelled) -> Validation:
        encoder, (rows, y, weight) = ensemble.encoder, data.counted()
        y, packed = ensemble.target.encode(y), encoder.pack(data.X)
        packed = packed if rows is None else packed.take(rows)
        examples = Examples(self._features(encoder, packed), y, weight)
        lines = trend.lines(encoder, packed, trend.beyond(encoder, packed), noise=0)
        return Validation(examples, encoder, [*lines] if self.linear else [])

    def _record(self, curves: list[Curves], resumes: bool) -> None:
        if not resumes:
            self._read_by(self._fitted_reader())
            self.loss_curve_, self.validation_scores_ = [], None
        losses = _mean_curve([each.losses for each in curves])
        scores = _mean_curve([each.scores for each in curves])
        self.loss_curve_ += losses
        if scores:
            self.validation_scores_ = (self.validation_scores_ or []) + scores
        self.n_iter_, self.loss_ = len(losses), losses[-1]
        for epoch, loss in enumerate(losses if len(curves) > 1 and self.verbose > 1 else ()):
            print(running.report(epoch + 1, loss, scores[epoch : epoch + 1]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


def _mean_curve(curves: Sequence[list[float]]) -> list[float]:
    """A curve that ends before the others stays at its last value."""
    if len(curves) == 1:
        return list(curves[0])
    length = max(map(len, curves))
    return np.mean([curve + curve[-1:] * (length - len(curve)) for curve in curves], 0).tolist()
