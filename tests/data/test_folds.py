"""The validation folds of one seed cover the data, and none leaks into its own training trials."""

import numpy as np
import pytest

from lfads_suite import Recording, UserError
from lfads_suite.data import dependence
from lfads_suite.data.splits import assign_split
from lfads_suite.data.windows import as_trials


def get_ids(trials, split):
    return trials.trial_id[trials.split == split]


@pytest.mark.parametrize("gap", [0, 2], ids=["stratified", "blocks"])
def test_each_training_trial_validates_in_exactly_one_fold(gap, monkeypatch):
    monkeypatch.setattr(dependence, "estimate_trial_gap", lambda *arguments: gap)
    neural, split = np.random.default_rng(0).poisson(2, (110, 12, 5)), ["train"] * 100 + ["test"] * 10
    recording = Recording(neural, 0.02, condition=np.arange(110) % 4, split=split)
    folds = [assign_split(recording, 0.2, 3, fold) for fold in range(5)]
    assert sorted(np.concatenate([get_ids(fold, "valid") for fold in folds])) == list(range(100))
    for fold in folds:
        assert get_ids(fold, "test").tolist() == list(range(100, 110))
        assert np.abs(get_ids(fold, "train")[:, None] - get_ids(fold, "valid")).min() > gap
        assert np.bincount(fold.condition[fold.split == "valid"]).tolist() == [5] * 4


@pytest.mark.parametrize("bin_count", [500, 5000])
def test_the_folds_of_a_continuous_recording_are_disjoint_and_keep_their_gaps(bin_count):
    recording = Recording(np.random.default_rng(0).poisson(2, (bin_count, 5)), 0.02)
    validation_counts = np.zeros(bin_count, int)
    for fold in range(5):
        windows = as_trials(recording, 0.4, 0.5, 0.2, 0, fold=fold)
        assert np.abs(get_ids(windows, "train")[:, None] - get_ids(windows, "valid")).min() >= 2 * 20
        validation_counts[np.unique(get_ids(windows, "valid")[:, None] + np.arange(20))] += 1
    assert validation_counts.max() == 1 and validation_counts.mean() > 0.98


def test_a_fold_that_does_not_exist_is_an_error():
    recording = Recording(np.random.default_rng(0).poisson(2, (60, 5)), 0.02)
    with pytest.raises(UserError, match="valid_fold=5 is out of range.* 0 to 4"):
        as_trials(recording, 0.4, 0.5, 0.2, 0, fold=5)
    with pytest.raises(UserError, match="too short for valid_fold=2"):
        as_trials(recording, 0.4, 0.5, 0.2, 0, fold=2)
