"""Files that could be read wrongly without a sign: each gives the clean file's result, or says why not."""

from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from lfads_suite.data.checks import find_problems
from lfads_suite.data.readers import read
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import assign_split
from lfads_suite.data.timestamps import place_frames
from lfads_suite.errors import UserError

RNG = np.random.default_rng(0)
SPIKES = RNG.poisson(np.linspace(0.2, 6, 7)[RNG.permutation(7)], (6, 20, 7)).astype(float)
FLAT = SPIKES.reshape(-1, 7)
same = np.testing.assert_array_equal


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npz(**arrays):
    np.savez("a.npz", **arrays)
    return "a.npz"


def csv(text):
    Path("a.csv").write_text(text)
    return "a.csv"


def grid(cells, shape):
    return np.fromiter(cells, object).reshape(shape, order="F")


def struct_array(version, **members):
    if version == 5:
        struct = np.zeros(next(iter(members.values())).shape, [(name, object) for name in members])
        for name, cells in members.items():
            struct[name] = cells
        scipy.io.savemat("a.mat", {"R": struct})
        return "a.mat"
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, cells in members.items():
            stored = [
                refs.create_dataset(f"{name}{i}", data=np.atleast_2d(c).T) for i, c in enumerate(cells.T.flat)
            ]
            file[f"R/{name}"] = np.array([d.ref for d in stored], h5py.ref_dtype).reshape(cells.T.shape)
    return "a.mat"


@pytest.mark.parametrize("version", [5, 7.3])
def test_a_matrix_of_structs(version):
    counts = grid((trial[: 10 + index].T for index, trial in enumerate(SPIKES)), (3, 2))
    path = struct_array(version, neural=counts, trial_id=grid(np.arange(6.0) + 50, (3, 2)))
    recording = read(path, bin_s=0.1)
    same(recording.neural[:, :10], SPIKES[:, :10])
    same(recording.trial_id - 50, recording.lengths - 10)

    path = struct_array(version, spike_times=grid((np.full(n + 1, 0.05) for n in range(6)), (3, 2)))
    with pytest.raises(UserError, match="3 x 2 spike trains"):
        read(path, bin_s=0.1)
    recording = read(path, bin_s=0.1, axes="trial,channel", trial_window_s=[0, 0.1])
    same(recording.neural[:, 0], [[1, 4], [2, 5], [3, 6]])
    same(read(path, bin_s=0.1, axes="channel").neural, [[1, 2, 3, 4, 5, 6]])


@pytest.mark.parametrize("name", ["counts", "neural"])
def test_links_and_bin_edges_are_not_rivals_of_the_only_matrix(name):
    with h5py.File("a.h5", "w") as file:
        file[f"raw/{name}"], file["edges"] = FLAT, np.arange(121) / 10
        file[f"hard/{name}"], file["latest"] = file[f"raw/{name}"], h5py.SoftLink(f"/raw/{name}")
    same(read("a.h5", bin_s=0.1).neural, FLAT)


def test_struct_arrays_of_other_shapes():
    trials = [trial[: 10 + index % 6].T for index, trial in enumerate([*SPIKES, *SPIKES])]
    recording = read(struct_array(5, neural=grid(trials, (3, 2, 2))), bin_s=0.1)
    same(recording.neural[:, :10], np.tile(SPIKES[:, :10], (2, 1, 1)))

    pairs = grid((np.array(["cue", "ab"[index % 2]], object) for index in range(12)), (1, 12))
    recording = read(struct_array(5, neural=grid(trials, (1, 12)), condition=pairs), bin_s=0.1)
    same(np.unique(recording.condition, return_inverse=True)[1], np.arange(12) % 2)


def test_a_matrix_of_spike_trains_is_not_taken_for_trials_of_one_channel():
    scipy.io.savemat("a.mat", {"spikes": grid((np.arange(n + 2) / 10 for n in range(6)), (3, 2))})
    with pytest.raises(UserError, match=r"data\.fields\.spike_times"):
        read("a.mat", bin_s=0.1, axes="trial,channel")


