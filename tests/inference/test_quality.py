"""Faults lower `signal_quality` and leave the decoded behaviour bounded; drift and rest lower it little."""

from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from support.helpers import assert_same_outputs, quick_fit
from support.streams import run_stream

import lfads_suite as ls

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
CHANNELS, FAULT_BINS = 30, 30
RNG = np.random.default_rng(0)
FAULTS = {
    "burst": lambda values: np.full_like(values, 10_000),
    "noisy burst": lambda values: RNG.poisson(10_000, values.shape),
    "few channels": lambda values: np.where(np.arange(values.shape[1]) < 3, 10_000, values),
    "dead": np.zeros_like,
    "missing": lambda values: np.full_like(values, np.nan),
}


def simulate(kind, seed, bin_count=200, gain=1.0):
    """Return the activity and the behaviour."""
    rng = np.random.default_rng(seed)
    latents = lfilter([0.37], [1, -0.93], rng.normal(size=(bin_count, 2)), axis=0)
    rates = gain * np.exp(0.4 * latents @ np.random.default_rng(99).normal(size=(2, CHANNELS)) - 0.5)
    neural = {
        "counts": rng.poisson(rates),
        "hz": rng.poisson(rates) / 0.045,
        "traces": 150 + rates + rng.normal(size=rates.shape),
        "power": rng.gamma(4, rates / 4),
    }[kind]
    return neural.astype(np.float32), latents


@pytest.fixture(
    scope="module", params=["counts kalman", "hz dfine", "traces kalman", "power dfine", "counts fa"]
)
def case(request):
    kind, name = request.param.split()
    neural, behavior = simulate(kind, 0, 1000)
    settings = {"likelihood": "gamma"} if kind == "power" else {}
    return kind, quick_fit(ls.Recording(neural, 0.045, behavior=behavior), name, **settings).eval(), behavior


@pytest.mark.parametrize("start", [0, 50])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_lowers_the_quality_until_it_ends(case, fault, start):
    (kind, model, behavior), bins = case, slice(start, start + FAULT_BINS)
    neural = simulate(kind, 1)[0]
    neural[bins] = FAULTS[fault](neural[bins])
    if (fault, start) == ("noisy burst", 0) and kind in ("traces", "power"):
        with pytest.raises(ls.UserError, match="units"):  # nothing distinguishes it from another unit
            run_stream(model, neural)
        return
    streamed = run_stream(model, neural)
    quality = streamed.signal_quality
    assert quality[bins][10:].max() < 0.2 and 0 <= quality.min() <= quality.max() <= 1
    assert (quality[:start] > 0.9).all() and (quality[bins.stop + 60 :] > 0.9).all()
    assert (
        abs(streamed.behavior - (behavior.max(0) + behavior.min(0)) / 2) <= np.ptp(behavior, axis=0)
    ).all()
    assert_same_outputs(streamed, model.infer(neural, "filter"), 1e-3)


def test_drift_and_rest_lower_the_quality_little(case):
    kind, model, _ = case
    for gain in (0.25, np.random.default_rng(0).lognormal(0, 0.4, CHANNELS)):
        assert np.quantile(run_stream(model, simulate(kind, 2, gain=gain)[0]).signal_quality, 0.05) > 0.85


def test_excessive_counts_are_missing_values():
    neural, behavior = simulate("counts", 0, 1000)
    model = quick_fit(ls.Recording(neural, 0.045, behavior=behavior), "kalman")
    burst, missing = neural[:100].copy(), neural[:100].copy()
    burst[40:60, :3], missing[40:60, :3] = 10_000, np.nan
    for mode in model.modes:
        assert_same_outputs(model.infer(burst, mode), model.infer(missing, mode), 1e-5)


@pytest.mark.parametrize("name", ["dfine", "kalman", "lfads", "ensemble", "smoothing"])
def test_a_checkpoint_without_statistics_has_a_quality(name):
    model, trials = ls.load(FIXTURES / f"{name}.ckpt"), ls.read(FIXTURES / "recording.h5")
    bins = np.resize(np.flatnonzero(~np.isnan(trials.neural).any(-1)), 80)
    neural, inputs = (
        None if x is None else x.reshape(-1, x.shape[-1])[bins] for x in (trials.neural, trials.inputs)
    )
    neural[30:50], neural[-1] = 0, 10_000
    quality = run_stream(model, neural, inputs).signal_quality
    assert quality[:30].min() > 0.9 and quality[49] < 0.2 and quality[-2] > 0.9 and quality[-1] < 0.01
