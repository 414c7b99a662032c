"""One call of `fit` or `partial_fit`, from its encoded rows to trained and weighed networks."""

from dataclasses import dataclass

import numpy as np

from fastnn import DivergenceError
from fastnn.sklearn import networks, parameters
from fastnn.sklearn.encoder import Packed
from fastnn.sklearn.ensemble import Ensemble
from fastnn.sklearn.intervals import Intervals
from fastnn.sklearn.linear import blend
from fastnn.sklearn.parameters import Parameters
from fastnn.sklearn.styles import Style
from fastnn.sklearn.targets import Numbers
from fastnn.sklearn.training import recipes, running, weighing
from fastnn.sklearn.training.importances import importances
from fastnn.sklearn.training.rows import Examples, Fold, Validation, held_out
from fastnn.sklearn.training.running import Curves, Run


@dataclass
class Session:
    """`own` is the user's validation set, and `seen` counts the rows of earlier calls."""

    p: Parameters
    ensemble: Ensemble
    packed: Packed
    examples: Examples
    strata: np.ndarray
    own: Validation | None
    partial: bool
    seen: int

    def train(self, styles: list[Style]) -> tuple[list[Curves], int]:
        """Returns the networks' curves, and the rows of an epoch. `styles` come in turn."""
        ensemble, p, folds = self.ensemble, self.p, self._folds()
        small = blend.smallness(ensemble.encoder, len(self.strata)) > 0
        blends = p.linear and folds[0].rows is not None and small
        variance, runs = 0.0 if self.partial else self.examples.variance(), []
        for i in range(len(ensemble.networks)):
            runs.append(
                self._run(i, styles[i % len(styles)], folds[i // ensemble.styles], variance)
            )
            runs[-1].keeps_outputs = blends
        # A later partial fit must not replace the statistics of all rows so far with its own.
        recalibrate = not (self.partial and self.seen)
        found = running.train(runs, ensemble.target, self.examples, p, recalibrate)
        for i, run in enumerate(runs):
            if styles[i % len(styles)].l1:
                run.network = networks.without_scale(run.network, ensemble.seed + i)
        runs, curves = self._survivors(runs, found)
        ensemble.networks = [run.network for run in runs]
        if not self.partial:
            if runs[0].fold.validation:
                self._weigh(runs, len(styles) > 1)
            ensemble.blend = self._blend(runs, curves) if blends else None
            ensemble.importances = importances(ensemble, self.packed, self.examples.weight)
        return curves, self._rows(folds[-1])

    def _folds(self) -> list[Fold]:
        ensemble, count = self.ensemble, -(-len(self.ensemble.networks) // self.ensemble.styles)
        if self.partial or self.own:
            return [Fold(self.examples.weight, self.own)] * count
        fraction = parameters.held_out_fraction(self.p, len(self.strata))
        masks = held_out(self.strata, fraction, ensemble.seed, count)
        return [Fold.of(self.examples, self.strata, mask, ensemble.encoder) for mask in masks]

    def _rows(self, fold: Fold) -> int:
        return len(self.strata) - (0 if fold.held is None else int(fold.held.sum()))

    def _run(self, position: int, style: Style, fold: Fold, variance: float) -> Run:
        ensemble, target = self.ensemble, self.ensemble.target
        network, fresh = (
            ensemble.networks[position].to(self.p.device),
            ensemble.steps_since_carried(),
        )
        if not self.partial:
            network.reset_optimizer()
        if style.l1:
            factors = np.ones(ensemble.encoder.n_features_out_)
            factors[ensemble.encoder.numbers_.ramps] = style.ramps
            network = networks.behind_scale(network, style.l1, factors, ensemble.seed + position)
        facts = target.sgd_factor, bool(fold.validation), self.partial, self.seen, fresh
        recipe = recipes.recipe(self.p, recipes.Job(self._rows(fold), variance, *facts), style)
        return Run(network, target, fold, recipe, self.p)

    def _survivors(
        self, runs: list[Run], found: list[Curves | None]
    ) -> tuple[list[Run], list[Curves]]:
        """A first fit goes on without the styles that have diverged, if any is left."""
        styles = self.ensemble.styles
        lost = {i % styles for i, each in enumerate(found) if each is None}
        if len(lost) == styles or (lost and self.seen):
            raise DivergenceError(recipes.divergence_advice(self.p, self.partial))
        self.ensemble.styles -= len(lost)
        kept = [(r, c) for i, (r, c) in enumerate(zip(runs, found)) if c and i % styles not in lost]
        return [run for run, _ in kept], [curves for _, curves in kept]

    def _weigh(self, runs: list[Run], mixed: bool) -> None:
        ensemble, target, shares = self.ensemble, self.ensemble.target, None
        mixed = mixed or ensemble.weights is not None
        if not mixed and not isinstance(target, Numbers):
            return
        held = weighing.HeldOut.of(runs, ensemble.styles, target)
        if mixed:
            shares = weighing.shares(target, held)
            ensemble.weights = weighing.spread(shares, len(runs))
        if isinstance(target, Numbers):
            predicted = ensemble.pooled(held.outputs.mT, shares).T
            ensemble.intervals = Intervals(predicted, held.y, held.weight)

    def _blend(self, runs: list[Run], curves: list[Curves]) -> blend.Blend:
        ensemble, trials, (_, y, weight) = self.ensemble, [], self.examples
        for i, (run, own) in enumerate(zip(runs, curves)):
            _, validation, rows, held = run.fold
            assert validation and rows is not None and held is not None
            counts = validation.examples.weight
            counts = np.ones(len(rows)) if counts is None else counts
            if ensemble.weights is not None:
                counts = counts * ensemble.weights[i] / ensemble.weights[: ensemble.styles].sum()
            trials.append(blend.Trial(rows, held, counts, own.outputs))
        return blend.Blend(ensemble.encoder, self.packed, ensemble.target, y, weight, trials)
