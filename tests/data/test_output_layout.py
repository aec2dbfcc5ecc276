"""Output files grow with the data and not with its padding, and NWB timestamps increase."""

import h5py
import numpy as np
import pytest
import scipy.io

import lfads_suite as ls
from lfads_suite.data.writers import write_output


def read_rates(path):
    if path.suffix == ".mat":
        return scipy.io.loadmat(path)["rates"]
    with h5py.File(path) if path.suffix == ".h5" else np.load(path) as file:
        return file["rates"][()]


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".mat"])
@pytest.mark.parametrize("continuous", [False, True])
def test_padding_and_pauses_take_no_space(tmp_path, suffix, continuous):
    rng = np.random.default_rng(0)
    if continuous:
        rates = rng.random((30_000, 40), np.float32)
        rates[1500:-1500] = np.nan
    else:
        rates = ls.Recording([rng.random((length, 40)) for length in [40] * 60 + [800]], 0.02).neural
    path = tmp_path / f"output{suffix}"
    write_output(path, ls.Recording(rates, 0.02), ({"rates": part} for part in np.array_split(rates, 7)))
    np.testing.assert_array_equal(read_rates(path), rates)
    assert path.stat().st_size < 1.3 * 4 * np.isfinite(rates).sum()


@pytest.mark.parametrize("spacing_s", [2.0, 0.25], ids=["separate", "overlapping"])
def test_nwb_timestamps_increase_and_each_trial_keeps_its_data(tmp_path, spacing_s):
    pynwb = pytest.importorskip("pynwb")
    rng = np.random.default_rng(0)
    rates, lengths = rng.random((7, 6, 2), np.float32), np.array([6, 2, 5, 6, 4, 6, 3])
    start_s = 5 + spacing_s * rng.permutation(7)
    recording = ls.Recording(rates, 0.1, lengths=lengths, start_s=start_s, alignment_offset_s=-0.2)
    chunks = [{"rates": part, "initial_state": part[:, 0]} for part in np.array_split(rates, 3)]
    write_output(tmp_path / "a.nwb", recording, chunks, {"mode": "filter", "trusted": False})
    assert not pynwb.validate(path=tmp_path / "a.nwb")
    with h5py.File(tmp_path / "a.nwb") as file:
        module, trials = file["processing/lfads_suite"], file["intervals/trials"]
        assert (np.diff(module["rates/timestamps"]) > 0).all()
        indices = trials["input_index"][()]
        np.testing.assert_array_equal(trials["trial_id"], indices)
        np.testing.assert_array_equal(trials["initial_state"], rates[indices, 0])
        np.testing.assert_allclose(trials["start_time" if spacing_s > 1 else "start_s"], start_s[indices])
        for index, row, start in zip(indices, trials["first_row"], trials["start_time"], strict=True):
            length = lengths[index]
            np.testing.assert_array_equal(module["rates/data"][row : row + length], rates[index, :length])
            assert module["rates/timestamps"][row] == start
        metadata = {name: module["metadata"][name][0] for name in ("mode", "trusted", "alignment_offset_s")}
        assert metadata == {"mode": b"filter", "trusted": False, "alignment_offset_s": -0.2}
