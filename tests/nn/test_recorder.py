import numpy as np
import pytest

import fastnn as nn
from tests import reference
from tests.helpers import assert_close, assert_same_state, table

X, Y = table(200)
LAYERS = (
    nn.Linear(5, 9),
    nn.BatchNorm(9),
    nn.Sigmoid(),
    nn.Dropout(),
    nn.Residual(nn.Tanh()),
    nn.Linear(9, 3),
)


def test_it_records_inputs_and_gradients_from_inside_blocks(device):
    model = nn.Sequential(*LAYERS, seed=0, device=device)
    recorder = nn.Recorder(X, Y, loss="cross_entropy", layers=[0, 2, 3, -1])
    model.fit(X, Y, loss="cross_entropy", epochs=3, batch_size=50, callbacks=[recorder])
    assert recorder.steps == [4, 8, 12]
    twin = reference.Model(model)
    for position in (0, 2, 3, 5):
        before = [*LAYERS[:position], *[nn.Dropout()] * (6 - position)]
        inputs = twin.forward(X, layers=before)[0]
        logits, backward = twin.forward(
            inputs, layers=[*[nn.Dropout()] * position, *LAYERS[position:]]
        )
        gradient = backward(reference.row_losses(nn.CrossEntropy(), logits, Y)[1], {})
        assert_close(
            recorder.percentiles[str(position)][-1], np.percentile(inputs, [15, 50, 85], 0), 1e-5
        )
        expected = np.sqrt(np.square(gradient).sum(1).mean())
        assert recorder.gradient_norms[str(position)][-1] == pytest.approx(expected, 1e-5)


def test_it_takes_the_activations_by_default_and_changes_nothing(device):
    plain, watched = (nn.Sequential(*LAYERS, seed=0, device=device) for _ in "ab")
    recorder = nn.Recorder(X[:50], q=[50])
    plain.fit(X, Y, loss="cross_entropy", epochs=2, recalibrate=False)
    watched.fit(X, Y, loss="cross_entropy", epochs=2, recalibrate=False, callbacks=[recorder])
    assert {key: value.shape for key, value in recorder.percentiles.items()} == {
        "2": (2, 1, 9),
        "4.0": (2, 1, 9),
    }
    assert recorder.gradient_norms == {}
    assert_same_state(plain.state_dict(), watched.state_dict())


def test_a_dropout_at_the_end_of_a_residual_has_a_gradient():
    model = nn.Sequential(nn.Residual(nn.Linear(5, 5), nn.Dropout()), nn.Linear(5, 3), seed=0)
    recorder = nn.Recorder(X, Y, loss="cross_entropy", layers=["0.1", 1])
    recorder(model)
    assert recorder.gradient_norms["0.1"] == recorder.gradient_norms["1"]


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="both y and loss"):
        nn.Recorder(X, Y)
    with pytest.raises(ValueError, match=r"each of layers must be one of '0', .*; got '7'"):
        nn.Recorder(X, layers=[7])(nn.Sequential(*LAYERS, seed=0))


def test_the_figures_show_what_was_recorded():
    pytest.importorskip("matplotlib").use("agg")
    from fastnn import plot

    recorder = nn.Recorder(X, Y, loss="cross_entropy")
    options = {
        "loss": "cross_entropy",
        "epochs": 3,
        "validation_data": (X, Y),
        "callbacks": [recorder],
    }
    history = nn.Sequential(*LAYERS, seed=0).fit(X, Y, **options)
    lines = plot.history(history).axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [history.loss, history.val_loss]
    first, _, gradients = plot.activations(recorder, unit=4).axes
    np.testing.assert_array_equal(first.lines[2].get_ydata(), recorder.percentiles["2"][:, 2, 4])
    np.testing.assert_array_equal(gradients.lines[1].get_ydata(), recorder.gradient_norms["4.0"])


def test_one_layer_and_one_percentile_need_no_list():
    recorder = nn.Recorder(X, layers="4.0", q=50)
    recorder(nn.Sequential(*LAYERS, seed=0))
    assert {key: found.shape for key, found in recorder.percentiles.items()} == {"4.0": (1, 1, 9)}
