"""Sweeps on real local worker processes."""

import os
import subprocess
import sys
from concurrent.futures import Future
from functools import partial

import psutil
import pytest
from support.sweep_cases import (
    get_worker_ids,
    read_segments,
    read_trials,
    tiny_config,
    tiny_overrides,
    wait_until,
    write_toy,
)

from lfads_suite.config import compose
from lfads_suite.errors import UserError
from lfads_suite.workflows.pool.processes import ProcessWorker
from lfads_suite.workflows.resume import merge_stored_config
from lfads_suite.workflows.sweep import results
from lfads_suite.workflows.sweep.command import run_sweep
from lfads_suite.workflows.sweep.pool import run_worker_pool
from lfads_suite.workflows.sweep.training import train_segment

# The program has no `__main__` guard, and cannot import Ray.
PROGRAM = "import sys; sys.modules['ray'] = None; from lfads_suite.cli import main; main(sys.argv[1:])"


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr(results, "write_sweep_report", lambda *arguments: None)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_sweep_survives_a_killed_worker_and_resumes_after_it_is_killed(tmp_path):
    run_directory = tmp_path / "run"
    settings = "sweep.cores=2", "sweep.trials=null", "sweep.minutes=10", "sweep.ensemble=2"
    space = "sweep.default_space=false", "+sweep.space.seed={low:0,high:1000000}"
    (tmp_path / "program.py").write_text(PROGRAM)
    overrides = tiny_overrides(write_toy(tmp_path), run_directory, *settings, *space, model="fa")

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, tmp_path / "program.py", "sweep", *overrides], env=environment
    ) as process:
        try:
            wait_until(lambda: len(get_worker_ids(run_directory)) == 2, process)
            children = psutil.Process(process.pid).children(recursive=True)
            assert {child.pid for child in children} == get_worker_ids(run_directory)
            assert not any(each.net_connections() for each in (psutil.Process(process.pid), *children))
            children[0].kill()
            wait_until(lambda: len(get_worker_ids(run_directory)) == 3, process)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    psutil.wait_procs(children, timeout=5)
    assert len(children) == 2 and not any(map(is_alive, children))

    before = read_segments(run_directory)
    (retried,) = (segment for segment in before if segment["lost_workers"])
    assert retried["rows"] and retried["lost_workers"] == 1
    trial_count = len({segment["trial"] for segment in before})
    changes = [f"sweep.trials={trial_count + 1}", "sweep.cores=1"]
    config = compose("sweep", [f"run_dir={run_directory}", "resume=true", *changes])
    earlier_children = set(psutil.Process().children())
    run_sweep(merge_stored_config(config, ["sweep.trials", "sweep.cores"]))
    assert set(psutil.Process().children()) <= earlier_children
    after, trials = read_segments(run_directory), read_trials(run_directory)
    for segment in filter(lambda segment: segment["rows"], before):
        assert after[segment["number"]] | {"status": ""} == segment | {"status": ""}
    assert len(trials) == trial_count + 1 and set(trials.status) <= {"finished", "stopped"}
    assert len(get_worker_ids(run_directory)) == 4 and {segment["threads"] for segment in after} == {1}


@pytest.fixture
def replace_program(monkeypatch):
    """Return a function that makes local workers run the given Python source."""
    popen = subprocess.Popen
    return lambda source: monkeypatch.setattr(
        subprocess, "Popen", lambda command, **options: popen([sys.executable, "-c", source], **options)
    )


def test_workers_that_cannot_start_end_the_sweep_with_their_error(tmp_path, replace_program):
    config = tiny_config(write_toy(tmp_path), tmp_path / "run", "sweep.cores=2")
    replace_program("import absent_module")
    with pytest.raises(UserError, match=r"(?s)All 3 trials failed.*absent_module.*Exit code 1"):
        run_sweep(config)
    assert read_trials(tmp_path / "run").lost_workers.tolist() == [3, 3, 3]


@pytest.mark.parametrize(("visible", "expected"), [(None, "01"), ("5,3", "53")])
def test_a_worker_sees_one_of_the_visible_gpus(visible, expected, monkeypatch, replace_program):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    replace_program("import os; exit('device ' + os.environ['CUDA_VISIBLE_DEVICES'])")
    for index, device in enumerate(expected):
        worker = ProcessWorker(1, index)
        worker.start()
        assert str(worker.submit(print, print).exception()).startswith(f"device {device}\n")
        worker.kill()


def test_the_idle_workers_of_a_lost_node_cost_a_segment_no_retries(tmp_path):
    """Four workers die together while the one remaining segment is running."""
    workers = []

    class FakeWorker:
        capacity = 1

        def __init__(self, index, resources):
            self.is_on_lost_node = len(workers) < 4
            workers.append(self)

        def start(self):
            (future := Future()).set_result(None)
            return future

        def submit(self, job, send):
            future = Future()
            if self.is_on_lost_node:
                future.set_exception(ConnectionError("node lost"))
            else:
                future.set_result(train_segment(job))
            return future

        def kill(self):
            pass

    space = "sweep.default_space=false", "+sweep.space.model.factor_dim=[2]"
    config = tiny_config(write_toy(tmp_path), tmp_path / "run", "sweep.trials=4", *space, model="fa")
    run_sweep(config, partial(run_worker_pool, get_nodes=lambda: [{"CPU": 4}], create_worker=FakeWorker))
    assert read_trials(tmp_path / "run")[["status", "lost_workers"]].values.tolist() == [["finished", 1]]
