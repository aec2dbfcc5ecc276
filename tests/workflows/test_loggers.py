"""What the loggers receive from the commands."""

import json
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml
from support.helpers import run_tiny_training
from support.wandb_records import read_offline_runs

from lfads_suite import cli

pytestmark = pytest.mark.usefixtures("working_directory")


def test_a_wandb_run_has_the_curves_the_best_epoch_the_figures_and_its_origin(monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("staging").absolute()))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "empty"], check=True)
    settings = ["logger.name=first", "logger.tags=[a,b]", "logger.log_model=true", "model.learning_rate=0.2"]
    run_tiny_training("logger=wandb", "trainer.max_epochs=12", "model.average_steps=1", *settings)
    (run,), metrics = read_offline_runs("run"), pd.read_csv("run/metrics.csv")
    assert (run.identity.display_name, list(run.identity.tags)) == ("first", ["a", "b"])
    assert run.identity.git.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert run.select("stats") and run.select("artifact")

    history = pd.DataFrame([row for row in run.history if "valid/score" in row])
    logged = ["epoch", "train/elbo", "valid/elbo", "valid/kl_input", "valid/behavior_r2", "kl_ic/dim_03"]
    pd.testing.assert_frame_equal(history[logged], metrics[logged], check_dtype=False)
    assert history["kl_ic_weight"].tolist() == pytest.approx(0.17 * (metrics.step / 10).clip(upper=1))
    per_dimension = history.filter(like="kl_ic/dim_")
    assert per_dimension.shape[1] == 4 and per_dimension.sum(axis=1).tolist() == pytest.approx(
        history["valid/kl_ic"]
    )
    assert history["valid/kl_ic_active"].tolist() == (per_dimension > 0.1).sum(axis=1).tolist()
    assert any(key.startswith("report/") for row in run.history for key in row)

    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["best_epoch"] < 12
    assert run.summary["valid/score"] == run.summary["best_score"] == summary["best_score"]
    assert run.summary["valid/elbo"] == pytest.approx(metrics["valid/elbo"][summary["best_epoch"] - 1])


def test_a_resume_continues_the_wandb_run_and_multirun_jobs_share_a_group():
    run_tiny_training("logger=wandb", "model=lds", "trainer.max_epochs=1")
    cli.main(["train", "run_dir=run", "resume=true", "trainer.max_epochs=2"])
    runs = read_offline_runs("run")
    assert len({run.identity.run_id for run in runs}) == 1
    assert [row["epoch"] for run in runs for row in run.history if "valid/score" in row] == [1, 2]
    run_tiny_training("-m", "logger=wandb", "model=pca", "model.factor_dim=2,3", "run_dir=sizes")
    jobs = [(run.identity.display_name, run.identity.run_group) for run in read_offline_runs("sizes")]
    assert jobs == [("model.factor_dim=2", "sizes"), ("model.factor_dim=3", "sizes")]


def test_wandb_variables_apply_unless_a_setting_is_given(monkeypatch):
    for name, value in {"PROJECT": "lab", "NAME": "named", "TAGS": "x,y", "RUN_GROUP": "days"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run_tiny_training("logger=wandb", "model=pca", "logger.group=mine")
    identity = read_offline_runs("run")[0].identity
    assert (identity.project, identity.display_name, identity.run_group) == ("lab", "named", "mine")
    assert list(identity.tags) == ["x", "y"]
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run_tiny_training("logger=wandb", "model=pca", "run_dir=disabled")
    assert not Path("disabled/wandb").exists()


def test_the_command_line_of_a_wandb_agent_trains(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tracking.md").read_text(encoding="utf-8")
    sweep = yaml.safe_load(page.split("```yaml\n")[1].split("```")[0])
    values = {key: entry.get("values", [entry.get("min")])[0] for key, entry in sweep["parameters"].items()}
    macros = {"${env}": [], "${program}": [sweep["program"]]}
    macros["${args_no_hyphens}"] = [f"{key}={value}" for key, value in values.items()]
    program, *arguments = (word for part in sweep["command"] for word in macros.get(part, [part]))
    Path("a.h5").rename("day0.h5")
    monkeypatch.setenv("WANDB_RUN_ID", "agent123")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep123")
    cli.main([*shlex.split(" ".join(arguments).replace("=online", "=offline")), "trainer.max_epochs=1"])
    (run,) = read_offline_runs("runs")
    assert (program, run.identity.run_id, run.identity.sweep_id) == ("lfads-suite", "agent123", "sweep123")
    assert sweep["metric"]["name"] in run.summary
    stored = yaml.safe_load(next(Path("runs").glob("*/config.yaml")).read_text())
    assert all(stored["model"][key.removeprefix("model.")] == value for key, value in values.items())


def test_the_csv_and_tensorboard_loggers_get_the_curves():
    run_tiny_training("logger=csv")
    logged = pd.read_csv("run/csv/version_0/metrics.csv").dropna(subset="valid/score")
    assert logged["valid/score"].tolist() == pytest.approx(
        pd.read_csv("run/metrics.csv")["valid/score"].tolist()
    )
    run_tiny_training("logger=tensorboard", "model=pca", "run_dir=board")
    (events_path,) = Path("board/tensorboard").glob("events.*")
    assert b"valid/score" in events_path.read_bytes()
