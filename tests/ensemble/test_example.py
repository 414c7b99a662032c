"""The example's band covers what it says, and widens where there is no data."""

from tests.test_examples import example, numbers  # noqa: F401


def test_the_band_of_a_deep_ensemble(example):  # noqa: F811
    output = example("ensemble.py")
    assert 92 < numbers(r"([\d.]+)%", output)[0] < 98
    assert numbers(r"([\d.]+) times", output)[0] > 2
