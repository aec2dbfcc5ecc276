"""Each test rejects a true null at its stated rate, also with a model's dynamics or with drift, and keeps its power."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lfads_suite.analysis import bump_drift, discriminability, jpca, targeted_dimensionality_reduction

TRIALS, SHUFFLES = 96, 39
BLOCKS = np.arange(TRIALS) // 12 % 4


def simulate_drift(rng, width):
    """Return [trial, width] with unit variance and a time constant of 20 trials."""
    return lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.normal(size=(TRIALS + 60, width)), axis=0)[60:]


def rotate(rng, initial_states):
    """Return the rates of a model that rotates `initial_states` [trial, 4]."""
    paths = initial_states.view(complex)[:, None] * np.exp(1j * np.arange(12)[:, None] * [0.2, 0.4])
    return 5 + paths.view(float) @ rng.normal(size=(4, 10))


def add_drift(rng, signal):
    return (
        signal
        + (simulate_drift(rng, 2) @ rng.normal(size=(2, 10)))[:, None]
        + rng.normal(size=(TRIALS, 4, 10))
    )


def run_jpca(rng, effect):
    condition = np.arange(TRIALS) % 8
    states = rng.normal(size=(TRIALS, 4)) + effect * rng.normal(size=(8, 4))[condition]
    return jpca(rotate(rng, states), 0.02, condition, shuffles=SHUFFLES).p_value


def run_jpca_with_drift(rng, effect):
    condition = np.arange(TRIALS) // 4 % 8
    states = np.ascontiguousarray(simulate_drift(rng, 4)) + effect * rng.normal(size=(8, 4))[condition]
    return jpca(rotate(rng, states), 0.02, condition, shuffles=SHUFFLES).p_value


def run_discriminability_with_drift(rng, effect):
    rates = add_drift(rng, effect * rng.normal(size=(4, 1, 10))[BLOCKS])
    return discriminability(rates, 0.1, BLOCKS, shuffles=SHUFFLES).p_value


def run_targeted_axes_with_drift(rng, effect):
    variable = simulate_drift(rng, 1)
    rates = add_drift(rng, effect * (variable * rng.normal(size=10))[:, None])
    return targeted_dimensionality_reduction(rates, 0.1, {"value": variable[:, 0]}).p_values[0]


def run_bump_with_drift(rng, effect):
    target, (offset, bias) = np.arange(TRIALS) % 8 * np.pi / 4, 0.1 * simulate_drift(rng, 2).T
    rates = np.cos((target + offset)[:, None, None] - np.arange(10) * np.pi / 5) + rng.normal(
        0, 0.1, (TRIALS, 4, 10)
    )
    return bump_drift(rates, 0.1, target, target + bias + effect * offset, shuffles=SHUFFLES).p_value


ANALYSES = [
    run_jpca,
    run_jpca_with_drift,
    run_discriminability_with_drift,
    run_targeted_axes_with_drift,
    run_bump_with_drift,
]


def measure_rejection_rate(run_analysis, effect, seeds):
    return np.mean([run_analysis(np.random.default_rng(seed), effect) <= 0.05 for seed in seeds])


@pytest.mark.parametrize("run_analysis", ANALYSES)
def test_false_positive_rate_and_power(run_analysis):
    assert (
        measure_rejection_rate(run_analysis, 0, range(60)) <= 8 / 60
    )  # exceeded with probability 0.3% at 5%
    assert measure_rejection_rate(run_analysis, 2, range(10)) >= 0.8


def test_a_faint_rotation_without_repeated_trials_has_no_p_value():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(TRIALS, 4))
    assert np.isnan(jpca(rotate(rng, 0.05 * states), 0.02).p_value)
    assert jpca(rotate(rng, states), 0.02).p_value < 0.01
