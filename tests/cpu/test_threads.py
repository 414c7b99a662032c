"""Work that is large enough for threads to run at once and out of step."""

import pytest

import fastnn
from fastnn.cpu.runtime import team
from tests.helpers import assert_close, table


@pytest.mark.parametrize("threads", [2, 5, 8])
@pytest.mark.parametrize("norm", [None, "layer"])
def test_threads_that_run_ahead_keep_to_their_own_rows(monkeypatch, threads, norm):
    """In a sweep over many chunks they do not wait for each other, and the last chunk is short."""
    model = fastnn.mlp([16, 128, 128, 4], activation="tanh", norm=norm, seed=0)
    x, y = table(100_003, 16)

    def results():
        loss = model.evaluate(x, y, loss="cross_entropy")
        return model.predict(x), model.jacobian(x[:5001]), loss

    monkeypatch.setattr(team, "_threads", 1)
    expected = results()
    monkeypatch.setattr(team, "_threads", threads)
    for _ in range(3):
        outputs, slopes, loss = results()
        assert_close(outputs, expected[0], 1e-5)
        assert_close(slopes, expected[1], 1e-5)
        assert loss == pytest.approx(expected[2], 1e-6)