def test_matlab_strings_are_not_taken_for_numbers():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file.update(neural=SPIKES.T, condition=np.array([[0xDD000000, 2, 1, 1, 1, 1]], np.uint32))
        file["condition"].attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=3)
    with pytest.raises(UserError, match="MATLAB string.*fields.condition=false"):
        read("a.mat", bin_s=0.1)
    same(read("a.mat", bin_s=0.1, fields={"condition": False}).neural, SPIKES)


def test_an_unused_object_does_not_spoil_a_v5_file():
    def element(kind, content):
        return np.array([kind, len(content)], np.uint32).tobytes() + content + bytes(-len(content) % 8)

    scipy.io.savemat("a.mat", {"neural": SPIKES})
    opaque = element(6, np.array([17, 0], np.uint32).tobytes())
    opaque += b"".join(element(1, text) for text in (b"note", b"MCOS", b"string")) + element(14, b"")
    with Path("a.mat").open("ab") as file:
        file.write(element(14, opaque))
    same(read("a.mat", bin_s=0.1).neural, SPIKES)
    with pytest.raises(UserError, match="note is a MATLAB string"):
        read("a.mat", bin_s=0.1, fields={"session": "note"})


def test_behaviour_beside_spike_times_is_not_taken_for_the_neural_data():
    with pytest.raises(UserError, match="not clear"):
        read(npz(st=np.arange(300.0), clu=np.ones(300), position=FLAT[:, :2]), bin_s=0.1)
    same(read(npz(counts=FLAT, t=np.arange(120), cues=[3, 4]), bin_s=0.1).neural, FLAT)


def test_hdf5_links_and_trials_cut_from_compressed_chunks():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("raw/counts", data=FLAT, chunks=(16, 2), compression="gzip")
        file.update(
            {"neural": h5py.SoftLink("/raw/counts"), "raw/loop": file["raw"], "gone": h5py.SoftLink("/no")}
        )
    starts = np.array([110, 0, 10, 43, 12])
    recording = read("a.h5", bin_s=1, trials={"start": starts, "stop": starts + 10})
    same(recording.neural, FLAT[starts[:, None] + np.arange(10)])


def test_axes_apply_to_files_that_store_their_splits_apart():
    path = npz(train_data=SPIKES[:4].T, valid_data=SPIKES[4:].T)
    same(read(path, bin_s=0.1, axes="channel,time,trial").neural, SPIKES)


@pytest.mark.parametrize("neural", [FLAT, SPIKES])
def test_transposed_arrays_from_python_are_pointed_out(neural):
    for array in (neural, neural.swapaxes(-1, -2)):
        kinds = [finding.kind for finding in find_problems(Recording(array, 0.1))]
        assert ("axes" in kinds) == (array is not neural)


@pytest.mark.parametrize(
    ("time", "first"),
    [
        (3 + np.arange(120) / 10, 10),
        (3000 + np.arange(120) * 100, 10),
        (np.arange(120) / 10 + 2 * (np.arange(120) > 5), 20),
        (np.arange(1, 121) / 10, 40),
        (np.arange(1, 121), 40),
        (np.arange(120, dtype=np.float32) / 10, 40),
        (np.linspace(0, 12, 120), 40),
        (np.arange(0, 12000, 100).astype("datetime64[ms]"), 40),
    ],
)
def test_trials_are_cut_on_the_files_own_clock(time, first):
    trials = {"start": [4], "stop": [5], "target": ["up"]}
    recording = read(npz(neural=FLAT, time=time), bin_s=0.1, trials=trials, fields={"condition": "target"})
    same(recording.neural[0], FLAT[first : first + 10])
    assert recording.condition.tolist() == ["up"]
    assert recording.bin_s == 0.1


