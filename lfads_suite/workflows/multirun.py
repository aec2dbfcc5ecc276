"""The jobs of `-m`: their directories, finding them again on resume, and their ranking."""

import glob
import itertools
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from lfads_suite.config import Config, flatten
from lfads_suite.errors import UserError
from lfads_suite.workflows import resume
from lfads_suite.workflows.run_directory import write_csv, write_json
from lfads_suite.workflows.terminal import print_table

FAILURE_PATTERN = ".failed-job-*.json"
INTERPOLATION = re.compile(r"\$\{.*\}")
PRINTED_SCORES = ("valid/co_bps", "valid/behavior_r2", "valid/causal_behavior_r2")


class Multirun:
    """Jobs are numbered directories in `run_dir`, unless `run_dir` holds an interpolation that names each one."""

    def __init__(self) -> None:
        self.directory: Path | None = None
        self._job_pattern = "*"  # of the jobs' directories, relative to `directory`
        self.job_directory: Path | None = None  # of the running job, once it is known

    def resolve_directory(self, *, _root_: DictConfig) -> str:
        """The resolver of `hydra.sweep.dir`. Hydra first calls it before it starts or writes anything."""
        if self.directory is None:
            raw: Config = OmegaConf.to_container(_root_)  # type: ignore[assignment]
            parts = (
                Path(raw.get("run_dir") or time.strftime("runs/%Y-%m-%d_%H-%M-%S-multirun"))
                .expanduser()
                .parts
            )
            fixed = list(itertools.takewhile(lambda part: not INTERPOLATION.search(part), parts))
            patterns = ["*".join(map(glob.escape, INTERPOLATION.split(part))) for part in parts[len(fixed) :]]
            self.directory, self._job_pattern = Path(*fixed).absolute(), "/".join(patterns) or "*"
            is_used = (self.directory / "config.yaml").exists() or (
                self._list_jobs() and not raw.get("resume")
            )
            if is_used and not patterns:
                directory, self.directory = self.directory, None
                raise UserError(
                    f"{directory} already holds runs. Choose another run_dir, or add resume=true."
                )
        return str(self.directory)

    def _list_jobs(self) -> list[Path]:
        assert self.directory is not None
        directories = [path.parent for path in self.directory.glob(f"{self._job_pattern}/config.yaml")]
        return sorted(directories, key=lambda path: (len(str(path)), path))

    def configure_job(
        self,
        config: Config,
        job_number: int,
        given_keys: Sequence[str],
        swept_keys: Sequence[str],
        has_config_files: bool,
    ) -> Config:
        """Return `config` with the job's `run_dir`. On resume that is the stored job with the same overrides."""
        assert self.directory is not None
        if self._job_pattern != "*" or (
            config["run_dir"] and Path(config["run_dir"]).expanduser().absolute() != self.directory
        ):
            return config
        if not config.get("resume"):
            return config | {"run_dir": str(self.directory / str(job_number))}
        stored_jobs = {path: resume.read_stored_config(path) for path in self._list_jobs()}
        differences = {}
        for path, stored in stored_jobs.items():
            keys = [key for key, *_ in resume.find_changes(stored, config, given_keys, has_config_files)]
            is_swept_equal = not any(resume.find_changes(stored, config, swept_keys))
            if is_swept_equal and all(key.startswith(resume.CHANGEABLE_KEYS) for key in keys):
                differences[path] = len(keys)
        matches = [path for path, count in differences.items() if count == min(differences.values())]
        if len(matches) > 1:
            raise UserError(
                f"The jobs {', '.join(path.name for path in matches)} in {self.directory} all match these "
                "overrides. Repeat every setting that the multirun swept."
            )
        if matches:
            return config | {"run_dir": str(matches[0])}
        if stored_jobs:  # a new job takes the settings that the command does not repeat from the stored ones
            sibling = next(iter(stored_jobs.values()))
            inherited = [
                o for o in sibling.get("overrides", []) if resume.get_override_keys([o])[0] not in given_keys
            ]
            records = {"overrides": inherited + config["overrides"], "job": config["job"]}
            config = resume.apply_changes(sibling, config, given_keys, has_config_files) | records
        return config | {"run_dir": str(self._create_job_directory(job_number)), "resume": False}

    def _create_job_directory(self, job_number: int) -> Path:
        """`mkdir` is atomic, so jobs that start together on a cluster get different numbers."""
        assert self.directory is not None
        while True:
            try:
                (self.directory / str(job_number)).mkdir(parents=True)
            except FileExistsError:
                job_number += 1
            else:
                return self.directory / str(job_number)

    def record_failure(self, job_number: int, overrides: Sequence[str], message: str) -> None:
        """Leave a row for `write_results` if the job has no directory. A file, since it may run on another node."""
        if self.directory is None or (self.job_directory and (self.job_directory / "config.yaml").exists()):
            return
        with suppress(OSError):  # the job's own error is the one to report
            path = self.directory / FAILURE_PATTERN.replace("*", f"{job_number:06d}")
            write_json(path, {"overrides": list(overrides), "error": message.partition("\n")[0]})

    def write_results(self) -> None:
        """Write results.csv, with one row a job and the best first, and print the ranking."""
        import pandas as pd

        if self.directory is None:
            return
        failures = []
        for path in sorted(self.directory.glob(FAILURE_PATTERN)):
            failures.append(json.loads(path.read_bytes()))
            path.unlink()
        if not (jobs := self._list_jobs()):
            return
        overrides, rows = [], []
        for path in jobs:
            stored = resume.read_stored_config(path)
            values = dict(flatten(stored)) | {"model": stored["model"]["name"]}
            overrides.append(_parse_overrides(stored.get("overrides", []), values))
            summary_path = path / "summary.json"
            summary = json.loads(summary_path.read_text(encoding="utf-8")) if summary_path.exists() else {}
            rows.append(
                {"status": "finished" if summary else "unfinished", "best_score": summary.get("best_score")}
                | {"best_epoch": summary.get("best_epoch")}
                | summary.get("scores", {})
            )
        overrides += [_parse_overrides(failure["overrides"], {}) for failure in failures]
        rows += [{"status": "failed", "error": failure["error"]} for failure in failures]
        settings = pd.DataFrame(overrides, dtype=object)
        table = pd.concat([settings, pd.DataFrame(rows)], axis=1).astype({"best_score": float})
        table.insert(
            0, "job", [str(path.relative_to(self.directory)) for path in jobs] + [""] * len(failures)
        )
        table = table.sort_values("best_score", ascending=False, kind="stable")
        results_path = self.directory / "results.csv"
        is_foreign = results_path.exists() and not results_path.read_bytes().startswith(b"job,")
        if is_foreign:
            results_path = self.directory / "multirun_results.csv"
        write_csv(results_path, table, float_format="%.12g")

        varied = [key for key in settings if settings[key].map(str).nunique() > 1]
        scores = table["best_score"].dropna()
        digits = next(
            (count for count in range(4, 12) if scores.round(count).nunique() == scores.nunique()), 12
        )
        printed = table[["job", *varied]].map(str)
        for name in ["best_score", *(name for name in PRINTED_SCORES if name in table)]:
            printed[name] = table[name].map(f"{{:.{digits if name == 'best_score' else 4}f}}".format)
        print_table(
            printed.columns,
            printed.to_numpy(),
            f"Ranked by validation score; see {results_path}",
        )


def _parse_overrides(overrides: Sequence[str], values: Config) -> Config:
    """Return each overridden key with its entry in `values`, or else with its text."""
    written = (override.lstrip("+").partition("=")[::2] for override in overrides)
    return {key: values.get(key, text) for key, text in written if key not in ("run_dir", "resume")}
