"""The choice of decoder, the recurrent decoder, and `refit_decoder`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from sklearn.metrics import r2_score
from support.helpers import assert_same_outputs, assert_same_weights, build, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.nn.decoder import Decoder
from lfads_suite.nn.recurrent_decoder import RecurrentDecoder
from lfads_suite.training.decoders import recurrent, samples

RNG = np.random.default_rng(0)
LATENTS = lfilter([0.6], [1, -0.8], RNG.normal(size=(4000, 2)), axis=0)
NEURAL = LATENTS @ RNG.normal(size=(2, 8)) + 0.05 * RNG.normal(size=(4000, 8))
BEHAVIORS = {
    "instantaneous": LATENTS + 0.2 * RNG.normal(size=LATENTS.shape),
    "delayed": np.roll(LATENTS, 4, 0) + 0.2 * RNG.normal(size=LATENTS.shape),
    "nonlinear": np.abs(np.roll(LATENTS, 1, 0)),
}
PCA = {"name": "pca", "factor_dim": 2, "smoothing_s": 0}
TRIALS = toy_recording()


def make_recording(name, stop=3500):
    return ls.Recording(NEURAL[:stop], 0.05, behavior=BEHAVIORS[name][:stop])


def score_last_bins(model, name):
    return r2_score(BEHAVIORS[name][3500:], model.infer(NEURAL, "filter").behavior[3500:])


@pytest.fixture(scope="module", autouse=True)
def shorten_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrent, "WIDTH", 16)
        patch.setattr(recurrent, "RANK", 8)
        patch.setattr(recurrent, "MIN_STEPS", 40)
        yield


@pytest.fixture(scope="module")
def lfads(shorten_training):
    return quick_fit(TRIALS, decoder="recurrent")


@pytest.mark.parametrize(
    ("name", "lags"), [("instantaneous", [0]), ("delayed", [0, 1, 2, 4, 8]), ("nonlinear", None)]
)
def test_auto_chooses_the_simplest_decoder_that_fits(name, lags):
    model = quick_fit(make_recording(name), **PCA)
    assert getattr(model.get_decoder("filter", 0), "lags", None) == lags
    assert score_last_bins(model, name) > 0.7


def test_explicit_lags_select_the_linear_decoder():
    model = quick_fit(make_recording("nonlinear"), **PCA, decoder_lags=[0, 3])
    assert [decoder.lags for decoder in model.decoders.values()] == [[0, 3]] * 2
    with pytest.raises(ls.UserError, match=r"^model.decoder_lags=\[0, 3\] applies to the linear decoder"):
        build(TRIALS, decoder="recurrent", decoder_lags=[0, 3])


def test_joined_windows_are_the_bins_of_their_split_in_order():
    time = np.arange(3500.0)
    _, model, data = build(ls.Recording(NEURAL[:3500], 0.05, behavior=time[:, None]), **PCA)
    for split in ("train", "valid"):
        runs = [
            behavior[:length, 0]
            for sample in samples.collect_samples(model, data.store, split, "filter", False, True)
            for behavior, length in zip(sample.behavior, sample.lengths, strict=True)
        ]
        assert all((np.diff(run) == 1).all() for run in runs)
        expected = np.unique(data.store.batch(data.store.trials(split)).behavior)
        np.testing.assert_array_equal(np.unique(np.concatenate(runs)), expected)
        assert split == "valid" or np.median([len(run) for run in runs]) > 3 * model.layout.bins


def test_validation_behaviour_does_not_change_the_weights(lfads):
    split = np.array(["train"] * 18 + ["valid"] * 3 + ["test"] * 3)
    changed = TRIALS.behavior.copy()
    changed[18:] += 5
    first, second = (
        lfads.refit_decoder(
            replace(TRIALS, split=split, behavior=behavior), "recurrent", decoder_reads_activity=False
        )
        for behavior in (TRIALS.behavior, changed)
    )
    torch.testing.assert_close(first.decoders, second.decoders, rtol=0, atol=0)


def test_a_bin_without_activity_uses_the_members_that_read_features():
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (3, 12), (1, 12), (4, 12), (4, 2), (1, 2)]
    weights = [torch.randn(3, *shape, generator=generator) for shape in shapes]
    inputs = RNG.normal(size=(2, 9, 6)).astype(np.float32)
    inputs[..., -1] = np.arange(9) % 3 > 0
    scaling, unused = (torch.zeros(5), torch.ones(5)), torch.zeros(1, 1, 1)
    outputs = [
        RecurrentDecoder(*scaling, *(w[[index]] for w in weights), unused)(inputs) for index in range(3)
    ]
    decoder = RecurrentDecoder(*scaling, *weights, torch.tensor([0.0, 1, 0]).view(3, 1, 1))
    expected = np.where(inputs[..., -1:], np.mean(outputs, 0), np.mean(outputs[::2], 0))
    np.testing.assert_allclose(decoder(inputs), expected, atol=1e-4)


def test_the_recurrent_decoder_is_causal_and_streams(lfads):
    neural = TRIALS.neural[0].astype(float)
    neural[3], neural[5, :4] = np.nan, np.nan
    changed, stream = neural.copy(), lfads.stream()
    changed[8:] += 2
    for arguments, unaffected in ((("filter",), 8), (("predict", 2), 10)):
        for axes in ((slice(None),), (None,)):  # as a continuous recording, and as a trial
            before, after = (
                lfads.infer(x[axes], *arguments).behavior.reshape(-1, 2) for x in (neural, changed)
            )
            np.testing.assert_allclose(before[:unaffected], after[:unaffected], atol=1e-6)
            assert not np.allclose(before[unaffected], after[unaffected])
    streamed = [stream.step(values).behavior for values in neural]
    np.testing.assert_allclose(streamed, lfads.infer(neural[None], "filter").behavior[0], atol=1e-4)


def test_a_checkpoint_holds_the_recurrent_decoder_as_plain_tensors(lfads, tmp_path):
    lfads.save_checkpoint(tmp_path / "a.ckpt")
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "a.ckpt")
    for mode in lfads.modes:
        assert_same_outputs(ls.load(tmp_path / "a.ckpt").infer(TRIALS, mode), lfads.infer(TRIALS, mode))


def test_refitting_on_the_training_data_reproduces_the_decoder(lfads):
    linear = lfads.refit_decoder(TRIALS, "linear", decoder_lags=[0, 1])
    assert isinstance(linear.decoders["filter"], Decoder) and isinstance(
        lfads.decoders["filter"], RecurrentDecoder
    )
    assert_same_weights(linear, lfads)
    assert_same_outputs(linear.refit_decoder(TRIALS, "recurrent").infer(TRIALS), lfads.infer(TRIALS), 1e-5)


def test_refitting_adds_other_behaviour_and_records_its_data():
    model = quick_fit(ls.Recording(NEURAL[:1000], 0.05), **PCA)
    behavior = np.c_[BEHAVIORS["nonlinear"], np.full(4000, np.nan), np.full(4000, 7.0)][1000:3500]
    behavior[::3, 0] = np.nan
    later = ls.Recording(NEURAL[1000:3500], 0.05, behavior=behavior, behavior_names=list("abcd"))
    refitted = model.refit_decoder(later, "recurrent")
    output = refitted.infer(NEURAL[3500:], "filter")
    assert output.behavior_names == list("abcd") and model.infer(NEURAL[:50]).behavior is None
    assert r2_score(BEHAVIORS["nonlinear"][3500:], output.behavior[:, :2]) > 0.7
    assert np.isnan(output.behavior[:, 2]).all() and np.allclose(output.behavior[:, 3], 7)
    assert find_seen_rows(refitted, later)[0].mean() > 0.7 and not find_seen_rows(model, later)[0].any()


def test_each_session_and_ensemble_member_has_its_recurrent_decoder():
    sessions = [toy_recording(40, seed=seed, session=name) for seed, name in enumerate("ab")]
    sessions[1] = replace(sessions[1], behavior=sessions[1].behavior + 3)
    members = [quick_fit(sessions, "dfine", seed=seed, max_epochs=3, supervised=True) for seed in range(2)]
    ensemble = Ensemble.of(members).refit_decoder(sessions, "recurrent")
    for session in sessions:
        decoded = ensemble.infer(session, "filter").behavior
        expected = np.mean([member.infer(session, "filter").behavior for member in ensemble.members], 0)
        np.testing.assert_allclose(decoded, expected, atol=1e-5)
        assert r2_score(session.behavior.reshape(-1, 2), decoded.reshape(-1, 2)) > 0.5


def test_nomad_inherits_the_recurrent_decoder(lfads, tmp_path):
    lfads.save_checkpoint(tmp_path / "a.ckpt")
    later = toy_recording(seed=1)
    unlabelled = ls.Recording(np.pad(later.neural, ((0, 0), (0, 0), (0, 2))), 0.02, channel_id=np.arange(12))
    aligned = quick_fit(unlabelled, "nomad", source=tmp_path / "a.ckpt", retuning_rounds=0)
    torch.testing.assert_close(aligned.decoders, lfads.decoders, rtol=0, atol=0)
    decoded = aligned.infer(unlabelled, "filter").behavior
    assert r2_score(later.behavior.reshape(-1, 2), decoded.reshape(-1, 2)) > 0.3


def test_refitting_names_the_cause_of_bad_arguments(lfads):
    for arguments, settings, message in (
        ((replace(TRIALS, behavior=None),), {}, "Recording with `behavior`"),
        ((replace(TRIALS, behavior=TRIALS.behavior * np.nan),), {}, "all of it is NaN"),
        ((TRIALS, "lstm"), {}, "model.decoder='lstm' is not allowed"),
        ((TRIALS,), {"decoder_lag": [0]}, "Did you mean decoder_lags"),
        (([TRIALS, TRIALS],), {}, "one recording for each"),
    ):
        with pytest.raises(ls.UserError, match=message):
            lfads.refit_decoder(*arguments, **settings)
    with pytest.raises(ls.UserError, match="no decoder to refit"):
        quick_fit(TRIALS, "kalman").refit_decoder(TRIALS)


def test_refitting_keeps_the_split_of_training():
    model = quick_fit(TRIALS, seed=3, valid_fraction=0.4, **PCA)
    assert_same_outputs(model.refit_decoder(TRIALS).infer(TRIALS), model.infer(TRIALS), 1e-5)


def test_a_supervised_lfads_is_refitted_to_other_behaviour_and_reads_files_for_it(tmp_path):
    path, force = tmp_path / "day.npz", TRIALS.behavior[..., :1] ** 2
    np.savez(path, neural=TRIALS.neural, bin_s=0.02, velocity=TRIALS.behavior, force=force)
    training = ls.read(path, fields={"behavior": "velocity"}, behavior_lag_s=0.04)
    model = quick_fit(training, causal=True, supervised=True)
    model.refit_decoder(ls.read(path, fields={"behavior": "force"})).save_checkpoint(tmp_path / "a.ckpt")
    refitted = ls.load(tmp_path / "a.ckpt")
    assert_same_weights(refitted, model)
    assert refitted.infer(path, "filter").behavior.shape == force.shape
    later = ls.read(path, defaults=refitted.layout.get_read_settings())
    np.testing.assert_allclose(later.behavior, force, rtol=1e-6)


def test_refitting_accepts_a_recording_shorter_than_three_windows():
    model = quick_fit(make_recording("instantaneous"), window_s=6.0, decoder="linear", **PCA)
    assert score_last_bins(model.refit_decoder(make_recording("instantaneous", 300)), "instantaneous") > 0.8


@pytest.mark.parametrize("settings", [{"supervised": True}, {"name": "gru"}])
def test_a_supervised_model_requires_validation_behaviour(settings):
    is_valid = np.arange(TRIALS.n_trials) < 4
    behavior = np.where(is_valid[:, None, None], np.nan, TRIALS.behavior)
    with pytest.raises(ls.UserError, match="NaN in every validation trial"):
        build(replace(TRIALS, behavior=behavior, split=np.where(is_valid, "valid", "train")), **settings)