@pytest.mark.parametrize(
    ("time", "message"),
    [(np.arange(120) % 112 / 10, "start over"), (np.arange(120) * 0.103, "Set data.bin_s=0.103")],
)
def test_a_time_vector_that_does_not_fit_has_a_way_out(time, message):
    path, trials = npz(neural=FLAT, time=time), {"start": [4], "stop": [5]}
    with pytest.raises(UserError, match=f"{message}.*start_s=false"):
        read(path, bin_s=0.1, trials=trials)
    same(read(path, bin_s=0.1, trials=trials, fields={"start_s": False}).neural[0], FLAT[40:50])


def test_side_tables_in_another_unit_of_time():
    hand = {"time": np.arange(0, 12001, 10), "x": np.arange(1201), "y": np.ones(1201)}
    settings = {"bin_s": 0.1, "behavior": hand, "fields": {"behavior": ["x"]}}
    with pytest.raises(UserError, match="behavior.*not in seconds"):
        read(npz(neural=FLAT), **settings)
    np.testing.assert_allclose(read("a.npz", time_unit="ms", **settings).behavior[:2], [[5], [15]])

    path = npz(spike_times=RNG.uniform(0, 1e5, 5000), spike_units=np.arange(5000) % 5)
    settings, cues = (
        {"bin_s": 0.1, "time_unit": "ms", "align": "go", "trial_window_s": [0, 1]},
        np.arange(5, 95, 3),
    )
    with pytest.raises(UserError, match="trials.*time_unit=ms probably does not hold"):
        read(path, trials={"go": cues}, **settings)
    same(read(path, trials={"go_s": cues}, **settings).start_s, cues)


def test_spike_times_within_trials_in_milliseconds():
    path = csv("trial,unit,time\n" + "".join(f"{i % 5},{i % 3},{i * 5}\n" for i in range(200)))
    with pytest.raises(UserError, match="Impossible firing rates"):
        read(path, bin_s=0.1, trial_window_s=[0, 1])
    assert read(path, bin_s=0.1, trial_window_s=[0, 1], time_unit="ms").neural.sum() == 200


def test_units_are_not_merged():
    path = csv("Channel,Unit,Timestamp\n1,1,0.0\n2,1,0.1\n1,2,0.2\n")
    with pytest.raises(UserError, match=r"spike_units=\[Channel,Unit\]"):
        read(path, bin_s=0.1)
    recording = read(path, bin_s=0.1, fields={"spike_units": ["Channel", "Unit"]})
    assert recording.channel_id[recording.neural.argmax(axis=1)].tolist() == ["1-1", "2-1", "1-2"]
    assert read(path, bin_s=0.1, fields={"spike_units": "Unit"}).n_channels == 2
    assert read(csv("unit,time\n1.1,0\n1.10,0.1\n"), bin_s=0.1).channel_id.tolist() == ["1.1", "1.10"]


@pytest.mark.parametrize("header", ["", "a,b,c,d,e,f,g\n", "12,15,23,40,41,77,90\n"])
@pytest.mark.parametrize("absent", ["nan", "NA"])
def test_binned_tables_keep_each_row_and_gain_none(header, absent):
    expected = np.where(np.isin(np.arange(120), (0, 5))[:, None], np.nan, FLAT)
    rows = [",".join(f"{value:g}" for value in row).replace("nan", absent) for row in expected]
    same(read(csv(header + "\n".join([*rows[:9], "", *rows[9:], ",,,,,,"])), bin_s=0.1).neural, expected)


def test_frames_with_rounded_times_are_all_kept():
    bins, bin_s = place_frames(np.round(np.arange(120) / 60, 2))
    same(bins, np.arange(120))
    assert bin_s == 1 / 60


def test_frames_follow_a_changing_rate():
    times = np.cumsum(np.repeat([0.09, 0.11], 100))
    bins, bin_s = place_frames(times)
    assert np.abs(times[0] + bins * bin_s - times).max() <= 0.51 * bin_s


