"""scikit-learn's own checks of an estimator, with the default settings."""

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
def test_column_names_are_checked(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(max_iter=2))
