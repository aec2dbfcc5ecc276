"""One model of time: units, frame numbers, a clock for each trial, restarts and pauses."""

import numpy as np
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
)

from lfads_suite.data.lazy import LazyArray
from lfads_suite.data.readers import read
from lfads_suite.errors import UserError

TRIALS = make_counts(8, 20, 5)
COUNTS = TRIALS.reshape(-1, 5)
SPIKE_TRIALS, SPIKE_TIMES, SPIKE_UNITS = make_spikes(TRIALS, 0.1)
SESSION_TIMES = SPIKE_TIMES + 2 * SPIKE_TRIALS
ROW_TRIALS, ROW_TIMES = np.repeat(np.arange(8), 20), np.tile(np.arange(20) / 10, 8)
CHANNELS = dict(zip("abcde", COUNTS.T, strict=True))
STARTS = 2.0 * np.arange(8)
EVENT_BINS = 3 + np.arange(8)
ALIGNED = np.stack([trial[event - 2 : event + 5] for trial, event in zip(TRIALS, EVENT_BINS, strict=True)])


def split_units(values):
    return [values[unit == SPIKE_UNITS] for unit in range(5)]


def write_nwb_trials(scale=1):
    nwb = create_nwb(split_units(SESSION_TIMES * scale))
    for start in STARTS * scale:
        nwb.add_trial(start, start + 2.0 * scale)
    return write_nwb("a.nwb", nwb)


# Each gives a path and settings for TRIALS, with a clock for each trial.
TRIAL_SOURCES = {
    "array": lambda: (write_arrays("a.npz", neural=TRIALS), {}),
    "cells": lambda: (write_arrays("a.mat", neural=make_cells(TRIALS)), {"axes": "time,channel"}),
    "stacked array": lambda: (write_arrays("a.mat", counts=COUNTS, trial=ROW_TRIALS + 1), {}),
    "stacked lengths": lambda: (write_arrays("a.npz", neural=COUNTS, lengths=[20] * 8), {}),
    "stacked table": lambda: (
        write_table("a.csv", {"Trial #": ROW_TRIALS + 1, "time": ROW_TIMES} | CHANNELS),
        {},
    ),
    "spike table": lambda: (
        write_table("a.csv", {"sweep": SPIKE_TRIALS + 1, "unit": SPIKE_UNITS, "time": SPIKE_TIMES}),
        {},
    ),
    "long table": lambda: (
        write_table(
            "a.csv",
            {
                "trial": ROW_TRIALS.repeat(5) + 1,
                "time": ROW_TIMES.repeat(5),
                "neuron": np.arange(800) % 5,
                "dff": COUNTS.ravel(),
            },
        ),
        {},
    ),
    "cell a channel": lambda: (
        write_arrays("a.mat", neural=make_cells(TRIALS.transpose(2, 0, 1))),
        {"axes": "channel,trial,time"},
    ),
    "nested vectors": lambda: (
        write_arrays("a.mat", neural=make_cells(make_cells(trial.T) for trial in TRIALS)),
        {"axes": "trial,channel,time"},
    ),
    "spikes of each trial": lambda: (
        write_arrays(
            "a.mat",
            **{
                name: make_cells(values[trial == SPIKE_TRIALS] for trial in range(8))
                for name, values in {"spike_times": SPIKE_TIMES, "ids": SPIKE_UNITS}.items()
            },
        ),
        {"fields": {"spike_units": "ids"}},
    ),
    "spike arrays": lambda: (
        write_arrays("a.npz", spike_times=SPIKE_TIMES, spike_units=SPIKE_UNITS, trial=SPIKE_TRIALS + 1),
        {},
    ),
    "spike cells": lambda: (
        write_arrays(
            "a.mat",
            spike={
                "time": make_cells(split_units(SPIKE_TIMES)),
                "trial": make_cells(split_units(SPIKE_TRIALS + 1)),
            },
        ),
        {"fields": {"spike_times": "spike.time"}},
    ),
}
# The same trials, cut from a session.
SESSION_SOURCES = {
    "cut array": lambda: (
        write_arrays("a.npz", neural=COUNTS),
        {"trials": {"start": STARTS, "stop": STARTS + 2}},
    ),
    "nwb": lambda: (write_nwb_trials(), {}),
    "nwb in ms": lambda: (write_nwb_trials(1000), {"time_unit": "ms"}),
}
SOURCES = TRIAL_SOURCES | SESSION_SOURCES


