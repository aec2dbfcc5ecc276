import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import lfads_suite as ls
from lfads_suite.analysis import fixed_points, generator_fixed_points
from lfads_suite.data.simulators.context_task import simulate_context_task

STATES = np.random.default_rng(0).uniform(-1.2, 1.2, size=(20, 10, 2))


def test_all_nine_points_of_two_switches_hidden_in_eight_dimensions():
    basis = torch.from_numpy(np.linalg.qr(np.random.default_rng(1).normal(size=(8, 2)))[0])
    result = fixed_points(lambda state: torch.tanh(2 * state @ basis) @ basis.T, STATES @ basis.numpy().T)
    root = brentq(lambda x: np.tanh(2 * x) - x, 0.5, 1)
    found = result.points @ basis.numpy()
    order = np.lexsort(found.round(3).T[::-1])
    expected = np.array(list(itertools.product([-root, 0, root], repeat=2)))
    np.testing.assert_allclose(found[order], expected, atol=1e-6)
    np.testing.assert_allclose(result.eigenvalues[order, :2], -np.sort(2 * expected**2 - 2), atol=1e-6)
    assert result.fixed.all() and result.stable.sum() == 4
    assert result.heldout_r2 > 0.8
    assert len(result.plot().axes) == 2


def test_a_spiral_has_one_point_and_its_own_matrix():
    matrix, centre = torch.tensor([[0.8, -0.5], [0.3, 0.9]]).double(), torch.tensor([0.25, -0.5]).double()
    result = fixed_points(lambda state: (state - centre) @ matrix.T + centre, STATES)
    np.testing.assert_allclose(result.points, [centre], atol=1e-6)
    np.testing.assert_allclose(result.jacobians, [matrix])
    assert result.heldout_r2 == pytest.approx(1)


def test_the_ghost_of_a_saddle_node_is_slow_but_not_fixed():
    result = fixed_points(lambda state: state + 0.1 * (state**2 + 0.01), STATES[..., :1])
    np.testing.assert_allclose(result.points, [[0]], atol=1e-3)
    assert result.speed[0] == pytest.approx(1e-3, rel=1e-3) and not result.fixed[0]


def test_steady_drift_has_no_points():
    result = fixed_points(lambda state: state + 0.1 + 0.02 * torch.sin(state), STATES)
    assert result.points.shape == (0, 2) and np.isnan(result.heldout_r2)
    assert len(result.plot().axes) == 2


def test_a_trained_generator_stays_at_its_points(tmp_path):
    recording = simulate_context_task(n_trials=12, n_bins=6, n_channels=5)
    sizes = dict.fromkeys(["generator_dim", "ic_encoder_dim", "ci_encoder_dim", "controller_dim"], 6)
    quick = {"max_epochs": 1, "backend": "reference", "logger": "none", "trainer": "cpu", "run_dir": tmp_path}
    model = ls.fit("lfads", recording, factor_dim=3, **sizes, **quick)
    output, inputs = model.infer(recording), [0.4, -1.0, 1.0]
    result = generator_fixed_points(model, output, inputs)
    assert result.fixed.any()

    network, points = model.network, torch.from_numpy(result.points[result.fixed]).float()
    inferred = torch.from_numpy(output.extras["inferred_inputs"].mean(axis=(0, 1)))
    with torch.no_grad():
        known = network.project_external_inputs(
            model.input_scaler(torch.tensor(inputs).expand(len(points), 1, 3))
        )
        moved = network.run_generator(points, 1, known + inferred @ network.controller.to_generator, None)
    torch.testing.assert_close(moved.states[:, 0], points, atol=1e-5, rtol=0)
