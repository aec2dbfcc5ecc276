"""Small files of each format for the tests of the readers. They are written to the working directory."""

from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io


def make_counts(*shape, seed=0):
    """Poisson counts whose mean differs between the channels of the last axis."""
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.permutation(np.linspace(0.5, 4, shape[-1])), shape).astype(float)


def make_spikes(counts, bin_s, seed=0):
    """The index arrays of `counts` for each spike, with a time within its bin in place of the bin."""
    *trials, bins, units = (
        np.repeat(index.ravel(), counts.ravel().astype(int)) for index in np.indices(counts.shape)
    )
    jitter = np.random.default_rng(seed).uniform(0.1, 0.9, len(bins))
    order = np.lexsort((bins + jitter, *trials))
    return [values[order] for values in (*trials, (bins + jitter) * bin_s, units)]


def make_cells(items):
    return np.fromiter(items, object)


def write_arrays(name, **arrays):
    """Write .mat, .npz or .h5, or a directory of .npy files if `name` has no suffix."""
    match Path(name).suffix:
        case ".mat":
            scipy.io.savemat(name, arrays)
        case ".npz":
            np.savez(name, **arrays)
        case ".h5":
            with h5py.File(name, "w") as file:
                file.update(arrays)
        case _:
            Path(name).mkdir(parents=True)
            for key, values in arrays.items():
                np.save(Path(name, key + ".npy"), values)
    return name


def write_text(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_table(name, columns):
    rows = [",".join(map(str, row)) for row in zip(*columns.values(), strict=True)]
    return write_text(name, "\n".join([",".join(columns), *rows, ""]))


def create_nwb(trains=()):
    nwb = pytest.importorskip("pynwb").NWBFile("test", "test", datetime(2020, 1, 1, tzinfo=UTC))
    for times in trains:
        nwb.add_unit(spike_times=times)
    return nwb


def write_nwb(name, nwb):
    with pytest.importorskip("pynwb").NWBHDF5IO(name, "w") as io:
        io.write(nwb)
    return name