def test_one_repeated_start_does_not_let_overlapping_trials_into_both_splits():
    starts = np.repeat(np.arange(20) * 5.0, 2) + np.append([0, 0], np.tile([0, 0.5], 19))
    split = assign_split(Recording(np.ones((40, 10, 2)), 0.1, start_s=starts), 0.2, 0).split
    same(split[::2], split[1::2])


def test_cluster_labels_saved_by_a_spreadsheet(tmp_path):
    np.save("spike_times.npy", [0, 10, 20])
    np.save("spike_clusters.npy", [3, 70000, 5])
    (tmp_path / "cluster_KSLabel.tsv").write_text("cluster_id\tKSLabel\n")
    (tmp_path / "cluster_groups.csv").write_text("\ufeffcluster_id,group\r\n5,noise\r\n", encoding="utf-8")
    assert read(tmp_path, bin_s=0.1, sample_rate_hz=100).channel_id.tolist() == [3, 70000]
    (tmp_path / "cluster_group.tsv").write_text('cluster_id\tgroup\tnote, if any\n3\tnoise\t"fast" unit\n')
    assert read(tmp_path, bin_s=0.1, sample_rate_hz=100).channel_id.tolist() == [70000]


def test_nwb_with_an_unusual_layout():
    pynwb = pytest.importorskip("pynwb")
    nwb = pynwb.NWBFile("test", "test", datetime(2020, 5, 1, tzinfo=UTC))
    nwb.create_processing_module("ecephys", "").add(units := pynwb.misc.Units(name="sorted"))
    units.add_unit(spike_times=np.arange(120) / 10)
    nwb.add_acquisition(turned := pynwb.TimeSeries(name="x", data=FLAT.T, unit="", rate=10.0))
    nwb.add_stimulus(pynwb.TimeSeries(name="x", data=np.arange(120.0), unit="", rate=10.0))
    nwb.add_trial_column("series", "a link")
    nwb.add_trial(start_time=1.0, stop_time=1.5, series=turned)
    nwb.add_invalid_time_interval(1.15, 1.3)
    with pynwb.NWBHDF5IO("a.nwb", "w") as io:
        io.write(nwb)

    recording = read("a.nwb", bin_s=0.1, fields={"behavior": "x", "inputs": "stimulus/presentation/x"})
    same(recording.neural.ravel(), [1, np.nan, np.nan, 1, 1])
    np.testing.assert_allclose(recording.behavior[0], (FLAT[10:15] + FLAT[11:16]) / 2, atol=1e-5)
    np.testing.assert_allclose(recording.inputs.ravel(), np.arange(10.5, 15))
    with pytest.raises(UserError, match="data.axes"):
        read("a.nwb", fields={"neural": "x"})
    same(read("a.nwb", fields={"neural": "x"}, axes="channel,time").neural[0, 3:], FLAT[13:15])


@pytest.mark.parametrize("never", [np.inf, np.nan])
def test_nwb_with_a_wide_stimulus_and_an_invalid_interval_that_never_ends(never):
    pynwb = pytest.importorskip("pynwb")
    nwb = pynwb.NWBFile("test", "test", datetime(2020, 5, 1, tzinfo=UTC))
    nwb.add_unit(spike_times=np.arange(120) / 10)
    frames = np.arange(120 * 144.0).reshape(120, 144)
    nwb.add_stimulus(pynwb.TimeSeries(name="x", data=frames, unit="", rate=10.0, starting_time=0.05))
    nwb.add_invalid_time_interval(10.0, never)
    with pynwb.NWBHDF5IO("a.nwb", "w") as io:
        io.write(nwb)

    recording = read("a.nwb", bin_s=0.1, fields={"inputs": "x"})
    same(recording.inputs, frames)
    same(np.isnan(recording.neural[:, 0]), np.arange(120) >= 100)
