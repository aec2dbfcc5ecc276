"""Resuming a run whose config files were edited, whose job was requeued, or whose file system has no locks."""

import errno
import fcntl
import json
from pathlib import Path

import pytest
import yaml

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.workflows.run_directory import lock_run_directory

pytestmark = pytest.mark.usefixtures("working_directory")
EXPERIMENT = (
    "# @package _global_\ndefaults: [override /data: file, override /model: lds, override /logger: none]\n"
)
COMMAND = ["train", "--config-dir", "conf", "experiment=mine", "run_dir=run", "resume=true"]


def write_experiment(**settings):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    settings = {"data": {"path": "a.h5"}, "patience": None} | settings
    Path("conf/experiment/mine.yaml").write_text(EXPERIMENT + yaml.safe_dump(settings))


def read_epoch_count():
    return json.loads(Path("run/summary.json").read_text())["epochs"]


def test_an_edited_experiment_is_applied_or_refused():
    write_experiment(trainer={"max_epochs": 2}, seed=3)
    cli.main([*COMMAND, "model.factor_dim=2"])
    write_experiment(trainer={"max_epochs": 4}, seed=3)
    cli.main(COMMAND)  # the first command line's model.factor_dim is kept
    assert read_epoch_count() == 4 and ls.load("run/best.ckpt").settings.factor_dim == 2
    for edit in ({"seed": 4}, {}):  # a changed line and a deleted one
        write_experiment(trainer={"max_epochs": 6}, **edit)
        with pytest.raises(SystemExit, match="seed was 3 in this run"):
            cli.main(COMMAND)
    assert read_epoch_count() == 4


def test_only_a_requeued_slurm_job_continues_without_resume(monkeypatch):
    command = ["train", "model=lds", "data.path=a.h5", "logger=none", "run_dir=run", "patience=null"]
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    cli.main([*command, "trainer.max_epochs=1"])
    for job_id, restart_count in (("12", None), ("13", "1")):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        if restart_count:
            monkeypatch.setenv("SLURM_RESTART_COUNT", restart_count)
        with pytest.raises(SystemExit, match="already holds a run"):
            cli.main(command)
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    with pytest.raises(SystemExit, match="model.factor_dim was"):
        cli.main([*command, "model.factor_dim=2"])
    first_row = Path("run/metrics.csv").read_text().splitlines()[1]
    cli.main([*command, "trainer.max_epochs=2"])
    assert read_epoch_count() == 2 and Path("run/metrics.csv").read_text().splitlines()[1] == first_row


def test_a_directory_has_one_writer_on_a_file_system_without_locks(monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    config = {"run_dir": "run", "resume": True}
    for _ in range(2):
        with (
            lock_run_directory(config, "a"),
            pytest.raises(ls.UserError, match=r"Another run.*\.pid"),
            lock_run_directory(config, "b"),
        ):
            pass
