"""Whole sweeps of tiny models, with their jobs run in this process."""

import json
import shutil
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from support.helpers import assert_same_outputs, assert_same_weights, toy_recording
from support.sweep_cases import read_segments, read_trials, run_in_process, tiny_config, write_toy

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.config import compose, options
from lfads_suite.models.checkpoint_file import read_checkpoint
from lfads_suite.models.lfads.model import Lfads
from lfads_suite.workflows import loggers
from lfads_suite.workflows.resume import merge_stored_config
from lfads_suite.workflows.sweep import results, trial_runs
from lfads_suite.workflows.sweep.command import run_sweep
from lfads_suite.workflows.sweep.state import SegmentResult, SweepState
from lfads_suite.workflows.sweep.training import train_segment

ONLY = "sweep.default_space=false"
RATES = "+sweep.space.model.learning_rate"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def searched(toy, tmp_path_factory):
    """Its wandb runs are kept beside the run_directory."""
    runs = []

    @contextmanager
    def record_wandb_run(*arguments):
        with loggers.open_logger(*arguments) as logger:
            yield logger
            run = logger.experiment
            runs.append({"group": run.group, "config": dict(run.config), "summary": dict(run.summary)})

    config = tiny_config(
        toy, tmp_path_factory.mktemp("search"), "sweep.trials=4", "sweep.ensemble=2", "logger=wandb"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial_runs, "open_logger", record_wandb_run)
        return run_sweep(config, run_in_process), runs


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a tiny sweep's time."""
    monkeypatch.setattr(results, "write_sweep_report", lambda *arguments: None)


def test_the_folder_holds_the_results_and_few_checkpoints(searched, toy):
    run_directory, trials = searched[0], read_trials(searched[0])
    summary = json.loads((run_directory / "summary.json").read_text())
    assert sorted(trials.trial) == [0, 1, 2, 3] and trials.score.is_monotonic_decreasing
    for trial in trials.itertuples():
        curve = pd.read_csv(run_directory / f"trials/trial-{trial.trial:03d}/metrics.csv")
        assert trial.score == pytest.approx(curve["valid/score"].max(), rel=1e-5) and trial.epochs == len(
            curve
        )
    assert summary["ensemble"]["trials"] == trials.trial[:2].tolist()
    assert summary["ensemble"]["score_by_size"][0] == pytest.approx(trials.score[0], rel=1e-5)
    assert len(list(run_directory.glob("trials/*/*.ckpt"))) == 2
    assert ls.load(run_directory / "best.ckpt").settings.dropout == pytest.approx(
        trials["model.dropout"][0], rel=1e-5
    )
    assert ls.load(run_directory / "ensemble.ckpt").infer(ls.read(toy)).factors.shape == (24, 14, 6)
    assert len(ls.load(run_directory / "best.ckpt").stored["seen"]["train_segments"]) >= 19
    assert "Score against each setting" in (run_directory / "report.html").read_text()


def test_each_trial_has_a_wandb_run_in_one_group(searched):
    run_directory, runs = searched
    assert {run["group"] for run in runs} == {run_directory.name} and len(
        list(run_directory.glob("trials/*/wandb"))
    ) == 4
    logged = sorted((run["config"]["model"]["dropout"], run["summary"]["best_score"]) for run in runs)
    trials = read_trials(run_directory)
    np.testing.assert_allclose(
        logged, sorted(zip(trials["model.dropout"], trials.score, strict=True)), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.ci
def test_the_best_config_trains_the_best_model_again(searched, toy, tmp_path):
    main(
        [
            "train",
            "--config-dir",
            str(searched[0]),
            "experiment=best",
            f"run_dir={tmp_path}",
            "logger.mode=disabled",
        ]
    )
    again, best = ls.load(tmp_path / "best.ckpt"), ls.load(searched[0] / "best.ckpt")
    assert_same_weights(again, best)
    assert_same_outputs(again.infer(ls.read(toy)), best.infer(ls.read(toy)))


def test_a_finished_sweep_resumes_without_workers_and_is_never_overwritten(searched, toy, no_report):
    before = read_trials(searched[0])
    config = merge_stored_config(compose("sweep", [f"run_dir={searched[0]}", "resume=true"]), [])
    run_sweep(config, lambda coordinator: pytest.fail("workers were started"))
    pd.testing.assert_frame_equal(read_trials(searched[0]), before)
    with pytest.raises(ls.UserError, match="never overwritten"):
        run_sweep(tiny_config(toy, searched[0]), run_in_process)


def test_each_rate_is_live_and_divergence_is_recorded(toy, tmp_path, no_report):
    run_sweep(
        tiny_config(toy, tmp_path, ONLY, f"{RATES}=[0.001,0.01,1000]", "sweep.trials=9"), run_in_process
    )
    trials = read_trials(tmp_path).set_index("model.learning_rate")
    assert len(trials) == 3 and trials.status[1000] == "diverged" and "at step" in trials.error[1000]
    state = SweepState(tmp_path)
    for rate in (0.001, 0.01):
        checkpoint = read_checkpoint(state.get_checkpoint_path(state.trials[trials.trial[rate]][-1]))
        assert float(checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]) == pytest.approx(rate)