@pytest.mark.parametrize("source", SOURCES)
def test_behavior_and_events_on_a_clock_for_each_trial(source):
    path, settings = SOURCES[source]()
    trials = np.repeat([3, 1, 2, 8, 4, 5, 7, 6], 81)
    times = np.tile(np.arange(81) / 40, 8)
    behavior = {"trial": trials, "time_s": times, "x": 10 * trials + times}
    events = {"trial": np.arange(8) + 1, "event": ["go"] * 8, "time_s": EVENT_BINS / 10}
    if "nwb" in source:  # whose ids count from zero
        behavior["trial"], events["trial"] = trials - 1, np.arange(8)
    recording = read(path, bin_s=0.1, behavior=behavior, events=events, **settings)
    assert_array_equal(recording.neural, TRIALS)
    assert_allclose(
        recording.behavior[..., 0], 10 * np.arange(1, 9)[:, None] + 0.05 + np.arange(20) / 10, rtol=1e-6
    )
    assert_array_equal(recording.inputs[..., 0], np.eye(20)[EVENT_BINS])


@pytest.mark.parametrize("source", TRIAL_SOURCES)
@pytest.mark.parametrize("event_clock", ["trial", "session"])
def test_a_table_labels_and_aligns_data_that_is_in_trials(source, event_clock):
    path, settings = TRIAL_SOURCES[source]()
    starts = 100 + 7.0 * np.arange(8)
    table = {"trial": np.arange(8) + 1, "start": starts, "condition": np.array(list("abcdefgh"))}
    table["go"] = EVENT_BINS / 10 + starts * (event_clock == "session")
    times = np.arange(99, 160, 0.025)
    settings |= {"align": "go", "trial_window_s": [-0.2, 0.5], "behavior": {"time": times, "x": times}}
    recording = read(
        path, bin_s=0.1, trials={name: values[::-1] for name, values in table.items()}, **settings
    )
    assert_array_equal(recording.neural, ALIGNED)
    assert recording.condition.tolist() == list("abcdefgh")
    assert_allclose(recording.start_s, starts + EVENT_BINS / 10 - 0.2)
    assert_allclose(recording.behavior[:, 0, 0], recording.start_s + 0.05, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "values"),
    [("go_s", EVENT_BINS / 10), ("goTime_ms", EVENT_BINS * 100), ("idx_go", EVENT_BINS + 1)],
)
def test_alignment_on_a_field_of_each_trial(name, values):
    trials = np.zeros(9, [("counts", object), (name, object), ("hand", object), ("hand_times", object)])
    trials[0] = (np.empty(0),) * 4
    times = np.arange(81) / 40
    for index, trial in enumerate(TRIALS):
        trials[index + 1] = (trial[: 16 + index % 4], values[index], times + index, times)
    fields = {"neural": "R.counts", "behavior": "R.hand"}
    recording = read(
        write_arrays("a.mat", R=trials), bin_s=0.1, fields=fields, align=name, trial_window_s=[-0.2, 0.5]
    )
    assert_array_equal(recording.neural, ALIGNED)
    assert_allclose(recording.behavior[:, 2, 0], EVENT_BINS / 10 + 0.05 + np.arange(8), rtol=1e-6)
    assert recording.trial_id.tolist() == list(range(1, 9))
    assert not recording.on_one_clock and recording.alignment_offset_s == -0.2


