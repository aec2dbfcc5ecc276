"""Resampling signals onto a recording's bins, each according to its type."""

import re
from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np

from lfads_suite.data.lazy import Array, LazyArray, pad_rows
from lfads_suite.data.timestamps import get_tolerance_s

SignalType = Literal["continuous", "count", "step", "degrees", "radians"]

GAP_PERIODS = 2.5  # one dropped sample is bridged; anything longer is a gap
MAX_POINTS_PER_BIN = 64
ANGLE_PERIODS = {"degrees": 360.0, "radians": 2 * np.pi}
_ANGLE_NAME = re.compile(
    r"angle|heading|direction|orientation|azimuth|theta|phase|yaw|°|(?<![a-z])(hd|deg|degrees?|rad|radians?)(?![a-z/])"
)


class Signal(Protocol):
    @property
    def column_count(self) -> int: ...

    def compute_bins(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        """Return [last - first, column] for the bins `first:last`, counted from `origin_s`."""


def infer_signal_type(name: str, values: Array, column: int) -> SignalType:
    """Return an angle's unit if `name` says that the column is one and it wraps, and else "continuous"."""
    if not _ANGLE_NAME.search(name.lower()):
        return "continuous"
    angles = values[:][..., column]
    angles = angles[~np.isnan(angles)]
    # Small whole numbers are codes for directions.
    is_radians = len(angles) and np.abs(angles).max() <= 2 * np.pi + 0.01 and (angles % 1).any()
    unit: SignalType = "radians" if is_radians else "degrees"
    wraps = (np.abs(np.diff(angles)) > 0.75 * ANGLE_PERIODS[unit]).any()
    return unit if wraps else "continuous"


def find_angle_ranges(values: Array, types: Sequence[SignalType]) -> dict[int, tuple[float, float]]:
    """Return the lower bound and the period of each column of `values` that is an angle and wraps."""
    ranges = {}
    for column, signal_type in enumerate(types):
        if period := ANGLE_PERIODS.get(signal_type):
            angles = values[:][..., column]
            angles = angles[~np.isnan(angles)]
            if (np.abs(np.diff(angles)) > period / 2).any() and np.ptp(angles) <= 1.01 * period:
                is_centered = angles.max() <= 0.505 * period
                lower_bound = 0.0 if angles.min() >= 0 else -period / 2 if is_centered else angles.min()
                ranges[column] = (lower_bound, period)
    return ranges


def wrap_angles(values: np.ndarray, ranges: dict[int, tuple[float, float]]) -> np.ndarray:
    """Move the angle columns of `values` into their `ranges`, in place."""
    for column, (lower_bound, period) in ranges.items():
        values[..., column] = (values[..., column] - lower_bound) % period + lower_bound
    return values


class Samples:
    """Values [sample, column] at increasing `times_s` [sample], with a type for each column."""

    def __init__(self, times_s: np.ndarray, values: Array, types: Sequence[SignalType] | None = None):
        self.times_s, self.values, self.column_count = times_s, values, values.shape[1]
        types = types or ["continuous"] * self.column_count
        self._period_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0
        self._angle_ranges = find_angle_ranges(values, types)
        if self._angle_ranges:
            self.values = np.array(values[:], np.float64)
        for column, (_, period) in self._angle_ranges.items():
            is_observed = ~np.isnan(self.values[:, column])
            self.values[is_observed, column] = np.unwrap(self.values[is_observed, column], period=period)
        self._types = np.array(["continuous" if name in ANGLE_PERIODS else name for name in types])
        self._distinct_types = sorted(set(self._types.tolist()))

    def compute_bins(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        methods = {"continuous": self._average_line, "step": self._average_steps, "count": self._sum_counts}
        binned, *others = (methods[name](origin_s, bin_s, first, last) for name in self._distinct_types)
        for name, other in zip(self._distinct_types[1:], others, strict=True):
            binned = np.where(self._types == name, other, binned)
        return wrap_angles(binned, self._angle_ranges)

    def _average_line(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        """The mean over each bin of the line through the samples. NaN in gaps and beyond the ends."""
        if not self._period_s:
            return np.full((last - first, self.column_count), np.nan)
        point_count = int(np.clip(bin_s / self._period_s + 1e-6, 1, MAX_POINTS_PER_BIN))
        points = origin_s + (np.arange(first * point_count, last * point_count) + 0.5) * (bin_s / point_count)
        left = np.clip(np.searchsorted(self.times_s, points, "right") - 1, 0, len(self.times_s) - 2)
        values = np.asarray(self.values[left[0] : left[-1] + 2], np.float64)
        before, after = values[left - left[0]], values[left - left[0] + 1]
        since, until = points - self.times_s[left], self.times_s[left + 1] - points
        line = before + (after - before) * (since / (since + until))[:, None]
        line[(since < 0) | (until < 0) | (since + until > GAP_PERIODS * self._period_s)] = np.nan
        # A point that falls on a sample takes it, whatever its neighbour holds.
        for distance, sample in ((since, before), (until, after)):
            is_exact = np.abs(distance) <= get_tolerance_s(points)
            line[is_exact] = sample[is_exact]
        return line.reshape(last - first, point_count, -1).mean(axis=1)

    def _average_steps(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        """The mean over each bin when each value holds until the next sample. NaN before the first."""
        edges = origin_s + np.arange(first, last + 1) * bin_s
        low, high = np.searchsorted(self.times_s, edges[[0, -1]])
        changes = self.times_s[low:high]
        is_on_edge = np.abs((changes - origin_s + bin_s / 2) % bin_s - bin_s / 2) <= get_tolerance_s(changes)
        points = np.union1d(edges, changes[~is_on_edge])
        rows = np.searchsorted(self.times_s, (points[:-1] + points[1:]) / 2) - 1
        held = np.full((len(rows), self.column_count), np.nan)
        if rows[-1] >= 0:
            first_row = max(rows[0], 0)
            held[rows >= 0] = self.values[first_row : rows[-1] + 1][rows[rows >= 0] - first_row]
        areas = np.add.reduceat(held * np.diff(points)[:, None], np.searchsorted(points, edges[:-1]))
        return areas / np.diff(edges)[:, None]

    def _sum_counts(self, origin_s: float, bin_s: float, first: int, last: int) -> np.ndarray:
        """The sum of the values whose time lies in each bin."""
        edges = origin_s - get_tolerance_s(origin_s) + np.arange(first, last + 1) * bin_s
        rows = np.searchsorted(self.times_s, edges)
        sums = np.zeros((last - first, self.column_count))
        if len(filled := np.flatnonzero(np.diff(rows))):
            values = np.asarray(self.values[rows[0] : rows[-1]], np.float64)
            sums[filled] = np.add.reduceat(values, rows[filled] - rows[0])
        return sums


def bin_continuous(signal: Signal, start_s: float, bin_count: int, bin_s: float) -> LazyArray:
    """Return `signal` in `bin_count` bins from `start_s`, as [time, column]."""
    return LazyArray(
        (bin_count, signal.column_count),
        lambda first, last: signal.compute_bins(start_s, bin_s, first, last),
        cost=MAX_POINTS_PER_BIN if isinstance(signal, Samples) else 1,
    )


def bin_trials(
    signals: Sequence[Signal], start_s: np.ndarray, lengths: np.ndarray, bin_s: float
) -> LazyArray:
    """Return one signal a trial in `lengths` bins from `start_s`, as [trial, time, column] padded with NaN."""

    def read_trial(trial: int) -> np.ndarray:
        return signals[trial].compute_bins(float(start_s[trial]), bin_s, 0, int(lengths[trial]))

    return pad_rows((signals[0].column_count,), lengths, read_trial)
