"""Time and peak memory of a whole `train` command at ten times the trials, bins or channels. Linux only.

python benchmarks/scaling.py [setting=value ...]
"""

import contextlib
import io
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

BASE = {"trials": 320, "bins": 50, "channels": 100}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def write(path, shape):
    with h5py.File(path, "w") as file:
        file["neural"], file["bin_s"] = np.random.default_rng(0).poisson(0.2, shape).astype(np.uint8), 0.02


def measure(directory, settings):
    from lfads_suite import cli

    def train(name):
        common = ["data=file", "trainer=cpu", "trainer.max_epochs=2", "logger=none", *settings]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cli.main(["train", *common, f"data.path={directory}/{name}.h5", f"run_dir={directory}/{name}"])

    train("tiny")  # loads every library and kernel
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    imports, started = megabytes("VmRSS"), time.perf_counter()
    train("data")
    return time.perf_counter() - started, megabytes("VmHWM") - imports


def main(*settings):
    for axis in (None, *BASE):
        shape = tuple(size * (10 if name == axis else 1) for name, size in BASE.items())
        with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(1) as pool:
            write(f"{directory}/tiny.h5", (8, 10, 8))
            write(f"{directory}/data.h5", shape)
            seconds, peak = pool.apply(measure, (directory, settings))
        data = 4 * np.prod(shape) / 1e6
        print(
            f"{shape!s:<18} data {data:5.0f} MB  peak beyond imports {peak:5.0f} MB  {seconds:5.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
