"""The directory that a run writes to: naming it, owning it, and resuming from it."""

import errno
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from lfads_suite.config import Config
from lfads_suite.errors import UserError
from lfads_suite.files import write_text

if TYPE_CHECKING:
    import pandas as pd

FORMULA = re.compile(r"\s*[=+\-@]")
JOB_ID_FILE = ".slurm_job_id"
RUN_FILES = (
    "config.yaml",
    "*.ckpt",
    "metrics.csv",
    "summary.json",
    "outputs.h5",
    "report.html",
    "multirun.yaml",
)
RESULT_TABLES = ("trials.csv", "comparison.csv", "differences.csv", "encoding.csv", "stability.csv")


@contextmanager
def lock_run_directory(config: Config, name: str) -> Iterator[Path]:
    """Lock the config's `run_dir` for the block, and store the config in it. `name` is a default one's suffix."""
    directory = (
        _create_directory(name)
        if config["run_dir"] is None
        else Path(config["run_dir"]).expanduser().absolute()
    )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire_lock(directory, is_requeued(config))
    except Timeout as timeout:
        raise UserError(
            f"Another run is writing to {directory}: it holds {timeout.lock_file}. Wait for it, or set another run_dir."
        ) from None
    try:
        check_run_directory_unused(config)
        if job_id := os.environ.get("SLURM_JOB_ID"):
            write_text(directory / JOB_ID_FILE, job_id)
        write_text(directory / "config.yaml", to_yaml(config | {"run_dir": str(directory)}))
        yield directory
    finally:
        lock.release()


def _acquire_lock(directory: Path, is_stale: bool) -> BaseFileLock:
    """Take an flock, which ends with its process; or, on a file system without locks, a marker file.

    A dead process's marker is reclaimed on its own host. `is_stale` removes one that another host left.
    """
    lock: BaseFileLock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        if is_stale:
            (directory / ".pid").unlink(missing_ok=True)
        lock = SoftFileLock(directory / ".pid")
        lock.acquire(blocking=False)
    return lock


def is_requeued(config: Config) -> bool:
    """Return whether `run_dir` holds an earlier attempt of this SLURM job, which was preempted or timed out."""
    if config["run_dir"] is None or not {"SLURM_RESTART_COUNT", "SUBMITIT_EXECUTOR"} & set(os.environ):
        return False
    path = Path(config["run_dir"], JOB_ID_FILE).expanduser()
    return path.exists() and path.read_text(encoding="utf-8") == os.environ.get("SLURM_JOB_ID")


def check_run_directory_unused(config: Config) -> None:
    if config["run_dir"] is None:
        return
    directory = Path(config["run_dir"]).expanduser()
    if config.get("resume") and (directory / "config.yaml").exists():
        if (
            "sweep" not in config
            and (directory / "best.ckpt").exists()
            and not any(directory.glob("**/last.ckpt"))
        ):
            raise UserError(
                f"{directory} has no last.ckpt to resume from, and its model is kept. Start a new run."
            )
        return
    if any(next(directory.glob(pattern), None) for pattern in RUN_FILES + RESULT_TABLES):
        hint = ", or add resume=true to carry on" if config.get("resume") is False else ""
        raise UserError(
            f"{directory} already holds a run, which is never overwritten. Choose another run_dir{hint}."
        )


def _create_directory(name: str) -> Path:
    stem = Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{name}").absolute()
    for attempt in itertools.count(1):
        directory = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return directory


def to_yaml(config: Config) -> str:
    """Write `logger` last: a resume detects a truncated file by that group's absence."""
    ordered = dict(sorted(config.items(), key=lambda item: item[0] == "logger"))
    return yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: "pd.DataFrame", float_format: str = "%.6g") -> None:
    """A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.map(lambda cell: f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell)
    write_text(path, table.to_csv(index=False, float_format=float_format, lineterminator="\n"))


def make_paths_absolute(config: Config) -> Config:
    """Return a copy of `config` with absolute paths, so that a run can resume from another directory."""

    def resolve_path(value: object, is_always_path: bool) -> object:
        if isinstance(value, list):
            return [resolve_path(item, is_always_path) for item in value]
        if isinstance(value, str) and (is_always_path or Path(value).expanduser().is_file()):
            return str(Path(value).expanduser().absolute())
        return value

    config = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    for group, key in [
        ("model", "source"),
        *(("data", key) for key in ("path", "trials", "behavior", "events")),
    ]:
        if isinstance(config.get(group), dict) and key in config[group]:
            # `trials` may also be the name of an NWB table.
            config[group][key] = resolve_path(config[group][key], key != "trials")
    return config
