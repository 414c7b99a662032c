import numba
import numpy as np
import pytest
from scipy import stats

from fastnn.formulas.random import IN_ORDER, shuffled


@numba.njit
def shuffles(count, first_key, keys):
    return np.array(
        [[shuffled(i, count, first_key + key) for i in range(count)] for key in range(keys)]
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4, 17, 1000, 65537])
def test_a_shuffle_is_a_permutation(count):
    assert (np.sort(shuffles(count, 2**61, 5)) == np.arange(count)).all()
    assert (shuffles(count, IN_ORDER, 1) == np.arange(count)).all()


@pytest.mark.parametrize("count", [3, 10, 50])
def test_every_row_is_as_likely_at_every_position(count):
    orders = shuffles(count, 0, 400 * count)
    counts = np.array([np.bincount(column, minlength=count) for column in orders.T])
    assert stats.chi2_contingency(counts).pvalue > 1e-4


def test_batches_of_sorted_data_vary_as_random_ones_do():
    means = shuffles(60000, 0, 4).reshape(-1, 60).mean(1) / 60000
    assert means.std() == pytest.approx((12 * 60) ** -0.5, 0.05)


def test_positions_past_32_bits():
    count, send = 2**40 + 3, numba.njit(lambda position, count: shuffled(position, count, 7))
    found = {send(count - 1 - i, count) for i in range(1000)}
    assert len(found) == 1000
    assert 2**39 < max(found) < count
