"""Each kind of simulated drift does what it says, and nothing else."""

import numpy as np
import pytest
from support.helpers import toy_recording

import lfads_suite as ls
from lfads_suite.data.simulators.drift import Drift, apply_drift, simulate_drift

STILL = Drift(0, 0, 0, 0, 0)
RECORDING = toy_recording(60, 20, 200)


def drifted(day=10, recording=RECORDING, **rates):
    return apply_drift(recording, day, STILL._replace(**rates)).neural


def test_day_zero_is_the_recording():
    np.testing.assert_array_equal(apply_drift(RECORDING, 0).neural, RECORDING.neural)


def test_lost_channels_stay_lost():
    early, late = (~drifted(day, lost=0.05).any((0, 1)) for day in (5, 14))
    assert late[early].all() and late.mean() == pytest.approx(1 - np.exp(-0.7), abs=0.1)
    np.testing.assert_array_equal(drifted(14, lost=0.05)[..., ~late], RECORDING.neural[..., ~late])


def test_swapping_and_retuning_move_spikes_between_channels():
    swapped, retuned = drifted(swapped=0.05), drifted(retuned=0.05)
    np.testing.assert_array_equal(np.sort(swapped), np.sort(RECORDING.neural))
    assert (swapped != RECORDING.neural).any((0, 1)).mean() == pytest.approx(1 - np.exp(-0.5), abs=0.12)
    np.testing.assert_array_equal(retuned.sum(-1), RECORDING.neural.sum(-1))
    assert (retuned != RECORDING.neural).any((0, 1)).mean() > 0.9


def test_gains_and_baselines():
    means = RECORDING.neural.mean((0, 1))
    assert np.log(drifted(4, gain=0.2).mean((0, 1)) / means).std() == pytest.approx(0.4, rel=0.15)
    added = drifted(4, baseline=0.2) - RECORDING.neural
    assert added.min() == 0 and np.sqrt(np.square(added.mean((0, 1))).mean()) == pytest.approx(
        0.4 * means.mean(), rel=0.15
    )


def test_the_kind_of_data_and_its_gaps_are_kept():
    for scale in (1, -0.37):
        neural = RECORDING.neural[0] * scale
        neural[3, :5] = np.nan
        later = apply_drift(ls.Recording(neural, 0.02, day=2), 8)
        assert later.day == 10 and (np.isnan(later.neural) == np.isnan(neural)).all()
        assert np.nan_to_num(later.neural % 1).any() == (scale != 1)


def test_simulated_days_have_fresh_spikes_from_their_true_rates():
    first, second = simulate_drift([0, 1], n_trials=50, n_channels=8)
    np.testing.assert_array_equal(first.behavior, second.behavior)
    assert (first.neural != second.neural).mean() > 0.2
    np.testing.assert_allclose(second.neural.mean((0, 1)), second.true_rates.mean((0, 1)), atol=0.05)
    with pytest.raises(ls.UserError, match="zero or more"):
        simulate_drift([-1])
