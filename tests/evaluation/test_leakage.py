"""Recognising a model's training data, and the scores that a run reports."""

import json
import zlib
from dataclasses import replace

import h5py
import numpy as np
import pytest
from sklearn.metrics import r2_score
from support.helpers import build, fit, quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.data.fingerprints import STORED_STRIDE, add_fingerprints
from lfads_suite.evaluation.causal import score_causal_behavior
from lfads_suite.evaluation.leakage import label_rows
from lfads_suite.evaluation.scores import score
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.metrics import bits_per_spike

NEURAL = np.random.default_rng(0).poisson(0.5, (3000, 20))
RECORDING = ls.Recording(NEURAL[:2000], 0.05, session="day", channel_id=np.arange(20))


@pytest.fixture(scope="module")
def trained():
    """A model, its windows, and whether it was fitted to each bin of `NEURAL`."""
    _, model, data = build(RECORDING, "fa")
    (windows,) = data.store.recordings
    model.stored["seen"] = add_fingerprints({}, windows, windows.split)
    bins = windows.trial_id[windows.split == "train", None] + np.arange(windows.n_bins)
    return model, windows, np.isin(np.arange(len(NEURAL)), bins)


@pytest.mark.parametrize(("start", "stop"), [(0, 3000), (1003, 2500), (777, 800), (2000, 3000)])
def test_a_renamed_slice_with_reordered_channels_is_labelled_by_bin(trained, start, stop):
    model, _, is_fitted = trained
    recording = ls.Recording(NEURAL[start:stop, ::-1], 0.05, session="other", channel_id=np.arange(20)[::-1])
    labels, is_fitted = label_rows(model, recording), is_fitted[start:stop]
    if not is_fitted.any():
        assert labels is None
        return
    assert (labels[is_fitted] == "train").all()
    bins = np.arange(start, stop)
    assert (bins[labels == "test"] >= 2000).all() and (labels[bins > 2200] == "test").all()
    assert (labels == "valid").sum() >= 400 - 2 * STORED_STRIDE or stop < 2000


@pytest.mark.parametrize("bin_count", [15, 40, 100])
def test_trials_cut_from_the_training_recording_are_recognised(trained, bin_count):
    model, _, is_fitted = trained
    found = find_seen_rows(model, ls.Recording(NEURAL.reshape(-1, bin_count, 20), 0.05))[0]
    fitted_bins = is_fitted.reshape(-1, bin_count).sum(axis=1)
    assert found[fitted_bins >= 15].all() and not found[fitted_bins == 0].any()


def test_checksums_of_version_0_2_0_recognise_a_slice(trained, monkeypatch):
    model, windows, is_fitted = trained
    contents = (total.tobytes() for total in windows.neural[windows.split == "train"].sum(-1))
    seen = {"train": [zlib.crc32(content) << 30 ^ zlib.adler32(content) for content in contents], "valid": []}
    monkeypatch.setitem(model.stored, "seen", seen)
    found = find_seen_rows(model, ls.Recording(NEURAL[101:], 0.05))[0]
    np.testing.assert_array_equal(found[windows.n_bins :], is_fitted[101 + windows.n_bins :])


def test_a_held_out_duplicate_of_a_shown_channel_is_not_scored():
    neural = np.random.default_rng(0).poisson(0.2, (100, 30, 30))
    neural[..., 24:27] = neural[..., :3]
    recording = ls.Recording(neural, 0.02, heldout=np.arange(30) >= 24)
    model = quick_fit(recording, "smoothing")
    expected = bits_per_spike(model.infer(recording).rates[..., 27:], neural[..., 27:])
    assert score(model, recording).values("all")["co_bps"] == pytest.approx(expected, abs=1e-5)
    assert abs(expected) < 0.02


def test_a_run_reports_the_causal_score_and_writes_the_trials_that_its_split_drops(tmp_path, capsys):
    source, bins = toy_recording(1, 400), np.arange(0, 380, 5)[:, None] + np.arange(20)
    recording = ls.Recording(source.neural[0][bins], 0.02, behavior=source.behavior[0][bins])
    model = fit(tmp_path, recording, "lds")
    with h5py.File(tmp_path / "outputs.h5") as file:
        assert len(file["rates"]) == len(bins)
        is_valid = file["split"].asstr()[:] == "valid"
    decoded = model.infer(recording, mode="filter").behavior[is_valid]
    expected = r2_score(recording.behavior[is_valid].reshape(-1, 2), decoded.reshape(-1, 2))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["scores"]["valid/causal_behavior_r2"] == pytest.approx(expected, abs=1e-4)
    assert "valid/causal_behavior_r2" in summary["intervals"]
    assert "causal_behavior_r2" in capsys.readouterr().out
    assert "Behaviour R², causal" in (tmp_path / "report.html").read_text()


def test_the_causal_score_of_continuous_data_is_that_of_a_stream_over_the_whole_recording():
    source = toy_recording(1, 1000)
    recording = ls.Recording(source.neural[0], 0.02, behavior=source.behavior[0])
    model, (windows,) = quick_fit(recording, "lds"), build(recording, "lds")[2].store.recordings
    windows = replace(windows, split=np.where(np.arange(windows.n_trials) % 9 < 2, "valid", "train"))
    valid = np.unique(windows.trial_id[windows.split == "valid", None] + np.arange(windows.n_bins))
    decoded = model.infer(recording, mode="filter").behavior[valid]
    scores = score_causal_behavior(model, recording, windows).values
    assert scores == {
        "valid/causal_behavior_r2": pytest.approx(r2_score(recording.behavior[valid], decoded), abs=1e-4)
    }
