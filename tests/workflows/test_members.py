"""`ensemble_size`: members against the same models trained alone, honest scores, failures and resuming."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from lightning import Callback
from sklearn.metrics import r2_score
from support import helpers
from support.helpers import assert_same_weights, build, fit, quick_fit, tiny_settings, toy_recording
from support.sweep_cases import wait_until

import lfads_suite as ls
from lfads_suite.evaluation.leakage import label_rows
from lfads_suite.training.decoders import refit
from lfads_suite.workflows import artifacts
from lfads_suite.workflows.members import workers

RECORDING = toy_recording(trials=30, split=["train"] * 25 + ["test"] * 5)
IN_PROCESS = {"concurrent_members": 1, "decoder": "linear"}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr(artifacts, "write_training_report", lambda *arguments, **keywords: None)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    return fit(
        tmp_path_factory.mktemp("run"), RECORDING, ensemble_size=3, seed=4, **IN_PROCESS | {"logger": "csv"}
    )


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def get_member_settings(run_directory):
    return [
        {key: row[key] for key in ("seed", "valid_fold")} for row in read_summary(run_directory)["members"]
    ]


def test_a_member_equals_the_same_model_trained_alone(ensemble):
    settings = get_member_settings(ensemble.run_dir)
    assert settings[0] == {"seed": 4, "valid_fold": 0} and len({each["seed"] for each in settings}) == 3
    for index in (0, 2):
        assert_same_weights(ensemble.members[index], quick_fit(RECORDING, split_seed=4, **settings[index]))


def test_the_logs_have_each_epoch_of_each_member(ensemble):
    metrics = pd.read_csv(ensemble.run_dir / "metrics.csv")
    assert metrics[["epoch", "member"]].values.tolist() == [[e, m] for e in (1, 2) for m in range(3)]
    logged = pd.read_csv(next(ensemble.run_dir.glob("csv/*/metrics.csv")))
    for index, row in enumerate(read_summary(ensemble.run_dir)["members"]):
        scores = metrics["valid/score"][metrics.member == index].tolist()
        assert logged[f"member_{index}/valid/score"].dropna().tolist() == pytest.approx(scores)
        assert row["best_score"] == pytest.approx(max(scores))


def test_a_validation_trial_is_scored_only_by_the_member_that_did_not_train_on_it(ensemble):
    scores, masks, decoded = read_summary(ensemble.run_dir)["scores"], [], {"smooth": [], "filter": []}
    for member, settings in zip(ensemble.members, get_member_settings(ensemble.run_dir), strict=True):
        masks.append(build(RECORDING, split_seed=4, **settings)[2].store.split == "valid")
        for mode, parts in decoded.items():
            parts.append(member.infer(RECORDING, mode).behavior[masks[-1]])
    assert np.sum(masks, 0).max() == 1
    true = np.concatenate([RECORDING.behavior[mask] for mask in masks]).reshape(-1, 2)
    for mode, name in (("smooth", "behavior_r2"), ("filter", "causal_behavior_r2")):
        expected = r2_score(true, np.concatenate(decoded[mode]).reshape(-1, 2))
        assert scores[f"valid/{name}"] == pytest.approx(expected, abs=1e-4)
    test = [values[25:].reshape(-1, 2) for values in (RECORDING.behavior, ensemble.infer(RECORDING).behavior)]
    assert scores["test/behavior_r2"] == pytest.approx(r2_score(*test), abs=1e-4)


def test_no_trial_that_a_member_trained_on_counts_as_validation(ensemble):
    assert label_rows(ensemble, replace(RECORDING, split=None)).tolist() == RECORDING.split.tolist()
    with h5py.File(ensemble.run_dir / "outputs.h5") as file:
        assert file["split"].asstr()[:].tolist() == RECORDING.split.tolist()


def test_the_ensemble_has_uncertainty_and_refits_once_for_each_fold(ensemble, monkeypatch):
    folds, prepare = [], refit.prepare_refit_data
    monkeypatch.setattr(
        refit,
        "prepare_refit_data",
        lambda layout, *rest: folds.append(layout.valid_fold) or prepare(layout, *rest),
    )
    doubled = type(ensemble).of([*ensemble.members, ensemble.members[0]])
    refitted = doubled.refit_decoder(replace(RECORDING, behavior=10 * RECORDING.behavior), "linear")
    assert folds == [0, 1, 2]
    before, after = (model.infer(RECORDING, uncertainty=True) for model in (ensemble, refitted))
    assert before.factors_std.shape == before.factors.shape and (before.rates_std > 0).all()
    assert after.behavior_std.mean() / before.behavior_std.mean() == pytest.approx(10, rel=0.2)


def test_members_share_a_split_that_the_data_supplies(tmp_path):
    recording = toy_recording(split=["train"] * 18 + ["valid"] * 6)
    model = fit(tmp_path, recording, "gru", ensemble_size=2, concurrent_members=1)
    assert [member.layout.valid_fold for member in model.members] == [0, 0]
    valid = [values[18:].reshape(-1, 2) for values in (recording.behavior, model.infer(recording).behavior)]
    assert read_summary(tmp_path)["scores"]["valid/behavior_r2"] == pytest.approx(r2_score(*valid), abs=1e-4)


@pytest.mark.parametrize("name", ["dfine", pytest.param("meta_kf", marks=[pytest.mark.slow, pytest.mark.ci])])
def test_other_models_on_a_continuous_recording(name, tmp_path):
    recording = toy_recording(trials=1, bins=400)
    recording = ls.Recording(recording.neural[0], 0.02, behavior=recording.behavior[0])
    model = fit(tmp_path, recording, name, ensemble_size=2, max_epochs=1, window_s=0.3, concurrent_members=1)
    each = [member.infer(recording, "filter").behavior for member in model.members]
    np.testing.assert_allclose(model.infer(recording, "filter").behavior, np.mean(each, 0), atol=0.2)
    assert np.mean(label_rows(model, recording) == "train") > 0.9  # all but the gaps between the folds
    assert "valid/causal_behavior_r2" in read_summary(tmp_path)["scores"]


class Sabotage(Callback):
    """Before the second epoch of the members on `folds`, raise `error`, or else make the weights NaN."""

    def __init__(self, folds, error=None):
        self.folds, self.error = folds, error

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if model.layout.valid_fold in self.folds and (trainer.current_epoch, batch_idx) == (1, 1):
            if self.error:
                raise self.error
            model.read_out.weight.data.fill_(torch.nan)


def test_a_member_that_diverges_is_left_out_and_changes_no_other(ensemble, tmp_path, caplog, monkeypatch):
    """The members are interleaved here, as on a GPU."""
    monkeypatch.setattr(workers, "count_cores", lambda: 1)
    model = fit(tmp_path, RECORDING, ensemble_size=3, seed=4, callbacks=[Sabotage([0])], decoder="linear")
    assert_same_weights(model.members, ensemble.members[1:])
    assert "Member 0 is left out of the ensemble. Training diverged" in caplog.text
    assert [row["status"] for row in read_summary(tmp_path)["members"]] == [
        "diverged",
        "finished",
        "finished",
    ]


def test_a_callbacks_integer_keys_do_not_make_a_finished_member_look_unfinished(tmp_path, monkeypatch):
    monkeypatch.setattr(helpers, "Sabotage", Sabotage, raising=False)
    settings = {"callbacks.idle._target_": "support.helpers.Sabotage", "callbacks.idle.folds": [{9: 1}]}
    assert (
        len(fit(tmp_path, RECORDING, "gru", ensemble_size=2, concurrent_members=1, **settings).members) == 2
    )


def test_callbacks_that_cannot_be_pickled_run_in_this_process(tmp_path, caplog):
    lock, epochs = threading.Lock(), []

    class Record(Callback):
        def on_train_epoch_start(self, trainer, model):
            with lock:
                epochs.append((trainer.current_epoch, model.layout.valid_fold))

    fit(tmp_path, RECORDING, "gru", ensemble_size=2, concurrent_members=2, callbacks=[Record()])
    assert sorted(epochs) == [(0, 0), (0, 1), (1, 0), (1, 1)] and "cannot be pickled" in caplog.text


def test_a_run_resumes_its_unfinished_members_only(ensemble, tmp_path):
    settings, thread_count = {"ensemble_size": 3, "seed": 4} | IN_PROCESS, threading.active_count()
    with pytest.raises(KeyError, match="interrupted"):
        fit(tmp_path, RECORDING, callbacks=[Sabotage([1], KeyError("interrupted"))], **settings)
    assert threading.active_count() <= thread_count
    modified_ns = (tmp_path / "members/0/best.ckpt").stat().st_mtime_ns
    with pytest.raises(ls.UserError, match="data has changed"):
        fit(tmp_path, replace(RECORDING, neural=RECORDING.neural + 1), resume=True, **settings)
    assert_same_weights(fit(tmp_path, RECORDING, resume=True, **settings), ensemble)
    assert (tmp_path / "members/0/best.ckpt").stat().st_mtime_ns == modified_ns
    fit(tmp_path, RECORDING, resume=True, max_epochs=3, **settings)
    assert pd.read_csv(tmp_path / "metrics.csv").epoch.tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fa", {}, "ensemble_size=2 requires a model that is trained by gradient steps"),
        ("lfads", {"devices": 2}, "share one device"),
        ("lfads", {"callbacks": [Sabotage(threading.Lock())]}, "own copy of `callbacks`"),
    ],
)
def test_what_cannot_be_an_ensemble_is_refused_before_the_run_starts(name, settings, message, tmp_path):
    with pytest.raises(ls.UserError, match=message):
        fit(tmp_path / "run", RECORDING, name, ensemble_size=2, **settings)
    assert not (tmp_path / "run").exists()


def test_if_every_member_diverges_the_run_fails(tmp_path):
    with pytest.raises(ls.UserError, match="All 2 members diverged. Member 0: Training diverged"):
        fit(tmp_path, RECORDING, ensemble_size=2, callbacks=[Sabotage([0, 1])], **IN_PROCESS)


# It has no `__main__` guard, and defines its own model and callback. Member 1 waits while the file `block` exists.
SCRIPT = """
import json, os, signal, sys, time
import lightning, torch
from support import helpers
from support.helpers import toy_recording
import lfads_suite as ls
from lfads_suite.models.lfads.model import Lfads

