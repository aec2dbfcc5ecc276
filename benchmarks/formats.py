"""Time and peak memory of `read`, `inspect` and `infer` on one recording in each file format.

python benchmarks/formats.py FOLDER --trials 100 3000

The files are made in FOLDER unless they are there. The model is PCA, so that `infer` mostly reads and writes.
Each call runs in a fork of a process that has imported everything; memory is what the call adds.
"""

import argparse
import contextlib
import importlib
import io
import logging
import multiprocessing
import resource
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pynwb
import scipy.io

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.config import flatten

BINS, CHANNELS, BIN_S = 60, 200, 0.02
SOURCES = {
    "HDF5": ("a.h5", {}),
    "NPZ": ("a.npz", {}),
    "MAT v5, struct array": ("v5.mat", {}),
    "MAT v7.3, struct array": ("v73.mat", {}),
    "NWB units, 1 kHz behaviour": ("units.nwb", {}),
    "NWB compressed series": ("series.nwb", {"fields": {"neural": "counts"}}),
    "Kilosort": ("kilosort", {"sample_rate_hz": 30000}),
    "CSV of spikes": ("spikes.csv", {}),
    "CSV of bins": ("bins.csv", {}),
}


def make_files(directory, n_trials):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(0.02, 0.5, CHANNELS), (n_trials, BINS, CHANNELS)).astype(np.uint8)
    flat = counts.reshape(-1, CHANNELS)
    (directory / "kilosort").mkdir(parents=True)
    with h5py.File(directory / "a.h5", "w") as file:
        file["neural"] = counts
    np.savez(directory / "a.npz", neural=counts)

    members = {"neural": [trial[: BINS - index % 9] for index, trial in enumerate(counts)]}
    members |= {name: np.ones((n_trials, 1, 1)) for name in "abcdefg"}
    struct = np.array(list(zip(*members.values(), strict=True)), [(name, object) for name in members])
    scipy.io.savemat(directory / "v5.mat", {"R": struct}, do_compression=True)
    with h5py.File(directory / "v73.mat", "w", userblock_size=512) as file:
        for name, cells in members.items():
            stored = [[file.create_dataset(f"#refs#/{name}{i}", data=c.T).ref] for i, c in enumerate(cells)]
            file[f"R/{name}"] = np.array(stored, h5py.ref_dtype)

    rows, units = np.divmod(np.repeat(np.arange(flat.size), flat.ravel()), CHANNELS)
    times = (rows + rng.random(len(rows))) * BIN_S
    order = np.argsort(times)
    times, units = times[order], units[order]
    np.save(directory / "kilosort/spike_times.npy", (times * 30000).astype(np.uint64))
    np.save(directory / "kilosort/spike_clusters.npy", units.astype(np.int32))
    names = [f"u{unit}" for unit in range(CHANNELS)]
    spikes = pd.DataFrame({"unit": pd.Categorical.from_codes(units, names), "time": times.round(5)})
    spikes.to_csv(directory / "spikes.csv", index=False)
    pd.DataFrame(flat, columns=names).to_csv(directory / "bins.csv", index=False)

    for name in ("units", "series"):
        nwb = pynwb.NWBFile(name, name, datetime(2020, 1, 1, tzinfo=UTC))
        for start in np.arange(n_trials) * BINS * BIN_S:
            nwb.add_trial(start_time=start, stop_time=start + BINS * BIN_S)
        if name == "series":
            data = pynwb.H5DataIO(flat.astype("f4"), compression="gzip", chunks=(min(len(flat), 40000), 64))
            nwb.add_acquisition(pynwb.TimeSeries(name="counts", data=data, rate=1 / BIN_S, unit=""))
        else:
            trains = pynwb.core.VectorData("spike_times", "", times[np.argsort(units, kind="stable")])
            index = pynwb.core.VectorIndex("spike_times_index", np.cumsum(np.bincount(units)), trains)
            nwb.units = pynwb.misc.Units(name="units", id=np.arange(CHANNELS), columns=[trains, index])
            hand = rng.standard_normal((len(flat) * 20, 3), np.float32)
            nwb.add_acquisition(pynwb.TimeSeries(name="behavior", data=hand, rate=1000.0, unit=""))
        with pynwb.NWBHDF5IO(directory / f"{name}.nwb", "w") as file:
            file.write(nwb)
    ls.fit("pca", ls.Recording(counts[:100], BIN_S), run_dir=directory / "run", trainer="cpu", logger="none")


def forked(function, *arguments, **keywords):
    """The seconds and added megabytes of a call."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def measure():
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        with contextlib.redirect_stdout(quiet := io.StringIO()), contextlib.redirect_stderr(quiet):
            function(*arguments, **keywords)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        results.put(f"{time.perf_counter() - start:.2f} s, {(peak - before) / 1e6:.0f} MB")

    process = context.Process(target=measure)
    process.start()
    process.join()
    return "failed" if process.exitcode else results.get()


def report(directory):
    def infer(data, suffix=".h5"):
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            given = [
                f"checkpoint={directory / 'run/best.ckpt'}",
                f"output={scratch}/out{suffix}",
                "device=cpu",
            ]
            return forked(cli.main, ["infer", *data, *given])

    ls.read(directory / "kilosort", bin_s=1, sample_rate_hz=30000)  # loads the binning kernel
    for label, (name, settings) in SOURCES.items():
        data = [f"data.path={directory / name}", f"data.bin_s={BIN_S}"]
        data += [f"data.{key}={value}" for key, value in flatten(settings)]
        cells = [
            forked(ls.read, directory / name, bin_s=BIN_S, **settings),
            forked(cli.main, ["inspect", *data]),
            infer(data),
        ]
        print(f"| {label} | {' | '.join(cells)} |")
    for suffix in (".npz", ".mat", ".nwb"):
        print(
            f"| HDF5 to {suffix} | | | {infer([f'data.path={directory}/a.h5', f'data.bin_s={BIN_S}'], suffix)} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 3000])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for module in ("workflows.infer", "workflows.inspect", "data.readers.nwb", "data.readers.tables"):
        importlib.import_module(f"lfads_suite.{module}")
    for count in options.trials:
        if not (directory := options.directory.resolve() / str(count)).exists():
            forked(make_files, directory, count)
        print(f"\n| {count} trials | read | inspect | infer |\n|---|---|---|---|")
        report(directory)
