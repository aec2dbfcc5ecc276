"""Two commands that start at the same moment never spoil each other's files."""

import multiprocessing
from pathlib import Path

import numpy as np
import yaml
from support.stress_cases import (
    FILES,
    MARKS,
    Child,
    assert_resumes_to_the_whole_run,
    command,
    contents,
    rates,
)

pytestmark = MARKS


def race(*jobs):
    """Start the commands at the same moment."""
    barrier = multiprocessing.get_context("fork").Barrier(len(jobs), timeout=60)

    def run(job):
        barrier.wait()
        return command(*job)

    children = [Child(lambda job=job: run(job)) for job in jobs]
    return [child.result() for child in children]


def test_of_two_runs_started_on_one_folder_one_finishes_undisturbed(train, whole, tmp_path):
    ends = race(*([*train, "run_dir=run", f"seed={seed}"] for seed in (0, 1)))
    assert ends.count(None) == 1
    winner = ends.index(None)
    assert "Another run is writing" in ends[1 - winner] or "already holds a run" in ends[1 - winner]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["seed"] == winner
    assert command(*train, "run_dir=alone", f"seed={winner}") is None
    assert_resumes_to_the_whole_run([*train, f"seed={winner}"], tmp_path / "run", tmp_path / "alone")


def test_two_runs_started_in_one_second_get_a_folder_each(train, whole, tmp_path):
    assert race(train, train) == [None, None]
    assert [sorted(contents(run)) for run in tmp_path.glob("runs/*")] == [sorted(FILES)] * 2


def test_of_two_infers_to_one_file_one_is_refused(infer):
    modes = ["smooth", "filter"]
    ends = race(*([*infer, "output=out.h5", f"mode={mode}"] for mode in modes))
    assert ends.count(None) == 1
    winner = ends.index(None)
    assert "never overwritten" in ends[1 - winner]
    assert command(*infer, "output=alone.h5", f"mode={modes[winner]}") is None
    np.testing.assert_array_equal(rates("out.h5"), rates("alone.h5"))
