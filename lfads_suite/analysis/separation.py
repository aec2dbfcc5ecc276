"""Discriminability over time (Mazor and Laurent 2005): when conditions lie far apart, given the noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import sparse

from lfads_suite.analysis import _shared
from lfads_suite.analysis.plotting import BLUE, FONT_SIZE, GREY, ORANGE, label, panels
from lfads_suite.analysis.surrogates import is_confounded_by_drift, iterate_surrogates
from lfads_suite.errors import UserError

CHUNK_VALUES = 2**20  # all shuffles are applied to a chunk of bins while it is in the cache

Members = tuple[Any, ...]  # two [group, trial] matrices: the weights of the trials, and their 0/1 membership


@dataclass(frozen=True)
class Discriminability:
    """Each array is [time]. Bins that fewer than half of the trials reach are NaN."""

    time_s: np.ndarray  # the start of each bin
    distance: np.ndarray  # root mean square, between pairs of condition means, less what noise adds
    spread: np.ndarray  # root mean square, from a trial to its condition's mean
    ratio: np.ndarray  # distance / spread
    speed: np.ndarray  # of the condition means since the bin before, per second, less what noise adds
    p_values: np.ndarray  # against the largest ratio of each shuffle, so corrected for the number of bins
    threshold: float  # the ratio that 5% of shuffles pass at any time

    @property
    def peak_s(self) -> float:
        """The time of the largest ratio."""
        return float(self.time_s[np.nanargmax(self.ratio)])

    @property
    def p_value(self) -> float:
        """The smallest of `p_values`."""
        return float(np.nanmin(self.p_values))

    def plot(self) -> Figure:
        """Return a figure of the distances, their ratio and the speed."""
        figure, (sizes, ratio, speed) = panels(3, columns=3, height=2.6)
        marker = "o" if len(self.time_s) < 15 else ""
        sizes.plot(self.time_s, self.distance, color=BLUE, marker=marker, ms=3, label="between conditions")
        sizes.plot(self.time_s, self.spread, color=GREY, marker=marker, ms=3, label="within conditions")
        ratio.plot(self.time_s, self.ratio, color=ORANGE, marker=marker, ms=3)
        ratio.axhline(self.threshold, color=GREY, linestyle=":", label="shuffled labels, p = 0.05")
        speed.plot(self.time_s, self.speed, color=BLUE, marker=marker, ms=3)
        for axes in (sizes, ratio):
            axes.legend(frameon=False, fontsize=FONT_SIZE)
        for axes, title in ((sizes, "Distance"), (ratio, "Between / within"), (speed, "Speed (per second)")):
            axes.set_ylim(bottom=0)
            label(axes, title, "time (s)")
        return figure


def discriminability(
    rates: ArrayLike, bin_s: float, conditions: ArrayLike, shuffles: int = 199, seed: int = 0
) -> Discriminability:
    """Compare the distance between conditions with the distance within them, in each bin.

    Args:
        rates: Spikes, rates or factors, [trial, time, channel].
        bin_s: The bin width in seconds.
        conditions: The label of each trial.
        shuffles: The number of surrogates in the significance test.
        seed: The seed of the surrogates.

    Returns:
        Both distances, their ratio and its p-values, each [time].
    """
    _shared.require_positive(shuffles=shuffles)
    values = _shared.as_trials(rates, bin_s)
    names, group = np.unique(
        _shared.as_trial_labels("conditions", conditions, len(values)), return_inverse=True
    )
    if len(names) < 2 or len(names) == len(values):
        raise UserError(
            "Discriminability needs at least 2 conditions and repeated trials of them, and got "
            f"{len(values)} trials in {len(names)} condition(s). Label the trials so that several share each "
            "condition."
        )
    indicators, rng = np.eye(len(names))[group], np.random.default_rng(seed)
    is_confounded = is_confounded_by_drift(indicators, values)
    order = np.arange(len(values)) if is_confounded else _shared.get_canonical_order(values, group)
    labels = sparse.csr_array(indicators[order].T)
    surrogates = iterate_surrogates(indicators[order], is_confounded, shuffles, rng)
    # Real-valued surrogates weight the activity, and the labels themselves still count the trials.
    members = [(labels, labels)] + [
        (surrogate.T, labels) if is_confounded else (sparse.csr_array(surrogate.T),) * 2
        for surrogate in surrogates
    ]
    reached = np.isnan(values[..., 0]).mean(axis=0) <= 0.5

    def create_variance_analysis(bins: np.ndarray, of_steps: bool) -> _Variance:
        part = values[order[:, None], bins].astype(float)
        part[:, ~reached[bins]] = np.nan
        if of_steps:
            part -= values[order[:, None], bins - 1]
            part[:, (bins == 0) | ~reached[bins - 1]] = np.nan
        return _Variance(part, centred=not of_steps)

    n_bins = values.shape[1]
    separations, squared_step = np.empty((len(members), 3, n_bins)), np.empty(n_bins)
    for bins in np.array_split(np.arange(n_bins), min(n_bins, -(-values.size // CHUNK_VALUES))):
        squared_step[bins] = create_variance_analysis(bins, of_steps=True).compute_squared_means(members[0])
        separations[..., bins] = list(
            map(create_variance_analysis(bins, of_steps=False).compute_separation, members)
        )
    distance, within_distance, ratio = separations[0]
    if np.isnan(ratio).all():
        raise UserError(
            "No bin has trials that differ within a condition. Give single trials as `rates`, not averages."
        )
    shuffled = np.nan_to_num(separations[1:, 2]).max(axis=1)
    return Discriminability(
        time_s=np.arange(n_bins) * bin_s,
        distance=distance,
        spread=within_distance,
        ratio=ratio,
        speed=np.sqrt(np.maximum(squared_step, 0)) / bin_s,
        p_values=_shared.compute_p_value(ratio, shuffled),
        threshold=float(np.quantile(shuffled, 0.95)),
    )


class _Variance:
    """One-way analysis of variance in every bin, summed over channels."""

    def __init__(self, values: np.ndarray, centred: bool) -> None:
        """It takes over `values` [trial, time, channel]."""
        missing = np.isnan(values[..., 0])
        self.present = (~missing).astype(float)  # [trial, time]
        values[missing] = 0
        if centred:
            values -= values.sum(axis=0) / np.maximum(self.present.sum(axis=0), 1)[:, None]
            values[missing] = 0
        self.values = np.ascontiguousarray(values).reshape(len(values), -1)
        self.total = np.einsum("ntc,ntc->t", values, values)

    def split(self, members: Members) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means' sum of squares [time], the variance around them [time], and counts [group, time]."""
        weights, indicators = members
        counts = indicators @ self.present
        sums = (weights @ self.values).reshape(*counts.shape, -1)
        explained = (np.einsum("gtc,gtc->gt", sums, sums) / np.maximum(counts, 1)).sum(axis=0)
        freedom = counts.sum(axis=0) - (counts > 0).sum(axis=0)
        residual = np.where(self.total - explained > 1e-12 * self.total, self.total - explained, 0)
        return explained, residual / np.where(freedom > 0, freedom, np.nan), counts

    def compute_squared_means(self, members: Members) -> np.ndarray:
        """[time]: the mean squared length of the groups' means, less what noise adds."""
        explained, noise, counts = self.split(members)
        with np.errstate(invalid="ignore"):
            return (explained - (counts > 0).sum(axis=0) * noise) / counts.sum(axis=0)

    def compute_separation(self, members: Members) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distances between and within groups, and their ratio. Values must be centred in each bin."""
        explained, noise, counts = self.split(members)
        trials, groups = counts.sum(axis=0), (counts > 0).sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            between = (explained - (groups - 1) * noise) / (trials - (counts**2).sum(axis=0) / trials)
            distance = np.where(groups > 1, np.sqrt(2 * np.maximum(between, 0)), np.nan)
            return distance, np.sqrt(noise), np.where(noise > 0, distance / np.sqrt(noise), np.nan)
