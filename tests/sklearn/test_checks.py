"""scikit-learn's own checks of an estimator, with the default settings."""

import contextlib
import re

import pytest
from sklearn.utils import estimator_checks

from fastnn.sklearn import MLPClassifier, MLPRegressor

REPEATED_ROWS = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "a repeated row falls into other batches than one row of twice the weight",
)


@estimator_checks.parametrize_with_checks(
    [MLPClassifier(), MLPRegressor()], expected_failed_checks=lambda _: REPEATED_ROWS
)
def test_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_column_names_are_checked(kind, monkeypatch):
    """Columns are matched by name, so the part that wants an error for another order is skipped."""
    raises = estimator_checks.raises

    def unless_reordered(*kinds, match, **options):
        if re.escape("same order") in match:
            return contextlib.nullcontext()
        return raises(*kinds, match=match, **options)

    monkeypatch.setattr(estimator_checks, "raises", unless_reordered)
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(max_iter=2))
