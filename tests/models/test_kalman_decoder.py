"""The Kalman decoder and Meta-KF: their fits against independent answers, and calibration."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from support.helpers import assert_same_outputs, build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.data.simulators.drift import Drift, apply_drift
from lfads_suite.metrics import r_squared
from lfads_suite.models.decoding import base, least_squares, trials
from lfads_suite.models.decoding.observation import compute_evidence, make_evidence_map
from lfads_suite.models.decoding.state import StateDesign, StateExpansion
from lfads_suite.models.meta_kf import learners

SMALL = {"episodes": 2, "learner_dim": 8, "max_epochs": 1}
VARIANTS = {
    "kalman": {"name": "kalman"},
    "expanded": {"name": "kalman", "lead_s": 0.04, "derivatives": 2, "integral_s": 0.1},
    "lstm": {"name": "meta_kf", **SMALL},
    "transformer": {"name": "meta_kf", "learner": "transformer", "context_bins": 4, **SMALL},
}
PLAIN_STATE = {"lead_s": 0, "derivatives": 0, "integral_s": 0}
DAY_ZERO = toy_recording(40, channels=20)
LATER = toy_recording(40, channels=27, seed=1)


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    return quick_fit(DAY_ZERO, **VARIANTS[request.param])


def causal_r2(model, recording, session=None):
    return r_squared(model.infer(recording, mode="filter", session=session).behavior, recording.behavior)


def test_without_shrinkage_it_is_the_textbook_filter():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(30, 12, 2)).cumsum(1) * [1, 40] + [5, -3]
    neural = states / [1, 40] @ rng.normal(size=(2, 6)) + rng.normal(size=(30, 12, 6)) @ rng.normal(
        size=(6, 6)
    )
    recording = ls.Recording(neural, 0.02, states, split=["train"] * 28 + ["valid"] * 2)
    model = quick_fit(recording, "kalman", tuning_shrinkage=0, noise_shrinkage=1e-9, **PLAIN_STATE)

    def regress(inputs, targets):
        design = np.column_stack([inputs.reshape(-1, 2), np.ones(inputs[..., 0].size)])
        targets = targets.reshape(len(design), -1)
        weights = np.linalg.lstsq(design, targets, rcond=None)[0]
        return weights[:2].T, weights[2], np.cov((targets - design @ weights).T, bias=True)

    x = states[:28]
    (a, b, q), (c, d, r) = regress(x[:, :-1], x[:, 1:]), regress(x, neural[:28])
    starts, weights = np.vstack([x[:, 0], x.reshape(-1, 2)]), np.append(np.ones(28), np.full(336, 1 / 336))
    mean, covariance = np.average(starts, 0, weights), np.cov(starts.T, aweights=weights, bias=True)
    trial, expected = neural[29].copy(), []
    trial[3], trial[5, [1, 4]], trial[6, 0] = np.nan, np.nan, np.nan
    for values in trial:
        seen = ~np.isnan(values)
        gain = covariance @ c[seen].T @ np.linalg.inv((c @ covariance @ c.T + r)[seen][:, seen])
        mean, covariance = (
            mean + gain @ (values - c @ mean - d)[seen],
            covariance - gain @ c[seen] @ covariance,
        )
        expected.append(mean)
        mean, covariance = a @ mean + b, a @ covariance @ a.T + q
    np.testing.assert_allclose(model.infer(trial, mode="filter").behavior, expected, rtol=2e-3, atol=2e-3)


def simulate_leading_activity(lead_bins, position_gain=0.0):
    """Return trials whose channels follow a random velocity `lead_bins` later, and its integral."""
    rng = np.random.default_rng(0)
    velocity = lfilter([0.6], [1, -0.8], rng.normal(size=(120, 60, 2)), axis=1)[:, 15:]
    latents = velocity[:, lead_bins : lead_bins + 40], position_gain * velocity[:, :40].cumsum(1)
    neural = np.concatenate(latents, -1) @ rng.normal(size=(4, 20)) + 2 * rng.normal(size=(120, 40, 20))
    recording = ls.Recording(neural, 0.05, velocity[:, :40])
    return recording.select(slice(90)), recording.select(slice(90, None))


@pytest.mark.parametrize("lead_bins", [0, 3])
def test_validation_finds_the_lead_and_outputs_stay_on_the_clock_of_the_behavior(lead_bins):
    train, test = simulate_leading_activity(lead_bins)
    model = quick_fit(train, "kalman")
    assert model.settings.lead_s == pytest.approx(0.05 * lead_bins)
    for fitted in (model, model.calibrate(train.select(slice(10)))):
        decoded = fitted.infer(test, mode="filter").behavior[:, 5:-5]
        scores = [r_squared(decoded, test.behavior[:, 5 + lag : 35 + lag]) for lag in range(-4, 5)]
        assert np.argmax(scores) == 4 and max(scores) > 0.8


def test_validation_adds_the_integral_when_channels_follow_position():
    train, test = simulate_leading_activity(0, position_gain=1.0)
    model, plain = quick_fit(train, "kalman"), quick_fit(train, "kalman", **PLAIN_STATE)
    assert model.settings.integral_s > 0
    assert 1 - causal_r2(model, test) < 0.9 * (1 - causal_r2(plain, test))


def test_an_offset_stops_at_an_unlabelled_bin_and_at_the_end_of_a_trial():
    labelled = torch.arange(8)[None] != 4
    states = (torch.arange(8.0).double() * labelled)[..., None]
    expansion = StateExpansion(StateDesign(lead_s=0.1, derivatives=3), 0.05, 1)
    features = expansion._compute_features(trials.Trials(states, labelled, states, labelled))[labelled]
    expected = [[2, 3, 3, 3, 7, 7, 7], [1, 2, 3, 3, 6, 7, 7], [0, 0, 1, 2, 5, 5, 6]]
    assert features[:, 1:-1].T.tolist() == expected


@pytest.mark.parametrize("mode", ["filter", "smooth"])
def test_an_artifact_that_is_not_masked_has_a_bounded_effect(model, mode):
    recording = toy_recording(40, channels=20, seed=2)
    neural = recording.neural.copy()
    neural[:, 6, :8] += 40  # too few channels for the rule that masks array-wide artefacts
    outputs = model.infer(neural, mode=mode, check_units=False).behavior
    assert r_squared(outputs, recording.behavior) > 0.6


def test_value_bounds_keep_sparse_spikes_and_frequent_peaks():
    values = torch.zeros(1, 1000, 2)
    values[0, :2, 0], values[0, :20, 1] = 1, 30
    labelled = torch.ones(1, 1000, dtype=torch.bool)
    bounds = trials.compute_value_bounds(trials.Trials(values, labelled, values / 30, values > -1), 4, True)
    assert (bounds[1] >= 1).all()
    bounds = trials.compute_value_bounds(trials.Trials(values, labelled, values, values > -1), 4, False)
    assert bounds[1, 1] == pytest.approx(30)


def test_the_fit_is_differentiable_through_gaps():
    generator = torch.Generator().manual_seed(0)
    states, values = (torch.randn(2, 7, n, generator=generator, dtype=torch.float64) for n in (2, 3))
    shown = torch.rand(2, 7, 3, generator=generator) > 0.2
    prior = least_squares.Prior(0.0, torch.ones(3).double(), torch.eye(3).double(), 2.0)

    def evidence(values):
        get_observation_model = least_squares.fit_observation_model(
            least_squares.Bins(states, values * shown, shown.double()), prior
        )
        return compute_evidence(make_evidence_map(get_observation_model), values, shown)[:2]

    assert torch.autograd.gradcheck(evidence, values.requires_grad_(), fast_mode=True)


def test_whole_bins_give_the_same_fit_from_their_sums():
    generator = torch.Generator().manual_seed(0)
    states, values = (torch.randn(2, 30, n, generator=generator, dtype=torch.float64) for n in (2, 3))
    shown = (torch.rand(2, 30, 1, generator=generator) > 0.2).double()
    prior = least_squares.Prior(0.3, torch.ones(3).double(), torch.eye(3).double(), 2.0)
    fits = (least_squares.Bins(states, values * shown, mask) for mask in (shown, shown.expand_as(values)))
    torch.testing.assert_close(*(least_squares.fit_observation_model(bins, prior) for bins in fits))


def test_calibration_does_not_depend_on_torchs_default_dtype(model):
    expected = model.calibrate(LATER).infer(LATER)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_outputs(model.calibrate(LATER).infer(LATER), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_long_calibration_set_is_sampled_where_it_has_behavior(monkeypatch):
    model, sizes = quick_fit(DAY_ZERO, "kalman"), []
    for module in (base, trials):
        monkeypatch.setattr(module, "FIT_VALUES", 27 * 200)
    monkeypatch.setattr(base, "check_determined", lambda fitted, *_: sizes.append(fitted.values.numel()))
    neural, behavior = np.tile(LATER.neural, (10, 1, 1)), np.full((400, 14, 2), np.nan)
    behavior[200:208] = LATER.behavior[:8]
    for given in ((neural, behavior), (neural.reshape(-1, 27), behavior.reshape(-1, 2))):
        assert causal_r2(model.calibrate(*given), LATER) > 0.8
    assert max(sizes) <= 27 * 200


def test_calibration_takes_new_channels_and_leaves_the_model_alone(model, tmp_path):
    before = model.infer(DAY_ZERO)
    calibrated = model.calibrate(LATER.neural[:8], LATER.behavior[:8])
    assert causal_r2(calibrated, LATER.select(slice(8, None))) > 0.8
    assert calibrated.infer(LATER).rates.shape == LATER.neural.shape
    assert_same_outputs(model.infer(DAY_ZERO), before)
    for name, weights in model.named_parameters():
        assert torch.equal(weights, calibrated.get_parameter(name))

    calibrated.save_checkpoint(tmp_path / "later.ckpt")
    loaded = ls.load(tmp_path / "later.ckpt")
    assert_same_outputs(loaded.infer(LATER), calibrated.infer(LATER))
    assert causal_r2(loaded.calibrate(DAY_ZERO.select(slice(8))), DAY_ZERO) > 0.8


def test_calibration_takes_gaps_dead_channels_and_continuous_data(model):
    neural, behavior = LATER.neural[:8].copy(), LATER.behavior[:8].copy()
    neural[..., 0], neural[..., 1], neural[..., 2] = 0, np.nan, neural[..., 3]
    neural[np.random.default_rng(0).random(neural.shape) < 0.1] = np.nan
    behavior[2, :5] = np.nan
    unequal = [[trial[: 14 - index % 3] for index, trial in enumerate(each)] for each in (neural, behavior)]
    for given in (unequal, (neural.reshape(-1, 27), behavior.reshape(-1, 2))):
        assert causal_r2(model.calibrate(*given), LATER) > 0.7


def test_calibration_never_sees_test_trials_or_heldout_channels():
    heldout = np.arange(20) < 4
    model = quick_fit(replace(DAY_ZERO, heldout=heldout), "kalman")
    neural = DAY_ZERO.neural.copy()
    neural[8:], neural[..., heldout] = 50, 7
    altered = replace(DAY_ZERO, neural=neural, split=["train"] * 8 + ["test"] * 32)
    first, second = model.calibrate(altered), model.calibrate(DAY_ZERO.select(slice(8)))
    np.testing.assert_allclose(first.infer(DAY_ZERO).behavior, second.infer(DAY_ZERO).behavior, atol=1e-6)


@pytest.mark.parametrize(
    ("neural", "behavior", "message"),
    [
        (LATER.neural[:1, :3], LATER.behavior[:1, :3], "cannot determine the fit: 3 bins"),
        (LATER.neural[:4], np.full((4, 14, 2), np.nan), "cannot determine the fit: 0 bins"),
        (LATER.neural[:4], np.ones((4, 14, 2)), "does not vary in every direction"),
        (LATER.neural[:4], LATER.behavior[:4, :, [0, 0]], "does not vary in every direction"),
        (0 * LATER.neural[:4], LATER.behavior[:4], "no held-in channel varies"),
        (LATER.neural[:4], LATER.behavior[:4, :, :1], "decodes 2 columns"),
        (LATER.neural[:4], None, "decodes 2 columns"),
        (replace(LATER, bin_s=0.05), None, "0.05 s bins"),
    ],
)
def test_a_calibration_set_that_cannot_determine_the_fit_is_refused(model, neural, behavior, message):
    with pytest.raises(ls.UserError, match=message):
        model.calibrate(neural, behavior)


@pytest.mark.parametrize("name", ["kalman", "meta_kf"])
def test_training_needs_behavior(name):
    with pytest.raises(ls.UserError, match="Recording.behavior is None"):
        build(replace(DAY_ZERO, behavior=None), name)
    with pytest.raises(ls.UserError, match="session 'b' lacks it"):
        build([DAY_ZERO, replace(LATER, behavior=None, session="b")], name)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("variant", ["kalman", "lstm"])
def test_sessions_with_different_channels_train_together(variant):
    sessions = [DAY_ZERO, replace(LATER.select(slice(9)), session="b", lengths=np.full(9, 11))]
    model = quick_fit(sessions, **VARIANTS[variant])
    assert causal_r2(model, DAY_ZERO) > 0.8 and causal_r2(model, LATER, "b") > 0.8
    assert causal_r2(model.calibrate(LATER.select(slice(30, None))), LATER) > 0.8


def test_episodes_too_large_for_memory_are_refused_with_what_sets_their_size():
    with pytest.raises(ls.UserError, match="model.episodes"):
        build(DAY_ZERO, "meta_kf", episodes=10**9)


def test_constant_and_repeated_behavior_columns_are_decoded():
    behavior = np.concatenate([DAY_ZERO.behavior[..., [0, 1, 1]], np.full((40, 14, 1), 3.0)], -1)
    out = quick_fit(replace(DAY_ZERO, behavior=behavior), "kalman").infer(DAY_ZERO)
    assert r_squared(out.behavior, behavior) > 0.9
    np.testing.assert_allclose(out.behavior[..., 3], 3, atol=1e-3)


def test_a_long_stream_equals_filter_mode(model, monkeypatch):
    monkeypatch.setattr(learners, "BLOCK_BINS", 7)
    neural, stream = DAY_ZERO.neural[:2].reshape(-1, 20).copy(), model.stream()
    neural[4], neural[6, :13], neural[9:12, 2], neural[15, 3:6] = np.nan, np.nan, np.nan, np.nan
    steps = [stream.step(values).behavior for values in neural]
    np.testing.assert_allclose(steps, model.infer(neural, mode="filter").behavior, atol=1e-4)


@pytest.mark.slow
@pytest.mark.ci
def test_meta_kf_recognises_channels_that_traded_places():
    recording = toy_recording(60, channels=30)
    moved = replace(recording, neural=np.roll(recording.neural, 7, -1))
    scores = {}
    for variant in ("kalman", "lstm"):
        model = quick_fit(recording.select(slice(40)), **VARIANTS[variant])
        short = model.calibrate(moved.neural[40:43, :4], moved.behavior[40:43, :4])
        scores[variant] = causal_r2(short, moved.select(slice(43, None)))
    assert scores["lstm"] > scores["kalman"] + 0.1


def test_the_calibrate_command(tmp_path, capsys):
    model, output = quick_fit(DAY_ZERO, "kalman"), tmp_path / "later.ckpt"
    model.save_checkpoint(tmp_path / "day0.ckpt")
    np.savez(tmp_path / "later.npz", neural=LATER.neural, behavior=LATER.behavior, bin_s=0.02)
    command = [
        "calibrate",
        f"checkpoint={tmp_path}/day0.ckpt",
        f"data.path={tmp_path}/later.npz",
        f"output={output}",
    ]
    with pytest.raises(SystemExit, match="from 1 to 40"):
        main([*command, "trials=41"])
    main([*command, "trials=6"])
    assert "34 other trials" in " ".join(capsys.readouterr().out.split())
    assert_same_outputs(ls.load(output).infer(LATER), model.calibrate(LATER.select(slice(6))).infer(LATER))
    with pytest.raises(SystemExit, match="never overwritten"):
        main(command)


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["lstm", "transformer"])
def test_meta_kf_beats_kalman_under_simulated_drift(public_data, learner):
    recording = ls.read(public_data / "bci_day0.h5")
    early, late = recording.select(slice(145)), apply_drift(recording.select(slice(145, None)), 20, Drift())
    full = {"batch_size": 32, "max_epochs": 40, "factor_dim": "auto", "learner": learner}
    models = quick_fit(early, "meta_kf", **full), quick_fit(early, "kalman")
    for size in (4, 8, 16):
        meta, plain = (
            causal_r2(m.calibrate(late.select(slice(size))), late.select(slice(16, None))) for m in models
        )
        assert meta > plain + 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_and_calibration_on_a_gpu(variant):
    neural = DAY_ZERO.neural.copy()
    neural[np.random.default_rng(0).random(neural.shape) < 0.02] = np.nan
    recording = replace(DAY_ZERO, neural=neural, lengths=14 - np.arange(40) % 3)
    model = quick_fit(recording, **VARIANTS[variant] | {"max_epochs": 3, "trainer": "gpu"})
    assert model.device.type == "cuda" and causal_r2(model, DAY_ZERO) > 0.8
    on_gpu = model.calibrate(LATER.select(slice(8)))
    assert on_gpu.stream().step(LATER.neural[0, 0]).behavior.shape == (2,)
    assert_same_outputs(on_gpu.infer(LATER), model.cpu().calibrate(LATER.select(slice(8))).infer(LATER), 1e-2)
