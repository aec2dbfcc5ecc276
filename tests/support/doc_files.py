"""Small simulated stand-ins for the files and variables that the docs' examples name."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from support.helpers import toy_recording

from lfads_suite.data.simulators.calcium import simulate_calcium
from lfads_suite.data.writers import write_recording

TRIALS, BINS, CHANNELS, SECONDS = 30, 14, 40, 30.0
NATIVE = ["day0", "new", "a", "b", "c", "first_trials", "monday", "tuesday", "more"]


def recording(seed=0, **fields):
    return toy_recording(TRIALS, BINS, CHANNELS, seed, **fields)


def spike_trains():
    return np.sort(np.random.default_rng(0).uniform(0, SECONDS, (CHANNELS, 400)))


def native(path, seed=0, **fields):
    write_recording(path, replace(recording(seed, **fields), session=path.stem))


def later_days(path):
    for day in (5, 10):
        native(path.with_name(f"day{day}.h5"), seed=day, day=day)


def arrays(path):
    np.savez(path, spikes=recording().neural, vel=recording().behavior)


def matlab_struct(path):
    trials = np.empty(TRIALS, [("binCounts", object)])
    trials["binCounts"] = [trial[: BINS - number % 3] for number, trial in enumerate(recording().neural)]
    scipy.io.savemat(path, {"trialData": trials})


def hdf5(path, **arrays):

    with h5py.File(path, "w") as file:
        file.update(arrays)


def original_lfads(path):
    hdf5(path, train_data=recording().neural, valid_data=recording(1).neural)


def benchmark_tensors(path, phases=("train", "eval")):
    arrays = {}
    for seed, phase in enumerate(phases):
        neural = recording(seed + (phases == ("eval",))).neural
        arrays |= {f"{phase}_spikes_heldin": neural[..., :30], f"{phase}_spikes_heldout": neural[..., 30:]}
    hdf5(path, **arrays)


def nwb(path):
    pynwb = pytest.importorskip("pynwb")
    file = pynwb.NWBFile("simulated", "simulated", datetime(2020, 1, 1, tzinfo=UTC))
    for train in spike_trains():
        file.add_unit(spike_times=train)
    for start in np.arange(SECONDS):
        file.add_trial(start_time=start, stop_time=start + 0.3)
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)


def spike_table():
    trains = spike_trains()
    return pd.DataFrame({"unit": np.indices(trains.shape)[0].ravel(), "time": trains.ravel()})


def kilosort(path):
    path.mkdir()
    spikes = spike_table().sort_values("time")
    np.save(path / "spike_times.npy", (30000 * spikes["time"]).astype(np.uint64))
    np.save(path / "spike_clusters.npy", spikes["unit"])


def traces(path):
    """[channel, time]. Whole counts, since the docs give other values a setting of their own."""
    np.save(path, np.random.default_rng(0).poisson(1.0, (8, 700)))


def suite2p(path):
    (path / "plane0").mkdir(parents=True)
    traces(path / "plane0/spks.npy")


def events(path):
    times = np.sort(np.random.default_rng(0).uniform(0, 130, 40))
    pd.DataFrame({"event": ["plus", "minus"] * 20, "time": times}).to_csv(path, index=False)


FILES = {
    **{f"{name}.h5": partial(native, seed=seed) for seed, name in enumerate(NATIVE)},
    "day30.h5": partial(native, seed=30, day=30),
    "later/*.h5": later_days,
    "a.npz": arrays,
    "a.mat": matlab_struct,
    "lorenz.h5": original_lfads,
    "mc_maze_small.h5": benchmark_tensors,
    "train.h5": partial(benchmark_tensors, phases=("train",)),
    "eval.h5": partial(benchmark_tensors, phases=("eval",)),
    "session.nwb": nwb,
    "new.nwb": nwb,
    "spikes.csv": lambda path: spike_table().to_csv(path, index=False),
    "kilosort4": kilosort,
    "traces.npy": traces,
    "suite2p": suite2p,
    "events.csv": events,
    "calcium.h5": lambda path: write_recording(path, simulate_calcium(700, 8, 4)),
}


def pynapple_variables():
    nap = pytest.importorskip("pynapple")
    times = np.arange(0, SECONDS, 0.01)
    return {
        "units": nap.TsGroup(dict(enumerate(map(nap.Ts, spike_trains())))),
        "intervals": nap.IntervalSet(np.arange(1, 20), np.arange(1, 20) + 0.3),
        "velocity": nap.TsdFrame(times, np.c_[np.sin(times), np.cos(times)]),
    }


def neo_variables():
    neo = pytest.importorskip("neo")
    block = neo.Block()
    for _ in range(2):
        block.segments.append(segment := neo.Segment())
        segment.spiketrains.extend([neo.SpikeTrain(t, units="s", t_stop=SECONDS) for t in spike_trains()[:3]])
    return {"block": block}


def variables(code):
    given = {"spikes": recording().neural, "velocity": recording().behavior, "recording": recording()}
    given |= {
        name: recording(seed, session=name) for seed, name in enumerate(["day30", "monday", "tuesday"], 1)
    }
    if "ls.read(units" in code:
        given |= pynapple_variables()
    if "ls.read(block" in code:
        given |= neo_variables()
    return given
