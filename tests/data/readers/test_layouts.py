"""Common layouts, curation, and names in place of positions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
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
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError

TRIALS = make_counts(6, 20, 12)
COUNTS = TRIALS.reshape(-1, 12)
UNEQUAL = [trial[: 14 + index] for index, trial in enumerate(TRIALS)]
PADDED = Recording(UNEQUAL, 0.1).neural
TIMES, UNITS = make_spikes(COUNTS, 0.1)
IS_CELL = np.arange(12) % 3 != 1
ISCELL = np.c_[IS_CELL, np.full(12, 0.5)]


@pytest.mark.parametrize("name", ["a.mat", "a.npz", "a.h5", "arrays"])
def test_several_areas_and_one_array_a_neuron(name):
    arrays = {"m1": COUNTS[:, :8], "s1": COUNTS[:, 8:]}
    arrays |= {f"bins{unit}": COUNTS[:, unit] for unit in range(12)}
    arrays |= {f"unit{unit}": TIMES[unit == UNITS] for unit in range(12)}
    path = write_arrays(name, **arrays)
    for fields, last_id in [
        ({"neural": ["m1", "s1"]}, "s1[3]"),
        ({"neural": "bins*"}, "bins11"),
        ({"spike_times": "unit*"}, "unit11"),
    ]:
        recording = read(path, bin_s=0.1, fields=fields)
        assert_array_equal(recording.neural, COUNTS)
        assert recording.channel_id[-1] == last_id


def test_areas_and_neurons_as_fields_of_trials():
    members = {"m1": make_cells(t[:, :8] for t in UNEQUAL), "s1": make_cells(t[:, 8:].T for t in UNEQUAL)}
    members["n"] = {f"u{unit}": make_cells(t[:, unit] for t in UNEQUAL) for unit in range(12)}
    trains = [make_spikes(trial, 0.1) for trial in TRIALS]
    members["st"] = {f"u{unit}": make_cells(t[u == unit] for t, u in trains) for unit in range(12)}
    path = write_arrays("a.mat", **members)
    for neural in (["m1", "s1"], "n"):
        assert_array_equal(read(path, bin_s=0.1, fields={"neural": neural}).neural, PADDED)
    assert_array_equal(
        read(path, bin_s=0.1, fields={"spike_times": "st"}, axes="trial,channel").neural, TRIALS
    )


def test_nested_cells_of_unequal_length():
    def nest(trials):
        return make_cells([make_cells(trials[:2]), make_cells(trials[2:])])

    arrays = {"neural": nest(UNEQUAL), "behavior": nest([trial[:, 0] for trial in UNEQUAL])}
    recording = read(write_arrays("a.mat", condition=make_cells(["left", "up"]), **arrays), bin_s=0.1)
    assert_array_equal(recording.neural, PADDED)
    assert_array_equal(recording.behavior, PADDED[..., :1])
    assert recording.condition.tolist() == ["left"] * 2 + ["up"] * 4
    path = write_arrays("b.mat", spike_times=nest([TIMES[unit == UNITS] for unit in range(12)]))
    assert_array_equal(read(path, bin_s=0.1).neural, COUNTS)


def test_stacked_trials_with_rows_between_them():
    rows = np.concatenate([part for trial in UNEQUAL for part in (trial, np.zeros((3, 12)))])
    ids = np.concatenate([[10 + index] * len(trial) + [0] * 3 for index, trial in enumerate(UNEQUAL)])
    path = write_arrays("a.npz", neural=rows, behavior=rows[:, 0], trial_id=ids, condition=ids % 2)
    recording = read(path, bin_s=0.1)
    assert_array_equal(recording.neural, PADDED)
    assert_array_equal(recording.behavior, PADDED[..., :1])
    assert (recording.trial_id.tolist(), recording.condition.tolist()) == (list(range(10, 16)), [0, 1] * 3)


def test_a_directory_of_named_arrays():
    arrays = {"spikes.times": TIMES, "spikes.clusters": UNITS, "wheel.timestamps": np.arange(481) / 40}
    path = write_arrays("alf", **arrays, **{"wheel.position": np.arange(481) / 40})
    recording = read(path, bin_s=0.1, fields={"behavior": "wheel.position"})
    assert_array_equal(recording.neural, COUNTS)
    assert_allclose(recording.behavior[:, 0], 0.05 + np.arange(120) / 10, rtol=1e-6)


def test_behavior_in_a_second_file():
    continuous, trials = write_arrays("a.npz", neural=COUNTS), write_arrays("b.npz", neural=TRIALS)
    cells = write_arrays("c.mat", neural=make_cells(UNEQUAL))
    np.save("v.npy", COUNTS[:, :2].T)
    times = np.arange(481) / 40
    for path, behavior, expected in [
        (continuous, "v.npy", COUNTS[:, :2]),
        (continuous, COUNTS[:, 0], COUNTS[:, :1]),
        (continuous, write_table("v.csv", {"x": COUNTS[:, 0], "y": COUNTS[:, 1]}), COUNTS[:, :2]),
        (continuous, write_arrays("v.mat", speed=times, t=times), 0.05 + np.arange(120)[:, None] / 10),
        (trials, write_arrays("v.h5", velocity=TRIALS[..., :2]), TRIALS[..., :2]),
        (cells, write_arrays("w.mat", hand=make_cells(t[:, :2] for t in UNEQUAL)), PADDED[..., :2]),
    ]:
        assert_allclose(read(path, bin_s=0.1, behavior=behavior).behavior, expected, rtol=1e-6)
    with pytest.raises(UserError, match=r"^v.npy: .*shape \[2, 120\]"):
        read(trials, bin_s=0.1, behavior="v.npy")


def write_suite2p_nwb():
    from pynwb import ophys

    nwb = create_nwb()
    plane = nwb.create_imaging_plane(
        name="plane",
        optical_channel=ophys.OpticalChannel("green", "", 500.0),
        description="",
        device=nwb.create_device("microscope"),
        excitation_lambda=900.0,
        indicator="",
        location="",
    )
    module = nwb.create_processing_module("ophys", "")
    module.add(segmentation := ophys.ImageSegmentation())
    regions = segmentation.create_plane_segmentation("", plane, "regions")
    regions.add_column("iscell", "")
    for index, flags in enumerate(ISCELL):
        regions.add_roi(pixel_mask=[(index, index, 1.0)], iscell=flags)
    for name, traces in {"Fluorescence": COUNTS + 100, "Deconvolved": COUNTS}.items():
        module.add(container := ophys.Fluorescence(name=name))
        for index, rows in enumerate([list(range(5)), list(range(5, 12))]):
            rois = regions.create_roi_table_region("", region=rows)
            container.create_roi_response_series(
                name=f"plane{index}", data=traces[:, rows], unit="", rate=10.0, rois=rois
            )
    return write_nwb("a.nwb", nwb)


def write_planes(combined):
    write_arrays("suite2p/plane0", spks=COUNTS.T[:5], iscell=ISCELL[:5] + combined)
    write_arrays("suite2p/plane1", spks=COUNTS.T[5:], iscell=ISCELL[5:] + combined)
    if combined:
        write_arrays("suite2p/combined", spks=COUNTS.T, iscell=ISCELL)
    return "suite2p"


def write_inscopix():
    statuses = np.where(IS_CELL, ["accepted", "undecided"] * 6, "rejected")
    rows = [["", *(f"C{index:02}" for index in range(12))], ["Time(s)/Cell Status", *statuses]]
    rows += [[index / 10, *row] for index, row in enumerate(COUNTS)]
    return write_text("a.csv", "\n".join(", ".join(map(str, row)) for row in rows))


def write_caiman(**indices):
    arrays = {"C": COUNTS.T, "YrA": -COUNTS.T, "F_dff": "NoneType"} | indices
    return write_arrays("a.h5", **{f"estimates/{name}": values for name, values in arrays.items()})


QUALITY = np.where(IS_CELL, "good", "noise")
CURATED = {
    "Fall.mat": lambda: write_arrays("Fall.mat", F=COUNTS.T + 100, spks=COUNTS.T, iscell=ISCELL),
    "planes": lambda: write_planes(combined=False),
    "combined": lambda: write_planes(combined=True),
    "suite2p NWB": lambda: pytest.importorskip("pynwb") and write_suite2p_nwb(),
    "CaImAn": lambda: write_caiman(idx_components=np.flatnonzero(IS_CELL)),
    "CaImAn by hand": lambda: write_caiman(idx_components="NoneType", rejected_list=np.flatnonzero(~IS_CELL)),
    "Inscopix": write_inscopix,
    "spike table": lambda: write_table("a.csv", {"cluster": UNITS, "time": TIMES, "group": QUALITY[UNITS]}),
    "spike cells": lambda: write_arrays(
        "a.mat",
        spike_times=make_cells(TIMES[unit == UNITS] for unit in range(12)),
        quality=make_cells(QUALITY),
    ),
}


@pytest.mark.parametrize("source", CURATED)
def test_curation_is_respected(source):
    path = CURATED[source]()
    recording, everything = read(path, bin_s=0.1), read(path, bin_s=0.1, labels="all")
    assert_array_equal(recording.neural, COUNTS[:, IS_CELL])
    assert_array_equal(everything.neural, COUNTS)
    assert_array_equal(recording.channel_id, everything.channel_id[IS_CELL])
    assert_array_equal(read(path, **recording.read_settings).neural, recording.neural)


def test_data_frames_name_their_columns():
    table = pd.DataFrame(COUNTS[:, :3], columns=["a", "b", "c"])
    recording = Recording([table, table[["c", "a", "b"]]], 0.1, behavior=[table[["b"]]] * 2)
    assert_array_equal(recording.neural[1], COUNTS[:, :3])
    assert (recording.channel_id.tolist(), recording.behavior_names.tolist()) == (["a", "b", "c"], ["b"])
    assert Recording(pd.DataFrame(COUNTS[:, :2], columns=[7, 3]), 0.1).channel_id.tolist() == [7, 3]
    assert not Recording(pd.DataFrame(COUNTS), 0.1).has_channel_ids
    recording = read(table, bin_s=0.1, fields={"behavior": "b", "behavior_names": False})
    assert recording.channel_id.tolist() == ["a", "c"] and recording.behavior_names is None


def test_neo_units_are_matched_by_name():
    neo = pytest.importorskip("neo")
    trains = [
        neo.SpikeTrain([time], units="s", t_stop=0.2, name=name) for name, time in [("a", 0.0), ("b", 0.1)]
    ]
    assert_array_equal(read([trains, trains[::-1]], bin_s=0.1).neural, [np.eye(2)] * 2)