def test_if_all_fail_the_first_real_error_is_raised(toy, tmp_path):
    def train(job):
        return (
            SegmentResult(status="killed", error="Lost.")
            if "trial-000" in str(job.checkpoint)
            else train_segment(job)
        )

    config = tiny_config(toy, tmp_path, ONLY, f"{RATES}=[1e3,1e4,1e5]")
    with pytest.raises(ls.UserError, match=r"All 3 trials failed.*Trial 1: Training diverged at step"):
        run_sweep(config, partial(run_in_process, train=train))
    trials = read_trials(tmp_path)
    assert trials.status.tolist() == ["killed", "diverged", "diverged"] and trials.lost_workers[0] == 3
    assert not (tmp_path / "best.ckpt").exists()


def test_a_forced_exploit_gives_the_donors_weights_and_live_mutated_values(toy, tmp_path, monkeypatch):
    starts, ends = {}, {}

    def train(job):
        original = Lfads.run_training_step

        def run_training_step(model, *batch):
            weights = deepcopy(model.state_dict())
            terms = original(model, *batch)
            live = {"model.learning_rate": model.knobs["lr_0"], "model.dropout": model.knobs["dropout"]}
            starts.setdefault(job.checkpoint, (weights, {key: float(value) for key, value in live.items()}))
            return terms

        with monkeypatch.context() as patch:
            patch.setattr(Lfads, "run_training_step", run_training_step)
            result = train_segment(job)
        ends[job.checkpoint] = read_checkpoint(job.checkpoint)["state_dict"]
        return result

    sizes = "+sweep.space.model.generator_dim={low:5,high:50}"
    config = tiny_config(toy, tmp_path, "sweep=pbt", "sweep.trials=2", "trainer.max_epochs=3", sizes)
    run_sweep(config, partial(run_in_process, train=train))
    state, space = (
        SweepState(tmp_path),
        yaml.safe_load((tmp_path / "config.yaml").read_text())["sweep"]["space"],
    )
    pairs = [
        (segment, state.segments[segment.parent])
        for segment in state.segments.values()
        if segment.parent is not None
    ]
    exploits = [(segment, donor) for segment, donor in pairs if segment.trial != donor.trial]
    assert exploits
    for segment, donor in exploits:
        weights, live = starts[state.get_checkpoint_path(segment)]
        torch.testing.assert_close(weights, ends[state.get_checkpoint_path(donor)], rtol=0, atol=0)
        assert (
            live == pytest.approx({key: segment.values[key] for key in live})
            and segment.values != donor.values
        )
        assert segment.values["model.generator_dim"] == donor.values["model.generator_dim"]
        for name, span in space["model"].items():
            value = segment.values[f"model.{name}"]
            assert value in span if isinstance(span, list) else span["low"] <= value <= span["high"]
    assert "history" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("method", ["search", pytest.param("pbt", marks=[pytest.mark.slow, pytest.mark.ci])])
def test_resuming_repeats_nothing_and_ends_the_same(method, toy, tmp_path, no_report):
    trained = []

    def train(job):
        trained.append(job.checkpoint.name)
        result = train_segment(job)
        if len(trained) == 4:  # after the worker has saved, and before its result is recorded
            raise KeyboardInterrupt
        return result

    overrides = f"sweep={method}", "trainer.max_epochs=3"
    whole = run_sweep(tiny_config(toy, tmp_path / "whole", *overrides), run_in_process)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tiny_config(toy, tmp_path / "cut", *overrides), partial(run_in_process, train=train))
    config = merge_stored_config(compose("sweep", [f"run_dir={tmp_path / 'cut'}", "resume=true"]), [])
    resumed = run_sweep(config, partial(run_in_process, train=train))
    assert [name for name in set(trained) if trained.count(name) > 1] == ["leg-3.ckpt"]
    pd.testing.assert_frame_equal(
        *(read_trials(run_directory).drop(columns="train_s") for run_directory in (whole, resumed))
    )
    assert_same_weights(ls.load(whole / "ensemble.ckpt"), ls.load(resumed / "ensemble.ckpt"))


def test_a_sweep_stored_in_format_1_resumes(tmp_path, monkeypatch, no_report):
    """Version 0.2.0 finished trial 0, was interrupted in trial 1 after epoch 2, and had not started trial 2."""
    fixture = Path(__file__).parents[2] / "fixtures" / "format_1" / "sweep"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "run"))
    config = merge_stored_config(compose("sweep", ["run_dir=.", "resume=true"]), [])
    run_directory = run_sweep(config, run_in_process)
    before, after = read_segments(fixture), read_segments(run_directory)
    assert after[:3] == before[:3] and (before[3]["status"], after[3]["status"]) == ("running", "finished")
    assert after[3]["values"] == before[3]["values"] and [row["epoch"] for row in after[3]["rows"]] == [3, 4]
    curve = pd.read_csv(run_directory / "trials/trial-001/metrics.csv")["valid/score"]
    assert curve[:2].tolist() == pytest.approx([row["valid/score"] for row in before[2]["rows"]], rel=1e-5)
    trials = read_trials(run_directory)
    assert sorted(trials.trial) == [0, 1, 2] and set(trials.status) <= {"finished", "stopped"}
    assert np.isfinite(ls.load("ensemble.ckpt").infer(ls.read("toy.npz")).rates).all()


