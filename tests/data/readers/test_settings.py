"""No setting, row, column or split is ignored, and errors name the right file."""

import errno
import gc
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.reader_files import (
    create_nwb,
    make_cells,
    make_counts,
    make_spikes,
    write_arrays,
    write_nwb,
    write_table,
    write_text,
)

from lfads_suite.data.readers import read
from lfads_suite.errors import UserError

COUNTS, TRIALS = make_counts(100, 4), make_counts(12, 20, 5)
TIMES, UNITS = make_spikes(COUNTS, 0.1)
WRITERS = {
    "array": lambda: write_arrays("a.npz", neural=COUNTS),
    "binned table": lambda: write_table("a.csv", dict(zip("abcd", COUNTS.T, strict=True))),
    "spike table": lambda: write_table("a.csv", {"unit": UNITS, "time_s": TIMES}),
    "splits": lambda: write_arrays("a.h5", train_data=TRIALS[:8], valid_data=TRIALS[8:]),
    "suite2p": lambda: write_arrays("plane0", spks=COUNTS.T),
    "nwb": lambda: write_nwb("a.nwb", create_nwb([TIMES[unit == UNITS] for unit in range(4)])),
}


@pytest.mark.parametrize(
    ("source", "key", "value"),
    [
        *((source, "time_unit", "ms") for source in WRITERS if source != "nwb"),
        *((source, "sample_rate_hz", 30) for source in WRITERS if source != "nwb"),
        *((source, "labels", ["good"]) for source in WRITERS if source != "suite2p"),
        *((source, "trial_window_s", [0, 1]) for source in WRITERS if source != "splits"),
        *((source, "fields", {"true_rates": "a"}) for source in ("binned table", "spike table", "nwb")),
        ("nwb", "axes", "channel,time"),
        ("nwb", "fields", {"condition": "target"}),
        ("spike table", "axes", "channel,time"),
        ("spike table", "align", "go"),
        ("array", "subframes", 2),
        ("array", "heldout_seed", 2),
        ("array", "behavior_lag_s", 0.1),
        ("array", "signal_types", {"heading": "degrees"}),
    ],
)
def test_a_setting_that_does_not_apply_is_an_error_unless_it_is_a_default(source, key, value):
    path = WRITERS[source]()
    with pytest.raises(UserError, match=f"data.{key}.* does not apply"):
        read(path, bin_s=0.1, **{key: value})
    recording, expected = read(path, bin_s=0.1, defaults={key: value}), read(path, bin_s=0.1)
    assert_array_equal(recording.neural, expected.neural)
    assert recording.read_settings == expected.read_settings


def test_defaults_yield_to_settings_and_to_the_file():
    defaults = {
        "bin_s": 0.05,
        "rebin_s": 0.2,
        "axes": ["channel", "time"],
        "fields": {"neural": "F", "behavior": "v"},
    }
    recording = read(write_arrays("a.npz", F=COUNTS.T, G=COUNTS.T + 1), bin_s=0.1, defaults=defaults)
    assert_array_equal(recording.neural, COUNTS.reshape(-1, 2, 4).sum(1))
    assert recording.read_settings == defaults | {"bin_s": 0.1, "fields": {"neural": "F"}}
    assert_array_equal(
        read(write_arrays("b.npz", neural=COUNTS, bin_s=0.2), defaults=defaults).neural, COUNTS
    )


def test_a_stored_lag_is_not_applied_twice():
    path = write_arrays("a.npz", neural=COUNTS, behavior=np.arange(100), bin_s=0.1, behavior_lag_s=0.2)
    first_values = [read(path, behavior_lag_s=lag_s).behavior[10, 0] for lag_s in (None, 0.2, 0.3, 0)]
    assert first_values == [10, 10, 11, 8]


@pytest.mark.parametrize("form", ["{}_data", "data_{}", "{}/neural", "{}_spikes"])
def test_splits_in_other_spellings(form):
    parts = {"training": TRIALS[:6], "val": TRIALS[6:9], "test": TRIALS[9:]}
    arrays = {form.format(split): part for split, part in parts.items()}
    arrays |= {f"condition_labels_{split}": part[:, 0, 0] for split, part in parts.items()}
    recording = read(write_arrays("a.h5", **arrays), bin_s=0.1)
    assert_array_equal(recording.neural, TRIALS)
    assert_array_equal(recording.condition, TRIALS[:, 0, 0])
    assert recording.split.tolist() == ["train"] * 6 + ["valid"] * 3 + ["test"] * 3


