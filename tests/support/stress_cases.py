"""What the tests in stress/ share: commands in forked processes, and checks of a run directory."""

import csv
import json
import multiprocessing
import signal
import sys
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml
from support.helpers import TINY, assert_same_weights

import lfads_suite as ls
from lfads_suite import cli

MARKS = [
    pytest.mark.slow,
    pytest.mark.ci,
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and mount namespaces"),
]

EPOCHS = 8
SMALL = [f"model.{key}={value}" for key, value in TINY.items() if key.endswith(("_dim", "_samples", "_bins"))]
SMALL += ["data.batch_size=8", "trainer=cpu", "logger=none", f"trainer.max_epochs={EPOCHS}", "data=file"]
# In the order that a run writes them.
FILES = ["config.yaml", "metrics.csv", "last.ckpt", "best.ckpt", "outputs.h5", "summary.json", "report.html"]


class Child:
    """`function` in a fork, which starts with the libraries and kernels that this process has loaded."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self._results, sender = context.Pipe(duplex=False)

        def main():
            torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
            try:
                sender.send((function(), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        self._process = context.Process(target=main, daemon=True)
        self._process.start()
        sender.close()

    def result(self):
        """What the function returned, or the signal that ended it."""
        assert self._results.poll(900), "the child hangs"
        try:
            value, failure = self._results.recv()
        except EOFError:
            self._process.join()
            return signal.Signals(-self._process.exitcode)
        self._process.join()
        assert failure is None, failure
        return value


def command(*arguments):
    """The error message, or None."""
    try:
        cli.main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return str(exit.code)
    return None


def before_renaming(name, action):
    """Act once, when the file is complete under its scratch name. The hook stays, so call this in a child."""
    pending = [action]

    def hook(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == name and pending:
            pending.pop()()

    sys.addaudithook(hook)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def rates(path):
    with h5py.File(path) as file:
        return file["rates"][:]


def assert_files_are_whole(run, whole):
    checks = {
        "config.yaml": lambda path: (
            yaml.safe_load(path.read_text()).keys() == yaml.safe_load((whole / path.name).read_text()).keys()
        ),
        "metrics.csv": lambda path: path.read_text().endswith("\n"),
        "last.ckpt": lambda path: ls.load(path).training_state.epoch >= 1,
        "best.ckpt": lambda path: ls.load(path).decoders,
        "outputs.h5": lambda path: np.array_equal(rates(path), rates(whole / path.name)),
        "summary.json": lambda path: json.loads(path.read_text())["epochs"] == EPOCHS,
        "report.html": lambda path: path.read_text().rstrip().endswith("</html>"),
    }
    for path in run.glob("[!.]*"):
        assert checks[path.name](path), path.name


def assert_resumes_to_the_whole_run(train, run, whole):
    assert_files_are_whole(run, whole)
    assert command(*train, f"run_dir={run}", "resume=true") is None
    assert sorted(contents(run)) == sorted(FILES)  # and no scratch file
    assert_files_are_whole(run, whole)
    assert_same_weights(ls.load(run / "best.ckpt"), ls.load(whole / "best.ckpt"))
    with (run / "metrics.csv").open() as file:
        assert [int(row["epoch"]) for row in csv.DictReader(file)] == list(range(1, EPOCHS + 1))
