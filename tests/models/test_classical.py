"""What the six unsupervised baselines share, and the three that treat every bin alike."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.stats import poisson
from sklearn.decomposition import PCA, FactorAnalysis
from sklearn.linear_model import LinearRegression, PoissonRegressor
from support.helpers import assert_same_outputs, build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite import metrics
from lfads_suite.models.classical.channels import Channels
from lfads_suite.models.classical.regression import Regression

NAMES = ["smoothing", "pca", "fa", "gpfa", "lds", "plds"]
HELDOUT = np.arange(10) % 5 == 3


def split_of(trials):
    return np.where(np.arange(trials) % 5 == 0, "valid", "train")


def mixed_noise(trials=40, bins=25, channels=8, seed=0):
    """Two latents that are white in time, seen through unequal noise."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(trials, bins, 2)) @ rng.normal(size=(2, channels))
    neural = 5 + signal + rng.uniform(0.3, 1, channels) * rng.normal(size=signal.shape)
    return ls.Recording(neural, bin_s=0.02, split=split_of(trials))


def training_rows(recording):
    return recording.neural[recording.split == "train"].reshape(-1, recording.n_channels).astype(float)


def test_smoothing_equals_scipy_and_averages_over_gaps():
    recording = mixed_noise()
    model, neural = quick_fit(recording, "smoothing", smoothing_s=0.04), recording.neural.copy()
    neural[:, 7, ::2] = np.nan
    total, mass = (
        gaussian_filter1d(x, 2, axis=1, mode="constant")
        for x in (np.nan_to_num(neural), 1.0 * (neural == neural))
    )
    np.testing.assert_allclose(model.infer(neural).rates, total / mass, rtol=1e-5)


def test_a_kernel_that_windows_cut_short_is_reported(caplog):
    recording = ls.Recording(mixed_noise().neural.reshape(-1, 8), bin_s=0.02)
    for width, cut in ((0.1, False), (0.5, True)):
        _, model, data = build(recording, "smoothing", smoothing_s=width)
        model.update(data)
        assert ("data.window_s=3 " in caplog.text) == cut


def test_pca_equals_scikit_learn():
    recording = mixed_noise()
    out = quick_fit(recording, "pca", smoothing_s=0, factor_dim=2).infer(recording)
    peer = PCA(2).fit(training_rows(recording))
    scores = peer.transform(recording.neural.reshape(-1, 8))
    np.testing.assert_allclose(out.factors.reshape(-1, 2), scores, atol=1e-4)
    np.testing.assert_allclose(out.rates.reshape(-1, 8), peer.inverse_transform(scores), atol=1e-4)


def test_fa_equals_scikit_learn_and_conditions_on_what_is_present():
    recording = mixed_noise()
    model = quick_fit(recording, "fa", smoothing_s=0, factor_dim=2)
    peer = FactorAnalysis(2, tol=1e-6, svd_method="lapack").fit(training_rows(recording))
    shared = peer.components_.T @ peer.components_
    np.testing.assert_allclose(model.loading @ model.loading.T, shared, atol=5e-3)
    np.testing.assert_allclose(model.noise, peer.noise_variance_, atol=5e-3)
    neural = recording.neural[:1].copy()
    neural[..., :3] = np.nan
    gain = np.linalg.solve(peer.get_covariance()[3:, 3:], shared[3:])
    np.testing.assert_allclose(
        model.infer(neural).rates, peer.mean_ + (neural - peer.mean_)[..., 3:] @ gain, atol=1e-2
    )


def test_mean_square_roots_give_back_the_poisson_rates():
    rates = np.array([0.01, 0.3, 2, 40, 500])
    roots = poisson.pmf(np.arange(1000), rates[:, None]) @ np.sqrt(np.arange(1000))
    channels = Channels(build(toy_recording(channels=5), "pca")[2].layout, counts=True, square_root=True)
    np.testing.assert_allclose(channels.compute_rates(torch.tensor(roots)), rates, rtol=5e-4)


def test_the_automatic_kernel_follows_the_data():
    assert quick_fit(mixed_noise(), "fa", factor_dim=2).smoothing_s <= 0.01
    rng, widths = np.random.default_rng(0), []
    for timescale in (2, 8):
        slow = gaussian_filter1d(rng.normal(size=(20, 80, 6)), timescale, axis=1, mode="wrap")
        recording = ls.Recording(slow / slow.std() + rng.normal(size=slow.shape), bin_s=0.02)
        widths.append(quick_fit(recording, "smoothing").smoothing_s)
    assert 0.02 <= widths[0] <= widths[1] / 2


@pytest.mark.parametrize("counts", [True, False])
def test_regression_equals_scikit_learn_and_ignores_rotations(counts):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(4000, 3)) * [1, 3, 0.5] + 2
    targets = rng.poisson(np.exp(factors @ rng.normal(size=(3, 4)) * 0.3))
    observed = rng.random(targets.shape) > 0.3

    def predicted(x):
        regression = Regression(3, 4, counts)
        regression.fit(
            torch.tensor(x),
            torch.tensor(targets * observed).float(),
            torch.tensor(observed).float(),
            torch.ones(4),
        )
        return regression(torch.tensor(x)).numpy()

    ours = predicted(factors)
    for channel, rows in enumerate(observed.T):
        peer = PoissonRegressor(alpha=0, solver="newton-cholesky") if counts else LinearRegression()
        expected = peer.fit(factors[rows], targets[rows, channel]).predict(factors)
        assert metrics.r_squared(ours[:, [channel]], expected[:, None]) > 0.995
    rotated = predicted(1e3 * factors @ np.linalg.qr(rng.normal(size=(3, 3))).Q)
    np.testing.assert_allclose(rotated, ours, rtol=1e-3, atol=1e-3)


