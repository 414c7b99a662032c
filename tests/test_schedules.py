import numpy as np

from fastnn import schedules


def test_step():
    np.testing.assert_allclose(schedules.Step(2, 2, 0.5)(range(5)), [2, 2, 1, 1, 0.5])


def test_exponential():
    np.testing.assert_allclose(schedules.Exponential(2, 0.5)(range(3)), [2, 1, 0.5])


def test_cosine_warms_up_falls_and_stays():
    rates = schedules.Cosine(4, steps=5, warmup=2, final_lr=2)(range(7))
    np.testing.assert_allclose(rates, [2, 4, 4, 3.5, 2.5, 2, 2])


def test_cosine_is_above_zero_for_all_its_steps():
    schedule = schedules.Cosine(1e-3, steps=10**9)
    assert schedule(10**9 - 1) > schedule(10**9) == 0
