"""Sweeps that rank and combine their finalists on several folds."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import xlogy
from support.helpers import assert_same_weights, toy_recording
from support.sweep_cases import read_trials, run_in_process, tiny_config, write_toy

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.config import compose
from lfads_suite.data.splits import assign_split
from lfads_suite.workflows.resume import merge_stored_config
from lfads_suite.workflows.sweep import coordinator, results
from lfads_suite.workflows.sweep.command import run_sweep
from lfads_suite.workflows.sweep.state import SegmentResult, SweepState
from lfads_suite.workflows.sweep.training import train_segment

QUICK = "trainer.max_epochs=2", "model.decoder=linear"
FACTORS = "sweep.default_space=false", "+sweep.space.model.factor_dim=[auto,1,2,4]", "model.smoothing_s=0.02"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("data"))


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(results, "write_sweep_report", lambda *arguments: None)


@pytest.fixture(scope="module")
def swept(toy, tmp_path_factory):
    settings = "sweep.folds=3", "sweep.ensemble=4", "model.refit_steps=3"
    return run_sweep(tiny_config(toy, tmp_path_factory.mktemp("folds"), *QUICK, *settings), run_in_process)


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def resume_sweep(run_directory, *changes, run_segments=run_in_process):
    config = compose("sweep", [f"run_dir={run_directory}", "resume=true", *changes])
    return run_sweep(merge_stored_config(config, [each.partition("=")[0] for each in changes]), run_segments)


def compute_co_bps(counts, rates):
    mean = counts.mean((0, 1))
    return (xlogy(counts, rates / mean) - rates + mean).sum() / counts.sum() / np.log(2)


def test_finalists_are_ranked_by_their_mean_over_folds(swept):
    summary, trials = read_summary(swept), read_trials(swept)
    finalists = pd.DataFrame(summary["finalists"])
    assert sorted(finalists.trial) == [0, 1, 2] and finalists.trial[finalists.is_default].tolist() == [0]
    np.testing.assert_allclose(finalists.mean_score, finalists.filter(like="fold_").mean(axis=1))
    assert finalists.mean_score.is_monotonic_decreasing and trials.trial.tolist() == finalists.trial.tolist()
    curves = [pd.read_csv(path)["valid/score"].max() for path in swept.glob("fold-runs/*/metrics.csv")]
    np.testing.assert_allclose(sorted(curves), np.sort(finalists[["fold_1", "fold_2"]], axis=None), rtol=1e-5)
    assert summary["ensemble"]["trials"] == [trials.trial[0]] * 3 + [trials.trial[1]]
    assert "Cross-validation" in (swept / "report.html").read_text()


def test_a_trial_is_scored_only_by_members_that_did_not_train_on_it(swept, toy):
    recording, summary, members = ls.read(toy), read_summary(swept), ls.load(swept / "ensemble.ckpt").members
    folds = [member.layout.valid_fold for member in members]
    assert folds == summary["ensemble"]["folds"] == [2, 1, 0, 2]
    counts, rates = [], []
    for fold in range(3):
        valid = recording.select(np.flatnonzero(assign_split(recording, 0.2, 0, fold).split == "valid"))
        unseen = [member for member in members if member.layout.valid_fold == fold]
        counts.append(valid.neural)
        rates.append(np.mean([member.infer(valid).rates for member in unseen], axis=0))
    expected = compute_co_bps(*(np.concatenate(each)[..., recording.heldout] for each in (counts, rates)))
    assert summary["ensemble"]["scores"]["valid/co_bps"] == pytest.approx(expected, abs=1e-4)
    # The member of fold 0 is the best model before its refit.
    valid_scores = compute_co_bps(counts[0][..., recording.heldout], rates[0][..., recording.heldout])
    assert summary["scores"]["valid/co_bps"] == pytest.approx(valid_scores, abs=1e-4)
    assert not ls.load(swept / "best.ckpt").read_out.weight.equal(members[2].read_out.weight)


def test_train_reproduces_the_refitted_best_model_and_a_member(swept, tmp_path):
    arguments = ["train", "--config-dir", str(swept), "experiment=best"]
    main([*arguments, f"run_dir={tmp_path / 'best'}"])
    assert_same_weights(ls.load(tmp_path / "best/best.ckpt"), ls.load(swept / "best.ckpt"))
    best_values = read_summary(swept)["best_values"] | {"valid_fold": 2}
    segments = SweepState(swept, "fold-run").segments.values()
    (seed,) = (each.values["seed"] for each in segments if best_values.items() <= each.values.items())
    split = f"seed={seed}", "split_seed=0", "valid_fold=2"
    main([*arguments, *split, "model.refit_steps=0", f"run_dir={tmp_path / 'member'}"])
    assert_same_weights(ls.load(tmp_path / "member/best.ckpt"), ls.load(swept / "ensemble.ckpt").members[0])


def test_the_defaults_can_win_from_last_place_and_a_failure_loses(toy, tmp_path, no_report):
    """Fold 0 ranks the defaults below the kept checkpoints, and its winner diverges on fold 2."""

    def train(job):
        size, fold = job.config["model"]["factor_dim"], job.config.get("valid_fold", 0)
        if (size, fold) == (4, 2):
            return SegmentResult(status="diverged", error="Diverged.")
        scores = {"auto": [-4, 0, 0], 1: [-3, 9, 9], 2: [-2, -2, -2], 4: [-1, 9, 9]}
        return train_segment(job).model_copy(update={"best_score": scores[size][fold]})

    settings = "sweep.trials=4", "sweep.folds=3", "sweep.ensemble=2"
    config = tiny_config(toy, tmp_path, *QUICK, *FACTORS, *settings, model="pca")
    summary = read_summary(run_sweep(config, partial(run_in_process, train=train)))
    assert [each["mean_score"] for each in summary["finalists"]] == [pytest.approx(-4 / 3), -2, None]
    assert summary["best_values"] == {"model.factor_dim": "auto"} and summary["ensemble"]["trials"] == [0, 0]
    assert read_trials(tmp_path)["model.factor_dim"].tolist() == ["auto", "2", "4", "1"]


def test_an_interrupted_cross_validation_repeats_nothing_and_ends_the_same(swept, toy, tmp_path, no_report):
    trained = []

    def train(job):
        trained.append(job.checkpoint.relative_to(tmp_path))
        result = train_segment(job)
        if len(trained) == 5:
            raise KeyboardInterrupt
        return result

    config = tiny_config(toy, tmp_path, *QUICK, "sweep.folds=3", "sweep.ensemble=4", "model.refit_steps=3")
    with pytest.raises(KeyboardInterrupt):
        run_sweep(config, partial(run_in_process, train=train))
    resume_sweep(tmp_path, run_segments=partial(run_in_process, train=train))
    assert {path for path in trained if trained.count(path) > 1} == {
        Path("fold-runs/fold-run-001/leg-1.ckpt")
    }
    resume_sweep(tmp_path, run_segments=lambda coordinator: pytest.fail("workers were started"))
    for name in ("best.ckpt", "ensemble.ckpt"):
        assert_same_weights(ls.load(tmp_path / name), ls.load(swept / name))


@pytest.mark.parametrize(("minutes", "trial_count", "fold_counts"), [(8, 4, [2, 2, 3]), (24, 15, [3, 3, 3])])
def test_one_time_budget_covers_both_stages(
    minutes, trial_count, fold_counts, toy, tmp_path, no_report, monkeypatch
):
    """Each run takes 61 s of a simulated clock. The six later runs get 1.5 * 366 s, or half of the budget."""
    clock = type("Clock", (), {"now": 0.0, "time": lambda self: self.now})()
    monkeypatch.setattr(coordinator, "time", clock)

    def train(job):
        result, clock.now = train_segment(job.model_copy(update={"deadline": None})), clock.now + 61
        result.train_s = 61
        return result

    space = "sweep.default_space=false", "+sweep.space.model.smoothing_s={low:0.01,high:0.2}"
    settings = "sweep.trials=null", f"sweep.minutes={minutes}", "sweep.folds=3", "sweep.ensemble=3"
    config = tiny_config(toy, tmp_path, *QUICK, *space, *settings, model="smoothing")
    summary = read_summary(run_sweep(config, partial(run_in_process, train=train)))
    assert summary["trials"] == trial_count and summary["elapsed_s"] == clock.now <= 60 * minutes + 61
    finalists = pd.DataFrame(summary["finalists"])
    assert sorted(finalists.filter(like="fold_").count(axis=1)) == fold_counts
    np.testing.assert_allclose(
        finalists.mean_score, finalists.filter(like="fold_").dropna(axis=1).mean(axis=1)
    )


def test_without_time_for_further_folds_the_results_use_fold_0(toy, tmp_path, no_report, caplog):
    settings = "sweep.folds=2", "sweep.minutes=1e-6", "sweep.trials=2"
    run_sweep(tiny_config(toy, tmp_path, *QUICK, *FACTORS, *settings, model="pca"), run_in_process)
    assert read_summary(tmp_path)["ensemble"]["folds"] == [0] and "use fold 0 alone" in caplog.text
    assert read_summary(resume_sweep(tmp_path, "sweep.minutes=60"))["ensemble"]["folds"] == [1, 0, 1, 0]


def test_a_run_that_the_trainer_ends_is_not_resumed(toy, tmp_path, no_report):
    jobs = []

    def train(job):
        jobs.append(job)
        assert len(jobs) <= 2, "a run was resumed"
        return train_segment(job)

    settings = "sweep.trials=1", "sweep.folds=2", "model.decoder=linear", "+trainer.max_steps=3"
    run_sweep(tiny_config(toy, tmp_path, *settings), partial(run_in_process, train=train))
    assert read_summary(tmp_path)["ensemble"]["folds"] == [1, 0]


def test_a_population_is_compared_with_the_defaults(toy, tmp_path):
    settings = "sweep=pbt", "sweep.trials=2", "sweep.folds=2", "sweep.ensemble=2"
    summary = read_summary(run_sweep(tiny_config(toy, tmp_path, *QUICK, *settings), run_in_process))
    assert sum(each["is_default"] for each in summary["finalists"]) == 1 < len(summary["finalists"])
    assert summary["ensemble"]["folds"] == [1, 0] and len(read_trials(tmp_path)) == 2


@pytest.mark.parametrize(
    ("recording", "folds"),
    [
        (toy_recording(1, bins=1000), {0, 1, 2, 3, 4}),
        (toy_recording(330), {0}),
        (replace(toy_recording(), split=np.array(["train"] * 19 + ["valid"] * 5)), {0}),
    ],
    ids=["continuous", "many trials", "own validation trials"],
)
def test_the_data_determines_the_automatic_folds(recording, folds, tmp_path, no_report):
    split = {} if recording.split is None else {"split": recording.split}
    np.savez(tmp_path / "day.npz", neural=recording.neural, bin_s=0.05, **split)
    settings = *QUICK, *FACTORS, "sweep.folds=auto", "sweep.trials=1"
    run_sweep(tiny_config(tmp_path / "day.npz", tmp_path / "run", *settings, model="pca"), run_in_process)
    assert {member.layout.valid_fold for member in ls.load(tmp_path / "run/ensemble.ckpt").members} == folds
    assert np.isfinite(read_summary(tmp_path / "run")["ensemble"]["scores"]["valid/bits_per_spike"])
