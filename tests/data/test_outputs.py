"""Outputs that are made and written a chunk at a time."""

import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import lfads_suite as ls
from lfads_suite import files
from lfads_suite.data.lazy import make_nan_array
from lfads_suite.data.writers import write_output, write_recording
from lfads_suite.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
same = np.testing.assert_array_equal


def test_what_a_killed_writer_left_is_removed_and_nothing_else(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    here, elsewhere = files._compute_host_id(), f"{int(files._compute_host_id(), 16) ^ 1:08x}"
    kept = [
        f".partial-{here}-{os.getppid()}-a.h5",
        f".partial-{elsewhere}-{ended.pid}-a.h5",
        ".partial-notes",
    ]
    removed = [f".partial-{here}-{ended.pid}-a.h5", f".partial-{elsewhere}-1-old.h5"]
    for name in kept + removed:
        (tmp_path / name).touch()
    for name in (kept[-1], removed[-1]):
        os.utime(tmp_path / name, (0, 0))
    files.write_text(tmp_path / "b.txt", "")
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "b.txt"}


def test_another_users_file_stays_where_their_processes_are_hidden(tmp_path, monkeypatch):
    with files.write_atomically(tmp_path / "a.txt") as scratch, monkeypatch.context() as other:
        scratch.write_text("theirs")
        other.setattr(os, "getuid", lambda: -2, raising=False)
        other.setattr(files.psutil, "pid_exists", lambda pid: False)  # as with /proc mounted hidepid=2
        files.write_text(tmp_path / "b.txt", "")
    assert (tmp_path / "a.txt").read_text() == "theirs"


def test_an_unnamed_recording_takes_the_name_of_its_file(tmp_path):
    write_recording(tmp_path / "day0.h5", ls.Recording(np.ones((9, 2)), 0.1))
    assert ls.read(tmp_path / "day0.h5").session == "day0"


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".nwb"])
def test_outputs_are_streamed(tmp_path, suffix):
    pytest.importorskip("lfads_suite.data.nwb_writer")
    recording = ls.Recording(make_nan_array((40, 50, 1000)), 0.02, lengths=np.full(40, 50))

    def chunks():
        for trial in range(40):
            if trial == 1:  # after the libraries have laid the file out
                tracemalloc.reset_peak()
            yield {"rates": np.full((1, 50, 1000), trial, np.float32)}

    write_output(tmp_path / f"warm{suffix}", recording, chunks())
    tracemalloc.start()
    write_output(tmp_path / f"out{suffix}", recording, chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    back = ls.read(tmp_path / f"out{suffix}", fields={"neural": "rates"}).neural
    same(back[:, -1, -1], np.arange(40))
    assert peak < back.nbytes / 2


def test_nwb_output_of_unequal_trials_on_their_own_clocks(tmp_path):
    pynwb = pytest.importorskip("pynwb")
    neural = np.random.default_rng(0).random((5, 6, 2), np.float32)
    recording = ls.Recording(neural, 0.1, lengths=[6, 2, 5, 1, 4], start_s=[-0.5] * 5)
    chunks = [{"rates": neural[at : at + 2], "initial_state": neural[at : at + 2, 0]} for at in (0, 2, 4)]
    write_output(tmp_path / "a.nwb", recording, chunks)
    assert not pynwb.validate(path=tmp_path / "a.nwb")
    with h5py.File(tmp_path / "a.nwb") as file:
        rates = file["processing/lfads_suite/rates"]
        same(rates["data"], neural[np.arange(6) < recording.lengths[:, None]])
        np.testing.assert_allclose(rates["timestamps"], np.arange(18) / 10)
        same(file["intervals/trials/initial_state"], neural[:, 0])
    with pytest.raises(UserError, match="session_start"):
        write_output(tmp_path / "b.nwb", replace(recording, session_start="last May"), chunks)


def test_outputs_too_large_for_memory_are_refused(monkeypatch):
    model, neural = ls.load(FIXTURES / "pca.ckpt"), np.ones((30_000, 10), np.float32)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1e6}))
    with pytest.raises(UserError, match="lfads-suite infer"):
        model.infer(neural)
