import numpy as np
import pytest

from lfads_suite.data.simulators.ring import simulate_ring
from lfads_suite.data.simulators.swiss_roll import simulate_swiss_roll
from lfads_suite.data.simulators.torus import simulate_torus

SURFACES = {
    simulate_ring: lambda x, y, z: np.abs(np.hypot(x, y) - 1) + np.abs(z - 2 * x * y),
    simulate_torus: lambda x, y, z: np.hypot(np.hypot(x, y) - 1, z) - 0.5,
    simulate_swiss_roll: lambda x, y, z: np.sin((3 * np.pi * np.hypot(x, y) - np.arctan2(y, x)) / 2),
}


@pytest.mark.parametrize("simulate", SURFACES)
def test_channels_are_a_noisy_view_of_points_on_the_surface(simulate):
    recording = simulate(n_trials=20, n_bins=50, n_channels=12, noise=0.3)
    assert np.abs(SURFACES[simulate](*recording.true_latents.T)).max() < 1e-4
    assert np.linalg.matrix_rank(recording.true_rates.reshape(-1, 12), tol=1e-3) == 3
    assert (recording.neural - recording.true_rates).std() == pytest.approx(0.3, rel=0.03)
    assert np.array_equal(simulate(2, seed=1).neural, simulate(2, seed=1).neural)
    assert not np.array_equal(simulate(2, seed=1).neural, simulate(2, seed=2).neural)


def test_the_ring_turns_at_its_stated_speed():
    x, y, _ = simulate_ring(n_trials=50).true_latents.T
    steps = np.diff(np.unwrap(np.arctan2(y, x), axis=0), axis=0)
    assert (steps.mean(), steps.std()) == pytest.approx((0.2, 0.1), rel=0.05)