class Mine(Lfads):
    pass

class Block(lightning.Callback):
    def on_train_epoch_start(self, trainer, model):
        print("epoch", trainer.current_epoch, "of fold", model.layout.valid_fold)
        if model.layout.valid_fold == trainer.current_epoch == 1 and os.path.exists("block"):
            open(f"blocked-{os.getpid()}", "w").close()
            time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
torch.ones(10**6).exp()
recording = toy_recording(trials=30, split=["train"] * 25 + ["test"] * 5)
ls.fit(Mine, recording, callbacks=[Block()], **json.loads(sys.argv[1])).save_checkpoint("saved.ckpt")
"""


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_worker_processes_are_replaced_and_never_orphaned(signal_number, ensemble, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)
    Path("block").touch()
    settings = tiny_settings(
        "lfads", ensemble_size=3, seed=4, concurrent_members=2, decoder="linear", run_dir="run"
    )
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "text": True}
    options["env"]["OMP_NUM_THREADS"] = "2"  # so that the parent has used OpenMP's threads before it forks
    with subprocess.Popen([sys.executable, "script.py", json.dumps(settings)], **options) as process:
        try:
            (marker,) = wait_until(lambda: list(Path().glob("blocked-*")), process)
            if signal_number == signal.SIGKILL:
                psutil.Process(int(marker.name.removeprefix("blocked-"))).kill()
                wait_until(lambda: len(list(Path().glob("blocked-*"))) == 2, process)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal_number)
            process.wait(60)
        finally:
            process.kill()
    _, remaining = psutil.wait_procs(children, timeout=10)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)
    if signal_number == signal.SIGINT:
        return
    Path("block").unlink()
    command = [sys.executable, "script.py", json.dumps(settings | {"resume": True})]
    output = subprocess.run(command, check=True, capture_output=True, **options).stderr
    assert "epoch 1 of fold 1" in output and "epoch 0 of fold 1" not in output
    weights = torch.load("saved.ckpt")["state_dict"]
    torch.testing.assert_close(weights, ensemble.state_dict(), rtol=1e-4, atol=1e-5)
