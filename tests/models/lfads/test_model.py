"""LFADS against independent answers, and the faults that users of similar tools met."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import (
    assert_same_outputs,
    assert_same_weights,
    build,
    build_gradient_step,
    fit,
    quick_fit,
    toy_recording,
)
from torch.distributions import Normal, Poisson, kl_divergence

import lfads_suite as ls
from lfads_suite.nn.augmentations import coordinated_dropout, jittered
from lfads_suite.training.averaging import unflatten_like
from lfads_suite.training.decoders import samples


def ready(recording, **settings):
    _, model, data = build(recording, **settings)
    model.set_knobs(model.schedule(1000))
    return model, data


def with_inputs(recording):
    return replace(recording, inputs=np.random.default_rng(1).normal(size=(*recording.neural.shape[:2], 2)))


def test_the_logged_elbo_is_the_true_one(monkeypatch):
    recording = toy_recording(lengths=14 - np.arange(24) % 5)
    recording.neural[0, 2, 3] = np.nan
    model, data = ready(recording, kl_ic_weight=0.01)
    batch = data.store.batch(np.arange(6))
    monkeypatch.setattr(torch, "randn", torch.zeros)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    with torch.no_grad():
        prediction, terms = model.compute_validation_outputs(batch)
        encoded = model.encode(batch, batch.shown)
        posterior = model.network.generate(encoded, torch.zeros(4), torch.zeros(6, 14, 2)).posterior
    reconstruction = (Poisson(prediction.rates).log_prob(batch.neural) * batch.observed).sum()
    kl = kl_divergence(
        Normal(encoded.ic_mean, (encoded.ic_log_variance / 2).exp()), Normal(0, 0.1**0.5)
    ).sum()
    decay = np.exp(-1 / model.settings.input_prior_bins)
    for trial, length in zip(posterior, batch.lengths, strict=True):
        prior = Normal(0, 0.1**0.5)
        for mean, log_variance in (step.chunk(2) for step in trial[:length]):
            kl += kl_divergence(Normal(mean, (log_variance / 2).exp()), prior).sum()
            prior = Normal(decay * mean, (0.1 * (1 - decay**2)) ** 0.5)
    assert terms["reconstruction"].item() == pytest.approx(reconstruction.item() / 6, rel=1e-5)
    assert terms["elbo"].item() == pytest.approx((reconstruction - kl).item() / 6, rel=1e-5)


@pytest.mark.parametrize("inferred_input_dim", [0, 2])
def test_the_kernels_give_the_reference_loss_and_gradients(inferred_input_dim):
    recording = with_inputs(toy_recording(lengths=14 - np.arange(24) % 5, forward_bins=2))
    results = []
    for backend in ("reference", "numba"):
        model, data = ready(recording, backend=backend, inferred_input_dim=inferred_input_dim)
        torch.manual_seed(0)
        step = build_gradient_step(model, 1000)
        results.append((step.compute_gradients(data.store.batch(np.arange(7))), step.gradient))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert all(
        gradient.abs().sum() > 0 for gradient in unflatten_like(step.gradient, list(model.parameters()))
    )


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("rate", [0.0, 0.4])
def test_coordinated_dropout_learns_only_from_what_it_hides(rate, alike):
    recording = toy_recording(200, heldout=np.arange(10) < 2, forward_bins=3)
    recording.neural[:, 1, 4] = np.nan
    batch = build(recording)[2].store.batch(np.arange(200))
    torch.manual_seed(0)
    draws = [
        coordinated_dropout(batch, torch.tensor(rate), torch.tensor(rate / 2), alike) for _ in range(100)
    ]
    visible, weight = (torch.cat(masks) for masks in zip(*draws, strict=True))
    assert not visible[..., :2].any() and not visible[:, -3:].any() and not weight[:, 1, 4].any()
    assert weight.mean().item() == pytest.approx(batch.observed.mean().item(), rel=0.03)
    assert rate == 0 or (visible * weight).abs().max() < 1e-6


def test_a_known_input_changes_only_its_own_trial():
    recording = with_inputs(toy_recording())
    model = quick_fit(recording)
    inputs = recording.inputs.copy()
    inputs[5, 3] += 2
    for mode in model.modes:
        before, after = model.infer(recording, mode), model.infer(recording.neural, mode, inputs=inputs)
        assert np.flatnonzero((before.rates != after.rates).any((1, 2))).tolist() == [5]
    stream = model.stream()
    streamed = [
        stream.step(*step).rates for step in zip(recording.neural[0], recording.inputs[0], strict=True)
    ]
    np.testing.assert_allclose(streamed, model.infer(recording, "filter").rates[0], rtol=1e-4)
    with pytest.raises(ls.UserError, match="2 known inputs"):
        model.infer(recording.neural)


def test_a_trial_in_both_splits_gets_one_output():
    recording = toy_recording(split=["train"] * 20 + ["valid"] * 4)
    recording.neural[23] = recording.neural[0]
    rates = quick_fit(recording, dropout=0.5).infer(recording).rates
    np.testing.assert_allclose(rates[0], rates[23], rtol=1e-6)


def test_forward_bins_are_forecast_and_never_seen():
    recording = toy_recording(forward_bins=4)
    model = quick_fit(recording)
    changed = recording.neural.copy()
    changed[:, -4:] = 50
    assert_same_outputs(model.infer(replace(recording, neural=changed)), model.infer(recording))
    assert_same_outputs(model.infer(changed), model.infer(recording))


def test_behaviour_test_trials_and_padding_never_shape_the_weights():
    recording = toy_recording(
        split=["train"] * 16 + ["valid"] * 4 + ["test"] * 4, lengths=14 - np.arange(24) % 3
    )
    neural = recording.neural.copy()
    neural[20:] += 5
    neural[np.arange(14) >= recording.lengths[:, None]] = 1e6
    assert_same_weights(quick_fit(recording), quick_fit(replace(recording, neural=neural, behavior=None)))


def test_averaging_converges_to_the_mean_of_independent_samples():
    recording = toy_recording()
    model = quick_fit(recording, posterior_samples=400)
    batch = build(recording)[2].store.batch(np.zeros(4000, int))
    torch.manual_seed(0)
    with torch.no_grad():
        generated = model.network.generate(
            model.encode(batch, batch.shown), torch.randn(4000, 4), torch.randn(4000, 14, 2)
        )
        expected = model.outputs(generated, batch.session)["rates"].mean(0)
    np.testing.assert_allclose(model.infer(recording.neural[:1]).rates[0], expected, rtol=0.01)


@pytest.mark.parametrize(
    "likelihood", ["poisson", "negative_binomial", "gaussian", "gamma", "zero_inflated_gamma"]
)
def test_each_likelihood_learns_rates_in_the_units_of_the_data(likelihood):
    recording = toy_recording(channels=7)
    if "gamma" in likelihood:
        jitter = np.random.default_rng(0).uniform(1e-4, 2e-4, recording.neural.shape)
        recording = replace(recording, neural=(recording.neural + (likelihood == "gamma")) * jitter)
    model = quick_fit(recording, likelihood=likelihood, max_epochs=12, learning_rate=0.03, memory_s=0.1)
    rates = model.infer(recording).rates
    np.testing.assert_allclose(rates.mean((0, 1)), recording.neural.mean((0, 1)), rtol=0.3)
    assert model.training_state.best_epoch > 1


def test_huge_counts_and_a_silent_channel_stay_finite():
    recording = toy_recording(bin_s=1.0)
    recording.neural[..., 0], recording.neural[..., 1] = recording.neural[..., 0] + 200, 0
    rates = quick_fit(recording).infer(recording).rates
    assert rates[..., 0].mean() == pytest.approx(201, rel=0.1) and rates[..., 1].max() < 0.5


@pytest.mark.parametrize("trials, bins, batch_size", [(5, 14, 1), (2, 14, 32), (6, 1, 32)])
def test_small_data_trains_and_is_reported(trials, bins, batch_size, tmp_path):
    model = fit(tmp_path, toy_recording(trials, bins), batch_size=batch_size)
    assert (tmp_path / "report.html").stat().st_size > 10_000
    assert np.isfinite(model.infer(toy_recording(1, bins).neural).behavior).all()


def test_channels_are_matched_by_id():
    recording = toy_recording(channel_id=[f"unit {i}" for i in range(10)])
    model, order = quick_fit(recording), np.random.default_rng(0).permutation(10)
    out = model.infer(
        replace(recording, neural=recording.neural[..., order], channel_id=recording.channel_id[order])
    )
    np.testing.assert_array_equal(out.rates, model.infer(recording).rates[..., order])
    assert out.channel_id.tolist() == recording.channel_id[order].tolist()
    for other, cause in [
        (replace(recording, channel_id=[f"unit {i}" for i in range(1, 11)]), "1 of the model's are absent"),
        (replace(recording, bin_s=0.01), "trained on 0.02 s bins"),
        (recording.neural[..., :7], "10 channels and this data has 7"),
        (recording.neural / 2, "fractional values"),
    ]:
        with pytest.raises(ls.UserError, match=cause):
            model.infer(other)


def test_known_inputs_are_matched_by_name_and_gaps_in_them_read_as_their_mean():
    recording = with_inputs(toy_recording())
    recording = replace(recording, inputs=recording.inputs + 300, input_names=["cue", "reward"])
    recording.inputs[::2, 3] = np.nan
    model = quick_fit(recording)
    np.testing.assert_allclose(model.input_scaler.inverse_scale, 1, rtol=0.15)
    filled = np.where(np.isnan(recording.inputs), model.layout.input_mean, recording.inputs)
    swapped = replace(recording, inputs=filled[..., ::-1], input_names=["reward", "cue"])
    assert_same_outputs(model.infer(swapped), model.infer(recording))
    with pytest.raises(ls.UserError, match="has the known inputs"):
        model.infer(replace(recording, input_names=["cue", "lick"]))


def test_a_lone_trial_is_treated_as_a_continuous_recording():
    recording = toy_recording(1, 400)
    model = quick_fit(recording)
    np.testing.assert_array_equal(model.infer(recording).rates[0], model.infer(recording.neural[0]).rates)


def test_a_withheld_future_is_forecast_rather_than_taken_for_padding():
    recording = toy_recording(forward_bins=3)
    model, neural = quick_fit(recording), recording.neural.copy()
    neural[:5, -3:] = np.nan
    for withheld in (neural, ls.Recording(neural, bin_s=0.02, forward_bins=3)):
        np.testing.assert_allclose(model.infer(withheld).rates, model.infer(recording).rates, rtol=1e-6)


def test_sparse_behaviour_still_gets_its_decoders(monkeypatch):
    monkeypatch.setitem(samples.MAX_BINS, "train", 1)
    recording = toy_recording(200, split=["train"] * 190 + ["valid"] * 10)
    behavior = np.concatenate([recording.behavior, np.full((200, 14, 1), np.nan)], axis=-1)
    behavior[2:] = np.nan
    decoded = (
        quick_fit(replace(recording, behavior=behavior), max_epochs=1).infer(recording, "filter").behavior
    )
    assert np.isfinite(decoded[..., :2]).all() and np.isnan(decoded[..., 2]).all()


def test_a_default_dtype_of_float64_changes_nothing(tmp_path):
    recording = toy_recording()
    expected = quick_fit(recording).infer(recording)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_outputs(fit(tmp_path, recording).infer(recording), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_jitter_shifts_whole_channels_and_invents_no_observation():
    recording = toy_recording(bins=40, heldout=np.arange(10) == 0)
    recording.neural[0, 20] = np.nan
    batch = build(recording)[2].store.batch(np.arange(2))
    batch = batch._replace(neural=torch.arange(1.0, 41)[:, None] * batch.observed)
    torch.manual_seed(0)
    moved = jittered(batch, torch.tensor(2.0))
    shifts = moved.neural[1, 10:30] - batch.neural[1, 10:30]
    assert (shifts == shifts[0]).all() and 1 < shifts[0].std() < 3
    assert ((moved.neural > 0) == (moved.observed > 0)).all() and not moved.observed[0, 20].any()
    assert (moved.shown <= moved.observed * batch.shown).all()


@pytest.mark.parametrize(
    ("trial_count", "settings", "expected"),
    [
        (10, {}, 1.75),
        (40, {}, 1.4),
        (160, {}, 0.7 / 2**0.5),
        (160, {"causal": True}, 1.25),
        (10, {"max_decay_scale": 1}, 0.7),
        (10, {"causal": True}, 2.5),
    ],
)
def test_weight_decay_follows_the_number_of_training_trials(trial_count, settings, expected):
    _, model, _ = build(toy_recording(trial_count), **{"max_decay_scale": "auto"} | settings)
    assert model.schedule(1)["weight_decay"] == pytest.approx(expected)
