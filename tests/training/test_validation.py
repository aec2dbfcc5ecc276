"""An outlier in a validation trial must not decide which weights are selected."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import build, toy_recording

from lfads_suite import metrics
from lfads_suite.models.core.results import Prediction
from lfads_suite.robust import compute_robust_r_squared, sum_winsorized
from lfads_suite.training.validation import ValidationScorer


def score_rates(model, data, rates):
    """Return the validation scores of `model` if it predicted `rates` [trial, time, channel]."""
    rates = torch.tensor(rates[data.store.trials("valid")], dtype=torch.float32)
    model.compute_validation_outputs = lambda batch: (Prediction(rates, rates), {})
    validation = ValidationScorer(model, data.store)
    with torch.no_grad():
        validation.add_batch(data.store.batch(data.store.trials("valid")))
    return validation.compute_scores()


@pytest.mark.parametrize(
    "likelihood", ["poisson", "negative_binomial", "gaussian", "gamma", "zero_inflated_gamma"]
)
@pytest.mark.parametrize(("valid_count", "channels"), [(2, slice(1)), (20, slice(None))])
def test_true_rates_outscore_constant_rates_despite_an_outlier(likelihood, valid_count, channels):
    rng = np.random.default_rng(0)
    rates = 20 * np.exp(np.sin(rng.uniform(0, 7, (60, 1, 30)) + 0.3 * np.arange(40)[:, None]))
    neural = rng.poisson(rates) + (rng.uniform(0.1, 1, rates.shape) if likelihood == "gamma" else 0)
    # The outlier falls where the true rates are lowest, which favours the constant prediction.
    neural[-1, :, channels] += 3000 * (rates[-1, :, channels] < 10)
    split = np.where(np.arange(60) < 60 - valid_count, "train", "valid")
    recording = toy_recording(neural=neural, behavior=None, split=split)
    _, model, data = build(recording, likelihood=likelihood)
    constant = np.full_like(rates, rates.mean())
    assert score_rates(model, data, rates)["score"] > score_rates(model, data, constant)["score"]


def test_co_bps_excludes_held_out_duplicates():
    recording = toy_recording(60, 40, 20, behavior=None, heldout=np.arange(20) >= 16)
    neural = np.random.default_rng(0).poisson(0.5, (60, 40, 20))
    neural[..., 16] = neural[..., 0]
    rates = np.full(neural.shape, 0.5)
    rates[..., 16] = neural[..., 0] + 0.01
    _, model, data = build(replace(recording, neural=neural))
    valid = data.store.trials("valid")
    expected = metrics.bits_per_spike(rates[valid, :, 17:], neural[valid, :, 17:])
    assert score_rates(model, data, rates)["co_bps"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("trial_count", [2, 20])
def test_robust_r_squared_ignores_a_glitch_in_either_array(trial_count):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(trial_count, 4000 // trial_count, 2))
    predicted = true + 0.5 * rng.normal(size=true.shape)
    expected = metrics.r_squared(predicted, true)
    assert compute_robust_r_squared(predicted, true) == pytest.approx(expected, abs=0.005)
    predicted[0, :3, 0], true[1, :3, 1] = 1e3, 1e3
    assert compute_robust_r_squared(predicted, true) == pytest.approx(expected, abs=0.03)


def test_the_winsorized_sum_without_outliers_is_the_plain_sum():
    counts = np.random.default_rng(0).integers(0, 50, 100)
    totals = counts * np.random.default_rng(1).normal(size=100)
    assert sum_winsorized(totals, counts) == pytest.approx(totals.sum())
