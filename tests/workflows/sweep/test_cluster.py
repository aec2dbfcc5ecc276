"""Sweeps with `sweep.address`. Ray runs only in a network namespace that has loopback alone."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.network import LOOPBACK_PREFIX, requires_loopback_namespace
from support.sweep_cases import read_segments, read_trials, tiny_overrides, write_toy

import lfads_suite as ls

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ci,
    requires_loopback_namespace,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the sweep extra is not installed"),
]
COMMAND = [sys.executable, "-m", "lfads_suite", "sweep"]


def run_isolated(command, directory, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    return subprocess.run(
        [*LOOPBACK_PREFIX, *command], cwd=directory, env=environment, capture_output=True, text=True
    )


def test_a_population_survives_the_loss_of_its_second_node(tmp_path):
    """It runs under `uv run` where uv is installed, since Ray's default there uploads the working directory."""
    run_directory = tmp_path / "run"
    settings = (
        "sweep=pbt",
        "sweep.trials=4",
        "sweep.round_epochs=1",
        "trainer.max_epochs=8",
        "patience=null",
        "sweep.folds=2",
    )
    launcher = ["uv", "run", "--offline", "--no-project"] if shutil.which("uv") else []
    command = [*launcher, *COMMAND, *tiny_overrides(write_toy(tmp_path), run_directory, *settings)]
    script = Path(__file__).with_name("two_nodes.py")
    process = run_isolated([sys.executable, script, run_directory, *command], tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {"exit_code": 0, "uploads": []}, process.stderr
    trials = read_trials(run_directory)
    assert trials.status.tolist() == ["finished"] * 4 and trials.lost_workers.sum() == 1
    workers = {segment["worker"] for segment in read_segments(run_directory)}
    assert len(workers) == len({worker.split("/")[0] for worker in workers}) == 2
    assert ls.load(run_directory / "ensemble.ckpt").group_by_fold().keys() == {0, 1}


@pytest.mark.parametrize("address", ["127.0.0.1:6379", "auto"])
def test_an_absent_cluster_is_one_error_and_is_never_started(address, tmp_path):
    overrides = tiny_overrides(write_toy(tmp_path), tmp_path / "run", f"sweep.address={address}")
    process = run_isolated([*COMMAND, *overrides], tmp_path, RAY_ADDRESS="local")
    assert process.returncode == 1 and process.stdout == "" and "Traceback" not in process.stderr
    assert "Cannot join a Ray cluster" in process.stderr.splitlines()[-1]
