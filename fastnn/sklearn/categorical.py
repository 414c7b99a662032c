"""Turns columns of labels into a bounded number of features, however many levels they have."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from fastnn.sklearn.columns import Matrix

_MOST_LEVELS = 64  # that a column gives a feature each
_FEWEST_ROWS = 3  # of a level in a column with more; rarer ones are pooled
_SMOOTHING = 5.0  # a level's mean target is shrunk as if by this many average rows
_OTHER, _MISSING = -1, -2


class CategoryEncoder:
    """One-hot features for each column's commonest levels, and mean targets if it has more."""

    def fit_transform(self, columns: list[np.ndarray], targets: np.ndarray | None) -> Matrix:
        """`targets` is `(rows, a few)` and of about unit scale. No row's features see its own."""
        counted = [_levels(labels) for labels in columns]
        self.levels = [levels for levels, _ in counted]
        self.crowded = [i for i, (_, crowded) in enumerate(counted) if crowded]
        codes = self._codes(columns)
        self.one_hot = OneHotEncoder(handle_unknown="ignore", dtype=np.float32)
        parts = [self.one_hot.set_output(transform="default").fit_transform(_common(codes))]
        counts = [len(levels) for levels in self.one_hot.categories_]
        self.owners = sparse.block_diag([sparse.csr_array(np.ones((1, n))) for n in counts], "csr")
        self.shares = self.owners.multiply(parts[0].sum(0, np.float64) / len(codes)).tocsr()
        self.means = []
        for target in targets.T if self.crowded and targets is not None else []:
            folds = KFold(shuffle=True, random_state=0)
            encoder = TargetEncoder(target_type="continuous", smooth=_SMOOTHING, cv=folds)
            self.means.append(encoder.set_output(transform="default"))
            parts.append(encoder.fit_transform(codes[:, self.crowded], target))
        return sparse.hstack(parts, "csr", np.float32)

    def transform(self, columns: list[np.ndarray]) -> Matrix:
        """A level that has no feature counts as the training rows' mix of those that have."""
        codes = self._codes(columns)
        flags = self.one_hot.transform(_common(codes))
        unknown = sparse.csr_array(1 - (flags @ self.owners.T).toarray())
        means = [encoder.transform(codes[:, self.crowded]) for encoder in self.means]
        return sparse.hstack([flags + unknown @ self.shares, *means], "csr", np.float32)

    def _codes(self, columns: list[np.ndarray]) -> np.ndarray:
        """Each label's rank by frequency. Rare and unseen ones are `_OTHER`."""
        return np.column_stack(
            [
                np.where(pd.isna(labels), _MISSING, levels.get_indexer(_index(labels)))
                for levels, labels in zip(self.levels, columns)
            ]
        )


def _index(labels: np.ndarray) -> pd.Index:
    """As objects, which match by equality: 1 is 1.0, whatever dtype a gap gave its column."""
    return pd.Index(labels, dtype=object, tupleize_cols=False)


def _levels(labels: np.ndarray) -> tuple[pd.Index, bool]:
    """The levels worth telling apart, commonest first, and whether there were too many."""
    codes, levels = pd.factorize(labels)
    counts = np.bincount(codes[codes >= 0])
    order, crowded = np.argsort(-counts, kind="stable"), len(levels) > _MOST_LEVELS
    return _index(levels[order[counts[order] >= _FEWEST_ROWS] if crowded else order]), crowded


def _common(codes: np.ndarray) -> np.ndarray:
    return np.where(codes < _MOST_LEVELS, codes, _OTHER)