def test_a_sweep_is_not_resumed_on_other_data(toy, tmp_path, no_report):
    arrays = dict(np.load(toy))
    np.savez(tmp_path / "toy.npz", **arrays)
    run_sweep(tiny_config(tmp_path / "toy.npz", tmp_path, "sweep.trials=1", model="fa"), run_in_process)
    np.savez(tmp_path / "toy.npz", **arrays | {"neural": arrays["neural"][::-1]})
    more = compose("sweep", [f"run_dir={tmp_path}", "resume=true", "sweep.trials=2"])
    with pytest.raises(ls.UserError, match="data has changed"):
        run_sweep(merge_stored_config(more, ["sweep.trials"]), run_in_process)
    assert len(SweepState(tmp_path).trials) == 1


def test_a_time_budget_ends_the_sweep_and_more_time_continues_it(toy, tmp_path, no_report):
    run_sweep(tiny_config(toy, tmp_path, "sweep.trials=null", "sweep.minutes=1e-6"), run_in_process)
    assert read_trials(tmp_path)[["status", "epochs"]].values.tolist() == [["out of time", 1]]
    more = [f"run_dir={tmp_path}", "resume=true", "sweep.minutes=60", "sweep.trials=2"]
    run_sweep(merge_stored_config(compose("sweep", more), ["sweep.minutes", "sweep.trials"]), run_in_process)
    assert read_trials(tmp_path)[["status", "epochs"]].values.tolist() == [["finished", 4]] * 2


@pytest.mark.slow
@pytest.mark.ci
def test_test_trials_decide_nothing(toy, tmp_path, no_report):
    arrays = dict(np.load(toy)) | {"split": np.array(["train"] * 14 + ["valid"] * 5 + ["test"] * 5)}
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "toy.npz", **arrays)
        run_sweep(
            tiny_config(tmp_path / name / "toy.npz", tmp_path / name, "trainer.max_epochs=2"), run_in_process
        )
        arrays["neural"][-5:] = arrays["neural"][-5:, ::-1] * 3
    first, second = (read_trials(tmp_path / name).drop(columns="train_s") for name in "ab")
    pd.testing.assert_frame_equal(first, second)
    recording = replace(ls.read(toy), behavior=None)
    assert_same_outputs(*(ls.load(tmp_path / name / "ensemble.ckpt").infer(recording) for name in "ab"))


@pytest.mark.slow
@pytest.mark.ci
def test_trials_with_other_seeds_share_their_validation_trials(toy, tmp_path, no_report):
    run_sweep(
        tiny_config(toy, tmp_path, ONLY, "+sweep.space.seed=[5,6]", "trainer.max_epochs=1"), run_in_process
    )
    trials, summary = read_trials(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    assert trials.score.nunique() == 2
    assert summary["ensemble"]["score_by_size"][0] == pytest.approx(trials.score[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", [name for name in options("model") if name != "lfads"])
def test_every_model_can_be_swept(name, searched, toy, tmp_path):
    setting = f"model.source={searched[0] / 'best.ckpt'}" if name == "nomad" else "sweep.folds=2"
    run_sweep(tiny_config(toy, tmp_path, setting, "sweep.ensemble=2", model=name), run_in_process)
    assert read_trials(tmp_path).score.notna().sum() >= 2
    ensemble, recording = ls.load(tmp_path / "ensemble.ckpt"), ls.read(toy)
    for mode in ensemble.modes:
        out = ensemble.infer(recording, mode=mode)
        for field in ("rates", "behavior"):
            each = [getattr(member.infer(recording, mode=mode), field) for member in ensemble.members]
            np.testing.assert_allclose(getattr(out, field), np.mean(each, axis=0), rtol=1e-4, atol=1e-5)


def test_a_causal_sweep_trains_on_the_windows_that_it_scores(tmp_path):
    recording = toy_recording(1, bins=1000)
    np.savez(tmp_path / "day.npz", neural=recording.neural, bin_s=0.05)
    make_config = partial(tiny_config, tmp_path / "day.npz", tmp_path / "sweep", "trainer.max_epochs=1")
    with pytest.raises(ls.UserError, match="cut the data differently"):
        run_sweep(make_config("+sweep.space.model.causal=[false,true]"), run_in_process)
    with pytest.raises(ls.UserError, match="model.decoder cannot be searched"):
        run_sweep(make_config("+sweep.space.model.decoder=[linear,recurrent]"), run_in_process)
    best = ls.load(
        run_sweep(make_config("model.causal=true", "sweep.trials=1"), run_in_process) / "best.ckpt"
    )
    assert best.layout.bins == 100  # a bidirectional model has 30
    assert (best.settings.weight_decay, best.settings.coordinated_dropout) == (2.5, 0.1)  # the defaults
