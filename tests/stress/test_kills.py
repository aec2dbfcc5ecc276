"""A command that is killed at any moment leaves whole files, and a run resumes."""

import os
import signal
import time

import numpy as np
import pytest
from support.stress_cases import (
    FILES,
    MARKS,
    Child,
    assert_files_are_whole,
    assert_resumes_to_the_whole_run,
    before_renaming,
    command,
    rates,
)

import lfads_suite as ls
from lfads_suite.workflows import callbacks

pytestmark = MARKS


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after(cpu_s):
    """SIGPROF ends a process as abruptly as SIGKILL, and its clock ignores the machine's load."""
    signal.setitimer(signal.ITIMER_PROF, cpu_s)


def cpu_seconds(*arguments):
    def timed():
        started = time.process_time()
        assert command(*arguments) is None
        return time.process_time() - started

    return Child(timed).result()


@pytest.mark.parametrize("name", FILES)
def test_a_run_killed_as_it_writes_a_file_resumes(name, train, whole, tmp_path):
    def killed():
        before_renaming(name, kill)
        command(*train, "run_dir=run")

    assert Child(killed).result() == signal.SIGKILL
    assert not (tmp_path / "run" / name).exists()
    assert_resumes_to_the_whole_run(train, tmp_path / "run", whole)


@pytest.mark.parametrize("seed", range(2))
def test_a_run_killed_again_and_again_at_random_moments_resumes(seed, train, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_INTERVAL_S", 0.0)  # so that kills fall among many checkpoints
    duration, ends, epochs = cpu_seconds(*train, "run_dir=timed"), [], [0]
    for share in np.sort(np.random.default_rng(seed).uniform(0.1, 0.6, 4)):

        def killed(share=share):
            kill_after(share * duration)
            return command(*train, "run_dir=run", "resume=true")

        ends.append(Child(killed).result())
        assert_files_are_whole(tmp_path / "run", whole)
        if (last := tmp_path / "run/last.ckpt").exists():
            epochs.append(ls.load(last).training_state.epoch)
    assert {signal.SIGPROF} <= set(ends) <= {signal.SIGPROF, None}
    assert epochs == sorted(epochs)
    assert_resumes_to_the_whole_run(train, tmp_path / "run", whole)


def test_a_killed_infer_leaves_a_whole_output_or_none(infer, tmp_path):
    duration, ends = cpu_seconds(*infer, "output=whole.h5"), []
    for number, share in enumerate(np.random.default_rng(0).uniform(0.1, 1.0, 6)):
        output = tmp_path / f"{number}.h5"

        def killed(share=share, output=output):
            kill_after(share * duration)
            return command(*infer, f"output={output}")

        ends.append(Child(killed).result())
        if not output.exists():
            assert command(*infer, f"output={output}") is None
        np.testing.assert_array_equal(rates(output), rates("whole.h5"))
    assert {signal.SIGPROF} <= set(ends) <= {signal.SIGPROF, None}
