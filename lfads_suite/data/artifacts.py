"""Array-wide artefacts: a rule that classifies single bins, and its calibration on training trials."""

import sys
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

MIN_CHANNELS = 10  # fewer channels rise together by chance
MIN_ELEVATED_FRACTION = 0.5  # of the channels
MAX_REQUIRED_FRACTION = 0.7  # upper bound on `ArtifactRule.min_elevated_fraction`
MIN_LEVEL = 3.0
DEFAULT_LEVEL = 8.0  # for counts whose training trials have no array-wide event
MIN_CONTINUOUS_LEVEL = 5.0
NEURAL_MARGIN = 1.5  # factor by which the threshold should exceed the level of a neural event
NEURAL_COST = 3  # masking one neural bin is as bad as keeping this many artefact bins
ISOLATED_MAX_BIN_S = 0.06  # a population burst fits into one wider bin
SATURATED_HZ, SATURATED_S, SATURATED_MAX_FRACTION = 100.0, 0.15, 0.02


def get_array_module(values: Any) -> Any:
    """Return torch for a tensor, and otherwise NumPy. It does not import torch, so that `inspect` starts quickly."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(values, torch.Tensor) else np


class BinFeatures(NamedTuple):
    """Each field has the shape of the values without their channel axis."""

    level: Any  # counts: the total over its expected value; other data: the mean absolute z-score
    elevated_fraction: Any  # of the channels, far from their means; 0 with too few channels
    slope: Any  # of the counts on the channel means: 1 for a common gain, 0 for a common added count
    slope_error: Any  # its standard error


class ArtifactRule(BaseModel):
    """Flags a bin in which most channels rise far beyond `mean`, and not in proportion to it.

    The rule reads one bin at a time, so it is causal. It holds plain values, since checkpoints store it.
    """

    mean: list[float]  # [channel]
    std: list[float]  # [channel]; 0 for a channel that the rule ignores, such as a held-out one
    for_counts: bool
    min_level: float
    # Required below twice `min_level`: the peaks of a more active day raise fewer channels than artefacts do.
    min_elevated_fraction: float = MIN_ELEVATED_FRACTION

    @cached_property
    def _moments(self) -> np.ndarray:
        return np.array([self.mean, self.std])

    @cached_property
    def _level_bounds(self) -> np.ndarray:
        """[channel]: counts whose total is just under `min_level`; NaN for an ignored channel."""
        mean, std = self._moments
        return np.where(std > 0, 0.99 * self.min_level * mean, np.nan).astype(np.float32)

    def __eq__(self, other: object) -> bool:
        """Compare the fields only, since the cached arrays have no truth value."""
        return isinstance(other, ArtifactRule) and self.model_dump() == other.model_dump()

    def flag_bins(self, values: Any) -> Any:
        """Return whether each bin of `values` [..., channel], an array or a tensor, is an artefact."""
        if get_array_module(values) is not np or not self.for_counts:
            return self._apply(values)
        # The total alone excludes almost every bin, at a fraction of the cost.
        excess = values - self._level_bounds
        flags = np.asarray(excess.sum(-1, where=excess == excess) > 0)
        if flags.any():
            flags[flags] = self._apply(values[flags])
        return flags

    def _apply(self, values: Any) -> Any:
        features = self.compute_features(values)
        is_broad = features.elevated_fraction >= self.min_elevated_fraction
        is_above = (features.level >= 2 * self.min_level) | (is_broad & (features.level >= self.min_level))
        return is_above & _is_candidate(features)

    def compute_features(self, values: Any) -> BinFeatures:
        """Return the features of each bin of `values` [..., channel], from its channels that are not NaN."""
        backend = get_array_module(values)
        mean, std = backend.asarray(self._moments, device=values.device)
        is_used = (values == values) & (std > 0)
        mean, channel_count = mean * is_used, is_used.sum(-1)
        values = backend.where(is_used, values, mean)
        z_scores = (values - mean) / (std + (std == 0))
        is_elevated = z_scores > 1 if self.for_counts else abs(z_scores) > 3
        channel_count = channel_count.clip(min=1)
        fraction = is_elevated.sum(-1, dtype=mean.dtype) / channel_count * (channel_count >= MIN_CHANNELS)
        if not self.for_counts:
            level = abs(z_scores).sum(-1) / channel_count
            return BinFeatures(level, fraction, 0 * level, 0 * level + np.inf)
        total, expected = values.sum(-1).clip(min=1e-9), mean.sum(-1).clip(min=1e-9)
        average = expected / channel_count
        variance = ((mean * mean).sum(-1) / channel_count - average**2).clip(min=1e-18)
        slope = ((values * mean).sum(-1) / total - average) * average / variance
        return BinFeatures(total / expected, fraction, slope, average / (variance * total) ** 0.5)

    @classmethod
    def fit(
        cls, sample: np.ndarray, bin_s: float, for_counts: bool, follows_input: np.ndarray
    ) -> Self | None:
        """Calibrate a rule on `sample` [trial, time, channel], which is NaN where it must not be used.

        `follows_input` [trial, time] marks the bins soon after a change of a known input.
        Returns None if there are too few channels, or if data other than counts has no artefact.
        """
        rule = cls._from_bins(sample.reshape(-1, sample.shape[-1]), for_counts)
        if np.count_nonzero(rule.std) < MIN_CHANNELS:
            return None
        if not for_counts and np.count_nonzero(sample == 0) > np.count_nonzero(abs(sample) > 0):
            return None  # in a deconvolved signal, real events also last one bin
        features = rule._compute_trial_features(sample)
        is_extreme = (features.level >= MIN_LEVEL) & (features.elevated_fraction >= MIN_ELEVATED_FRACTION)
        if is_extreme.any():
            rule = cls._from_bins(sample[~is_extreme], for_counts)
            features = rule._compute_trial_features(sample)
        levels, min_level = features.level, MIN_LEVEL if for_counts else MIN_CONTINUOUS_LEVEL
        is_candidate = _is_candidate(features) & (levels >= min_level)
        is_artifact = is_candidate & _label_artifacts(sample, features, is_candidate, bin_s, for_counts)
        # Events that are concentrated after changes of the known inputs are responses to them.
        if is_artifact.any() and follows_input[is_artifact].mean() > (1 + follows_input.mean()) / 2:
            is_artifact &= ~follows_input
        if not for_counts and not is_artifact.any():
            return None  # without a natural zero, drift alone can take a later day far from `mean`
        rule.min_level = _choose_level(levels[is_artifact], levels[is_candidate & ~is_artifact], min_level)
        if (is_flagged := is_artifact & (levels >= rule.min_level)).any():
            fraction = np.quantile(features.elevated_fraction[is_flagged], 0.01)
            rule.min_elevated_fraction = float(min(fraction, MAX_REQUIRED_FRACTION))
        return rule

    @classmethod
    def _from_bins(cls, bins: np.ndarray, for_counts: bool) -> Self:
        is_observed = ~np.isnan(bins)
        counts = is_observed.sum(0).clip(min=1)
        mean = bins.sum(0, dtype=np.float64, where=is_observed) / counts
        if for_counts:
            std = np.sqrt(mean)
        else:
            std = np.sqrt(np.square(bins - mean).sum(0, where=is_observed) / counts)
            std[std <= 1e-6 * abs(mean)] = 0
        return cls(mean=mean.tolist(), std=std.tolist(), for_counts=for_counts, min_level=DEFAULT_LEVEL)

    def _compute_trial_features(self, sample: np.ndarray) -> BinFeatures:
        chunks = np.array_split(sample, min(len(sample), 1 + sample.size // 2**18))
        return BinFeatures(*map(np.concatenate, zip(*map(self.compute_features, chunks), strict=True)))


def _is_candidate(features: BinFeatures) -> Any:
    """Return whether a bin is array-wide without clear evidence of a common gain."""
    is_array_wide = features.elevated_fraction >= MIN_ELEVATED_FRACTION
    return is_array_wide & ((features.slope < 0.5) | (features.slope < 3 * features.slope_error))


def _label_artifacts(
    sample: np.ndarray, features: BinFeatures, is_candidate: np.ndarray, bin_s: float, for_counts: bool
) -> np.ndarray:
    """Return [trial, time]: whether the time course or the counts of a candidate bin show that it is not neural."""
    from scipy import ndimage

    excess = (features.level - 1).clip(min=0)
    padded = np.pad(excess, ((0, 0), (1, 1)))
    is_isolated = np.maximum(padded[:, :-2], padded[:, 2:]) < 0.2 * excess
    # An event that recurs at one time of the trial is a response to the task.
    counts = is_candidate.sum(0)
    is_time_locked = counts > 3 + 3 * counts.mean()
    if not for_counts or not is_candidate.any():
        return is_isolated & ~is_time_locked

    quartiles = np.zeros((3, *is_candidate.shape))
    quartiles[:, is_candidate] = np.nanquantile(sample[is_candidate], [0.25, 0.5, 0.75], axis=-1)
    low, median, high = quartiles
    # Independent Poisson counts have an interquartile range of 1.35 * sqrt(mean).
    is_synchronous = (median >= 2) & (high - low < 0.5 * np.sqrt(median))
    # A rare, long event in which the median channel exceeds SATURATED_HZ, whatever its usual rate.
    events, _ = ndimage.label(features.level >= MIN_LEVEL, [[0, 0, 0], [1, 1, 1], [0, 0, 0]])
    is_long = np.bincount(events.ravel())[events] * bin_s >= SATURATED_S
    is_peak = is_long & (median >= SATURATED_HZ * bin_s) & (features.slope_error < 0.25)
    is_saturated = np.isin(events, events[is_peak]) & (is_candidate.mean() < SATURATED_MAX_FRACTION)
    # Shorter or weaker events with the same distribution over channels have the same cause.
    is_saturated |= features.slope < np.max(features.slope[is_saturated & is_candidate], initial=-np.inf)
    is_gain = (features.slope > 0.5) & (features.slope_error < 0.5)
    is_isolated &= bin_s <= ISOLATED_MAX_BIN_S
    return (is_isolated | is_synchronous | is_saturated) & ~is_gain & ~is_time_locked


def _choose_level(artifact_levels: np.ndarray, neural_levels: np.ndarray, min_level: float) -> float:
    """Return the lowest threshold with the least cost of misclassified training bins."""
    lowest = max(min_level, np.median(artifact_levels) / 2.5) if len(artifact_levels) else DEFAULT_LEVEL
    neural_bounds = np.sort(NEURAL_MARGIN * neural_levels)
    thresholds = np.append(lowest, neural_bounds[neural_bounds > lowest])
    masked_counts = len(neural_bounds) - np.searchsorted(neural_bounds, thresholds, side="right")
    missed_counts = np.searchsorted(np.sort(artifact_levels), thresholds)
    return float(thresholds[np.argmin(NEURAL_COST * masked_counts + missed_counts)])
