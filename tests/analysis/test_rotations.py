import subprocess
import sys

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.ndimage import gaussian_filter1d

from lfads_suite.analysis import jpca
from lfads_suite.data.simulators.rotations import simulate_rotations
from lfads_suite.errors import UserError


def smoothed(recording):
    return gaussian_filter1d(recording.neural, 2, axis=1)


def test_analyses_and_pages_import_neither_torch_nor_pyplot():
    code = "import sys, lfads_suite.report.training; print({'torch', 'matplotlib.pyplot'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("frequencies_hz", [(2.5, 1.0), (20.0, 0.0)])
def test_pure_rotations_are_recovered_exactly_and_turn_anticlockwise(frequencies_hz):
    latents = simulate_rotations(n_trials=16, frequencies_hz=frequencies_hz).true_latents
    result = jpca(latents, 0.01, softening=np.inf)
    np.testing.assert_allclose(result.frequencies_hz, frequencies_hz, atol=1e-4)
    assert result.r2 == pytest.approx(1) and result.variance_explained.sum() == pytest.approx(1)
    basis = np.hstack(result.planes)
    np.testing.assert_allclose(basis.T @ basis, np.eye(4), atol=1e-5)
    path = result.projections[0] @ [1, 1j]
    np.testing.assert_allclose(
        np.angle(path[:, 1:] / path[:, :-1]), 0.02 * np.pi * frequencies_hz[0], rtol=1e-3
    )


def test_the_fit_equals_least_squares_over_skew_symmetric_matrices():
    rates = np.random.default_rng(0).normal(size=(5, 12, 4)).cumsum(axis=1)
    centred = rates - rates.mean(axis=0)
    state, change = (centred[:, 1:] + centred[:, :-1]) / 2, np.diff(centred, axis=1).ravel()
    unit = np.eye(4)
    skew = np.array(
        [np.outer(unit[i], unit[j]) - np.outer(unit[j], unit[i]) for i in range(4) for j in range(i)]
    )
    weights, residual, *_ = np.linalg.lstsq(np.stack([(state @ m).ravel() for m in skew], axis=1), change)
    speeds = np.sort(np.linalg.eigvals(np.tensordot(weights, skew, 1)).imag)[:1:-1]

    result = jpca(rates, 0.02, softening=np.inf)
    assert result.r2 == pytest.approx(1 - residual[0] / (change @ change))
    np.testing.assert_allclose(result.frequencies_hz, np.arctan(speeds / 2) / (0.02 * np.pi), rtol=1e-6)
    assert result.r2 < result.unconstrained_r2


def test_rotations_are_found_in_spikes_and_hold_for_unseen_single_trials():
    recording = simulate_rotations()
    result = jpca(smoothed(recording)[:256], 0.01, recording.condition[:256])
    np.testing.assert_allclose(result.frequencies_hz[:2], [2.5, 1.0], rtol=0.15)
    assert result.p_value < 0.01
    unseen = recording.true_rates[256:]
    assert (result.score(unseen)[:2] > 0.8).all()
    assert (result.score(unseen[:, ::-1])[:2] < 0).all()
    assert len(result.plot(unseen).axes) == 4


def test_the_control_finds_nothing_in_oscillations_that_do_not_rotate():
    recordings = (simulate_rotations(48, 25, 20, rotating=False, seed=seed) for seed in range(40))
    p = np.array([jpca(smoothed(r), 0.01, r.condition, shuffles=39).p_value for r in recordings])
    assert (p <= 0.05).sum() <= 5 and p.mean() > 0.35


def test_order_units_padding_and_silent_channels_change_nothing():
    recording = simulate_rotations(64, 20, 12, rotating=False)
    rates, condition = smoothed(recording).astype(float), recording.condition
    rates[..., 0] = 0
    rates[:16, 15:] = np.nan
    expected = jpca(rates, 0.01, condition)
    order = np.random.default_rng(0).permutation(64)
    padded = np.pad(100 * rates[order], ((0, 0), (0, 3), (0, 0)), constant_values=np.nan)
    result = jpca(padded, 0.01, (15 - condition)[order])
    np.testing.assert_allclose(result.frequencies_hz, expected.frequencies_hz)
    np.testing.assert_allclose(result.projections[:, ::-1], expected.projections, atol=1e-7)
    assert result.p_value == expected.p_value


def test_reach_averages_rotate_at_about_one_hertz(public_data):
    result = jpca(loadmat(public_data / "reach_averages.mat")["dataTensor"].transpose(2, 0, 1), 0.01)
    assert result.frequencies_hz[0] == pytest.approx(1.0, abs=0.1)
    assert result.p_value < 0.01


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 9, 5), "at least 3 conditions"),
        ((5, 2, 5), "needs 3"),
        ((5, 9, 1), "two or more"),
        ((5, 9), "shape"),
    ],
)
def test_too_little_data_is_explained(shape, message):
    with pytest.raises(UserError, match=message):
        jpca(np.random.default_rng(0).normal(size=shape), 0.01)
