"""Wall time of a training step through `lfads-suite train`, beside the baselines.

    python benchmarks/train_step.py lfads [SIZE ...] [--device cuda] [--busy] [--set model.backend=reference]

The package's figure is the mean over whole epochs after the warm-up, so it includes batching, validation,
logging to wandb and checkpoints. The sizes are in workloads.py and the baselines in baselines.py.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import baselines
import numpy as np
import pandas as pd
from workloads import SIZES, make_workload

WARMUP_EPOCHS = {"cpu": 1, "cuda": 4}  # kernels compile and graphs are captured in these
TRAIN_FRACTION = 0.8  # what the default data.valid_fraction leaves


def time_command(model, size, device, steps_per_epoch, epoch_count, overrides=(), source=None):
    """Return the milliseconds a step of a `train` command whose epochs have `steps_per_epoch` full batches.

    `source` is the directory of another version of the package, to time instead.
    """
    neural, model_settings = make_workload(size, round(steps_per_epoch * size.batch / TRAIN_FRACTION))
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "data.npz"), neural=neural, bin_s=0.02)
        settings = [f"model.{name}={value}".replace(" ", "") for name, value in model_settings.items()]
        settings += [f"model={model}", "data.path=data.npz", f"data.batch_size={size.batch}"]
        settings += [f"trainer={'gpu' if device == 'cuda' else 'cpu'}", "patience=null", "run_dir=run"]
        settings += [f"trainer.max_epochs={WARMUP_EPOCHS[device] + epoch_count}", *overrides]
        command = [sys.executable, "-m", "lfads_suite", "train", *settings]
        environment = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if result.returncode or "slower" in result.stderr:  # it failed, or left a fast path
            raise SystemExit(result.stderr)
        metrics = pd.read_csv(Path(directory, "run/metrics.csv"))[["elapsed_s", "step"]]
    elapsed_s, step_count = metrics.iloc[-1] - metrics.iloc[WARMUP_EPOCHS[device] - 1]
    return 1e3 * elapsed_s / step_count


def time_baseline(engine, size, device):
    return baselines.time_step(baselines.make_step(engine, size, device), duration_s=3)


@contextlib.contextmanager
def occupy_cores():
    """Run one busy process on each core."""
    processes = []
    try:
        for core in os.sched_getaffinity(0):
            processes.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            os.sched_setaffinity(processes[-1].pid, [core])
        yield
    finally:
        for process in processes:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("sizes", nargs="*")
    parser.add_argument("--device", default="cpu", choices=WARMUP_EPOCHS)
    parser.add_argument("--engines", nargs="*", default=list(baselines.ENGINES))
    parser.add_argument("--steps", type=int, default=8, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--busy", action="store_true", help="time again beside a busy process on each core")
    parser.add_argument("--set", nargs="*", default=[], help="further overrides")
    parser.add_argument("--before", type=Path, help="also time the version of the package in this directory")
    args = parser.parse_args()
    speedups = []
    # Each baseline gets a new process, so that no library's idle threads compete with another's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in args.sizes or SIZES[args.model]:
            size = SIZES[args.model][name]
            arguments = args.model, size, args.device, args.steps, args.epochs, args.set
            times = {"ours": time_command(*arguments)}
            if args.before:
                times["before"] = time_command(*arguments, args.before)
            times |= {e: pool.submit(time_baseline, e, size, args.device).result() for e in args.engines}
            speedups.append(min(map(times.get, args.engines), default=math.nan) / times["ours"])
            if args.busy:
                with occupy_cores():
                    times["busy"] = time_command(*arguments)
            cells = "  ".join(f"{label} {milliseconds:.2f}" for label, milliseconds in times.items())
            print(f"{name:<9} ms a step: {cells}  speed-up {speedups[-1]:.2f}", flush=True)
    if args.engines:
        print(f"geometric mean speed-up {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
