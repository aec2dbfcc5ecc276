"""Training on the drawn validation trials after selection. The same run with refit_steps=0 is the reference."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from support.fake_cuda import IN_CI, parametrize_cuda
from support.helpers import assert_same_weights, build, fit, toy_recording

import lfads_suite as ls
from lfads_suite.data.store import TrialStore
from lfads_suite.errors import UserError
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.training.state import TrainingState
from lfads_suite.training.step import GradientStep
from lfads_suite.workflows import refit

SPLIT = np.array(["train"] * 20 + ["test"] * 4)
SETTINGS = {"max_epochs": 8, "refit_steps": 60}


def make_recording(split=SPLIT):
    recording = toy_recording(split=split)
    return replace(recording, true_latents=recording.behavior)


def read_scores(model, split):
    scores = json.loads((model.run_dir / "summary.json").read_text())["scores"]
    return {name: value for name, value in scores.items() if name.startswith(split)}


def read_split(model):
    with h5py.File(model.run_dir / "outputs.h5") as outputs:
        return outputs["split"].asstr()[:]


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("selected"), make_recording(), **SETTINGS | {"refit_steps": 0})


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("refitted"), make_recording(), **SETTINGS)


def test_validation_results_are_those_from_before_the_refit(selected, refitted):
    expected = read_scores(selected, "valid/")
    assert {"valid/causal_behavior_r2", "valid/latent_1_r2"} <= expected.keys()
    assert read_scores(refitted, "valid/") == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(refitted.stored["uncertainty"], selected.stored["uncertainty"])
    assert refitted.stored.get("diagnostics") == selected.stored.get("diagnostics")
    before, after = (model.stored["day_zero"][0] for model in (selected, refitted))
    assert after["held_out_gain"] == before["held_out_gain"]
    for mode, decoder in selected.decoders.items():
        assert refitted.decoders[mode].lags == decoder.lags


def test_the_decoder_and_the_latent_statistics_follow_the_new_weights(selected, refitted):
    before, after = (read_scores(model, "test/") for model in (selected, refitted))
    assert after["test/bits_per_spike"] > before["test/bits_per_spike"] + 0.05
    assert after["test/behavior_r2"] > before["test/behavior_r2"]
    before, after = (model.stored["day_zero"][0] for model in (selected, refitted))
    assert (before["trials"], after["trials"]) == (16, 20)
    assert after["gain"] > before["gain"]


def test_refitted_trials_count_as_training_trials(selected, refitted):
    assert np.count_nonzero(read_split(selected) == "valid") == 4
    np.testing.assert_array_equal(read_split(refitted), SPLIT)
    is_fitted, is_selected = find_seen_rows(refitted, make_recording(), None)
    np.testing.assert_array_equal(is_fitted, SPLIT == "train")
    assert not is_selected.any()
    with pytest.raises(UserError, match="fitted on all of this data"):
        refitted.calibrate_uncertainty(make_recording())


def test_a_run_that_is_interrupted_in_the_refit_resumes_exactly(refitted, tmp_path, monkeypatch):
    run_step = GradientStep.run

    def run_until_interrupt(step, *arguments):
        if step.model.training_state.step == 30:  # the validated fit has 16 steps
            raise KeyboardInterrupt
        return run_step(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GradientStep, "run", run_until_interrupt)
        fit(tmp_path, make_recording(), **SETTINGS)
    assert not (tmp_path / "best.ckpt").exists()
    resumed = fit(tmp_path, make_recording(), **SETTINGS, resume=True)
    assert_same_weights(resumed, refitted)
    assert read_scores(resumed, "") == read_scores(refitted, "")


def test_only_drawn_validation_trials_are_added(tmp_path, monkeypatch):
    labelled = replace(make_recording(np.where(np.arange(24) < 4, "valid", SPLIT)), session="labelled")
    drawn = toy_recording(seed=1, split=SPLIT, session="drawn")
    trained_trials, make_batch = set(), TrialStore.batch
    train = refit.continue_training

    def record_batch(store, trials):
        trained_trials.update(trials.tolist())
        return make_batch(store, trials)

    def train_and_record(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(TrialStore, "batch", record_batch)
            train(*arguments)

    monkeypatch.setattr(refit, "continue_training", train_and_record)
    model = fit(tmp_path, [labelled, drawn], refit_steps=10, decoder="recurrent")
    assert trained_trials == {*range(4, 20), *range(24, 44)}
    assert np.isfinite(model.infer(drawn, mode="filter").behavior).all()


@parametrize_cuda(*IN_CI)
def test_a_continuous_recording_is_refitted_under_graph_replay(cuda, tmp_path):
    trial = toy_recording(trials=1, bins=300)
    recording = ls.Recording(trial.neural[0], trial.bin_s, trial.behavior[0])
    settings = {"trainer": "gpu", "cuda_graph": True, "window_s": 0.2, "max_epochs": 1, "refit_steps": 12}
    with cuda():
        model = fit(tmp_path, recording, **settings)
    is_fitted, is_selected = find_seen_rows(model, recording, None)
    assert is_fitted.mean() > 0.85 and not is_selected.any()
    assert "valid/behavior_r2" in read_scores(model, "valid/")
    assert not torch.equal(model.read_out.weight, ls.load(tmp_path / "last.ckpt").read_out.weight)


@pytest.mark.parametrize(
    ("split", "settings", "cause"),
    [(["valid"] * 4 + ["train"] * 20, {}, "its own `valid`"), (SPLIT, {"scheduler": "cosine"}, "scheduler")],
)
def test_an_inapplicable_refit_is_reported(split, settings, cause, caplog):
    _, model, data = build(make_recording(split), refit_steps=5, **settings)
    assert refit.refit_on_validation(model, data) is None
    assert cause in caplog.text


def test_a_diverged_refit_keeps_the_selected_weights(selected, tmp_path, monkeypatch):
    train = refit.continue_training

    def train_with_nan_weights(model, *arguments):
        model.read_out.bias.data.fill_(torch.nan)
        train(model, *arguments)

    monkeypatch.setattr(refit, "continue_training", train_with_nan_weights)
    model = fit(tmp_path, make_recording(), **SETTINGS | {"refit_steps": 2})
    assert_same_weights(model, selected)
    np.testing.assert_array_equal(read_split(model), read_split(selected))


@pytest.mark.parametrize(
    ("trial_count", "best_epoch", "last_epoch", "settings", "expected"),
    [
        (160, 100, 110, {}, 400),
        (170, 100, 110, {}, 0),
        (24, 10, 20, {"patience": 10}, 80),
        (24, 10, 20, {"patience": 11}, 0),
        (24, 100, 110, {"causal": True}, 0),
        (24, 100, 110, {"supervised": True}, 0),
        (170, 1, 1, {"refit_steps": 7}, 7),
    ],
)
def test_auto_refits_only_complete_fits_of_few_trials(
    trial_count, best_epoch, last_epoch, settings, expected
):
    _, model, data = build(toy_recording(trial_count), **settings)
    history = [{"epoch": epoch, "step": 10 * epoch} for epoch in (best_epoch, last_epoch)]
    model.training_state = TrainingState(
        last_epoch, 10 * last_epoch, best_epoch=best_epoch, last_gain_epoch=best_epoch, history=history
    )
    assert refit.count_refit_steps(model, data) == expected


@pytest.mark.parametrize(("test_count", "expected"), [(0, 0), (5, 400)])
def test_auto_refits_more_trials_if_some_are_test_trials(test_count, expected):
    split = np.where(np.arange(200) < test_count, "test", "train")
    _, model, data = build(toy_recording(200, split=split))
    model.training_state = TrainingState(100, 1000, best_epoch=99, history=[{"epoch": 99, "step": 990}])
    assert refit.count_refit_steps(model, data) == expected


def test_a_fine_tuned_model_is_not_refitted(refitted):
    _, model, data = build(toy_recording(seed=2), source=refitted, refit_steps=5)
    assert refit.count_refit_steps(model, data) == 0


def test_the_callers_autocast_does_not_reach_the_refit(tmp_path):
    settings = {"refit_steps": 2, "decoder": "linear"}
    with torch.autocast("cpu"):
        model = fit(tmp_path / "autocast", make_recording(), **settings)
    assert_same_weights(model, fit(tmp_path / "plain", make_recording(), **settings))
