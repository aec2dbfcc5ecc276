"""Scores gathered in chunks against the same scores computed at once."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from support.helpers import build, toy_recording
from torch.distributions import Poisson

from lfads_suite import metrics
from lfads_suite.evaluation.scores import Scorer
from lfads_suite.models.core.results import Prediction
from lfads_suite.training.validation import ValidationScorer


@pytest.mark.parametrize("latent_values", [10**6, 25_000])
def test_scores_equal_direct_formulas(latent_values, monkeypatch):
    monkeypatch.setattr("lfads_suite.evaluation.scores.LATENT_VALUES", latent_values)
    rng = np.random.default_rng(0)
    split, heldout = rng.choice(["train", "valid", "test"], 500), np.arange(10) > 6
    latents = rng.normal(size=(500, 14, 2))
    recording = toy_recording(500, split=split, heldout=heldout, forward_bins=3, true_latents=latents)
    outputs = {
        "rates": 0.5 * recording.neural + rng.uniform(0.1, 1, recording.neural.shape),
        "factors": latents @ rng.normal(size=(2, 4)) + rng.normal(size=(500, 14, 4)),
        "behavior": recording.behavior + 0.3,
    }
    scorer = Scorer(recording, counts=True)
    for rows in np.array_split(np.arange(500), 7):
        scorer.add({name: values[rows] for name, values in outputs.items()})
    scores = scorer.scores()

    def flat(values, name):
        return values[split == name].reshape(-1, values.shape[-1])

    rates, spikes = outputs["rates"][split == "test"], recording.neural[split == "test"]
    mapped = LinearRegression().fit(flat(outputs["factors"], "train"), flat(latents, "train"))
    expected = {
        "co_bps": metrics.bits_per_spike(rates[:, :-3, heldout], spikes[:, :-3, heldout]),
        "forward_bps": metrics.bits_per_spike(rates[:, -3:], spikes[:, -3:]),
        "behavior_r2": r2_score(flat(recording.behavior, "test"), flat(outputs["behavior"], "test")),
        "latent_r2": mapped.score(flat(outputs["factors"], "test"), flat(latents, "test")),
    }
    for name, value in expected.items():
        sampled = name == "latent_r2" and latent_values < 500 * 14 * 7
        assert scores.values[f"test/{name}"] == pytest.approx(value, rel=0.05 if sampled else 1e-5)
        low, high = scores.intervals[f"test/{name}"]
        assert low < value < high < low + 0.15


def test_the_selection_score_is_the_likelihood_of_unseen_entries_and_copying_loses():
    _, model, data = build(toy_recording(heldout=np.arange(10) < 2, behavior=None))
    batch = next(data.store.batches("valid"))
    results = {}
    for name, rates in {
        "flat": lambda b: b.neural * 0 + 1.3,
        "copy": lambda b: b.neural * b.shown + 0.01,
    }.items():
        model.compute_validation_outputs = lambda batch, rates=rates: (
            Prediction(rates(batch), batch.neural),
            {},
        )
        validation = ValidationScorer(model, data.store)
        validation.add_batch(batch)
        results[name] = validation.compute_scores()["score"]
    unseen = (batch.shown * validation.keep_mask == 0).expand_as(batch.neural)
    assert results["flat"] == pytest.approx(
        Poisson(1.3).log_prob(batch.neural)[unseen].mean().item(), rel=1e-5
    )
    assert results["copy"] < results["flat"]
