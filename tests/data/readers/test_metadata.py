"""`read` records its settings, the alignment offset and the names of the behaviour columns."""

import json

import numpy as np
import pandas as pd

from lfads_suite.data.readers import read

COUNTS = np.random.default_rng(0).poisson(1, (200, 4))


def test_metadata_survives_cutting_rebinning_and_selection(tmp_path):
    np.savez(tmp_path / "a.npz", counts=COUNTS)
    times = np.arange(201) / 10
    pd.DataFrame({"time": times, "vy": times, "vx": -times}).to_csv(tmp_path / "b.csv", index=False)
    settings = {"bin_s": 0.1, "rebin_s": 0.2, "align": "go", "trial_window_s": [-2, 4]}
    recording = read(tmp_path / "a.npz", behavior=tmp_path / "b.csv", trials={"go": [3, 12]}, **settings)
    recording = recording.select([1])
    assert recording.behavior_names.tolist() == ["vy", "vx"]
    assert recording.alignment_offset_s == -2
    expected = settings | {"behavior": str(tmp_path / "b.csv"), "fields": {"neural": "counts"}}
    assert json.loads(json.dumps(recording.read_settings)) == expected


def test_several_behavior_arrays_name_their_columns(tmp_path):
    np.savez(tmp_path / "a.npz", neural=COUNTS, hand=COUNTS[:, :2], speed=COUNTS[:, 0])
    recording = read(tmp_path / "a.npz", bin_s=0.1, fields={"behavior": ["speed", "hand"]})
    assert recording.behavior_names.tolist() == ["speed", "hand[0]", "hand[1]"]
    assert read(tmp_path / "a.npz", bin_s=0.1, fields={"behavior": "hand"}).behavior_names is None
