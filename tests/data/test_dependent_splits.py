"""Splits of trials that share bins, or whose behaviour changes slowly."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression

from lfads_suite.data.dependence import estimate_trial_gap, find_overlaps
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import assign_split
from lfads_suite.data.windows import as_trials
from lfads_suite.errors import UserError


def simulate_drift(rng, bin_count, width, time_constant):
    decay = np.exp(-1 / time_constant)
    noise = rng.normal(size=(bin_count + 3 * time_constant, width))
    return lfilter([np.sqrt(1 - decay**2)], [1, -decay], noise, axis=0)[-bin_count:]


def make_windows(rng, stride, rate=0.3, **fields):
    """Return shuffled windows of one recording, and each one's bin indices."""
    bins = rng.permutation(np.arange(0, 1470, stride))[:, None] + np.arange(30)
    return Recording(rng.poisson(rate, (1500, 40))[bins], 0.02, **fields), bins


@pytest.mark.parametrize(("stride", "rate"), [(1, 0.3), (3, 0.3), (15, 0.08), (24, 2.0)])
@pytest.mark.parametrize("has_clock", [False, True])
def test_overlapping_windows_share_no_bin_across_the_split(stride, rate, has_clock):
    recording, bins = make_windows(np.random.default_rng(stride), stride, rate)
    trials = assign_split(replace(recording, start_s=bins[:, 0] * 0.02 if has_clock else None), 0.2, 0)
    train, valid = (bins[trials.trial_id[trials.split == name]] for name in ("train", "valid"))
    assert not np.isin(valid, train).any()
    assert len(valid) == round(0.2 * len(bins)) and len(train) > 0.7 * len(bins)
    assert assign_split(trials, 0.2, 1) is trials


def test_repeated_trials_stay_in_one_split():
    neural = np.random.default_rng(0).poisson(0.5, (30, 20, 10))
    trials = assign_split(Recording(np.concatenate([neural, neural]), 0.02), 0.2, 0)
    split = trials.split[np.argsort(trials.trial_id)]
    assert (split[:30] == split[30:]).all() and (split == "valid").sum() == 12


@pytest.mark.parametrize(("rate", "channel_count"), [(0.002, 30), (0.02, 5), (1, 3), (5, 100)])
def test_independent_trials_do_not_overlap_by_chance(rate, channel_count):
    neural = np.random.default_rng(0).poisson(rate, (500, 40, channel_count))
    neural[::3, 10] = 9  # an array-wide artefact
    assert find_overlaps(Recording(neural, 0.02)).nnz == 0


def test_a_given_split_that_leaks_is_refused():
    rng = np.random.default_rng(0)
    windows, _ = make_windows(rng, 3)
    slow = Recording(
        rng.poisson(1, (200, 10, 5)), 0.05, behavior=simulate_drift(rng, 2000, 1, 300).reshape(200, 10)
    )
    for recording, message in ((windows, "share bins"), (slow, "changes little")):
        split = rng.choice(["train", "valid"], recording.n_trials, p=[0.8, 0.2])
        with pytest.raises(UserError, match=f"{message}.*data.fields.split=false"):
            assign_split(replace(recording, split=split), 0.2, 0)
    blocked = replace(slow, split=np.repeat(["train", "valid"], [160, 40]))
    assert assign_split(blocked, 0.2, 0) is blocked


@pytest.mark.parametrize("shape", [(12_000,), (300, 40)])
def test_unrelated_slow_behaviour_does_not_decode(shape):
    scores = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        neural, behavior = (simulate_drift(rng, 12_000, width, 1200).reshape(*shape, -1) for width in (10, 2))
        trials = as_trials(Recording(neural, 0.05, behavior=behavior), 1.5, 0.5, 0.2, seed)
        train, valid = (
            [
                values[trials.split == name].reshape(-1, values.shape[-1])
                for values in (trials.neural, trials.behavior)
            ]
            for name in ("train", "valid")
        )
        scores.append(LinearRegression().fit(*train).score(*valid))
    assert np.quantile(scores, 0.9) < 0


def test_trials_sorted_by_condition_keep_a_stratified_split():
    rng, condition = np.random.default_rng(0), np.repeat(np.arange(8), 20)
    velocity = np.cos(condition * np.pi / 4)[:, None] * np.sin(np.linspace(0, np.pi, 14)) ** 2
    reaches = Recording(
        rng.poisson(1, (160, 14, 5)), 0.02, behavior=velocity + rng.normal(0, 0.1, velocity.shape)
    )
    targets = replace(reaches, behavior=condition[:, None] + rng.normal(0, 0.1, velocity.shape))
    assert estimate_trial_gap(reaches) == 0 and estimate_trial_gap(targets) > 0
    assert estimate_trial_gap(replace(targets, condition=condition)) == 0


def test_a_run_of_version_0_2_0_with_a_leaking_split_is_refused_by_cause():
    data = RecordingDataModule([make_windows(np.random.default_rng(0), 10)[0]])
    with pytest.raises(UserError, match=r"0\.2\.0.*leaks.*share bins"):
        data.check_unchanged({"data_checksum": data.checksum + 1, "field_checksums": {}})
