import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from lfads_suite.data.lazy import LazyArray
from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.chaotic_rnn import pulse_bins, simulate_chaotic_rnn
from lfads_suite.data.sources import load_recordings
from lfads_suite.errors import UserError

SPIKES = np.random.default_rng(0).poisson(2, (5, 8, 3)).astype(np.float32)


def test_float32_input_is_shared_and_defaults_are_filled():
    recording = Recording(neural=SPIKES, bin_s=np.float32(0.02))
    assert recording.neural is SPIKES
    assert recording.bin_s == 0.02
    assert recording.lengths.tolist() == [8] * 5
    assert recording.trial_id.tolist() == [0, 1, 2, 3, 4]
    assert not recording.has_channel_ids and not replace(recording, day=1).has_channel_ids
    assert replace(recording, channel_id=[4, 5, 6]).has_channel_ids
    assert Recording(neural=SPIKES, bin_s=1, channel_id=[0, 1, 2]).has_channel_ids


def test_unequal_trials_and_trailing_nan_give_the_same_recording():
    trials = [SPIKES[0, :3], SPIKES[1], SPIKES[2, :5]]
    listed = Recording(neural=trials, bin_s=0.1, behavior=[trial[:, 0] for trial in trials])
    assert listed.lengths.tolist() == Recording(neural=listed.neural, bin_s=0.1).lengths.tolist() == [3, 8, 5]
    np.testing.assert_array_equal(listed.behavior, listed.neural[..., :1])
    picked = listed.select([2, 0])
    assert picked.trial_id.tolist() == [2, 0]
    np.testing.assert_array_equal(picked.neural[0, :5], trials[2])


def test_tensors_and_masked_arrays():
    import torch

    tensor = torch.tensor(SPIKES, requires_grad=True).bfloat16()
    np.testing.assert_array_equal(Recording(neural=tensor, bin_s=1).neural, SPIKES)
    masked = np.ma.masked_equal(SPIKES.astype(int), 2)
    np.testing.assert_array_equal(np.isnan(Recording(neural=masked, bin_s=1).neural), SPIKES == 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bin_s": None}, "bin width"),
        ({"bin_s": 0}, "above zero"),
        ({"neural": SPIKES[0, 0]}, "shape"),
        ({"neural": SPIKES[:0]}, "not empty"),
        ({"neural": np.full((2, 3, 4), 1e300)}, "infinite"),
        ({"neural": SPIKES.astype(complex)}, "real numbers"),
        ({"neural": [SPIKES[0], SPIKES[1, :, :2]]}, "same channels"),
        ({"behavior": SPIKES[:, :7]}, "same trials and bins"),
        ({"behavior": [SPIKES[0, :4]] * 5}, "4 bins of behavior"),
        ({"true_rates": SPIKES[..., :2]}, "true_rates has shape"),
        ({"lengths": [8, 8, 9, 8, 8]}, "Trial 2"),
        ({"split": ["train"] * 4 + ["dev"]}, "'dev'"),
        ({"heldout": [0, 2]}, "not a list of indices"),
        ({"heldout": [True] * 3}, "Every channel"),
        ({"channel_id": ["a", "b", "a"]}, "repeats a"),
        ({"forward_bins": 8}, "forward_bins"),
        ({"neural": SPIKES[0], "split": ["train"]}, "continuous"),
    ],
)
def test_bad_fields_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        Recording(**{"neural": SPIKES, "bin_s": 0.1} | changes)


@pytest.mark.parametrize(
    "index",
    [2, -1, slice(1, 4), slice(None, None, -2), slice(3, 3), [4, 0, 1, 1], (1, slice(2)), (slice(2), 1)],
)
def test_lazy_arrays_index_like_numpy(index):
    np.testing.assert_array_equal(LazyArray(SPIKES.shape, lambda a, b: SPIKES[a:b])[index], SPIKES[index])


def test_reading_does_not_import_torch():
    code = "import sys, lfads_suite.data.readers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_lorenz_states_obey_the_equations_and_drive_the_spikes():
    (recording,) = load_recordings("lorenz", n_trials=20, n_conditions=4, bin_s=0.001, rate_hz=500)
    x, y, _ = np.moveaxis(recording.true_latents * [7.9, 9.0, 8.6], -1, 0)
    np.testing.assert_allclose(np.gradient(x, 0.002, axis=1)[:, 1:-1], 10 * (y - x)[:, 1:-1], atol=0.2)
    assert recording.neural.mean() == pytest.approx(0.5, rel=0.03)
    np.testing.assert_array_equal(recording.true_rates[0], recording.true_rates[4])


def test_chaotic_rnn_trials_part_at_the_first_pulse():
    recording = simulate_chaotic_rnn(n_trials=6, n_conditions=1)
    pulses = pulse_bins(n_trials=6)
    assert recording.inputs is None
    for trial in np.flatnonzero(pulses != pulses[0]):
        differs = (recording.true_rates[trial] != recording.true_rates[0]).any(axis=1)
        assert differs.argmax() == min(pulses[0], pulses[trial])


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("lorentz", {}, "lorenz"),
        ("lorenz", {"trials": 3}, "n_trials"),
        ("lorenz", {"n_bins": 0}, "above zero"),
        ("sessions", {"seed": -1}, "zero or more"),
        ("ring", {"noise": "much"}, "must be a number"),
    ],
)
def test_bad_sources(source, settings, message):
    with pytest.raises(UserError, match=message):
        load_recordings(source, **settings)
