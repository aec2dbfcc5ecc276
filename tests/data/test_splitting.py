import numpy as np
import pytest

from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import assign_split
from lfads_suite.data.windows import as_trials, merge, split_into_windows
from lfads_suite.errors import UserError


def trials(count, **fields):
    return Recording(neural=np.ones((count, 10, 2)), bin_s=0.1, **fields)


def clock(n_bins):
    """Each bin holds its own index."""
    return Recording(neural=np.arange(n_bins)[:, None], bin_s=0.02, start_s=5.0, inputs=-np.arange(n_bins))


def test_splits_are_seeded_and_stratified():
    recording = trials(100, condition=np.repeat(list("abcd"), [10, 20, 30, 40]))
    first, again, other = (assign_split(recording, 0.2, seed).split for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert np.unique(recording.condition[first == "valid"], return_counts=True)[1].tolist() == [2, 4, 6, 8]


def test_own_splits_are_kept_and_test_trials_never_drawn():
    own = ["valid", "train", "test"]
    assert assign_split(trials(3, split=own), 0.5, 0).split.tolist() == own
    split = assign_split(trials(6, split=["test"] * 4 + ["train"] * 2), 0.01, 0).split
    assert split[:4].tolist() == ["test"] * 4 and sorted(split[4:]) == ["train", "valid"]
    with pytest.raises(UserError, match="one to validate"):
        assign_split(trials(2, split=["train", "test"]), 0.2, 0)


@pytest.mark.parametrize("seed", range(3))
def test_trials_that_share_bins_stay_in_one_split(seed):
    starts = np.repeat(np.arange(20) * 5.0, 2) + np.tile([0, 0.5], 20)
    split = assign_split(trials(40, start_s=starts), 0.2, seed).split
    assert (split[::2] == split[1::2]).all() and (split == "valid").sum() == 8


@pytest.mark.parametrize("seed", range(30))
def test_blocks_are_a_window_apart(seed):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(2, 30))
    n_bins = int(window * 3 * 10 ** rng.uniform(0, 2.2))
    windows = as_trials(clock(n_bins), window * 0.02, rng.uniform(0, 0.8), rng.uniform(0.02, 0.9), seed)
    bins = windows.neural[:][..., 0]
    np.testing.assert_array_equal(bins, windows.trial_id[:, None] + np.arange(window))
    np.testing.assert_array_equal(windows.inputs[:][..., 0], -bins)
    np.testing.assert_allclose(windows.start_s, 5 + bins[:, 0].astype(float) * 0.02)
    train, valid = (np.unique(bins[windows.split == name]) for name in ("train", "valid"))
    assert len(train) and len(valid)
    assert not np.isin(valid[:, None] + np.arange(-window, window + 1), train).any()
    assert len(train) + len(valid) >= min(n_bins - window, 0.95 * n_bins)


def test_windows_avoid_gaps_and_short_recordings_are_refused():
    neural = np.ones((1000, 2))
    neural[300:] = np.nan
    windows = as_trials(Recording(neural=neural, bin_s=0.02), 0.4, 0.5, 0.2, 0)
    assert set(windows.split) == {"train", "valid"} and not np.isnan(windows.neural[:]).any()
    with pytest.raises(UserError, match="shorter window_s"):
        as_trials(clock(50), 0.4, 0.5, 0.2, 0)


def test_a_lone_trial_is_cut_into_windows():
    windows = as_trials(Recording(neural=np.ones((1, 900, 2)), bin_s=0.02), None, 0.5, 0.2, 0)
    assert windows.n_bins == 50 and set(windows.split) == {"train", "valid"}


@pytest.mark.parametrize(
    ("n_bins", "window"), [(1, 5), (7, 10), (10, 10), (11, 10), (103, 7), (64, 16), (9, 1)]
)
@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_merge_undoes_cover(n_bins, window, chunk):
    windows = split_into_windows(clock(n_bins), window).neural
    chunks = ({"rates": windows[at : at + chunk]} for at in range(0, len(windows), chunk))
    merged = np.concatenate([piece["rates"] for piece in merge(chunks, n_bins, window)])
    np.testing.assert_allclose(merged[:, 0], np.arange(n_bins), rtol=1e-6)


def test_merge_has_no_seams():
    count = split_into_windows(clock(400), 40).n_trials
    levels = np.broadcast_to((np.arange(count) % 2)[:, None, None], (count, 40, 1)).astype(np.float32)
    (piece,) = merge([{"rates": levels}], 400, 40)
    assert np.ptp(piece["rates"]) > 0.99 and np.abs(np.diff(piece["rates"], axis=0)).max() < 0.08
