"""The commands, as users type them."""

import csv
import json
import logging
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml
from lightning import Callback
from support.helpers import TINY, assert_same_weights, fit, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite import cli, metrics
from lfads_suite.config import compose, options
from lfads_suite.data.writers import write_recording
from lfads_suite.workflows import fitting
from lfads_suite.workflows.api import train_config
from lfads_suite.workflows.callbacks import EpochProgressBar
from lfads_suite.workflows.run_directory import lock_run_directory

SMALL = [
    f"model.{key}={value}"
    for key, value in TINY.items()
    if key.endswith(("_dim", "_samples", "_bins", "_scale"))
]
SMALL += ["data.batch_size=8", "trainer=cpu", "logger=none", "trainer.max_epochs=2"]
NAME = "données (1) day[0-9], it's.h5"


@pytest.fixture(scope="module")
def recording():
    return toy_recording(
        23, trial_id=np.random.default_rng(0).permutation(23) + 100, heldout=np.arange(10) == 4
    )


@pytest.fixture(scope="module")
def directory(recording, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    write_recording(directory / NAME, recording)
    write_recording(directory / "a.h5", recording)
    write_recording(directory / "negative.h5", replace(recording, neural=recording.neural - 1))
    write_recording(directory / "narrow.h5", toy_recording(channels=7))
    (directory / "cut.h5").write_bytes((directory / "a.h5").read_bytes()[:3000])
    np.savez(directory / "no_width.npz", neural=recording.neural)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        cli.main(["train", *SMALL, "logger=wandb", "data=file", f"data.path={NAME}", "run_dir=20240101_01"])
    checkpoint = bytearray((directory / "20240101_01/best.ckpt").read_bytes())
    (directory / "short.ckpt").write_bytes(checkpoint[:-500])
    checkpoint[500] ^= 1
    (directory / "flipped.ckpt").write_bytes(checkpoint)
    return directory


@pytest.fixture(autouse=True)
def inside(directory, monkeypatch):
    monkeypatch.chdir(directory)


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_run_directory(directory, recording):
    run = directory / "20240101_01"
    names = {
        "config.yaml",
        "best.ckpt",
        "last.ckpt",
        "metrics.csv",
        "summary.json",
        "outputs.h5",
        "report.html",
        "wandb",
    }
    assert {path.name for path in run.glob("[!.]*")} == names
    logged = {
        "epoch",
        "step",
        "elapsed_s",
        "learning_rate",
        "gradient_norm",
        "valid/co_bps",
        "valid/behavior_r2",
    }
    logged |= {
        f"{split}/{term}"
        for split in ("train", "valid")
        for term in ("elbo", "reconstruction", "kl_ic", "kl_input")
    }
    assert logged <= set(rows(run / "metrics.csv")[0])
    assert [row["step"] for row in rows(run / "metrics.csv")] == ["3", "6"]
    with h5py.File(run / "outputs.h5") as outputs:
        assert outputs["trial_id"][:].tolist() == recording.trial_id.tolist()
        assert outputs["split"].asstr()[:].tolist().count("valid") == 5
        alone = ls.load(run / "best.ckpt").infer(recording.neural[17:18])
        np.testing.assert_allclose(outputs["rates"][17], alone.rates[0], rtol=1e-5)


def test_python_and_the_command_line_train_the_same_model(directory, recording, tmp_path):
    model = fit(
        tmp_path, recording, warmup_steps=np.int64(30), ramp_steps=compose("train")["model"]["ramp_steps"]
    )
    assert_same_weights(model, ls.load("20240101_01/best.ckpt"))


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"factors_dim": 3}, "Did you mean factor_dim"),
        ({"heldout_fraction": 0.2}, "Give it to lfads_suite.read"),
        ({"device": "cpu"}, 'trainer="cpu"'),
        ({"logger": None}, "'tensorboard', 'wandb'"),
    ],
)
def test_a_wrong_keyword_of_fit_gets_its_remedy(settings, cause, recording):
    with pytest.raises(ls.UserError, match=cause):
        ls.fit("lfads", recording, **settings)


def test_fit_shows_what_is_logged_unless_logging_is_set_up(recording, tmp_path, monkeypatch, capsys):
    log = logging.getLogger("lfads_suite")
    for set_up in (True, False):
        monkeypatch.setattr(log, "propagate", set_up)  # pytest has handlers on the root
        fit(tmp_path / str(set_up), recording, "pca")
        assert ("Chose a smoothing kernel" in capsys.readouterr().err) != set_up
    assert not log.handlers


def test_a_fitted_model_can_be_a_source(tmp_path):
    model = ls.load("20240101_01/best.ckpt")
    with pytest.raises(ls.UserError, match="Call its save_checkpoint"):
        train_config("nomad", source=model)
    model.run_dir = tmp_path
    assert train_config("nomad", source=model)["model"]["source"] == str(tmp_path / "best.ckpt")


