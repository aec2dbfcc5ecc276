"""The read-out's hidden units."""

import numpy as np
import pytest
from support.helpers import build, quick_fit, toy_recording

import lfads_suite as ls

SETTINGS = {"factor_dim": 16, "generator_dim": 16, "posterior_samples": 0}


@pytest.fixture(scope="module")
def model():
    return quick_fit(toy_recording(80), **SETTINGS, max_epochs=25, decoder="linear")


def test_rates_equal_the_documented_function_of_the_factors(model):
    output = model.infer(toy_recording(seed=1))
    hidden, layer = (
        {name: value[0].numpy() for name, value in module.state_dict().items()}
        for module in (model.read_out_hidden, model.read_out)
    )
    units = np.maximum(output.factors @ hidden["weight"] + hidden["bias"], 0)
    signal = output.factors @ layer["weight"][:16] + units @ layer["weight"][16:] + layer["bias"]
    expected = np.minimum(np.exp(signal), model.limits.max_rate[0].numpy())
    np.testing.assert_allclose(output.rates, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "trial_counts, settings, expected",
    [
        ([24], {}, 96),
        ([700], {}, 0),
        ([24, 24], {}, 0),
        ([24], {"factor_dim": 15}, 0),
        ([24], {"causal": True}, 0),
        ([24], {"supervised": True}, 0),
        ([24, 24], {"read_out_hidden_dim": 5}, 5),
    ],
)
def test_automatic_width(trial_counts, settings, expected):
    recordings = [toy_recording(count, session=str(index)) for index, count in enumerate(trial_counts)]
    _, model, _ = build(recordings, **SETTINGS | settings)
    assert model.settings.read_out_hidden_dim == expected
    assert model.read_out.weight.shape[1] == model.settings.factor_dim + expected


@pytest.mark.parametrize("name", ["lfads", "nomad"])
def test_adaptation_without_drift_preserves_the_rates(model, name, tmp_path):
    recording = toy_recording(700)  # enough trials for a new model to be linear
    model.save_checkpoint(path := tmp_path / "source.ckpt")
    adapted = ls.fit(name, recording, source=str(path), max_epochs=1, logger="none", run_dir=tmp_path / name)
    assert adapted.read_out_hidden.weight.equal(model.read_out_hidden.weight)
    before, after = (each.infer(recording).rates.ravel() for each in (model, adapted))
    assert np.corrcoef(before, after)[0, 1] > 0.9
