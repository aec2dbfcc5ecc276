"""Eight members against eight runs in turn and against one-thread processes, one for each core.

    python benchmarks/members.py [--members 8] [--epochs 20] [--cores 2] [--set model.factor_dim=16]

Every figure is wall time of `lfads-suite train` with the default LFADS, from start-up to the report, for a fixed
number of epochs. The baselines are multiruns (`-m seed=...`), so each of their processes also starts only once.
The data has 320 trials of 50 bins and 40 channels. docs/ensembles.md has the results.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def time_commands(commands, thread_count, directory):
    """Run the `commands` at once, and return the seconds until the last one ends."""
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = os.environ | dict.fromkeys(variables, str(thread_count))
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        processes = [
            subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
            for command in commands
        ]
        exit_codes = [process.wait() for process in processes]
        if any(exit_codes):
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--set", nargs="*", default=[], help="further overrides")
    args = parser.parse_args()

    def make_command(run_name, *overrides, epoch_count=args.epochs):
        settings = ["data.path=data.npz", "trainer=cpu", "patience=null", f"trainer.max_epochs={epoch_count}"]
        return [
            sys.executable,
            "-m",
            "lfads_suite",
            "train",
            *settings,
            f"run_dir={run_name}",
            *args.set,
            *overrides,
        ]

    def make_multirun(run_name, seeds):
        return make_command(run_name, f"seed={','.join(map(str, seeds))}", "-m")

    seeds = range(args.members)
    with tempfile.TemporaryDirectory() as directory:
        neural = np.random.default_rng(0).poisson(0.2, (320, 50, 40)).astype(np.uint8)
        np.savez(Path(directory, "data.npz"), neural=neural, bin_s=0.02)
        time_commands([make_command("warm-up", epoch_count=1)], args.cores, directory)  # compiles the kernels
        ensemble_s = time_commands(
            [make_command("ensemble", f"ensemble_size={args.members}")], args.cores, directory
        )
        print(f"ensemble_size={args.members}: {ensemble_s:.1f} s", flush=True)
        multiruns = [make_multirun(f"core-{core}", seeds[core :: args.cores]) for core in range(args.cores)]
        baselines = {
            f"{args.members} runs in turn": ([make_multirun("in-turn", seeds)], args.cores),
            f"{args.cores} one-thread processes": (multiruns, 1),
        }
        for name, (commands, thread_count) in baselines.items():
            elapsed_s = time_commands(commands, thread_count, directory)
            print(
                f"{name}: {elapsed_s:.1f} s; the ensemble is {elapsed_s / ensemble_s:.2f} times as fast",
                flush=True,
            )


if __name__ == "__main__":
    main()
