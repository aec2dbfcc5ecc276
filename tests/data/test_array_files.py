"""HDF5, NPZ, NPY and MATLAB files, in the forms that people save them."""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import yaml

from lfads_suite.data.readers import read
from lfads_suite.data.readers.settings import FIELDS, Settings
from lfads_suite.data.recording import Recording
from lfads_suite.data.sources import load_recordings
from lfads_suite.data.writers import check_output_path, write_output, write_recording
from lfads_suite.errors import UserError

RNG = np.random.default_rng(0)
SPIKES = RNG.poisson(np.linspace(0.2, 6, 7)[RNG.permutation(7)], (12, 20, 7)).astype(np.uint8)
FLAT = SPIKES.reshape(-1, 7)
same = np.testing.assert_array_equal


def save(path, **arrays):
    kind = path.suffix.lower()
    with path.open("w+b") as file:
        if kind == ".h5":
            with h5py.File(file, "w") as h5:
                h5.update(arrays)
        elif kind == ".npy":
            np.save(file, arrays["neural"])
        elif kind == ".npz":
            np.savez_compressed(file, **arrays)
        else:
            scipy.io.savemat(file, arrays)
    return path


def cells(*arrays):
    out = np.empty(len(arrays), object)
    for index, array in enumerate(arrays):
        out[index] = array
    return out


@pytest.mark.parametrize("name", ["a.h5", "données (1).NPZ", "a b.NPY", "a.Mat"])
@pytest.mark.parametrize(
    "stored",
    [
        SPIKES,
        np.asfortranarray(SPIKES),
        SPIKES.astype(">f8"),
        SPIKES[..., None],
        SPIKES[:, None],
        SPIKES[None],
    ],
)
@pytest.mark.parametrize("memory_gb", [None, 1e-9])
def test_every_way_of_saving_reads_the_same(tmp_path, name, stored, memory_gb):
    recording = read(save(tmp_path / name, neural=stored), bin_s=0.02, memory_gb=memory_gb)
    assert isinstance(recording.neural, np.ndarray) == (memory_gb is None)
    same(recording.neural[:], SPIKES)
    same(recording.neural[[5, 2]], SPIKES[[5, 2]])
    assert recording.session == Path(name).stem


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".mat"])
def test_native_round_trip_keeps_every_field(tmp_path, suffix):
    original = Recording(
        neural=[trial[: 20 - index] for index, trial in enumerate(SPIKES)],
        bin_s=0.02,
        behavior=RNG.normal(size=(12, 20, 2)),
        inputs=SPIKES[..., :1],
        input_names=["cue"],
        behavior_names=["vx", "vy"],
        alignment_offset_s=-0.25,
        split=["train", "valid", "test"] * 4,
        forward_bins=2,
        start_s=np.arange(12) * 1.5,
        session="jour é",
        day=3,
        heldout=np.arange(7) == 2,
        condition=["left", "up é"] * 6,
        trial_id=RNG.permutation(12) + 100,
        channel_id=list("gfedcba"),
    )
    write_recording(tmp_path / f"x{suffix}", original)
    for name, value in vars(read(tmp_path / f"x{suffix}")).items():
        same(value, getattr(original, name), err_msg=name)


def test_fields_axes_and_column_vectors(tmp_path):
    velocity = RNG.normal(size=(12, 20, 2)).astype(np.float32)
    arrays = {"d": {"counts": SPIKES.T, "vel": velocity.T, "target": np.arange(12.0)[:, None]}}
    path = save(tmp_path / "a.mat", **arrays)
    with pytest.raises(UserError, match=r"data.fields.neural.*d.counts \[7, 20, 12\]"):
        read(path, bin_s=0.02)
    fields = {"neural": "d.counts", "behavior": "d.vel", "condition": "d.target"}
    with pytest.raises(UserError, match="data.axes"):
        read(path, bin_s=0.02, fields=fields)
    recording = read(path, bin_s=0.02, fields=fields, axes=["channel", "time", "trial"])
    same(recording.neural, SPIKES)
    same(recording.behavior, velocity)
    same(recording.condition, np.arange(12))


@pytest.mark.parametrize("stored", [FLAT.T, FLAT.T[None], SPIKES.transpose(0, 2, 1)])
def test_a_transposed_array_is_not_misread(tmp_path, stored):
    with pytest.raises(UserError, match="data.axes"):
        read(save(tmp_path / "a.npy", neural=stored), bin_s=0.02)


def test_bool_and_sparse(tmp_path):
    same(read(save(tmp_path / "a.h5", neural=SPIKES > 1), bin_s=1).neural, SPIKES > 1)
    path = save(tmp_path / "a.mat", spikes=scipy.sparse.csc_array(FLAT.astype(float)))
    same(read(path, bin_s=1).neural, FLAT)


