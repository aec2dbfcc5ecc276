"""`gpfa`, `lds` and `plds` against dense joint Gaussians and simulations with known parameters."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from scipy.special import gammaln
from scipy.stats import multivariate_normal
from support.helpers import assert_same_outputs, build, toy_recording

import lfads_suite as ls
from lfads_suite import metrics
from lfads_suite.models.classical.base import iterate_training_batches
from lfads_suite.models.gpfa import model as gpfa
from lfads_suite.ops.kalman.point_process import reference_update


def fitted(recording, name, epochs, **settings):
    """The model after so many updates, its data, and the objective after each."""
    _, model, data = build(recording, name, **settings)
    return model, data, np.array([model.update(data)[model.objective].item() for _ in range(epochs)])


def with_gaps(recording):
    """Unequal trials, a missing bin, and missing entries in some trials."""
    neural, trials = recording.neural.copy(), recording.n_trials
    neural[:3][np.random.default_rng(0).random(neural[:3].shape) < 0.2] = np.nan
    neural[4, 2] = np.nan
    return replace(recording, neural=neural, lengths=recording.n_bins - np.arange(trials) % 2)


def kernel(timescale, bins):
    lags = np.subtract.outer(np.arange(bins), np.arange(bins))
    return 0.999 * np.exp(-0.5 * (lags / timescale) ** 2) + 0.001 * np.eye(bins)


def gpfa_prior(timescales, bins):
    """The mean and covariance of a trial's latents, flattened by bin."""
    units = np.eye(len(timescales))
    covariance = sum(
        np.kron(kernel(t, bins), np.diag(unit)) for t, unit in zip(timescales, units, strict=True)
    )
    return np.zeros(len(covariance)), covariance


def state_prior(model, inputs):
    transition, noise, mean, initial = (part.numpy() for part in model.dynamics)
    scaled = model.input_scaler(torch.tensor(inputs)).numpy()
    drive = np.column_stack([scaled, np.ones(len(inputs))]) @ model.input_weights.numpy().T
    spread = np.linalg.inv(np.eye(drive.size) - np.kron(np.eye(len(drive), k=-1), transition))
    return spread @ np.append(mean, drive[:-1]), spread @ block_diag(
        initial, *[noise] * (len(drive) - 1)
    ) @ spread.T


def condition(model, values, mean, covariance):
    """The log-likelihood of one trial [time, channel] and its latents' posterior mean."""
    present = ~np.isnan(values).ravel()
    emission = np.kron(np.eye(len(values)), model.loading.numpy())[present]
    residual = (values - (model.channels.mean + model.offset).numpy()).ravel()[present] - emission @ mean
    marginal = emission @ covariance @ emission.T + np.diag(
        np.tile(model.noise.numpy(), len(values))[present]
    )
    posterior = mean + covariance @ emission.T @ np.linalg.solve(marginal, residual)
    return multivariate_normal.logpdf(residual, cov=marginal), posterior.reshape(len(values), -1)


def roots_of(recording, trial):
    return np.sqrt(recording.neural[trial, : recording.lengths[trial]].astype(float))


def small_recording():
    inputs = np.random.default_rng(1).normal(size=(10, 9, 2))
    return with_gaps(toy_recording(10, 9, 5, inputs=inputs, split=["train"] * 9 + ["valid"]))


def gp_recording(timescales, trials, bins, channels=12):
    rng = np.random.default_rng(0)
    latents = np.stack(
        [rng.normal(size=(trials, bins)) @ np.linalg.cholesky(kernel(t, bins)).T for t in timescales], -1
    )
    signal = latents @ rng.normal(size=(len(timescales), channels))
    return ls.Recording(signal + rng.normal(size=signal.shape), bin_s=0.01)


EIGENVALUES = np.array([0.95 * np.exp(0.3j), 0.95 * np.exp(-0.3j), 0.8])


def linear_system(trials, bins, channels):
    """Signals [trial, time, channel] from dynamics with `EIGENVALUES`, and the input that drives them."""
    rng, (real, imaginary) = np.random.default_rng(0), (EIGENVALUES[0].real, EIGENVALUES[0].imag)
    transition = block_diag([[real, -imaginary], [imaginary, real]], 0.8)
    inputs, states = rng.normal(size=(trials, bins, 1)), [rng.normal(size=(trials, 3))]
    for time in range(bins - 1):
        noise = rng.normal(size=(trials, 3)) * [0.25, 0.25, 0.5]
        states.append(states[-1] @ transition.T + inputs[:, time] * [0.3, 0, 0.3] + noise)
    return np.stack(states, 1) @ rng.normal(size=(3, channels)), inputs


