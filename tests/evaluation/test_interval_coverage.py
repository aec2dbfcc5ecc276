"""Intervals contain the true value at their stated rate, for independent and for autocorrelated data."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lfads_suite.data.recording import Recording
from lfads_suite.data.windows import split_into_windows
from lfads_suite.evaluation.resampling import average_over_seeds, make_estimate
from lfads_suite.evaluation.scores import Scorer

SEED_COUNT = 100
MIN_COVERAGE = 0.89  # an interval with 95% coverage falls below this in under 1% of samples


def simulate_process(rng, shape, time_constant):
    """Return a stationary AR(1) process of unit variance along the first axis."""
    decay = np.exp(-1 / time_constant)
    return lfilter(
        [np.sqrt(1 - decay**2)],
        [1, -decay],
        rng.normal(size=shape),
        axis=0,
        zi=decay * rng.normal(size=(1, shape[1])),
    )[0]


def arrange(layout, neural, behavior):
    recording = Recording(neural, 0.05, behavior=behavior)
    if layout == "trials":
        return Recording(neural.reshape(30, 50, -1), 0.05, behavior=behavior.reshape(30, 50, -1))
    return split_into_windows(recording, 30) if layout == "overlapping windows" else recording


def measure_coverage(layout, time_constant, seeds):
    """Return the coverage of each score, for predictions whose true scores are known."""
    hits = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        behavior, noise = (
            simulate_process(rng, (1500, 4), time_constant).reshape(1500, 2, 2).transpose(1, 0, 2)
        )
        counts = rng.poisson(0.3 * np.exp(0.5 * simulate_process(rng, (1500, 12), time_constant) - 0.125))
        recording = arrange(layout, counts, behavior)
        # With an error of the behaviour's own variance, and with the mean rate, both true scores are zero.
        predicted = arrange(layout, np.full(counts.shape, 0.3), behavior + noise)
        scorer = Scorer(recording, counts=True)
        scorer.add({"rates": predicted.neural[:], "behavior": predicted.behavior[:]})
        hits.append({name: low <= 0 <= high for name, (low, high) in scorer.scores().intervals.items()})
    return {name: np.mean([hit[name] for hit in hits]) for name in ("all/behavior_r2", "all/bits_per_spike")}


@pytest.mark.parametrize(
    ("layout", "time_constant"),
    [("trials", 1), ("trials", 100), ("continuous", 100), ("overlapping windows", 30)],
)
def test_intervals_cover_a_true_score_of_zero(layout, time_constant):
    assert min(measure_coverage(layout, time_constant, range(SEED_COUNT)).values()) >= MIN_COVERAGE


def measure_difference_coverage(time_constant, seed_std, seeds):
    """Return how often the paired interval of two equally good models, with three seeds each, contains zero."""
    hits = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        shared, *errors = simulate_process(rng, (40, 3), time_constant).T
        models = []
        for label, error in zip("ab", errors, strict=True):
            fits = (5 * shared + error + rng.normal(0, seed_std) for _ in range(3))
            estimates = [make_estimate(trials.mean(), (trials.sum() - trials) / 39) for trials in fits]
            models.append(average_over_seeds(estimates, label))
        _, low, high = (models[0] - models[1]).compute_interval()
        hits.append(low <= 0 <= high)
    return np.mean(hits)


@pytest.mark.parametrize(("time_constant", "seed_std"), [(0.01, 0), (3, 0), (0.01, 1)])
def test_paired_differences_between_equal_models_cover_zero(time_constant, seed_std):
    assert measure_difference_coverage(time_constant, seed_std, range(2 * SEED_COUNT)) >= 0.91
