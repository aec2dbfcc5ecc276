"""Binning, clocks and changes to the time axis."""

import numpy as np
import pytest

from lfads_suite.data.readers import read
from lfads_suite.data.resampling import Samples, bin_continuous
from lfads_suite.data.spikes import SpikeTrains
from lfads_suite.errors import UserError

same = np.testing.assert_array_equal


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


@pytest.mark.parametrize("origin_ticks", [0, 600 * 180_000, 7])
@pytest.mark.parametrize("bin_ticks", [30, 600, 1350])
def test_binning_equals_integer_arithmetic(origin_ticks, bin_ticks):
    rng = np.random.default_rng(bin_ticks)
    edges = np.arange(50) * bin_ticks
    ticks = [edges, edges[1:] - 1, rng.integers(0, 50 * bin_ticks, 500), edges[:0]]
    spikes = SpikeTrains.from_units([(unit + origin_ticks) / 30000 for unit in ticks])
    counts = bin_continuous(spikes, origin_ticks / 30000, 50, bin_ticks / 30000)
    expected = np.column_stack([np.bincount(unit // bin_ticks, minlength=50) for unit in ticks])
    same(counts[:], expected)
    same([counts[row] for row in range(50)], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_second_of_spikes_on_edges_is_fifty_bins(tmp_path, dtype):
    path = saved(tmp_path, spike_times=(np.arange(50) * 600 / 30000).astype(dtype), spike_units=np.zeros(50))
    same(read(path, bin_s=0.02).neural, np.ones((50, 1)))


def test_bins_not_observed_throughout_are_missing():
    observed = [np.array([[0.1, 0.3], [0.3, 0.4], [0.65, 1.0]]), np.array([[0, 1.0]])]
    spikes = SpikeTrains.from_units([[0.1, 0.35, 0.66, 0.7], []], observed)
    nan = np.nan
    same(
        spikes.compute_bins(0.0, 0.1, 0, 11).T,
        [[nan, 1, 0, 1, nan, nan, nan, 1, 0, 0, nan], [0] * 10 + [nan]],
    )
    same(spikes.compute_bins(0.0, 0.1, 5, 8)[:, 0], [nan, nan, 1])


def test_milliseconds_taken_for_seconds(tmp_path):
    times = np.random.default_rng(0).uniform(0, 60_000, 3000)
    path = saved(tmp_path, spike_times=times, spike_units=np.arange(3000) % 5)
    with pytest.raises(UserError, match="Impossible firing rates.*time_unit=ms"):
        read(path, bin_s=0.02)
    assert read(path, bin_s=0.02, time_unit="ms").neural.sum() == 3000


@pytest.mark.parametrize("bin_s", [0.005, 0.02, 0.1])
@pytest.mark.parametrize("lag_s", [0, 0.13])
def test_late_behaviour_with_a_gap(tmp_path, bin_s, lag_s):
    times = 3.2 + np.arange(400) / 60
    times = times[(times < 6) | (times > 7)]
    path = saved(tmp_path, neural=np.ones((round(11 / bin_s), 2)), behavior=2 * times, behavior_times=times)
    behavior = read(path, bin_s=bin_s, behavior_lag_s=lag_s).behavior[:, 0]
    centres = (np.arange(len(behavior)) + 0.5) * bin_s + lag_s
    present = np.isfinite(behavior)
    np.testing.assert_allclose(behavior[present], 2 * centres[present], rtol=1e-6)
    assert not present[(centres < 3.2) | ((centres > 6) & (centres < 7)) | (centres > times[-1])].any()
    assert present[((centres > 3.3) & (centres < 5.9)) | ((centres > 7.1) & (centres < 9.7))].all()


def test_fast_behaviour_is_averaged_not_aliased():
    times = np.arange(2001) / 1000
    hum = Samples(times, np.cos(2 * np.pi * 50 * times)[:, None])
    assert np.abs(hum.compute_bins(0.0, 0.02, 0, 100)).max() < 1e-6


def test_frames_keep_gaps_and_their_clock(tmp_path):
    path = saved(tmp_path, neural=np.arange(5.0)[:, None], time=10 + np.array([0, 1, 2, 5, 6]) / 30)
    recording = read(path, bin_s=1 / 30)
    same(recording.neural[:, 0], [0, 1, 2, np.nan, np.nan, 3, 4])
    assert recording.start_s == 10


def test_rebinning_sums_without_overflow(tmp_path):
    behavior = np.arange(14.0).reshape(2, 7)
    path = saved(
        tmp_path, neural=np.full((2, 7, 2), 200, np.uint8), behavior=behavior, lengths=[7, 4], forward_bins=1
    )
    recording = read(path, bin_s=0.01, rebin_s=0.02)
    same(recording.neural[0], np.full((3, 2), 400))
    same(recording.behavior[0, :, 0], [0.5, 2.5, 4.5])
    assert (recording.lengths.tolist(), recording.forward_bins, recording.bin_s) == ([3, 2], 1, 0.02)


def test_lags_never_cross_a_trial_edge(tmp_path):
    path = saved(tmp_path, neural=np.ones((2, 4, 2)), behavior=np.arange(8.0).reshape(2, 4), lengths=[4, 3])
    behavior = read(path, bin_s=0.1, behavior_lag_s=0.1).behavior[..., 0]
    same(behavior, [[1, 2, 3, np.nan], [5, 6, np.nan, np.nan]])


def test_trials_around_events_in_binned_data(tmp_path):
    path = saved(tmp_path, neural=np.arange(100.0)[:, None], start_s=10.0, bin_s=0.1)
    events = {"event": ["cue", "lick", "cue", "cue"], "time": [10.1, 12, 15.02, 99]}
    recording = read(path, trials=events, align="cue", trial_window_s=[-0.2, 0.2], events=events)
    same(recording.neural[..., 0], [[np.nan, 0, 1, 2], [48, 49, 50, 51]])
    np.testing.assert_allclose(recording.start_s, [9.9, 14.8])
    assert recording.trial_id.tolist() == [0, 2] and recording.input_names.tolist() == ["cue", "lick"]
    same(recording.inputs[1].T, [[0, 0, 1, 0], [0] * 4])


def test_staggered_channels_become_missing_entries(tmp_path):
    path = saved(tmp_path, neural=[[1.0, 2], [3, 4]])
    neural = read(path, bin_s=0.1, channel_offsets_s=[0.01, 0.06], subframes=2, memory_gb=1e-9).neural
    expected = np.array([[1, np.nan], [np.nan, 2], [3, np.nan], [np.nan, 4]])
    same(neural[:], expected)
    same(neural[1:3], expected[1:3])


def test_heldout_channels_are_seeded(tmp_path):
    path = saved(tmp_path, neural=np.ones((50, 20)), bin_s=0.1)
    first, again, other = (read(path, heldout_fraction=0.25, heldout_seed=seed).heldout for seed in (0, 0, 1))
    assert first.sum() == 5 and (first == again).all() and (first != other).any()