@pytest.mark.parametrize("transposed", [False, True])
def test_struct_array_of_unequal_trials(tmp_path, transposed):
    lengths = [7, 0, 20, 9]
    trials = np.zeros(4, [("counts", object), ("vel", object), ("kind", object)])
    for index, length in enumerate(lengths):
        counts = SPIKES[index, :length]
        trials[index] = (counts.T if transposed else counts, counts[:, :2].T, "abcd"[index])
    fields = {"neural": "R.counts", "behavior": "R.vel", "condition": "R.kind"}
    recording = read(save(tmp_path / "a.mat", R=trials), bin_s=0.02, fields=fields)
    assert recording.lengths.tolist() == [7, 20, 9]
    assert recording.trial_id.tolist() == [0, 2, 3] and recording.condition.tolist() == list("acd")
    same(recording.neural[2, :9], SPIKES[3, :9])
    same(recording.behavior, recording.neural[..., :2])


def test_equal_cells_need_their_axes(tmp_path):
    path = save(tmp_path / "a.mat", trials=cells(*SPIKES))
    with pytest.raises(UserError, match="either axis"):
        read(path, bin_s=0.02)
    same(read(path, bin_s=0.02, axes="time,channel").neural, SPIKES)


def test_matlab_v73(tmp_path):
    path = tmp_path / "a.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("neural", data=SPIKES.T, compression="gzip")
        file["bin_s"] = [[0.02]]
        file["session"] = np.array([[ord(letter)] for letter in "day1"], np.uint16)
        file["session"].attrs["MATLAB_class"] = np.bytes_("char")
        for index, trial in enumerate([SPIKES[0, :5].T, np.zeros(2, np.uint64), SPIKES[2].T]):
            file[f"#refs#/{index}"] = trial
        file["#refs#/1"].attrs["MATLAB_empty"] = 1
        file["R/counts"] = np.array([[file[f"#refs#/{index}"].ref] for index in range(3)], h5py.ref_dtype)
        sparse = scipy.sparse.csc_array(FLAT)
        file.update({"S/data": sparse.data, "S/ir": sparse.indices, "S/jc": sparse.indptr})
        file["S"].attrs["MATLAB_sparse"] = len(FLAT)
    same(read(path).neural, SPIKES)
    same(read(path, memory_gb=1e-9).neural[3:5], SPIKES[3:5])
    same(read(path, fields={"neural": "S"}).neural, FLAT)
    recording = read(path, fields={"neural": "R.counts"})
    assert (recording.session, recording.bin_s, recording.lengths.tolist()) == ("day1", 0.02, [5, 20])
    same(recording.neural[1], SPIKES[2])


def test_spike_times_in_arrays(tmp_path):
    expected = [[1, 0], [0, 1], [2, 0]]
    by_cell = save(tmp_path / "a.mat", st=cells(np.array([25.0, 0, 20]), np.array([10.0])))
    same(read(by_cell, bin_s=0.01, time_unit="ms", fields={"spike_times": "st"}).neural, expected)
    flat = save(tmp_path / "a.npz", spike_times=[0.025, 0.01, 0, 0.02], spike_clusters=[3, 8, 3, 3])
    same(read(flat, bin_s=0.01).neural, expected)
    grid = cells(*(np.array(times) for times in ([0.0], [0.01], [], [0.015, 0.016], [0.001], []))).reshape(
        3, 2
    )
    settings = {"bin_s": 0.01, "trial_window_s": [0, 0.02], "axes": "trial,channel"}
    recording = read(save(tmp_path / "b.mat", spike_times=grid), **settings)
    same(recording.neural, [[[1, 0], [0, 1]], [[0, 0], [0, 2]], [[1, 0], [0, 0]]])


def test_original_lfads_layout(tmp_path):
    parts = {"train": SPIKES[:9], "valid": SPIKES[9:]}
    arrays = {f"{split}_{kind}": part for split, part in parts.items() for kind in ("data", "truth")}
    recording = read(save(tmp_path / "a.h5", dt=0.5, **arrays))
    same(recording.neural, SPIKES)
    same(recording.true_rates, SPIKES * 0.5)
    assert recording.split.tolist() == ["train"] * 9 + ["valid"] * 3
    with pytest.raises(UserError, match="valid_data has shape"):
        read(save(tmp_path / "b.h5", train_data=SPIKES, valid_data=SPIKES[..., :3]), bin_s=1)


