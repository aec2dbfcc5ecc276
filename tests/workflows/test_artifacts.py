import json

import h5py
import numpy as np
import pytest

import lfads_suite as ls
from lfads_suite.data import windows
from lfads_suite.workflows import artifacts


@pytest.mark.parametrize("chunk_bins", [1, 4, 7, 100])
def test_windows_are_cut_across_chunks(chunk_bins, monkeypatch):
    monkeypatch.setattr(windows, "MAX_CUT_BINS", 10)
    values, starts = np.arange(120.0).reshape(60, 2), np.array([0, 2, 5, 6, 30, 55])
    cutter = windows.WindowCutter(starts, 5)
    chunks = ({"rates": values[start : start + chunk_bins]} for start in range(0, 60, chunk_bins))
    actual = np.concatenate([part["rates"] for chunk in chunks for part in cutter.cut(chunk)])
    np.testing.assert_array_equal(actual, [values[start : start + 5] for start in starts])


@pytest.mark.parametrize("shape", [(900,), (1, 900)])
def test_a_long_recording_is_inferred_once_and_scored_as_written(shape, tmp_path, monkeypatch):
    rng, calls = np.random.default_rng(0), []
    latents = np.sin(np.arange(900)[:, None] / [5, 9])
    neural = (latents @ rng.normal(size=(2, 8)) + rng.normal(size=(900, 8))).reshape(*shape, 8)
    recording = ls.Recording(neural=neural, bin_s=0.02)
    iterate = artifacts.iterate_output_chunks
    monkeypatch.setattr(artifacts, "iterate_output_chunks", lambda *args: calls.append(1) or iterate(*args))
    ls.fit("fa", recording, factor_dim=2, window_s=0.6, run_dir=tmp_path / "run", logger="none")
    assert len(calls) == 1

    trials = windows.as_trials(recording, 0.6, 0.5, 0.2, seed=0)
    bins = (trials.trial_id[trials.split == "valid", None] + np.arange(30)).ravel()
    with h5py.File(tmp_path / "run/outputs.h5") as file:
        predicted, true = file["rates"][:].reshape(900, 8)[bins], neural.reshape(900, 8)[bins]
    expected = np.mean(1 - ((predicted - true) ** 2).mean(0) / true.var(0))
    scores = json.loads((tmp_path / "run/summary.json").read_text())["scores"]
    assert scores["valid/r2"] == pytest.approx(expected, abs=1e-4)
