"""NWB, sorter and imaging folders, tables, and Python objects."""

from datetime import UTC, datetime

import h5py
import numpy as np
import pytest
import scipy.io

from lfads_suite.data.readers import read
from lfads_suite.data.writers import write_output
from lfads_suite.errors import UserError

same = np.testing.assert_array_equal
TRAINS = [[0.0, 0.2, 0.25], [0.1]]
COUNTS = [[1, 0], [0, 1], [2, 0]]
ROWS = [("a", "0.0"), ("b", "0.1"), ("a", "0.2"), ("a", "0.25")]


def table(header="unit,time", separator=",", ending="\n"):
    return ending.join([header.replace(",", separator), *map(separator.join, ROWS)]) + ending


@pytest.mark.parametrize(
    "text",
    [
        table(),
        "\ufeff" + table(ending="\r\n"),
        table(separator=";").replace(".", ","),
        table(separator="\t"),
        table(separator=" , "),
        "Spikes of session 3\n\n" + table() + ",\n\n",
        "Export,\nRat,R7\n" + table(),
        table() + "exported by the rig\n",
        "unit,time\n-,(ms)\na,0\nb,100\na,250\na,200\n",
        "Session,3\n" + table(),
        table("Cluster ID,Spike Time (s)"),
        "unit,time_ms\na,0\nb,100\na,250\na,200\n",
        ",unit,time\n0,a,0\n1,b,0.1\n2,a,0.2\n3,a,0.25\n",
    ],
)
def test_spike_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "a.CSV").write_bytes(text.encode())
    recording = read(tmp_path / "a.CSV", bin_s=0.1)
    same(recording.neural, COUNTS)
    assert recording.channel_id.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table() + "b,soon\n", "Line 6 has 'soon'"),
        (table() + ",0.3\n", "Line 6 has nothing"),
        (table("who,when"), "who, when.*data.fields.spike_times"),
        (table().replace(".", ","), "commas within numbers"),
        ("", "not a table"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.csv", bin_s=0.1)


def test_trial_relative_spike_times_are_not_pooled(tmp_path):
    (tmp_path / "a.csv").write_text("trial,unit,time\n7,a,0\n7,b,0.15\n9,a,0.1\n9,a,0.12\n")
    with pytest.raises(UserError, match="trial_window_s"):
        read(tmp_path / "a.csv", bin_s=0.1)
    recording = read(tmp_path / "a.csv", bin_s=0.1, trial_window_s=[0, 0.2])
    same(recording.neural, [[[1, 0], [0, 1]], [[0, 0], [2, 0]]])
    assert recording.trial_id.tolist() == [7, 9]


def test_binned_table_with_side_tables(tmp_path):
    (tmp_path / "a.csv").write_text(
        "time,n1,n2\n" + "".join(f"{5 + i / 10},{i % 3},{i % 2}\n" for i in range(10))
    )
    (tmp_path / "trials.csv").write_text("trial;start;stop;condition\n4;5.1;5.3;left\n2;5.5;5.8;up\n")
    (tmp_path / "hand.csv").write_text("t_ms,x\n" + "".join(f"{t},{t}\n" for t in range(5000, 6000, 25)))
    recording = read(tmp_path / "a.csv", trials=tmp_path / "trials.csv", behavior=tmp_path / "hand.csv")
    same(recording.neural[..., 0], [[1, 2, np.nan], [2, 0, 1]])
    np.testing.assert_allclose(recording.behavior[1, :, 0], [5550, 5650, 5750])
    assert (recording.trial_id.tolist(), recording.condition.tolist()) == ([4, 2], ["left", "up"])
    assert recording.channel_id.tolist() == ["n1", "n2"]


@pytest.mark.parametrize(
    "text", ["1,0,4\n0,1,4\n2,0,4", "0,1,2\n1,0,4\n0,1,4\n2,0,4", ",0,1,2\n0,1,0,4\n1,0,1,4\n2,2,0,4"]
)
def test_plain_matrices_and_numbered_columns(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    same(read(tmp_path / "a.csv", bin_s=0.1).neural[:, :2], COUNTS)


def test_rising_baselines_are_not_taken_for_a_header(tmp_path):
    values = 100 * np.arange(1, 8) + np.random.default_rng(0).integers(0, 9, (20, 7))
    np.savetxt(tmp_path / "a.csv", values, "%d", ",")
    same(read(tmp_path / "a.csv", bin_s=0.1).neural, values)


def test_kilosort_folder(tmp_path):
    np.save(tmp_path / "spike_times.npy", np.array([[0], [2000], [3000], [4000], [5000]], np.uint64))
    np.save(tmp_path / "spike_clusters.npy", [3, 8, 5, 3, 3])
    with pytest.raises(UserError, match="sample_rate_hz"):
        read(tmp_path, bin_s=0.1)
    (tmp_path / "params.py").write_text("raise SystemExit\ndat_path = 'C:\\Users\\x'\nsample_rate = 20000.\n")
    (tmp_path / "cluster_KSLabel.tsv").write_text("cluster_id\tKSLabel\n3\tgood\n5\tgood\n8\tmua\n")
    (tmp_path / "cluster_group.tsv").write_text("cluster_id\tgroup\n5\tnoise\n")
    same(read(tmp_path, bin_s=0.1).neural, COUNTS)
    assert read(tmp_path, bin_s=0.1, labels=["good"]).channel_id.tolist() == [3]
    assert read(tmp_path, bin_s=0.1, labels="all").channel_id.tolist() == [3, 5, 8]


def test_suite2p_folder(tmp_path):
    (plane := tmp_path / "plane0").mkdir()
    traces = np.arange(30.0).reshape(3, 10)
    np.save(plane / "F.npy", traces)
    np.save(plane / "spks.npy", -traces)
    np.save(plane / "iscell.npy", [[1, 0.9], [0, 0.1], [1, 0.8]])
    same(read(tmp_path, bin_s=0.1).neural, -traces[[0, 2]].T)
    same(read(plane, bin_s=0.1, fields={"neural": "F"}, labels="all").neural, traces.T)


def test_pynapple_objects():
    nap = pytest.importorskip("pynapple")
    support = nap.IntervalSet(0, 0.3)
    group = nap.TsGroup(
        {4 + i: nap.Ts(np.array(t), time_support=support) for i, t in enumerate(TRAINS)}, support
    )
    speed = nap.Tsd(np.arange(31) / 100, np.arange(31.0))
    recording = read(group, bin_s=0.1, behavior=speed, trials=support)
    same(recording.neural, [COUNTS])
    np.testing.assert_allclose(recording.behavior.ravel(), [5, 15, 25], rtol=1e-6)
    frame = read(nap.TsdFrame(np.arange(3) / 10, np.array(COUNTS), columns=["a", "b"]))
    same(frame.neural, COUNTS)
    assert frame.bin_s == 0.1 and frame.channel_id.tolist() == ["a", "b"]


def test_neo_objects():
    neo = pytest.importorskip("neo")
    block = neo.Block()
    for stop in (300, 200):
        block.segments.append(segment := neo.Segment())
        for times in np.array(TRAINS[0]) * 1000, np.array(TRAINS[1]) * 1000:
            segment.spiketrains.append(neo.SpikeTrain(times[times < stop], units="ms", t_stop=stop))
    same(read(block.segments[0], bin_s=0.1).neural, COUNTS)
    same(read(block, bin_s=0.1).neural, [COUNTS, [*COUNTS[:2], [np.nan] * 2]])
    with pytest.raises(UserError, match="Recording"):
        read(np.ones((3, 3)), bin_s=0.1)


@pytest.fixture(scope="module")
def nwb_path(tmp_path_factory):
    pynwb = pytest.importorskip("pynwb")
    nwb = pynwb.NWBFile("test", "test", datetime(2020, 5, 1, tzinfo=UTC))
    nwb.add_unit(id=11, spike_times=[1.0, 1.2, 1.25, 3.1], obs_intervals=[[0.0, 5.0]])
    nwb.add_unit(id=7, spike_times=[1.1], obs_intervals=[[0.0, 3.1]])
    for column in ("go_time", "target"):
        nwb.add_trial_column(column, column)
    nwb.add_trial(id=40, start_time=1.0, stop_time=1.3, go_time=1.2, target="left")
    nwb.add_trial(id=41, start_time=3.0, stop_time=3.2, go_time=np.nan, target="up")
    times = 0.5 + np.arange(300) / 60
    hand = pynwb.behavior.SpatialSeries(
        name="hand", data=np.c_[times, -times], timestamps=times, reference_frame="desk", conversion=10.0
    )
    nwb.create_processing_module("behavior", "").add(pynwb.behavior.Position(hand))
    nwb.add_acquisition(pynwb.TimeSeries(name="dff", data=np.c_[0:50, 50:100], unit="", rate=10.0))
    path = tmp_path_factory.mktemp("nwb") / "séance 1.nwb"
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(nwb)
    return path


def test_nwb_units_trials_and_behaviour(nwb_path):
    before = nwb_path.read_bytes()
    recording = read(nwb_path, bin_s=0.1, fields={"condition": "target"})
    same(recording.neural, [COUNTS, [[0, 0], [1, np.nan], [np.nan] * 2]])
    np.testing.assert_allclose(recording.behavior[0, :, 0], [10.5, 11.5, 12.5], rtol=1e-6)
    assert (recording.trial_id.tolist(), recording.channel_id.tolist()) == ([40, 41], [11, 7])
    assert recording.condition.tolist() == ["left", "up"] and recording.lengths.tolist() == [3, 2]
    same(read(nwb_path, bin_s=0.1, align="go_time", trial_window_s=[-0.1, 0.1]).neural, [COUNTS[1:]])
    assert nwb_path.read_bytes() == before


def test_nwb_series_as_neural_data(nwb_path):
    recording = read(nwb_path, fields={"neural": "dff", "behavior": "Position/hand"}, memory_gb=1e-9)
    same(recording.neural[:][..., 0], [[10, 11, 12], [30, 31, np.nan]])
    with pytest.raises(UserError, match=r"behavior.Position.hand \[300, 2\]"):
        read(nwb_path, bin_s=0.1, fields={"behavior": "eye"})


@pytest.mark.parametrize("trials", [None, False])
def test_nwb_output_is_valid_and_on_the_same_clock(nwb_path, tmp_path, trials):
    import pynwb

    recording = read(nwb_path, bin_s=0.1, trials=trials)
    outputs = {
        "rates": recording.neural,
        "factors": recording.neural[..., :1],
        "behavior": recording.behavior,
    }
    write_output(tmp_path / "out.nwb", recording, [outputs])
    assert not pynwb.validate(path=tmp_path / "out.nwb")
    back = read(tmp_path / "out.nwb", fields={"neural": "rates"})
    same(back.neural, recording.neural)
    same(back.trial_id, recording.trial_id)
    np.testing.assert_allclose(back.start_s, recording.start_s)
    assert back.session_start.startswith("2020-05-01")


def hdf5_total(*parts):
    def total(path):
        with h5py.File(path) as file:
            return sum(
                np.sum(file[name], dtype=float) for name in file if any(part in name for part in parts)
            )

    return total


def nwb_total(path):
    with h5py.File(path) as file:
        return len(file["units/spike_times"])


def bci_total(path):
    return sum(trial.sum(dtype=float) for trial in scipy.io.loadmat(path)["trialData"]["binCounts"][0])


PUBLIC = {
    "lorenz.h5": ({"bin_s": 0.01}, hdf5_total("_data")),
    "mc_maze_small.h5": ({"bin_s": 0.005}, hdf5_total("spikes")),
    "bci_day0.h5": ({}, hdf5_total("neural")),
    "bci_dayk.h5": ({}, hdf5_total("neural")),
    "bci_dayk_severe.h5": ({}, hdf5_total("neural")),
    "bci_session.mat": ({"bin_s": 0.045, "fields": {"neural": "trialData.binCounts"}}, bci_total),
    "mc_maze_small_test.nwb": ({"bin_s": 0.02}, nwb_total),
    "human_memory.nwb": ({"bin_s": 0.05}, nwb_total),
    "mouse_no_trials.nwb": ({"bin_s": 0.05}, nwb_total),
    "kilosort4": (
        {"bin_s": 0.02, "sample_rate_hz": 30000},
        lambda path: len(np.load(path / "spike_times.npy")),
    ),
    "suite2p": ({"bin_s": 0.1, "labels": "all"}, lambda path: np.load(path / "spks.npy").sum(dtype=float)),
    "two_sessions/source.npz": ({"bin_s": 0.05}, lambda path: np.load(path)["neural"].sum()),
    "two_sessions/target.npz": ({"bin_s": 0.05}, lambda path: np.load(path)["neural"].sum()),
    "ofc_calcium/traces.npy": ({"bin_s": 0.2, "axes": "channel,time"}, lambda p: np.load(p).sum(dtype=float)),
    "reach_averages.mat": (
        {"bin_s": 0.01, "axes": "time,channel,trial"},
        lambda path: scipy.io.loadmat(path)["dataTensor"].sum(),
    ),
}


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", PUBLIC)
def test_public_recordings_keep_every_spike(public_data, name):
    settings, total = PUBLIC[name]
    recording = read(public_data / name, **settings)
    assert np.nansum(recording.neural, dtype=float) == pytest.approx(total(public_data / name), abs=0.1)
