"""The instabilities of a chronic recording, laid on a simulation or on a real recording."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lfads_suite.data.readers import read
from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.lorenz import sample_poisson_counts, simulate_lorenz
from lfads_suite.data.units import infer_support
from lfads_suite.errors import UserError


class Drift(NamedTuple):
    """The daily rate of each type of instability."""

    lost: float = 0.01  # a channel's daily probability of becoming silent
    swapped: float = 0.03  # its daily probability of being swapped with another
    retuned: float = 0.02  # the fraction of its activity that moves to another channel each day, on average
    gain: float = (
        0.08  # the standard deviation of its log gain after one day; it grows with the root of the days
    )
    baseline: float = (
        0.08  # the standard deviation of its added baseline, as a fraction of the mean, likewise
    )


def apply_drift(recording: Recording, day: float, drift: Drift | None = None, seed: int = 0) -> Recording:
    """The recording as it would be `day` days later. With one seed, a later day carries on from an earlier one.

    Counts stay counts: they are redrawn from `true_rates` where those are known, and moved spike by spike
    otherwise. Behaviour, ids and missing values stay as they are.
    """
    drift = drift or Drift()
    for name, value in {"day": day, **drift._asdict()}.items():
        if not (isinstance(value, int | float | np.number) and 0 <= value < np.inf):
            raise UserError(f"The drift's {name} is {value!r}. It must be a number, zero or more.")
    neural, channel_count = np.asarray(recording.neural[:]), recording.n_channels
    rng, noise = np.random.default_rng(seed), np.random.default_rng([seed, round(1000 * day)])
    is_active = rng.exponential(size=channel_count) >= drift.lost * day
    pairs = rng.permutation(channel_count)[: channel_count // 2 * 2].reshape(-1, 2)
    pairs = pairs[rng.exponential(size=len(pairs)) < drift.swapped * day]
    order = np.arange(channel_count)
    order[pairs] = pairs[:, ::-1]
    donor = rng.permutation(channel_count)
    transfer_fraction = -np.expm1(-drift.retuned * day * rng.exponential(size=channel_count))
    gain = np.exp(drift.gain * np.sqrt(day) * rng.normal(size=channel_count))
    baseline = (
        drift.baseline * np.sqrt(day) * np.abs(rng.normal(size=channel_count)) * np.nanmean(np.abs(neural))
    )

    def remap_channels(values: np.ndarray, transferred: np.ndarray) -> np.ndarray:
        return (values - transferred + transferred[..., donor])[..., order]

    def apply_linear_drift(values: np.ndarray) -> np.ndarray:
        return (remap_channels(values, values * transfer_fraction) * gain + baseline) * is_active

    values, rates = np.nan_to_num(neural), recording.true_rates
    rates = None if rates is None else apply_linear_drift(np.nan_to_num(rates[:]))
    if infer_support(neural) != "counts":
        values = apply_linear_drift(values)
    elif rates is not None:
        values = sample_poisson_counts(rates, noise)
    else:
        counts = values.astype(np.int64)
        counts = remap_channels(counts, noise.binomial(counts, transfer_fraction))
        counts = counts * (gain // 1) + noise.binomial(counts, gain % 1)
        values = (counts + noise.poisson(baseline, counts.shape)) * is_active
    return replace(
        recording,
        neural=np.where(np.isnan(neural), np.nan, values),
        true_rates=rates,
        day=(recording.day or 0) + day,
        session=f"{recording.session}-day{day:g}",
    )


def simulate_drift(
    days: Sequence[float] = (0,),
    path: str | None = None,
    n_trials: int = 240,
    n_bins: int = 40,
    n_channels: int = 60,
    bin_s: float = 0.02,
    rate_hz: float = 15.0,
    lost: float = Drift().lost,
    swapped: float = Drift().swapped,
    retuned: float = Drift().retuned,
    gain: float = Drift().gain,
    baseline: float = Drift().baseline,
    seed: int = 0,
) -> list[Recording]:
    """One recording a day, from the native file at `path` or else from a Lorenz system of the given size."""
    if path is None:
        first = simulate_lorenz(n_trials, n_bins, n_channels, n_trials, bin_s, rate_hz, seed)
        first = replace(first, condition=None)
    else:
        first = read(path)
    days = list(days) if isinstance(days, list | tuple | range) else [days]  # type: ignore[list-item]
    if not days:
        raise UserError("data.days is empty. List the days to simulate, for example [0] or [5,10,20].")
    return [apply_drift(first, day, Drift(lost, swapped, retuned, gain, baseline), seed) for day in days]
