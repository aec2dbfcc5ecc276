"""Tiny sweeps, and a replacement for the worker pool that runs the same jobs in the test's model_settings process."""

import json
import time

import numpy as np
import pandas as pd
import torch
from support.helpers import TINY, toy_recording

from lfads_suite.config import compose
from lfads_suite.workflows.sweep.training import Job, train_segment


def write_toy(run_directory):
    recording = toy_recording(heldout=np.arange(10) % 5 == 3)
    fields = {name: getattr(recording, name) for name in ("neural", "bin_s", "behavior", "heldout")}
    np.savez(run_directory / "toy.npz", **fields)
    return run_directory / "toy.npz"


def tiny_overrides(data, run_dir, *overrides, model="lfads"):
    model_settings = compose("train", [f"model={model}"])["model"]
    sizes = [
        f"model.{key}={value}" for key, value in TINY.items() if key in model_settings and model == "lfads"
    ]
    basics = [f"model={model}", "data=file", f"data.path={data}", f"run_dir={run_dir}", "data.batch_size=8"]
    short = ["trainer=cpu", "logger=none", "trainer.max_epochs=4", "sweep.round_epochs=1", "sweep.trials=3"]
    short.append("sweep.folds=1")
    # The last override of each key wins.
    return list({item.partition("=")[0]: item for item in (*basics, *sizes, *short, *overrides)}.values())


def tiny_config(data, run_dir, *overrides, model="lfads"):
    return compose("sweep", tiny_overrides(data, run_dir, *overrides, model=model))


def run_in_process(coordinator, train=train_segment):
    while (segment := coordinator.get_next_segment()) is not None:
        job = coordinator.create_job(segment, torch.get_num_threads())
        coordinator.record_result(segment, train(Job.model_validate_json(job.model_dump_json())))


def read_segments(run_directory):
    return sorted(
        (json.loads(path.read_text()) for path in run_directory.glob("trials/*/leg-*.json")),
        key=lambda s: s["number"],
    )


def get_worker_ids(run_directory):
    """Return the process IDs of the workers that have completed a segment."""
    return {int(s["worker"].split("/")[1]) for s in read_segments(run_directory) if s["worker"]}


def wait_until(condition, process, timeout_s=600):
    """Poll `condition` while `process` runs, and return its first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert process.poll() is None and time.monotonic() < deadline, "the expected state was not reached"
        time.sleep(0.2)
    return value


def read_trials(run_directory):
    return pd.read_csv(run_directory / "trials.csv")
