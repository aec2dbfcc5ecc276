"""A signal's type decides how it is resampled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reader_files import create_nwb, make_counts, write_arrays, write_nwb

from lfads_suite.data.readers import read
from lfads_suite.data.resampling import Samples

COUNTS = make_counts(100, 4)


@pytest.mark.parametrize(
    ("values", "reduce"),
    [(COUNTS, np.sum), (COUNTS + 0.5, np.mean), (COUNTS - 2, np.mean), (COUNTS * 10, np.mean)],
    ids=["counts", "fluorescence", "signed", "hertz"],
)
def test_rebinning_sums_counts_only(values, reduce):
    path = write_arrays("a.npz", neural=values, bin_s=0.1)
    assert_allclose(read(path, rebin_s=0.2).neural, reduce(values.reshape(50, 2, 4), axis=1))
    averaged = read(path, rebin_s=0.2, signal_types={"neural": "continuous"})
    assert_allclose(averaged.neural, values.reshape(50, 2, 4).mean(axis=1))


@pytest.mark.parametrize(
    ("period", "lower_bound"), [(360, 0), (360, -180), (2 * np.pi, 0), (2 * np.pi, -np.pi)]
)
def test_angles_are_averaged_on_the_circle(period, lower_bound):
    pynwb = pytest.importorskip("pynwb")

    def get_angles(times):
        return (0.37 * period * times + 0.01) % period + lower_bound

    times, centers = np.arange(401) / 40, 0.05 + np.arange(100) / 10
    nwb = create_nwb([np.arange(100) / 10])
    series = pynwb.behavior.SpatialSeries(
        name="x", data=get_angles(times), reference_frame="north", rate=40.0
    )
    nwb.create_processing_module("behavior", "").add(pynwb.behavior.CompassDirection(series))
    path = write_arrays("a.npz", neural=COUNTS, head_direction=get_angles(centers))
    for recording in (
        read(write_nwb("a.nwb", nwb), bin_s=0.2),
        read(path, bin_s=0.1, rebin_s=0.2, fields={"behavior": "head_direction"}),
        read(path, bin_s=0.1, rebin_s=0.2, behavior={"time": times, "heading": get_angles(times)}),
    ):
        assert_allclose(recording.behavior[:, 0], get_angles(0.1 + np.arange(50) / 5), atol=1e-5 * period)


def test_nwb_steps_are_held_and_events_counted():
    pynwb = pytest.importorskip("pynwb")
    nwb, times = create_nwb([np.arange(10) + 0.5]), [1.0, 2.0, 2.5, 8.0]
    values = np.array([2.0, 4, 0, 1])
    nwb.add_stimulus(
        pynwb.TimeSeries(name="light", data=values, unit="", timestamps=times, continuity="step")
    )
    nwb.add_stimulus(
        pynwb.TimeSeries(name="drops", data=values + 1, unit="", timestamps=times, continuity="instantaneous")
    )
    nwb.add_stimulus(pynwb.misc.IntervalSeries(name="tone", data=[1, -1, 1, -1], timestamps=times))
    nwb.add_stimulus(
        pynwb.misc.AbstractFeatureSeries(
            name="grating", data=values[:, None], features=["contrast"], feature_units=["1"], timestamps=times
        )
    )
    recording = read(
        write_nwb("a.nwb", nwb), bin_s=1, fields={"inputs": ["light", "grating", "drops", "tone"]}
    )
    held = [np.nan, 2, 2, 0, 0, 0, 0, 0, 1, 1]
    counted, tone = [0, 3, 6, 0, 0, 0, 0, 0, 2, 0], [np.nan, 1, 0.5, 1, 1, 1, 1, 1, 0, 0]
    assert_array_equal(recording.inputs.T, [held, held, counted, tone])
    assert recording.input_names.tolist() == ["light", "contrast", "drops", "tone"]


def test_a_setting_gives_the_type_of_a_column():
    behavior = {"time": [0, 1, 2, 3], "target": [0, 4, 8, 0], "x": [0, 4, 8, 0]}
    path = write_arrays("a.npz", neural=COUNTS[:6], bin_s=0.5)
    recording = read(path, behavior=behavior, signal_types={"target": "step"})
    assert_array_equal(recording.behavior.T, [[0, 0, 4, 4, 8, 8], [1, 3, 5, 7, 6, 2]])


@pytest.mark.parametrize("seed", range(10))
def test_steps_and_counts_equal_a_dense_reference(seed):
    rng = np.random.default_rng(seed)
    ticks, values = np.sort(rng.choice(1000, 40, replace=False)), rng.normal(size=40)
    held, impulses = (
        np.append(np.nan, values)[np.searchsorted(ticks, np.arange(1000), "right")],
        np.zeros(1000),
    )
    impulses[ticks] = values
    samples = Samples(7 + ticks / 1000, np.c_[values, values], ["step", "count"])
    expected = np.c_[held.reshape(50, 20).mean(axis=1), impulses.reshape(50, 20).sum(axis=1)]
    assert_allclose(samples.compute_bins(7.0, 0.02, 0, 50), expected, atol=1e-9)
    assert_allclose(samples.compute_bins(7.0, 0.02, 13, 15), expected[13:15], atol=1e-9)
