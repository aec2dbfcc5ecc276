"""The directories, resumption and ranking of `-m`."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml
from support.helpers import run_tiny_training

from lfads_suite import cli

pytestmark = pytest.mark.usefixtures("working_directory")
PCA = ["train", "data.path=a.h5", "model=pca", "logger=none"]


def read_config(directory):
    return yaml.safe_load(Path(directory, "config.yaml").read_text())


def test_a_resumed_multirun_finds_its_jobs_by_their_overrides_and_ranks_them(capsys):
    run_tiny_training("-m", "model=pca", "model.factor_dim=2", "seed=0,1")
    first_rows = [Path(f"run/{job}/metrics.csv").read_text() for job in (0, 1)]
    capsys.readouterr()
    cli.main(["train", "-m", "seed=2,0,1", "run_dir=run", "resume=true"])
    configs = [read_config(f"run/{job}") for job in range(3)]
    assert [(c["seed"], c["model"]["name"], c["model"]["factor_dim"]) for c in configs] == [
        (s, "pca", 2) for s in range(3)
    ]
    assert [Path(f"run/{job}/metrics.csv").read_text() for job in (0, 1)] == first_rows

    results = pd.read_csv("run/results.csv")
    scores = [json.loads(Path(f"run/{job}/summary.json").read_text())["best_score"] for job in results.job]
    assert results.seed.tolist() == results.job.tolist() and sorted(results.job) == [0, 1, 2]
    assert results.best_score.tolist() == pytest.approx(sorted(scores, reverse=True), rel=1e-10)
    ranking = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [int(row[0]) for row in ranking] == results.job.tolist() and len({row[2] for row in ranking}) == 3


@pytest.mark.parametrize(
    ("run_dir", "expected"),
    [("results/seed${seed}", ["results/seed1", "results/seed2"]), ("results", ["results/0", "results/1"])],
)
def test_an_experiments_run_dir_applies_to_a_multirun(run_dir, expected):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\nrun_dir: {run_dir}\n")
    cli.main([*PCA, "data=file", "experiment=mine", "seed=1,2", "-m", "--config-dir", "conf"])
    assert [read_config(directory)["seed"] for directory in expected] == [1, 2]
    assert len(pd.read_csv("results/results.csv")) == 2 and not Path("runs").exists()


def test_hydras_own_directory_settings_apply():
    cli.main([*PCA, "hydra.run.dir=single"])
    Path("many").mkdir()
    Path("many/results.csv").write_text("the user's own")
    cli.main([*PCA, "-m", "hydra.sweep.dir=many", "hydra.sweep.subdir=s${seed}", "seed=4"])
    assert sorted(map(str, Path().glob("**/best.ckpt"))) == ["many/s4/best.ckpt", "single/best.ckpt"]
    assert Path("many/results.csv").read_text() == "the user's own"


def test_a_job_that_fails_before_it_has_a_directory_is_listed_with_its_error():
    with pytest.raises(SystemExit, match="factor_dim"):
        cli.main([*PCA, "-m", "model.factor_dim=0,2", "run_dir=run"])
    results = pd.read_csv("run/results.csv")
    assert results[["model.factor_dim", "status"]].values.tolist() == [[2, "finished"], [0, "failed"]]
    assert "model.factor_dim" in results.error[1] and not list(Path("run").glob(".failed*"))