def test_regression_on_unrelated_factors_stays_flat():
    rng, regression = np.random.default_rng(0), Regression(40, 20, counts=True)
    targets = torch.tensor(rng.poisson(0.1, (500, 20))).float()
    regression.fit(torch.tensor(rng.normal(size=(500, 40))), targets, torch.ones(500, 20), torch.ones(20))
    rates = regression(torch.tensor(rng.normal(size=(500, 40))))
    assert (rates / targets.mean(0)).log().std() < 0.2  # without a penalty it is near one


@pytest.mark.parametrize("name", NAMES)
def test_heldout_channels_and_forward_bins_never_shape_the_factors(name):
    recording = toy_recording(heldout=HELDOUT, forward_bins=3, split=split_of(24))
    neural = recording.neural.copy()
    neural[:, -3:], neural[..., HELDOUT] = 7, neural[::-1][..., HELDOUT]
    factors = []
    for version in (recording, replace(recording, neural=neural)):
        _, model, data = build(version, name)
        for _ in range(3):
            model.update(data)
        out = model.infer(version)
        assert (out.rates > 0).all() and np.isfinite(out.rates).all()
        factors.append(out.factors)
    np.testing.assert_array_equal(*factors)


@pytest.mark.parametrize("name", NAMES)
def test_large_counts_and_silent_absent_and_duplicated_channels(name):
    neural = np.random.default_rng(0).poisson(
        200 * np.exp(toy_recording().behavior @ np.linspace([-1, 1], [1, 0.5], 10).T)
    )
    neural = neural.astype(np.float32)
    neural[..., [0, 3]], neural[..., 1], neural[..., 2], neural[..., 4], neural[5] = (
        0,
        np.nan,
        6,
        neural[..., 5],
        np.nan,
    )
    recording = ls.Recording(neural, bin_s=1.0, heldout=HELDOUT, lengths=np.full(24, 14))
    model = quick_fit(recording, name, max_epochs=4)
    for mode in model.modes:
        rates = model.infer(recording, mode=mode).rates
        assert np.isfinite(rates).all() and (rates > 0).all()
        assert np.isfinite(model.infer(1000 * neural[:2], mode=mode, check_units=False).rates).all()
    if "filter" in model.modes:
        stream, surprising = model.stream(), np.nan_to_num(neural[0]) + 1
        streamed = [stream.step(values).rates for values in surprising]
        np.testing.assert_allclose(streamed, model.infer(surprising, "filter").rates, rtol=1e-4)
    assert metrics.r_squared(model.infer(recording).rates[..., 4:], neural[..., 4:]) > 0.7


@pytest.mark.parametrize("name", NAMES[:-1])
def test_continuous_values_in_any_unit(name):
    rng = np.random.default_rng(0)
    phase = np.cumsum(rng.normal(0.3, 0.1, 600))
    neural = np.cos(phase[:, None] + np.arange(10)) + 0.3 * rng.normal(size=(600, 10))
    outputs = []
    for unit in (1.0, 2.0**-20):
        recording = ls.Recording(unit * neural, bin_s=0.05, heldout=HELDOUT)
        outputs.append(quick_fit(recording, name, max_epochs=3).infer(recording).rates / unit)
    assert metrics.r_squared(outputs[0][:, HELDOUT], neural[:, HELDOUT]) > 0.7
    np.testing.assert_allclose(*outputs, atol=1e-3)


@pytest.mark.parametrize("name", NAMES[1:])
def test_as_many_latents_as_channels_but_no_more(name):
    recording = toy_recording(heldout=HELDOUT)
    with pytest.raises(ls.UserError, match="more latents than the 8 held-in channels"):
        build(recording, name, factor_dim=9)
    assert np.isfinite(quick_fit(recording, name, factor_dim=8).infer(recording).rates).all()


def test_unusable_data_is_refused_with_the_cause():
    recording = toy_recording()
    with pytest.raises(ls.UserError, match="fits one session"):
        build([replace(recording, session="a"), replace(recording, session="b")], "lds")
    with pytest.raises(ls.UserError, match="whole counts.*model=lds"):
        build(replace(recording, neural=recording.neural - 0.5), "plds")
    with pytest.raises(ls.UserError, match="two bins or more"):
        build(toy_recording(lengths=np.where(split_of(24) == "train", 1, 14), split=split_of(24)), "plds")
    with pytest.raises(ls.UserError, match="No held-in channel varies"):
        build(replace(recording, neural=recording.neural * HELDOUT, heldout=HELDOUT), "pca")
    with pytest.raises(ls.UserError, match="in seconds"):
        build(recording, "smoothing", smoothing_s=1e9)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_fits_and_infers_like_the_cpu(name):
    inputs = np.random.default_rng(0).normal(size=(24, 14, 1))
    recording = toy_recording(heldout=HELDOUT, lengths=14 - np.arange(24) % 3, inputs=inputs)
    recording.neural[1, 4], recording.neural[2, 5, 0] = np.nan, np.nan
    on_gpu, on_cpu = (quick_fit(recording, name, max_epochs=3, trainer=device) for device in ("gpu", "cpu"))
    assert on_gpu.device.type == "cuda"
    assert on_gpu.training_state.best_score == pytest.approx(on_cpu.training_state.best_score, rel=1e-3)
    on_cpu.load_state_dict(on_gpu.state_dict())
    on_cpu.decoders = on_gpu.decoders
    for mode in on_gpu.modes:
        assert_same_outputs(on_gpu.infer(recording, mode=mode), on_cpu.infer(recording, mode=mode), 1e-3)
    if "filter" in on_gpu.modes:
        steps = (model.stream().step(recording.neural[0, 0], inputs[0, 0]) for model in (on_gpu, on_cpu))
        assert_same_outputs(*steps, 1e-3)