def test_gpfa_equals_the_joint_gaussian():
    recording = small_recording()
    model, data, _ = fitted(recording, "gpfa", 2)
    model.timescales = torch.tensor([0.3, 1.7, 40.0], dtype=torch.float64)

    def dense(timescales):
        trials = [roots_of(recording, trial) for trial in range(9)]
        totals, means = zip(
            *(condition(model, y, *gpfa_prior(timescales, len(y))) for y in trials), strict=True
        )
        return sum(totals), means

    sums, out, timescales = model.run_e_step(data), model.infer(recording), model.timescales.numpy()
    total, means = dense(timescales)
    assert sums.total.item() == pytest.approx(total, abs=1e-5)
    for trial, mean in enumerate(means):
        np.testing.assert_allclose(out.extras["latents"][trial, : len(mean)], mean, atol=1e-5)
    slopes = [(dense(timescales * np.exp(step))[0] - total) / 1e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(sums.gradient, slopes, atol=1e-3)
    # Orthonormal axes keep the distances of the denoised channels.
    denoised = out.extras["latents"][0] @ model.loading.numpy().T
    np.testing.assert_allclose(out.factors[0] @ out.factors[0].T, denoised @ denoised.T, atol=1e-5)


@pytest.mark.parametrize("hidden", [False, True])
def test_gpfa_trials_that_share_a_factorisation_get_what_they_get_alone(hidden, monkeypatch):
    lengths = np.array([30, 3, 12, 29, 12, 8, 21, 30, 17, 4, 25, 30])
    recording = toy_recording(12, 30, 6, lengths=lengths, forward_bins=2, split=["train"] * 11 + ["valid"])
    recording.neural[3, 20] = np.nan
    if hidden:  # the same entries of every trial, as in validation
        recording.neural[:, np.random.default_rng(0).random((30, 6)) < 0.2] = np.nan
    model, data, _ = fitted(recording, "gpfa", 2)
    together, out = model.run_e_step(data), model.infer(recording)
    find = gpfa.group_trials_by_mask
    monkeypatch.setattr(gpfa, "group_trials_by_mask", lambda shown, lengths, *_: find(shown, lengths, 0, 1))
    alone = model.run_e_step(data)
    assert_same_outputs(out, model.infer(recording), 1e-5)
    torch.testing.assert_close(
        *(
            (sums.total, sums.gradient, sums.read_out.moments, sums.read_out.cross)
            for sums in (together, alone)
        ),
        rtol=1e-6,
        atol=1e-5,
    )


def test_gpfa_mask_groups_hold_the_prefixes_of_their_longest_trial():
    lengths = np.array([9, 5, 8, 9, 2, 0])
    shown = (np.arange(9) < lengths[:, None])[..., None]
    shown[3, 1] = False
    found = gpfa.group_trials_by_mask(shown, lengths, max_length_difference=4, max_group_count=9)
    assert [groups.trials.tolist() for groups in found] == [[[0, 2, 1]], [[4], [3]]]


def test_gpfa_has_elephants_likelihood():
    core = pytest.importorskip("elephant.gpfa.gpfa_core")
    recording = toy_recording(split=["train"] * 23 + ["valid"])
    model, _, objective = fitted(recording, "gpfa", 4)
    parameters = {
        "C": model.loading.numpy(),
        "d": (model.channels.mean + model.offset).numpy(),
        "R": np.diag(model.noise),
        "gamma": model.timescales.numpy() ** -2,
        "eps": np.full(3, 1e-3),
        "covType": "rbf",
        "notes": {"RforceDiagonal": True},
    }
    trials = np.array(
        [(14, roots_of(recording, trial).T) for trial in range(23)], [("T", int), ("y", object)]
    )
    assert 23 * objective[-1] == pytest.approx(core.exact_inference_with_ll(trials, parameters)[1], abs=1e-4)


def test_gpfa_recovers_timescales_and_its_likelihood_never_falls():
    model, _, objective = fitted(with_gaps(gp_recording([2, 6, 20], 150, 60)), "gpfa", 50)
    assert np.diff(objective).min() > -1e-9 and objective[-1] > objective[0] + 1
    np.testing.assert_allclose(np.sort(model.timescales_s), [0.02, 0.06, 0.2], rtol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_gpfa_likelihood_never_falls_on_data_that_it_does_not_suit(seed):
    neural = np.random.default_rng(seed).poisson(0.2, (8, 10, 6))
    objective = fitted(ls.Recording(neural, bin_s=0.02), "gpfa", 30, factor_dim=4)[2]
    assert np.diff(objective).min() > -1e-9


def test_gpfa_cuts_long_trials_at_little_cost():
    recording = replace(gp_recording([2, 4], 12, 110), lengths=110 - 8 * np.arange(12))
    model, _, objective = fitted(recording, "gpfa", 8, factor_dim=2, segment_bins=41)
    assert np.diff(objective).min() > 0
    cut = model.infer(recording).rates
    for trial in (3, 11):
        alone = model.infer(recording.neural[trial : trial + 1, : recording.lengths[trial]]).rates[0]
        np.testing.assert_allclose(alone, cut[trial, : len(alone)], atol=1e-4)
    model.segment_bins = 200
    assert metrics.r_squared(cut, model.infer(recording).rates) > 0.9999


def test_lds_equals_the_joint_gaussian():
    recording = small_recording()
    model, _, objective = fitted(recording, "lds", 4, square_root=True)
    factors, total = model.infer(recording).factors, 0
    for trial, length in enumerate(recording.lengths[:9]):
        likelihood, mean = condition(
            model, roots_of(recording, trial), *state_prior(model, recording.inputs[trial, :length])
        )
        np.testing.assert_allclose(factors[trial, :length], mean, atol=1e-5)
        total += likelihood
    assert 9 * objective[-1] == pytest.approx(total, abs=1e-4)


def test_plds_elbo_equals_the_dense_one_at_its_maximum():
    recording = small_recording()
    model, data, objective = fitted(recording, "plds", 4)
    (batch,), total = iterate_training_batches(data), 0
    values, shown = model.channels(batch)
    counts = model.restore_counts(values, shown)
    posterior = model.compute_posterior(counts, shown, model.compute_drive(batch))
    for trial, length in enumerate(batch.lengths):
        mean, covariance = state_prior(model, batch.inputs[trial, :length].numpy())
        present, precision = shown[trial, :length].numpy().ravel(), np.linalg.inv(covariance)
        emission = np.kron(np.eye(length), model.loading.numpy())[present]
        y, offset = counts[trial, :length].numpy().ravel()[present], np.tile(model.offset, length)[present]
        shift, rates = np.zeros_like(mean), np.ones_like(y)
        for _ in range(40):
            spread = np.linalg.inv(precision + emission.T * rates @ emission)
            signal = emission @ (mean + shift) + offset
            rates = np.exp(signal + (emission @ spread * emission).sum(1) / 2)
            shift += 0.5 * spread @ (emission.T @ (y - rates) - precision @ shift)
        shrinkage = precision @ spread
        kl = (
            np.trace(shrinkage) + shift @ precision @ shift - len(mean) - np.linalg.slogdet(shrinkage)[1]
        ) / 2
        total += (y * signal - rates - gammaln(y + 1)).sum() - kl
        np.testing.assert_allclose(
            posterior.smoothed.means[trial, :length].flatten(), mean + shift, atol=0.03
        )
    assert total - 0.05 < 9 * objective[-1] <= total + 1e-6


@pytest.mark.parametrize("name", ["lds", "plds"])
def test_eigenvalues_and_the_effect_of_inputs_are_recovered(name):
    (signal, inputs), rng = linear_system(60, 50, 20), np.random.default_rng(1)
    signal *= 0.4
    neural = rng.poisson(np.exp(signal)) if name == "plds" else signal + 0.5 * rng.normal(size=signal.shape)
    recording = with_gaps(ls.Recording(neural, bin_s=0.02, inputs=inputs))
    model, _, objective = fitted(recording, name, 25)
    assert np.diff(objective).min() > (-1e-9 if name == "lds" else -0.01)
    np.testing.assert_allclose(np.sort_complex(model.eigenvalues), np.sort_complex(EIGENVALUES), atol=0.03)
    errors = []
    for known in (inputs, inputs[::-1]):
        rates = model.infer(replace(recording, inputs=known), mode="predict", horizon=3).rates
        errors.append(np.nanmean(((np.log(rates) if name == "plds" else rates) - signal) ** 2))
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("name", ["lds", "plds"])
def test_inputs_reach_the_stream_and_only_their_own_trial(name):
    recording = small_recording()
    model = fitted(recording, name, 4)[0]
    expected, stream = model.infer(recording, mode="filter"), model.stream()
    rates = [stream.step(*pair).rates for pair in zip(recording.neural[0], recording.inputs[0], strict=True)]
    np.testing.assert_allclose(rates, expected.rates[0], rtol=1e-5)
    inputs = recording.inputs.copy()
    inputs[2] += 1
    changed = np.nan_to_num(model.infer(recording, inputs=inputs).factors - model.infer(recording).factors)
    assert np.flatnonzero(np.abs(changed).max((1, 2)) > 1e-6).tolist() == [2]


@pytest.mark.parametrize("name", ["lds", "plds"])
def test_a_forecast_is_the_filter_with_the_last_bins_missing(name):
    recording = small_recording()
    model, neural = fitted(recording, name, 4)[0], recording.neural[:1].copy()
    forecasts = {h: model.infer(neural, "predict", h, inputs=recording.inputs[:1]).rates[0] for h in (3, 100)}
    for horizon, time in ((3, 7), (3, 1), (100, 8)):
        neural[:, max(0, time - horizon + 1) :] = np.nan
        blind = ls.Recording(neural, bin_s=0.02, inputs=recording.inputs[:1], lengths=[9])
        np.testing.assert_allclose(
            model.infer(blind, "filter").rates[0, time], forecasts[horizon][time], rtol=1e-5
        )


def test_the_point_process_filter_ends_near_the_smoother():
    recording = toy_recording()
    model = fitted(recording, "plds", 6)[0]
    filtered, smoothed = (model.infer(recording, mode).rates[:, -1] for mode in ("filter", "smooth"))
    np.testing.assert_allclose(filtered, smoothed, rtol=0.15)


def test_the_point_process_kernel_equals_its_reference():
    recording = toy_recording(channels=11)
    model, counts = fitted(recording, "plds", 2, factor_dim=9)[0], recording.neural[0].astype(float)
    counts[3], counts[5, :4], counts[7, 2], counts[9] = np.nan, np.nan, 60, 0
    transition, noise, mean, covariance = (part.numpy() for part in model.dynamics)
    loading, offset, expected = model.loading.numpy(), model.offset.numpy(), []
    for values in counts:
        seen = ~np.isnan(values)
        mean, covariance = reference_update(mean, covariance, loading[seen], offset[seen], values[seen])
        expected.append(loading @ mean + offset + np.diag(loading @ covariance @ loading.T) / 2)
        mean = transition @ mean + model.input_weights[:, -1].numpy()
        covariance = transition @ covariance @ transition.T + noise
    expected = np.minimum(expected, model.highest_log_rate.numpy())
    np.testing.assert_allclose(np.log(model.infer(counts, "filter").rates), expected, atol=1e-5)


@pytest.mark.parametrize("bins", [slice(None), slice(2, 9)])
def test_lds_with_a_channel_lost_in_all_trials_equals_the_joint_gaussian(bins):
    recording = toy_recording(channels=5)
    model, neural = fitted(recording, "lds", 2)[0], recording.neural[:3].astype(float)
    neural[:, bins, 1], neural[0, 4] = np.nan, np.nan
    prior = state_prior(model, np.zeros((14, 0)))
    expected = [condition(model, trial, *prior)[1] for trial in neural]
    np.testing.assert_allclose(model.infer(neural).factors, expected, atol=1e-5)


def test_growing_data_gives_dynamics_that_survive_a_long_gap():
    rng = np.random.default_rng(0)
    neural = rng.normal(size=(30, 1, 1)) * 1.2 ** np.arange(12)[:, None] * np.ones(5) + rng.normal(
        size=(30, 12, 5)
    )
    model = fitted(ls.Recording(neural, bin_s=0.02), "lds", 10, factor_dim=2)[0]
    assert np.abs(model.eigenvalues).max() == pytest.approx(1)
    gap = np.concatenate([neural[0], np.full((5000, 5), np.nan), neural[1]])
    assert np.isfinite(model.infer(gap, "filter").rates).all()