def test_continuous_data_is_cut_around_events_in_the_file_or_relative_to_the_start():
    settings = {"bin_s": 0.1, "align": "go", "trial_window_s": [-0.2, 0.5]}
    path = write_arrays("a.mat", neural=COUNTS, go=STARTS + EVENT_BINS / 10, condition=np.arange(8) % 2)
    recording = read(path, **settings)
    assert_array_equal(recording.neural, ALIGNED)
    assert_array_equal(recording.condition, np.arange(8) % 2)
    trials = write_arrays("trials.mat", start=STARTS, go=EVENT_BINS / 10)
    assert_array_equal(read(write_arrays("b.npz", neural=COUNTS), trials=trials, **settings).neural, ALIGNED)


@pytest.mark.parametrize("names", [("start", "stop"), ("start_frame", "stop_frame")])
def test_frame_numbers(names):
    frames = np.arange(320)
    trials = dict(zip(names, (40 * np.arange(8), 40 * np.arange(1, 9)), strict=True))
    settings = {"bin_s": 0.1, "trials": trials, "behavior": {"frame": frames, "x": frames}}
    recording = read(write_arrays("a.npz", neural=COUNTS), sample_rate_hz=20, **settings)
    assert_array_equal(recording.neural, TRIALS)
    assert_allclose(recording.behavior.ravel(), frames[::2] + 0.5, rtol=1e-6)
    with pytest.raises(UserError, match="sample_rate_hz"):
        read("a.npz", **settings)


@pytest.mark.parametrize("scale", [1, 30000])
def test_trials_beside_sample_numbers_may_be_in_seconds_or_samples(scale):
    path = write_arrays(
        "sorted", spike_times=(SESSION_TIMES * 30000).astype(np.uint64), spike_clusters=SPIKE_UNITS
    )
    trials = {"start": STARTS * scale, "stop": (STARTS + 2) * scale}
    assert_array_equal(read(path, bin_s=0.1, sample_rate_hz=30000, trials=trials).neural, TRIALS)


def test_time_unit_for_a_side_table_leaves_an_nwb_file_in_seconds():
    behavior = {"time": np.arange(0, 16001, 25), "x": np.arange(0, 16001, 25) / 1000}
    recording = read(write_nwb_trials(), bin_s=0.1, time_unit="ms", behavior=behavior)
    assert_array_equal(recording.neural, TRIALS)
    assert_allclose(recording.behavior[:, 0, 0], STARTS + 0.05, rtol=1e-6)


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_arrays("a.npz", neural=COUNTS, time=ROW_TIMES),
        lambda: write_arrays("a.mat", counts=COUNTS, trialNum=ROW_TRIALS),
        lambda: write_table("a.csv", {"time": ROW_TIMES} | CHANNELS),
        lambda: write_table("a.csv", {"unit": SPIKE_UNITS, "time": SPIKE_TIMES}),
        lambda: write_arrays("a.mat", spike_times=make_cells(split_units(SPIKE_TIMES))),
        lambda: write_nwb("a.nwb", create_nwb(split_units(SPIKE_TIMES))),
    ],
)
def test_a_restarting_clock_or_a_trial_vector_gives_trials(write):
    assert_array_equal(read(write(), bin_s=0.1).neural, TRIALS)