def test_a_composed_config_is_the_callers_own_and_follows_edits(tmp_path, monkeypatch):
    monkeypatch.setattr("lfads_suite.config.CONF", tmp_path)
    (tmp_path / "a.yaml").write_text("sizes: [1]")
    compose("a")["sizes"].append(2)
    assert compose("a") == {"sizes": [1]}
    (tmp_path / "a.yaml").write_text("sizes: [3]")
    assert compose("a") == {"sizes": [3]}


def test_the_table_ranks_by_hidden_entries_and_marks_what_copying_wins(tmp_path, capsys):
    rows = {}
    for width in (0.0, 0.04):  # no smoothing copies the input
        ls.fit("smoothing", toy_recording(), smoothing_s=width, run_dir=tmp_path / str(width), logger="none")
        printed = capsys.readouterr().out
        rows[width] = dict(re.findall(r"(selection_score|bits_per_spike \*).*  (-?[\d.]+)", printed))
        assert "do not rank models by it" in printed
    assert float(rows[0.0]["bits_per_spike *"]) > float(rows[0.04]["bits_per_spike *"])
    assert float(rows[0.0]["selection_score"]) < float(rows[0.04]["selection_score"])


def test_infer_and_evaluate(recording, capsys):
    given = ["checkpoint=20240101_01/best.ckpt", "data=file", "data.path=a.h5", "device=cpu", "mode=filter"]
    cli.main(["infer", *given, "output=out.h5"])
    cli.main(["evaluate", *given, "output=scores.json"])
    expected = ls.load("20240101_01/best.ckpt").infer(recording, mode="filter")
    with h5py.File("out.h5") as outputs:
        np.testing.assert_array_equal(outputs["behavior"], expected.behavior)
    co_bps = metrics.bits_per_spike(expected.rates[..., 4:5], recording.neural[..., 4:5])
    assert json.loads(Path("scores.json").read_text())["scores"]["all/co_bps"] == pytest.approx(
        co_bps, abs=1e-6
    )
    assert f"{co_bps:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command, cause",
    [
        ("trian", "no command 'trian'"),
        ("train model.factors_dim=3", "Did you mean model.factor_dim"),
        ("train +model.factors_dim=3", "Did you mean model.factor_dim"),
        ("train ++trainer.max_epoch=3", "Did you mean trainer.max_epochs"),
        ("train -m +sed=1,2", "Did you mean seed"),
        ("train model=lfad", "Choose one of: .*lfads"),
        ("train model.factor_dim=0", "model.factor_dim=0 is not allowed"),
        ("train trainer.max_epochs=many", "trainer.max_epochs='many' is not allowed"),
        ("train epochs=3", "Did you mean trainer.max_epochs"),
        ("train trainr=cpu", "Did you mean trainer"),
        ("train data.path=a.h5 data.bins_s=1", "Did you mean data.bin_s"),
        ("train data=lorenz data.path=a.h5", "needs data=file"),
        ("train data=a.h5", "write data.path=a.h5"),
        ("train data=lorentz", "Choose one of: .*file, lorenz"),
        ("train a.h5", "such as data.path=a.h5"),
        ("train --model dfine", "no dashes: model=dfine"),
        ("train --run-dir=x", "no dashes: run_dir=x"),
        ("train logger=null", "Choose one of: csv, none, tensorboard, wandb"),
        ("train run_dir=", "run_dir= has no value"),
        ("train launcher=slurm", "Add -m"),
        ("infer model=lfads", "infer takes no model="),
        ("train model=fa,pca", "Add -m"),
        ("train data=file", "data.path is required"),
        ("train data=file data.path=absent.h5", "absent.h5"),
        ("train data.path=cut.h5", "cut.h5"),
        ("train data=file data.path=no_width.npz", "bin_s"),
        ("train data=file data.path=negative.h5", "negative values.*model.likelihood=gaussian"),
        ("train model.generator_dim=3000000", "memory"),
        ("train run_dir=20240101_01", "already holds a run"),
        ("train run_dir=20240101_01 resume=true model.factor_dim=5", "cannot change on resume"),
        ("train run_dir=absent resume=true", "no run to resume"),
        ("infer checkpoint=20240101_01/best.ckpt data.path=a.h5 output=narrow.h5", "never overwritten"),
        ("infer checkpoint=20240101_01/best.ckpt data.path=narrow.h5 output=x.h5", "10 channels.*has 7"),
        (
            "infer checkpoint=20240101_01/best.ckpt data.path=a.h5 output=x.h5 mode=causal",
            "smooth, filter, predict",
        ),
        ("evaluate checkpoint=20240101_01/best.ckpt data.path=no_width.npz data.bin_s=0.05", "0.02 s bins"),
        ("evaluate checkpoint=short.ckpt data.path=a.h5", "damaged"),
        ("evaluate checkpoint=flipped.ckpt data.path=a.h5", "damaged"),
        ("evaluate checkpoint=a.h5 data.path=a.h5", "not an lfads_suite checkpoint"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(command, cause, directory):
    before = set(directory.rglob("*"))
    with pytest.raises(SystemExit, match=f"^error: .*{cause}") as exit:
        cli.main(command.split())
    assert "\n" not in exit.value.code
    assert {path.name for path in set(directory.rglob("*")) - before if path.is_file()} <= {"multirun.yaml"}


def test_multirun_jobs_get_their_own_folders_and_wandb_runs_even_if_one_diverges(directory, monkeypatch):
    import wandb

    runs, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **kwargs: runs.append(init(**kwargs)) or runs[-1])
    job = [
        "train",
        "-m",
        *SMALL,
        "logger=wandb",
        "data=file",
        "data.path=a.h5",
        "run_dir=many",
        "model.warmup_steps=0",
    ]
    with pytest.raises(SystemExit, match=r"diverged at step \d+: \w+ is"):
        cli.main([*job, "model.learning_rate=0.01,10,0.02"])
    assert [run.config["model"]["learning_rate"] for run in runs] == [0.01, 10, 0.02]
    assert len({run.id for run in runs}) == 3 and all(run.settings.mode == "offline" for run in runs)
    assert [(directory / f"many/{job}/best.ckpt").exists() for job in range(3)] == [True, False, True]
    assert float(rows(directory / "many/2/metrics.csv")[-1]["learning_rate"]) == pytest.approx(0.02)
    with pytest.raises(SystemExit, match="already holds runs"):
        cli.main([*job, "seed=1,2"])


def test_divergence_keeps_the_last_good_checkpoint(recording, tmp_path):
    with pytest.raises(ls.UserError, match="last good state"):
        fit(tmp_path, recording, learning_rate=1000, warmup_steps=3000, max_epochs=100, patience=None)
    assert np.isfinite(ls.load(tmp_path / "last.ckpt").infer(recording).rates).all()


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    config = {"run_dir": str(tmp_path), "resume": True}
    with (
        lock_run_directory(config, "a"),
        pytest.raises(ls.UserError, match="Another run"),
        lock_run_directory(config, "b"),
    ):
        pass


def test_a_killed_run_resumes_to_the_same_weights(directory, monkeypatch, tmp_path):
    job = ["train", *SMALL, "data=file", "data.path=a.h5", "trainer.max_epochs=40", "patience=null"]
    with subprocess.Popen([sys.executable, "-m", "lfads_suite", *job, "run_dir=killed"]) as process:
        while not (directory / "killed/last.ckpt").exists() and process.poll() is None:
            time.sleep(0.005)
        time.sleep(0.05)
        process.kill()
    assert not (directory / "killed/best.ckpt").exists()
    cli.main([*job, "run_dir=whole"])
    monkeypatch.chdir(tmp_path)
    cli.main(["train", f"run_dir={directory / 'killed'}", "resume=true"])
    assert_same_weights(ls.load(directory / "killed/best.ckpt"), ls.load(directory / "whole/best.ckpt"))
    assert [int(row["epoch"]) for row in rows(directory / "killed/metrics.csv")] == list(range(1, 41))
    assert yaml.safe_load((directory / "killed/config.yaml").read_text())["trainer"]["max_epochs"] == 40


def test_help_needs_no_heavy_import():
    code = (
        "import sys, lfads_suite.cli as c; c.main(['--help']); c.main(['help', 'train']); print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(command in printed for command in options()) and "Examples:" in printed
    assert ", ".join(options("model")) in printed
    assert not {"torch", "numpy", "hydra"} & set(printed.splitlines()[-1].split())


@pytest.mark.parametrize("group", ["model", "data", "trainer", "logger", "experiment"])
def test_every_config_composes(group):
    for option in options(group):
        config = compose("train", [f"{group}={option}"])
        assert fitting.TrainSettings.parse(config).seed == 0
        assert fitting.parse_model_settings(config)[0].name == config["model"]["name"]


def test_resuming_never_replaces_a_model_with_another(recording, tmp_path):
    fit(tmp_path, recording)
    finished = (tmp_path / "best.ckpt").read_bytes()
    with pytest.raises(ls.UserError, match="data has changed"):
        fit(tmp_path, replace(recording, neural=recording.neural[::-1]), resume=True)
    for lost, cause in (("last.ckpt", "no last.ckpt"), ("config.yaml", "already holds a run")):
        (tmp_path / lost).unlink()
        with pytest.raises(ls.UserError, match=cause):
            fit(tmp_path, recording, resume=True)
    assert (tmp_path / "best.ckpt").read_bytes() == finished


def test_a_terminated_run_does_not_exit_as_a_success(recording):
    class Terminate(Callback):
        def on_train_batch_end(self, *args):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as exit:
        quick_fit(recording, callbacks=[Terminate()])
    assert exit.value.code == 143


def test_an_interrupted_run_says_how_to_finish_it(recording, tmp_path, monkeypatch, capsys):
    def interrupt(self, trainer, model):
        if model.training_state.epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EpochProgressBar, "on_train_epoch_end", interrupt)
        fit(tmp_path, recording, max_epochs=100)
    assert f"run_dir={tmp_path} resume=true. Add trainer.max_epochs=1" in capsys.readouterr().err
    assert ls.fit("lfads", recording, run_dir=tmp_path, resume=True, max_epochs=1).decoders


def test_the_callers_precision_switch_is_no_obstacle(recording, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert quick_fit(recording, "pca").training_state.epoch == 1
