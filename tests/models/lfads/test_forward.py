"""LFADS with `causal=true` and `supervised=true`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import assert_same_outputs, build, build_gradient_step, fit, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.inference import chunks


@pytest.fixture(scope="module")
def recording():
    recording = toy_recording(lengths=14 - np.arange(24) % 3)
    return replace(recording, inputs=np.random.default_rng(0).normal(size=(24, 14, 1)))


@pytest.fixture(scope="module")
def model(recording, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("run"), recording, causal=True, supervised=True, max_epochs=3)


def test_no_mode_lets_a_bin_change_earlier_factors(model, recording):
    changed = replace(recording, neural=recording.neural + 2 * (np.arange(14) == 8)[:, None])
    for mode, horizon, first_changed in (("smooth", 1, 8), ("filter", 1, 8), ("predict", 3, 11)):
        before, after = (model.infer(each, mode, horizon).factors[0] for each in (recording, changed))
        np.testing.assert_allclose(before[:first_changed], after[:first_changed], atol=1e-6)
        assert not np.allclose(before[first_changed], after[first_changed])


def test_streams_chunks_and_whole_trials_agree(model, recording, monkeypatch):
    neural, inputs = recording.neural[:6, :12].reshape(-1, 10), recording.inputs[:6, :12].reshape(-1, 1)
    neural[20:23] = np.nan
    expected = model.infer(neural[None], "filter", inputs=inputs[None])
    stream = model.stream()
    rates = [stream.step(*values).rates for values in zip(neural, inputs, strict=True)]
    np.testing.assert_allclose(rates, expected.rates[0], rtol=1e-4, atol=1e-5)
    forecast = model.infer(neural[None], "predict", 2, inputs=inputs[None])
    monkeypatch.setattr(chunks, "CAUSAL_CHUNK_BINS", 7)
    assert_same_outputs(model.infer(neural[None], "filter", inputs=inputs[None]), expected, 1e-4)
    assert_same_outputs(model.infer(neural[None], "predict", 2, inputs=inputs[None]), forecast, 1e-4)


def test_filtering_is_the_trained_networks_pass_through_the_posterior_mean(recording):
    model = quick_fit(recording, causal=True, posterior_samples=0)
    smoothed, filtered = (model.infer(recording, mode) for mode in ("smooth", "filter"))
    np.testing.assert_allclose(filtered.rates, smoothed.rates, rtol=1e-5)
    assert filtered.extras["inferred_inputs"].shape[-1] == 2
    assert {"train/elbo", "train/kl_input", "train/kl_ic"} <= set(model.training_state.history[-1])


def test_the_kernels_give_the_reference_gradients(recording):
    results = []
    for backend in ("reference", "numba"):
        _, model, data = build(recording, causal=True, supervised=True, backend=backend)
        step = build_gradient_step(model, 1000)
        torch.manual_seed(0)
        results.append((step.compute_gradients(data.store.batch(np.arange(7))), step.gradient))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_supervision_gives_a_weak_signal_a_factor(causal):
    """One factor cannot hold both a strong nuisance signal and the behaviour, so the loss decides."""
    rng = np.random.default_rng(0)
    nuisance, behavior = rng.normal(size=(2, 120, 1, 1)).repeat(10, 2)
    log_rates = np.concatenate([0.9 * nuisance.repeat(14, -1), 0.5 * behavior.repeat(4, -1)], -1)
    recording = ls.Recording(rng.poisson(np.exp(0.7 + log_rates)), 0.02, behavior=behavior)
    correlations = []
    for supervised in (False, True):
        settings = {"factor_dim": 1, "max_epochs": 12, "batch_size": 16, "learning_rate": 0.03}
        model = quick_fit(recording, causal=causal, supervised=supervised, **settings)
        factor = model.infer(recording).factors[:, -1, 0]
        correlations.append(abs(np.corrcoef(factor, behavior[:, -1, 0])[0, 1]))
    assert correlations[0] < 0.5 and correlations[1] > 0.7


def test_continuous_data_gets_longer_windows_and_nomad_accepts_the_model(tmp_path):
    whole = toy_recording(1, 2500)
    recording = ls.Recording(whole.neural[0], 0.02, behavior=whole.behavior[0])
    source = fit(tmp_path / "source", recording, causal=True, supervised=True)
    assert source.layout.bins == 4 * build(recording)[1].layout.bins
    aligned = fit(tmp_path / "aligned", recording, "nomad", source=source, max_epochs=1)
    decoded = [model.infer(recording, "filter").behavior.ravel() for model in (source, aligned)]
    assert np.corrcoef(*decoded)[0, 1] > 0.8


def test_impossible_settings_are_refused():
    with pytest.raises(ls.UserError, match="inferred_input_dim=0"):
        build(toy_recording(), causal=True, inferred_input_dim=0)
    with pytest.raises(ls.UserError, match="requires Recording.behavior"):
        build(toy_recording(behavior=None), supervised=True)
