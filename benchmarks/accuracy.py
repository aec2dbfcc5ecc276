"""LFADS's scores with the default config, through `lfads-suite train`.

python benchmarks/accuracy.py RECORDINGS [lorenz maze ensemble bci pulse] [--trainer gpu] [--jobs 2] [--first-seed 0]

Each line has the mean over seeds, then two 95% intervals: of that mean over seeds, and of one run's score over the
scored trials (its limits are averaged over the seeds). `wall_s` is the whole command; time it with --jobs 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from scipy import stats

from lfads_suite.data.simulators.chaotic_rnn import pulse_bins


class Task(NamedTuple):
    file: str | None
    settings: list[str]
    seed_count: int
    targets: dict[str, float]


LATENTS = {"valid/latent_1_r2": 0.985, "valid/latent_2_r2": 0.98, "valid/latent_3_r2": 0.945}
TASKS = {
    "lorenz": Task("lorenz.h5", ["data.bin_s=0.01"], 1, LATENTS),
    "maze": Task("mc_maze_small.h5", ["data.bin_s=0.005"], 5, {"test/co_bps": 0.26}),
    "ensemble": Task("mc_maze_small.h5", ["data.bin_s=0.005", "ensemble_size=8"], 1, {"test/co_bps": 0.27}),
    "bci": Task("bci_day0.h5", [], 1, {"valid/behavior_r2": 0.85}),
    "pulse": Task(None, ["data=chaotic_rnn"], 1, {"valid/pulses_found": 0.75}),
}


def score_pulses(path):
    """Return the fraction of validation trials whose inferred input peaks within three bins of the pulse."""
    with h5py.File(path) as outputs:
        inputs, valid = outputs["inferred_inputs"][:], outputs["split"].asstr()[:] == "valid"
    peaks = np.linalg.norm(inputs - inputs.mean(0), axis=-1).argmax(1)
    return float((np.abs(peaks - pulse_bins(*inputs.shape[:2], 0)) <= 3)[valid].mean())


def run_task(name, seed, recordings, trainer):
    """Return {score: (value, interval over trials or None)} for one seed, with the seconds that it took."""
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as directory:
        settings = [
            *task.settings,
            f"seed={seed}",
            f"trainer={trainer}",
            f"run_dir={directory}",
            "logger=none",
        ]
        if task.file:
            settings += ["data=file", f"data.path={Path(recordings, task.file)}"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "lfads_suite", "train", *settings], check=True, capture_output=True
        )
        wall_s = time.perf_counter() - start
        summary = json.loads(Path(directory, "summary.json").read_text())
        if name == "pulse":
            summary["scores"]["valid/pulses_found"] = score_pulses(Path(directory, "outputs.h5"))
    names = [*task.targets, *(["valid/causal_behavior_r2"] if name == "bci" else [])]
    scores = {score: (summary["scores"][score], summary["intervals"].get(score)) for score in names}
    return scores | {"wall_s": (wall_s, None)}


def measure_tasks(names, recordings, trainer="cpu", jobs=1, first_seed=0, seed_count=None):
    """Yield (task, score, one value a seed, one interval a seed, target)."""
    with ThreadPoolExecutor(jobs) as pool:
        runs = {
            name: [
                pool.submit(run_task, name, first_seed + index, recordings, trainer)
                for index in range(seed_count or TASKS[name].seed_count)
            ]
            for name in names
        }
        for name, seeds in runs.items():
            for score in seeds[0].result():
                values, intervals = zip(*(seed.result()[score] for seed in seeds), strict=True)
                yield name, score, values, intervals, TASKS[name].targets.get(score)


def format_result(values, intervals):
    text = f"{np.mean(values):.4f}"
    if len(values) > 1:
        margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        text += f" ± {margin:.4f} over seeds {np.round(values, 4)}"
    if None not in intervals:
        text += "  {:.4f} to {:.4f} over trials".format(*np.mean(intervals, axis=0))
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--trainer", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed-count", type=int, help="default: 5 for maze, and 1 for the other tasks")
    args = parser.parse_args()
    for name, score, values, intervals, target in measure_tasks(
        args.tasks, args.recordings, args.trainer, args.jobs, args.first_seed, args.seed_count
    ):
        suffix = "" if target is None else f"  target {target}"
        print(f"{name:<8} {score:<24} {format_result(values, intervals)}{suffix}", flush=True)


if __name__ == "__main__":
    main()
