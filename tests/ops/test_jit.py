import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.gru_cases import CASES, assert_matches_reference, threads

import lfads_suite
from lfads_suite.ops.jit import run_parts
from lfads_suite.ops.jit import threads as jit_threads

PROGRAM = """
import logging
from lfads_suite.ops.jit import jit
from neighbour import STEP

@jit
def advance(x):
    return x + STEP

logging.basicConfig(level=logging.INFO)
print(advance(1), advance(1.0))
"""


def test_compiles_once_and_says_so(tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    source.mkdir()
    (source / "program.py").write_text(PROGRAM)
    (
        source / "__pycache__"
    ).touch()  # a file in its place: as unwritable as a read-only folder, even for root
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    environment["PYTHONPATH"] = str(Path(lfads_suite.__file__).parents[1])

    def run(step):
        (source / "neighbour.py").write_text(f"STEP = {step}")
        done = subprocess.run([sys.executable, source / "program.py"], env=environment, capture_output=True)
        assert done.stdout.split() == [b"%d" % (1 + step), b"%.1f" % (1 + step)], done.stderr
        return done.stderr.count(b"Compiling")

    assert [run(1), run(1), run(2)] == [1, 0, 1]
    for file in home.rglob("*.nbi"):
        file.write_bytes(file.read_bytes()[:40])
    assert run(2) == 1


@pytest.mark.parametrize("items", [0, 1, 2, 10])
def test_parts_cover_each_item_once(items):
    visits = np.zeros(items)

    def visit(start, stop, amount):
        visits[start:stop] += amount

    with threads(3):
        run_parts(visit, items, 2)
    assert visits.tolist() == [2] * items


def test_parts_run_at_once_and_report_errors():
    barrier = threading.Barrier(2, timeout=20)

    def meet(start, stop):
        barrier.wait()
        raise KeyError(start)

    with threads(2), pytest.raises(KeyError):
        run_parts(meet, 2)


def test_without_openmp(monkeypatch):
    monkeypatch.setattr(jit_threads, "_load_openmp", lambda: (None, 0))
    with threads(3):
        assert_matches_reference(CASES["generate-controlled"], "numba")


def test_the_callers_arithmetic_keeps_its_denormals():
    assert_matches_reference(CASES["encode-odd"], "numba")
    assert np.float32(1e-38) / np.float32(100) > 0