def test_restarts_that_cannot_be_matched_are_an_error():
    keep_mask = (SPIKE_UNITS != 0) | (SPIKE_TRIALS != 3)
    path = write_arrays("a.npz", spike_times=SPIKE_TIMES[keep_mask], spike_units=SPIKE_UNITS[keep_mask])
    with pytest.raises(UserError, match="start over.*fields.trial_id"):
        read(path, bin_s=0.1)
    columns = {"trial": SPIKE_TRIALS % 4, "set": SPIKE_TRIALS // 4, "unit": SPIKE_UNITS, "time": SPIKE_TIMES}
    with pytest.raises(UserError, match="several trials share an id"):
        read(write_table("a.csv", columns), bin_s=0.1)
    assert_array_equal(read("a.csv", bin_s=0.1, fields={"trial_id": ["set", "trial"]}).neural, TRIALS)
    trials = {"start": STARTS % 8, "stop": STARTS % 8 + 2}
    with pytest.raises(UserError, match="times of the trials start over"):
        read(write_arrays("b.npz", neural=COUNTS), bin_s=0.1, trials=trials)


@pytest.mark.parametrize("seed", range(5))
def test_times_on_one_clock_may_come_in_any_order(seed):
    rng = np.random.default_rng(seed)
    by_trial = np.argsort(rng.permutation(8)[SPIKE_TRIALS], kind="stable")
    for order in (rng.permutation(len(SPIKE_UNITS)), by_trial):
        path = write_arrays("a.npz", spike_times=SESSION_TIMES[order], spike_units=SPIKE_UNITS[order])
        assert_array_equal(read(path, bin_s=0.1).neural, COUNTS)
    for order in (rng.permutation(160), np.argsort(rng.permutation(8)[ROW_TRIALS], kind="stable")):
        path = write_table(
            "a.csv", {"time": order / 10} | {name: values[order] for name, values in CHANNELS.items()}
        )
        assert_array_equal(read(path).neural, COUNTS)


def test_trials_and_units_that_are_numbered_within_groups():
    columns = {"condition": SPIKE_TRIALS // 4, "trial": SPIKE_TRIALS % 4, "time": SPIKE_TIMES}
    columns |= {"area": np.where(SPIKE_UNITS < 3, "M1", "S1"), "unit": SPIKE_UNITS % 3}
    recording = read(write_table("a.csv", columns), bin_s=0.1)
    assert_array_equal(recording.neural, TRIALS)
    assert recording.condition.tolist() == [0] * 4 + [1] * 4
    assert recording.channel_id.tolist() == ["M1-0", "M1-1", "M1-2", "S1-0", "S1-1"]


def test_trials_on_the_session_clock_leave_out_the_time_between_them():
    spikes = {"trial": SPIKE_TRIALS, "unit": SPIKE_UNITS, "time": SPIKE_TIMES + 5 * SPIKE_TRIALS}
    for columns in (spikes, {"trial": ROW_TRIALS, "time": ROW_TIMES + 5 * ROW_TRIALS} | CHANNELS):
        recording = read(write_table("a.csv", columns), bin_s=0.1)
        assert_array_equal(recording.neural, TRIALS)
        assert_allclose(recording.start_s, 5 * np.arange(8), atol=1e-9)


def test_unequal_trials_of_spikes_are_not_padded_with_silence():
    lengths = np.array([20, 10] * 4)
    keep_mask = lengths[SPIKE_TRIALS] / 10 > SPIKE_TIMES
    columns = {"trial": SPIKE_TRIALS, "unit": SPIKE_UNITS, "time": SPIKE_TIMES}
    recording = read(
        write_table("a.csv", {name: values[keep_mask] for name, values in columns.items()}), bin_s=0.1
    )
    assert_array_equal(recording.lengths, lengths)


@pytest.mark.parametrize(
    ("bin_s", "form"), [(0.005, "%.2f"), (0.015, "%.2f"), (0.02, "%.3g"), (1 / 30, "%.1f")]
)
def test_rounded_and_missing_times_lose_no_rows(bin_s, form):
    counts = make_counts(3000, 3)
    times = [form % (index * bin_s) if index % 500 != 7 else "" for index in range(3000)]
    recording = read(write_table("a.csv", {"time": times} | dict(zip("abc", counts.T, strict=True))))
    assert_array_equal(recording.neural, counts)
    assert recording.bin_s == pytest.approx(bin_s, rel=1e-12)


def test_a_pause_is_missing_and_takes_no_memory(monkeypatch, caplog):
    expected = np.concatenate([COUNTS[:80], np.full((60_000, 5), np.nan), COUNTS[80:]])
    spike_times = SESSION_TIMES + 6000 * (SPIKE_TRIALS >= 4)
    spikes = write_arrays("a.npz", spike_times=spike_times, spike_units=SPIKE_UNITS)
    rows = write_arrays("b.npz", neural=COUNTS, t=np.arange(160) / 10 + 6000 * (ROW_TRIALS >= 4))
    monkeypatch.setattr("lfads_suite.data.readers.assemble.MAX_PAUSE_BYTES", 10**6)
    for path in (spikes, rows):
        caplog.clear()
        neural = read(path, bin_s=0.1).neural
        assert isinstance(neural, LazyArray) and "pauses of 6000" in caplog.text
        assert_array_equal(neural[:], expected)


@pytest.mark.parametrize("stray", [2**64 - 10, 2**32 - 10])
def test_a_stray_spike_does_not_stretch_the_recording(stray, caplog):
    samples = np.append(np.array([stray], np.uint64), (SESSION_TIMES * 30000).astype(np.uint64))
    path = write_arrays("sorted", spike_times=samples, spike_clusters=np.append(0, SPIKE_UNITS))
    assert_array_equal(read(path, bin_s=0.1, sample_rate_hz=30000).neural, COUNTS)
    assert "Leaving out 1 " in caplog.text


def test_milliseconds_are_not_taken_for_sample_numbers():
    samples = (SESSION_TIMES * 30000).astype(np.uint64)
    path = write_arrays("sorted", spike_times=samples, spike_clusters=SPIKE_UNITS)
    settings = {
        "bin_s": 0.1,
        "sample_rate_hz": 30000,
        "trials": {"start": STARTS * 1000, "stop": STARTS * 1000 + 2000},
    }
    with pytest.raises(UserError, match="not in seconds"):
        read(path, **settings)
    assert_array_equal(read(path, time_unit="ms", **settings).neural, TRIALS)


def test_a_signal_named_like_a_block_does_not_divide_trials():
    times = np.tile(np.arange(81) / 40, 8)
    behavior = {"trial": np.repeat(np.arange(8), 81), "time": times, "run": times}
    recording = read(write_arrays("a.npz", neural=TRIALS), bin_s=0.1, behavior=behavior)
    assert_allclose(recording.behavior[..., 0], np.tile(0.05 + np.arange(20) / 10, (8, 1)), rtol=1e-6)


def test_a_table_on_the_clock_of_the_rows_cuts_them_despite_a_trial_vector():
    path = write_arrays("a.npz", neural=COUNTS, trial=ROW_TRIALS)
    for go in (STARTS + EVENT_BINS / 10, EVENT_BINS / 10):
        recording = read(path, bin_s=0.1, trials={"go": go}, align="go", trial_window_s=[-0.2, 0.5])
        assert_array_equal(recording.neural, ALIGNED)
    np.save("spans.npy", STARTS[:4, None] + [1, 3])
    assert_array_equal(read(path, bin_s=0.1, trials="spans.npy").neural, COUNTS[10:90].reshape(4, 20, 5))
    labels = write_table("labels.csv", {"condition": list("abcdefgh")})
    assert read(path, bin_s=0.1, trials=labels).condition.tolist() == list("abcdefgh")


def test_behavior_of_trials_in_arrays_and_rows():
    times = np.arange(81) / 40
    path = write_arrays("a.npz", neural=TRIALS, behavior=times + STARTS[:, None], behavior_times=times)
    expected = (0.05 + np.arange(160) / 10).reshape(8, 20, 1)
    assert_allclose(read(path, bin_s=0.1).behavior, expected, rtol=1e-6)
    rows = {"trial": ROW_TRIALS, "x": expected.ravel()}
    assert_allclose(read(path, bin_s=0.1, behavior=rows).behavior, expected, rtol=1e-6)
