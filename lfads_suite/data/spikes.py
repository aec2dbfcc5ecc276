"""Exact binning of spike times."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np

from lfads_suite.data.recording import HIGH_HZ, LOW_MEAN_HZ
from lfads_suite.data.timestamps import PAUSE_S, convert_ticks, get_tolerance_s
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

# Silence is a pause only if this many units are silent, and this many spikes were expected.
MIN_PAUSE_UNITS, MIN_PAUSE_SPIKES = 4, 200


@dataclass
class SpikeTrains:
    """Unit u fired at `times[offsets[u]:offsets[u + 1]]`, in order; `gaps` is laid out in the same way."""

    times: np.ndarray  # [spike] seconds
    offsets: np.ndarray  # [unit + 1]
    gaps: np.ndarray  # [gap, 2]: when a unit was not observed
    gap_offsets: np.ndarray  # [unit + 1]
    observed_s: tuple[float, float] | None  # first and last observed time, when the source says
    was_sorted: bool = True  # whether the source had each unit's times in order
    pauses: np.ndarray | None = None  # [pause, 2]: the times of the spikes on either side of each pause

    @classmethod
    def from_units(
        cls,
        trains: Sequence[Any],
        observed: Sequence[np.ndarray] | None = None,
        ticks_per_second: float = 1.0,
    ) -> "SpikeTrains":
        """One array of times for each unit, and optionally the [interval, 2] in which it was observed."""
        if not len(trains):
            raise UserError("There are no units. Check the file, and data.labels if you set it.")
        arrays = [convert_ticks("Spike times", train, ticks_per_second).ravel() for train in trains]
        is_sorted = [bool(np.all(times[1:] >= times[:-1])) for times in arrays]
        for unit, times in enumerate(arrays):
            if not is_sorted[unit] or np.isnan(times[:1]).any():
                arrays[unit] = np.sort(times[~np.isnan(times)])
        if any(len(times) and np.isinf(times[[0, -1]]).any() for times in arrays):
            raise UserError("Some spike times are infinite. Remove them.")
        intervals = [np.empty((0, 2))] * len(arrays) if observed is None else observed
        gaps = [_find_gaps(np.asarray(unit, float).reshape(-1, 2)) for unit in intervals]
        span = None
        if all(len(unit) for unit in gaps):
            span = (min(unit[0, 1] for unit in gaps), max(unit[-1, 0] for unit in gaps))
        return cls(*_concatenate_units(arrays), *_concatenate_units(gaps), span, all(is_sorted))

    @classmethod
    def from_spikes(cls, times_s: np.ndarray, units: np.ndarray, unit_count: int) -> "SpikeTrains":
        """From the finite time and the unit index of each spike, in any order."""
        offsets = np.append(0, np.cumsum(np.bincount(units, minlength=unit_count)))
        return cls(times_s[np.lexsort((times_s, units))], offsets, np.empty((0, 2)), 0 * offsets, None)

    @classmethod
    def from_gaps(cls, intervals: np.ndarray) -> "SpikeTrains":
        """One silent unit, whose bins are NaN wherever they touch one of the [interval, 2]. A NaN end is open."""
        ends = np.where(np.isnan(intervals), [-np.inf, np.inf], intervals)[~np.isnan(intervals).all(axis=1)]
        gaps = np.sort(ends, axis=0)  # which keeps their union
        return cls(np.empty(0), np.zeros(2, np.int64), *_concatenate_units([gaps]), None)

    @property
    def column_count(self) -> int:
        return len(self.offsets) - 1

    def get_span_s(self) -> tuple[float, float]:
        """Return the times of the first and the last spike, which are NaN if there is none."""
        active = np.flatnonzero(np.diff(self.offsets))
        if not len(active):
            return math.nan, math.nan
        return self.times[self.offsets[active]].min(), self.times[self.offsets[active + 1] - 1].max()

    def get_extent(self, bin_s: float) -> tuple[float, int]:
        """Return the start and number of the bins that hold every spike, or that fill the observed time."""
        if self.observed_s and np.isfinite(self.observed_s).all():
            start_s, stop_s = self.observed_s
            return start_s, math.floor((stop_s - start_s + get_tolerance_s(stop_s)) / bin_s)
        if not len(self.times):
            raise UserError("There are no spikes. Check the file, and data.labels if you set it.")
        first_s, last_s = self.get_span_s()
        start_s = 0.0
        if not 0 <= first_s < PAUSE_S:  # a clock that began long before would give bins of false silence
            start_s = math.floor((first_s + get_tolerance_s(first_s)) / bin_s) * bin_s
        return start_s, math.floor((last_s - start_s + get_tolerance_s(last_s)) / bin_s) + 1

    def get_trains(self) -> list[np.ndarray]:
        """Return the spike times of each unit."""
        return np.split(self.times, self.offsets[1:-1])

    def find_pauses(self) -> np.ndarray:
        """Return [pause, 2]: the intervals in which all units are silent for too long to have been recorded."""
        first_s, last_s = self.get_span_s()
        trains = [train for train in self.get_trains() if len(train)]
        if len(trains) < MIN_PAUSE_UNITS or len(self.times) < MIN_PAUSE_SPIKES:
            return np.empty((0, 2))
        min_pause_s = max(PAUSE_S, (last_s - first_s) * MIN_PAUSE_SPIKES / len(self.times))
        busiest = max(trains, key=len)
        if np.diff(busiest, prepend=first_s, append=last_s).max() < min_pause_s:
            return np.empty((0, 2))
        probes_s = np.arange(first_s, last_s, max(min_pause_s, (last_s - first_s) / 10_000))
        before_s, after_s = np.full(len(probes_s), -np.inf), np.full(len(probes_s), np.inf)
        for train in trains:
            indices = np.searchsorted(train, probes_s, "right")
            np.maximum(before_s, train[indices - 1], out=before_s, where=indices > 0)
            np.minimum(after_s, train[indices % len(train)], out=after_s, where=indices < len(train))
        return np.unique(np.column_stack([before_s, after_s])[after_s - before_s >= min_pause_s], axis=0)

    def mask_pauses(self) -> tuple["SpikeTrains", float]:
        """Return these trains with their pauses unobserved, and the duration of the pauses.

        A few stray spikes that lie further out than the rest of the recording lasts are removed.
        """
        pauses = self.find_pauses() if not len(self.gaps) else np.empty((0, 2))
        if not len(pauses):
            return self, 0.0
        pause_s = float(np.diff(pauses).sum())
        recorded_s = np.diff(self.get_span_s())[0] - pause_s
        for before_s, after_s in pauses[np.diff(pauses)[:, 0] > recorded_s]:
            for is_stray in (self.times <= before_s, self.times >= after_s):
                if is_stray.sum() <= min(10, len(self.times) / 100):
                    logger.warning(
                        "Leaving out %d stray spikes near %g s.", is_stray.sum(), self.times[is_stray][0]
                    )
                    offsets = np.append(0, np.cumsum(~is_stray))[self.offsets]
                    return replace(self, times=self.times[~is_stray], offsets=offsets).mask_pauses()
        return replace(self, pauses=pauses), pause_s

    def compute_bins(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        """Counts [last - first, unit] in the half-open bins from `origin_s`; NaN unless observed throughout."""
        counts = np.zeros((last - first, self.column_count), np.float32)
        tolerance = get_tolerance_s(origin_s)
        _count_spikes(counts, self.times, self.offsets, origin_s - tolerance, bin_s, first)
        if len(self.gaps):
            _mask_gaps(counts, self.gaps, self.gap_offsets, origin_s, bin_s, first, tolerance)
        if self.pauses is not None:
            edges = np.floor((self.pauses - origin_s + tolerance) / bin_s).astype(np.int64) - first
            for before, after in edges[(edges[:, 1] > 0) & (edges[:, 0] < len(counts))]:
                counts[max(before + 1, 0) : after] = np.nan
        return counts


def measure_duration_s(segments: Sequence[SpikeTrains]) -> float:
    """Return the time from the first spike to the last, summed over `segments`; NaN with too few spikes."""
    if sum(len(segment.times) for segment in segments) < 100:
        return math.nan
    return float(np.nansum([np.diff(segment.get_span_s()) for segment in segments]))


def are_rates_possible(spike_counts: np.ndarray, duration_s: float) -> bool:
    """Return whether neurons could fire `spike_counts` [unit] times in `duration_s`."""
    rates_hz = spike_counts / max(duration_s, 1e-9)
    is_too_low = rates_hz.mean() < LOW_MEAN_HZ and rates_hz.max() < 4 * LOW_MEAN_HZ
    return not is_too_low and bool(np.median(rates_hz) <= HIGH_HZ)


def check_firing_rates(segments: Sequence[SpikeTrains], duration_s: float) -> None:
    """Raise UserError if the rates over `duration_s` are so extreme that the times are in another unit."""
    if not duration_s > 0 or any(len(segment.gaps) > 2 * segment.column_count for segment in segments):
        return
    spike_counts = np.sum([np.diff(segment.offsets) for segment in segments], axis=0)
    if not are_rates_possible(spike_counts, duration_s):
        raise UserError(
            f"Impossible firing rates: the units average {spike_counts.mean() / duration_s:.2g} Hz over "
            f"{duration_s:.6g} s, so the spike times are probably not in seconds. Set data.time_unit=ms, or "
            "data.sample_rate_hz to their ticks per second (1000 for ms); data.time_unit=s insists on "
            "seconds."
        )


def _concatenate_units(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return one array for each unit concatenated, and the [unit + 1] offsets that delimit them."""
    return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])