def test_unknown_splits_are_reported(caplog):
    read(write_arrays("a.npz", train_data=TRIALS[:6], extra_data=TRIALS[6:]), bin_s=0.1)
    assert "Not reading extra_data" in caplog.text
    trials = {"start": [0, 1], "stop": [1, 2], "split": [0, 1]}
    with pytest.raises(UserError, match="split holds '0'.*fields.split=false"):
        read(WRITERS["array"](), bin_s=0.1, trials=trials)
    assert read("a.npz", bin_s=0.1, trials=trials, fields={"split": False}).split is None


def test_rows_without_a_time_and_unused_columns_are_reported(caplog):
    spikes = write_text("a.csv", "unit,time,epoch\na,0.05,1\na,,1\nb,0.15,1\n")
    events = write_text("events.csv", "event,time\ncue,\ncue,0.1\ncue,n/a\n")
    recording = read(spikes, bin_s=0.1, events=events)
    assert_array_equal(recording.neural, np.eye(2))
    assert_array_equal(recording.inputs[:, 0], [0, 1])
    for text in ("1 spikes that have no time, first on line 3", "2 rows of the events", "columns epoch"):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("trials", "start,stop\n1,2\n#DIV/0!,6\n"),
        ("events", "event,time\ncue,1\ncue,#DIV/0!\n"),
        ("behavior", "time,x\n0,1\n1,#DIV/0!\n2,1\n"),
    ],
)
def test_an_error_names_the_side_table(key, text):
    with pytest.raises(UserError, match="^side.csv: Line 3 has '#DIV/0!'"):
        read(WRITERS["spike table"](), bin_s=0.1, **{key: write_text("side.csv", text)})


def test_unused_parts_do_not_block_a_read():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["neural"], file["names"] = TRIALS.T, np.full((2, 4, 3), 97, np.uint16)
        file["names"].attrs["MATLAB_class"] = np.bytes_("char")
        file["dangling"] = np.array([[h5py.Reference()]], h5py.ref_dtype)
    assert_array_equal(read("a.mat", bin_s=0.1).neural, TRIALS)
    with h5py.File(write_arrays("a.h5", neural=COUNTS), "a") as file:
        file.create_dataset("video", (10**6,) * 3, "u1", chunks=(1, 10, 10))
    assert_array_equal(read("a.h5", bin_s=0.1).neural, COUNTS)
    Path(write_arrays("arrays", neural=COUNTS), "notes.npy").write_bytes(b"truncated")
    assert_array_equal(read("arrays", bin_s=0.1).neural, COUNTS)
    with pytest.raises(UserError, match="notes.npy is truncated or damaged"):
        read("arrays", bin_s=0.1, fields={"behavior": "notes"})
    with h5py.File(WRITERS["nwb"](), "a") as file:
        file.create_group("acquisition/broken").attrs.update(
            neurodata_type="ElectricalSeries", namespace="core"
        )
    assert_array_equal(read("a.nwb", bin_s=0.1).neural, COUNTS)


@pytest.mark.parametrize("source", ["splits", "nwb"])
def test_a_file_is_closed_after_a_read_and_after_an_error(source):
    path = WRITERS[source]()
    gc.disable()
    try:
        recording = read(path, bin_s=0.1)
        with pytest.raises(UserError) as error:
            read(path, bin_s=0.1, subframes=2)
        h5py.File(path, "a").close()
    finally:
        gc.enable()
    assert recording.neural.sum() and error.value


@pytest.mark.parametrize("source", ["splits", "nwb"])
def test_a_file_system_without_locks(source, monkeypatch):
    path = WRITERS[source]()
    expected = read(path, bin_s=0.1).neural
    with h5py.File(path, "r"):  # as in a notebook that has the file open too
        assert_array_equal(read(path, bin_s=0.1).neural, expected)

    class LocklessFile(h5py.File):
        def __init__(self, name, *arguments, locking=None, **keywords):
            if isinstance(name, Path) and locking is not False:
                raise OSError(
                    errno.ENOLCK, "Unable to synchronously open file (unable to lock file, errno = 37)"
                )
            super().__init__(name, *arguments, locking=locking, **keywords)

    monkeypatch.setattr(h5py, "File", LocklessFile)
    assert_array_equal(read(path, bin_s=0.1).neural, expected)


def test_a_window_applies_to_trials_that_are_binned_already():
    cells = write_arrays("a.mat", counts=make_cells(trial[: 8 + index] for index, trial in enumerate(TRIALS)))
    for path in (cells, write_arrays("a.npz", neural=TRIALS)):
        assert_array_equal(read(path, bin_s=0.1, trial_window_s=[0.2, 0.7]).neural, TRIALS[:, 2:7])
    path = write_arrays("b.npz", neural=TRIALS, t=np.arange(-500, 1500, 100))
    assert_array_equal(read(path, bin_s=0.1, trial_window_s=[-0.2, 0.3]).neural, TRIALS[:, 3:8])
