"""Members overlap on a GPU, each on a stream of its own."""

import numpy as np

import fastnn as nn
from fastnn.cuda import interop
from tests.helpers import assert_same_state

X = np.random.default_rng(0).standard_normal((8, 2))
Y = X.sum(1)


def models():
    return [nn.mlp([2, 1], seed=i, device="cuda", precision="float64") for i in range(2)]


def test_members_equal_models_trained_alone(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)
    ensemble, folds = nn.Ensemble(models()), np.arange(8) % 2 == np.arange(2)[:, None]
    options = {"loss": "mse", "epochs": 3, "batch_size": 4}
    held = [(X, Y, ~fold) for fold in folds]
    histories = ensemble.fit(X, Y, sample_weight=folds, validation_data=held, **options)
    together = backend.to_host(ensemble.predict(backend.from_host(X)))
    for i, alone in enumerate(models()):
        history = alone.fit(X, Y, sample_weight=folds[i], validation_data=held[i], **options)
        assert history == histories[i]
        assert_same_state(ensemble[i].state_dict(), alone.state_dict())
        np.testing.assert_array_equal(together[i], alone.predict(X))
    np.testing.assert_array_equal(together, ensemble.predict(X))


def test_graphs_follow_the_queue_which_never_waits_for_them(simulated, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, simulated)
    driver, streams = simulated.device.driver, []
    replay = driver.replay

    def noted(stream, graph):
        assert driver.orders[-1] == (driver.default_stream, stream)
        streams.append(stream)
        replay(stream, graph)

    monkeypatch.setattr(driver, "replay", noted)
    nn.Ensemble(models()).fit(X, Y, loss="mse", epochs=3, callbacks=lambda *_: None)
    assert len(streams) == 4 and set(streams) <= set(simulated.device.side_streams)
    assert all(then != driver.default_stream for _, then in driver.orders)
