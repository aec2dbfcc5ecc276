"""A network step that spans several bins."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, build, quick_fit, toy_recording
from support.streams import run_stream

import lfads_suite as ls
from lfads_suite.errors import UserError
from lfads_suite.models.lfads.steps import interpolate_steps, pool_bins


def simulate_counts(frequency_hz, **fields):
    """Return 40 trials of 0.4 s in 5 ms bins, whose rates oscillate with a random phase in each trial."""
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 2 * np.pi, (40, 1, 1)) + rng.uniform(0, 2 * np.pi, 30)
    signal = np.sin(2 * np.pi * frequency_hz * 0.005 * np.arange(80)[:, None] + phases)
    return ls.Recording(rng.poisson(0.1 * np.exp(0.8 * signal)), bin_s=0.005, **fields)


@pytest.fixture(scope="module")
def model():
    return quick_fit(toy_recording(), step_bins=4, posterior_samples=0)


@pytest.mark.parametrize("bin_count", [1, 6, 7])
def test_conversions_equal_numpy(bin_count):
    values, lengths = torch.randn(2, bin_count, 1), torch.tensor([bin_count, (bin_count + 1) // 2])
    pooled, step_counts = pool_bins(values, lengths, 3)
    initial = torch.randn(2, 1)
    interpolated = interpolate_steps(initial, pooled, 3, bin_count)
    for trial, length in enumerate(lengths.tolist()):
        sums = np.add.reduceat(values[trial, :length, 0].numpy(), np.arange(0, length, 3)) / 3**0.5
        assert step_counts[trial] == len(sums)
        expected = np.interp(np.arange(length), 3 * np.arange(len(sums) + 1) - 1, [initial[trial, 0], *sums])
        np.testing.assert_allclose(interpolated[trial, :length, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "frequency_hz, fields, settings, expected",
    [
        (1, {}, {}, 4),
        (30, {}, {}, 1),
        (1, {}, {"jitter_s": 0}, 1),
        (1, {}, {"causal": True}, 1),
        (1, {}, {"likelihood": "gaussian"}, 1),
        (1, {"inputs": np.ones((40, 80, 1))}, {}, 1),
        (30, {}, {"step_bins": 3}, 3),
    ],
)
def test_automatic_step_preserves_fast_structure(frequency_hz, fields, settings, expected):
    _, model, _ = build(simulate_counts(frequency_hz, **fields), **settings)
    assert model.network.step_bins == model.settings.step_bins == expected


def test_outputs_do_not_depend_on_padding():
    recording = toy_recording()
    model = quick_fit(recording, step_bins=4, read_in_dim=5)
    padded = model.infer(replace(recording, lengths=np.where(np.arange(24) % 2, 14, 9)))
    np.testing.assert_allclose(padded.rates[::2, :9], model.infer(recording.neural[::2, :9]).rates, rtol=1e-4)


def test_filter_and_stream_equal_smoothing_of_each_window(model):
    neural = toy_recording(seed=1).neural[:2]
    filtered = model.infer(neural, mode="filter").rates
    for end in range(1, 15):
        expected = model.infer(neural[:, max(0, end - model.window_bins) : end]).rates[:, -1]
        np.testing.assert_allclose(filtered[:, end - 1], expected, rtol=1e-4)
    np.testing.assert_allclose(run_stream(model, neural[0]).rates, filtered[0], rtol=1e-4)


@pytest.mark.parametrize("horizon", [1, 5])
def test_forecasts_use_only_earlier_bins(model, horizon):
    neural = toy_recording(seed=1).neural[:2]
    changed = np.concatenate([neural[:, :7], neural[:, 7:] + 3], 1)
    first, second = (model.infer(x, mode="predict", horizon=horizon).rates for x in (neural, changed))
    np.testing.assert_array_equal(first[:, : 7 + horizon], second[:, : 7 + horizon])
    assert not np.allclose(first[:, 8 + horizon :], second[:, 8 + horizon :])


def test_checkpoint_and_adapted_models_keep_the_step(tmp_path):
    recording = simulate_counts(1)
    model = quick_fit(recording)
    model.save_checkpoint(path := tmp_path / "source.ckpt")
    assert_same_outputs(ls.load(path).infer(recording), model.infer(recording))
    for name in ("lfads", "nomad"):
        adapted = ls.fit(
            name, recording, source=str(path), max_epochs=1, logger="none", run_dir=tmp_path / name
        )
        assert adapted.network.step_bins == 4


@pytest.mark.parametrize("fields, settings", [({}, {"causal": True}), ({"inputs": np.ones((24, 14, 1))}, {})])
def test_unsupported_step_is_refused(fields, settings):
    with pytest.raises(UserError, match=r"model\.step_bins=2 cannot be used"):
        build(toy_recording(**fields), step_bins=2, **settings)
