"""Encoding scores on features that are unrelated to the activity, or collinear with each other."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lfads_suite.data.recording import Recording
from lfads_suite.workflows.encode import encode


def measure_false_positive_rate(time_constant, seeds):
    rates = []
    for seed in seeds:
        rng, decay = np.random.default_rng(seed), np.exp(-1 / time_constant)
        drift = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=(6000, 44)), axis=0)[3000:]
        recording = Recording(drift[:, 4:] + 0.5 * rng.normal(size=(3000, 40)), 0.1, inputs=drift[:, :4])
        rates.append((encode(recording, models=["linear"], ablation=False).scores.p < 0.05).mean())
    return np.mean(rates)


@pytest.mark.parametrize("time_constant", [5, 1000])
def test_unrelated_drifting_features_are_not_significant(time_constant):
    assert measure_false_positive_rate(time_constant, range(10)) < 0.08


def test_collinear_features_are_ablated_together():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 2))[:, [0, 0, 1]]
    recording = Recording(
        inputs[:, :1] + rng.normal(size=(2000, 3)), 0.1, inputs=inputs, input_names=list("abc")
    )
    drops = encode(recording, models=["linear"]).ablation.groupby("group")["drop"].mean()
    assert drops.to_dict() == pytest.approx({"a+b": 0.5**0.5, "c": 0}, abs=0.15)
