"""Input in other units than the training data is refused, and drift, rest and artefacts are not."""

import numpy as np
import pytest
from scipy.signal import lfilter

import lfads_suite as ls
from lfads_suite.data.bins import BinChecker
from lfads_suite.data.module import RecordingDataModule

BIN_S = 0.02


def simulate_counts(seed, gain=1.0):
    rng = np.random.default_rng(seed)
    latents = lfilter([0.37], [1, -0.93], rng.normal(size=(600, 3)), axis=0)
    return rng.poisson(gain * np.exp(0.4 * latents @ np.random.default_rng(99).normal(size=(3, 30)) - 1))


def simulate_traces(seed, gain=1.0):
    noise = np.random.default_rng(seed).normal(size=(600, 30))
    return 150 + lfilter([1], [1, -0.9], simulate_counts(seed, gain), axis=0) + noise


def add_artefacts(values):
    values = values.astype(float)
    values[:5] = 40 * values[:5] + 200
    values[100::50] = 1000
    return values


def check_array(layout, values):
    layout.match(ls.Recording(values, BIN_S))


def check_stream(layout, values):
    checker = BinChecker(layout, 0, check_units=True)
    for row in values:
        checker.check_neural(row)


def make_layout(values):
    return RecordingDataModule([ls.Recording(values, BIN_S)]).layout


@pytest.mark.parametrize("check", [check_array, check_stream])
@pytest.mark.parametrize(
    ("simulate", "convert"),
    [
        (simulate_counts, lambda x: x / BIN_S),
        (simulate_counts, lambda x: x / 0.045),
        (simulate_counts, lambda x: 2 * x),
        (simulate_counts, lambda x: x / 10),
        (simulate_counts, lambda x: (x - x.mean(0)) / x.std(0)),
        (simulate_traces, lambda x: x / 150),
        (simulate_traces, lambda x: x - x.mean(0)),
        (simulate_traces, lambda x: x + 500),
        (simulate_traces, lambda x: 150 + 100 * (x - 150)),
        (simulate_traces, lambda x: simulate_counts(1)),
    ],
)
def test_other_units_are_refused(simulate, convert, check):
    layout, converted = make_layout(simulate(0)), convert(simulate(1))
    with pytest.raises(ls.UserError, match="not in the units.*check_units=false"):
        check(layout, converted)
    assert layout.match(ls.Recording(converted, BIN_S), check_units=False).session == 0


@pytest.mark.parametrize("check", [check_array, check_stream])
@pytest.mark.parametrize("simulate", [simulate_counts, simulate_traces])
def test_drift_rest_and_artefacts_are_accepted(simulate, check):
    layout = make_layout(simulate(0))
    for seed in range(1, 6):
        drift = np.random.default_rng(seed).lognormal(0.5, 0.7, 30)
        gaps = np.where(np.random.default_rng(seed).random((600, 30)) < 0.6, np.nan, simulate(seed))
        rest, single_bin = simulate(seed, 0.01), 50 * simulate(seed)[:1]
        for values in (simulate(seed, drift), rest, add_artefacts(simulate(seed)), gaps, single_bin):
            check(layout, values)
    with pytest.raises(ls.UserError, match="units"):
        check(layout, 50 * simulate(1))


@pytest.mark.parametrize("check", [check_array, check_stream])
@pytest.mark.parametrize("unit", [50, 1 / 0.045])
def test_scaled_counts_may_change_as_much_as_counts(unit, check):
    rng = np.random.default_rng(0)
    layout = make_layout(unit * rng.poisson(60, (600, 30)))
    for mean in (0.1, 300):
        check(layout, unit * rng.poisson(mean, (600, 30)))
    for scale in (1, 2 * unit):
        with pytest.raises(ls.UserError, match="units"):
            check(layout, scale * rng.poisson(1 if scale == 1 else 300, (600, 30)))
