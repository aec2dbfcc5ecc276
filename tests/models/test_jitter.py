"""The default jitter follows the timing of the training data."""

import numpy as np
import pytest
from support.helpers import build

import lfads_suite as ls

BIN_S = 0.005
TIME_S = np.arange(80)[:, None] * BIN_S


def simulate_rates_hz(kind, rng, trial_count=80, channel_count=30):
    """Return rates [trial, time, channel]: a slow modulation of every channel, times the structure `kind`."""
    trial_phase = rng.uniform(0, 2 * np.pi, (2, trial_count, 1, 1))
    channel_phase = rng.uniform(0, 2 * np.pi, channel_count)
    rates = 30 * np.exp(0.5 * np.cos(2 * np.pi * 1.5 * TIME_S + trial_phase[0] + channel_phase))
    phase = 2 * np.pi * 25 * TIME_S + channel_phase
    onset_s = rng.uniform(0.1, 0.3, (trial_count, 1, 1))
    channel = np.arange(channel_count)
    log_gains = {
        "slow": 0,
        "rhythm": np.cos(phase + trial_phase[1]),
        "rhythm in three channels": np.cos(phase + trial_phase[1]) * (channel < 3),
        "locked rhythm in one channel": np.cos(phase) * (channel < 1),
        "locked onset": 1.5 * (TIME_S > 0.2),
        "unlocked onset": 1.5 * (onset_s < TIME_S),
        "unlocked transient": 1.5 * (np.abs(TIME_S - onset_s) < 0.005),
    }
    return rates * np.exp(log_gains[kind])


def get_jitter_s(counts, **settings):
    return build(ls.Recording(neural=counts, bin_s=BIN_S), **settings)[1].jitter_bins * BIN_S


@pytest.mark.parametrize(
    "kind",
    [
        "rhythm",
        "rhythm in three channels",
        "locked rhythm in one channel",
        "locked onset",
        "unlocked onset",
        "unlocked transient",
    ],
)
def test_fast_structure_bounds_the_jitter_to_under_one_bin(kind):
    rng = np.random.default_rng(0)
    assert get_jitter_s(rng.poisson(simulate_rates_hz(kind, rng) * BIN_S)) < BIN_S


@pytest.mark.parametrize("seed", range(6))
def test_slow_rates_keep_the_jitter(seed):
    rng = np.random.default_rng(seed)
    rates = simulate_rates_hz("slow", rng) * rng.choice([0.02, 0.2, 1], 30)
    assert get_jitter_s(rng.poisson(rates * BIN_S)) > 0.015


def test_overlapping_windows_of_noise_keep_the_jitter():
    assert get_jitter_s(np.random.default_rng(0).poisson(0.1, (6000, 60))) == pytest.approx(0.02)


def test_an_explicit_jitter_is_obeyed():
    rng = np.random.default_rng(0)
    counts = rng.poisson(simulate_rates_hz("rhythm", rng) * BIN_S)
    assert get_jitter_s(counts, jitter_s=0.03) == pytest.approx(0.03)