def test_benchmark_layout(tmp_path):
    arrays = {"train_behavior": SPIKES[:9, :16, :2]}
    for name, columns in {"heldin": slice(5), "heldout": slice(5, 7)}.items():
        arrays[f"train_spikes_{name}"] = SPIKES[:9, :16, columns]
        arrays[f"train_spikes_{name}_forward"] = SPIKES[:9, 16:, columns]
        arrays[f"eval_spikes_{name}"] = SPIKES[9:, :16, columns]
    recording = read(save(tmp_path / "a.h5", **arrays), bin_s=0.005)
    expected = SPIKES.astype(float)
    expected[9:, 16:] = np.nan
    same(recording.neural, expected)
    assert recording.split.tolist() == ["train"] * 9 + ["test"] * 3
    assert recording.heldout.tolist() == [False] * 5 + [True] * 2
    assert recording.forward_bins == 4 and (recording.lengths == 20).all()
    assert np.isfinite(recording.behavior).sum() == 9 * 16 * 2


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".npy", ".mat"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_truncated_files(tmp_path, suffix, share):
    path = save(tmp_path / f"a{suffix}", neural=SPIKES)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match="truncated"):
        read(path, bin_s=0.02)


@pytest.mark.parametrize(
    ("shape", "message"), [((10**6,) * 3, "limit"), ((9 * 10**5, 1000, 100), "GB is free")]
)
def test_huge_declared_sizes_are_refused(tmp_path, shape, message, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 8e9}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("neural", shape, "u1", chunks=(1, 100, 100))
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.h5", bin_s=0.02)


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name in ("a.npy", "a.npz"):
        with pytest.raises(UserError, match="pickled"):
            read(save(tmp_path / name, neural=cells(Trap(), Trap())), bin_s=1)
    same(read(save(tmp_path / "b.npz", neural=SPIKES, notes=cells(Trap())), bin_s=1).neural, SPIKES)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bins_s": 0.02}, "Did you mean bin_s"),
        ({"fields": {"behaviour": "x"}}, "Did you mean fields.behavior"),
        ({"fields": {"behavior": "x"}}, "holds: neural"),
        ({"bin_s": 0.04}, "rebin_s"),
        ({"bin_s": -1}, "greater than 0"),
        ({"rebin_s": 0.03}, "whole number"),
        ({"align": "go"}, "data.trials"),
        ({"time_range_s": [0, 1]}, "spike times"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "a.h5", neural=SPIKES, bin_s=0.02), **settings)


def test_the_config_lists_every_setting_with_its_default():
    config = yaml.safe_load((Path(__file__).parents[2] / "conf/data/file.yaml").read_text())
    assert config.pop("fields") == dict.fromkeys(FIELDS)
    defaults = Settings().model_dump(exclude={"fields", "memory_gb"})
    assert {
        name: value for name, value in config.items() if name not in ("defaults", "source", "path")
    } == defaults


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_reading_holds_about_one_float32_copy(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("lfads_suite.data.lazy.BLOCK_VALUES", 1 << 14)
    path = save(tmp_path / f"a{suffix}", neural=np.ones((200, 100, 50)))
    tracemalloc.start()
    recording = read(path, bin_s=0.02)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * recording.neural.nbytes


def test_several_files_get_distinct_names(tmp_path):
    for day in ("a", "b"):
        (tmp_path / day).mkdir()
        save(tmp_path / day / "spikes[1].h5", neural=SPIKES, bin_s=0.02)
    assert len({r.session for r in load_recordings("file", path=str(tmp_path / "*" / "*.h5"))}) == 2
    assert len(load_recordings("file", path=tmp_path / "a" / "spikes[1].h5")) == 1
    with pytest.raises(UserError, match="twice"):
        load_recordings("file", path=[tmp_path / "a" / "spikes[1].h5", tmp_path / "a" / "*.h5"])
    with pytest.raises(UserError, match="does not exist"):
        load_recordings("file", path=tmp_path / "c.h5")


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".mat"])
def test_outputs_keep_ids_and_are_never_overwritten(tmp_path, suffix):
    ids = RNG.permutation(12) + 50
    recording = Recording(neural=SPIKES, bin_s=0.02, trial_id=ids, split=["train", "valid"] * 6)
    path = tmp_path / "new" / f"out{suffix}"
    write_output(path, recording, ({"rates": recording.neural[at : at + 5]} for at in range(0, 12, 5)))
    back = read(path, fields={"neural": "rates"})
    same(back.neural, SPIKES)
    same(back.trial_id, ids)
    same(back.split, recording.split)
    with pytest.raises(UserError, match="never overwritten"):
        write_output(path, recording, [{"rates": recording.neural}])


def test_a_failed_write_leaves_nothing(tmp_path):
    recording = Recording(neural=SPIKES, bin_s=0.02)
    with pytest.raises(ValueError, match="rows"):
        write_output(tmp_path / "out.h5", recording, [{"rates": recording.neural[:5]}])
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match=".nwb"):
        check_output_path(tmp_path / "out.csv")