def _find_gaps(intervals: np.ndarray) -> np.ndarray:
    """The time outside some intervals. With no intervals listed, a unit counts as always observed."""
    if not len(intervals):
        return intervals
    intervals = intervals[np.argsort(intervals[:, 0])]
    starts = np.append(-np.inf, np.maximum.accumulate(intervals[:, 1]))
    stops = np.append(intervals[:, 0], np.inf)
    return np.column_stack([starts, stops])[stops > starts + get_tolerance_s(intervals[0, 0])]


def _compile(function: Any) -> Any:
    try:
        return numba.njit(function, cache=True)
    except RuntimeError:  # no directory is writable
        return numba.njit(function)


@_compile
def _count_spikes(
    counts: np.ndarray, times: np.ndarray, offsets: np.ndarray, origin_s: float, bin_s: float, first: int
) -> None:
    bin_count, unit_count = counts.shape
    # Starting a bin early leaves the bin of every spike to one formula, however the reads are divided.
    earliest = origin_s + (first - 1) * bin_s
    for unit in range(unit_count):
        train = times[offsets[unit] : offsets[unit + 1]]
        for time in train[np.searchsorted(train, earliest) :]:
            row = np.floor((time - origin_s) / bin_s) - first
            if row >= bin_count:
                break
            if row >= 0:
                counts[int(row), unit] += 1


@_compile
def _mask_gaps(
    counts: np.ndarray,
    gaps: np.ndarray,
    offsets: np.ndarray,
    origin_s: float,
    bin_s: float,
    first: int,
    tolerance: float,
) -> None:
    bin_count, unit_count = counts.shape
    for unit in range(unit_count):
        unit_gaps = gaps[offsets[unit] : offsets[unit + 1]]
        for gap in range(np.searchsorted(unit_gaps[:, 1], origin_s + first * bin_s), len(unit_gaps)):
            low = max(np.floor((unit_gaps[gap, 0] + tolerance - origin_s) / bin_s) - first, 0.0)
            high = min(np.ceil((unit_gaps[gap, 1] - tolerance - origin_s) / bin_s) - first, float(bin_count))
            if low >= bin_count:
                break
            counts[int(low) : int(max(low, high)), unit] = np.nan
