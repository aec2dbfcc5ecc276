"""Channel statistics that identify a signal's units, and the comparison of new input with them.

Drift and rest periods change the mean activity, so the mean is a poor indicator of units. The absolute nonzero
difference between consecutive bins, called the step, is proportional to the unit and depends little on the mean.
"""

import math
from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from lfads_suite.data.recording import Recording

Support = Literal["counts", "positive", "nonnegative", "real"]

TRAINING_SAMPLE_VALUES, INPUT_SAMPLE_VALUES = 2**16, 2**14
SAMPLE_SEGMENTS = 16
MIN_SEGMENT_BINS = 16
MIN_BINS = 16  # fewer bins with activity could all be one artefact
MIN_VALUES = 64  # this many nonzero counts do not share a divisor by chance
BIN_FRACTION = 0.75  # of the bins must disagree with training, so that artefact bins cannot cause an error
STEP_FACTOR = 3.0  # tolerance beyond the range of the steps in training
OFFSET_STDS = 10.0
NEGATIVE_FRACTION = 0.2
FAULT_STDS = 100.0


def infer_support(values: np.ndarray) -> Support:
    """Return the narrowest support that contains `values`. NaN is ignored."""
    if (values < 0).any():
        return "real"
    if not (np.floor(values) < values).any():
        return "counts"
    return "nonnegative" if (values == 0).any() else "positive"


def unite_supports(supports: set[Support]) -> Support:
    """Return the narrowest support that contains all of `supports`."""
    if len(supports) == 1:
        return next(iter(supports))
    return "real" if "real" in supports else "nonnegative"


class ChannelStatistics(BaseModel):
    """Statistics of a sample of one session. They are plain values, since checkpoints store them."""

    mean: list[float]  # [channel]
    std: list[float]  # [channel]
    step: list[float]  # [channel]: the geometric mean; 0 for a constant channel
    step_range: list[float]  # the 2.5% and 97.5% quantiles of `_compute_step_ratios`
    divisor: int  # the greatest common divisor of integer data, otherwise 0
    signed: bool

    @classmethod
    def measure(cls, sample: np.ndarray) -> Self | None:
        """Return the statistics of `sample` [bin, channel], or None if too few of its bins vary."""
        sample = sample.astype(np.float64)
        mean = _average(sample, axis=0)
        log_step = _average(_compute_log_steps(sample), axis=0)
        ratios = _compute_step_ratios(sample, np.exp(log_step))
        if len(ratios) < MIN_BINS:
            return None
        return cls(
            mean=np.nan_to_num(mean).tolist(),
            std=np.nan_to_num(np.sqrt(_average((sample - mean) ** 2, axis=0))).tolist(),
            step=np.nan_to_num(np.exp(log_step)).tolist(),
            step_range=np.quantile(ratios, [0.025, 0.975]).tolist(),
            divisor=compute_divisor(sample),
            signed=bool((sample < 0).any()),
        )

    def _mask_faults(self, sample: np.ndarray) -> np.ndarray:
        """Return `sample` [bin, channel] with NaN for the values of a saturated array or of a few faulty channels."""
        is_nonzero = np.abs(sample) > 0
        is_extreme = is_nonzero & (np.abs(sample - self.mean) > FAULT_STDS * np.array(self.std))
        is_minority = 2 * is_extreme.sum() < is_nonzero.sum()  # another unit would affect every channel
        is_uniform = (np.fmin.reduce(sample, 1) == np.fmax.reduce(sample, 1)) & (is_nonzero.sum(1) > 1)
        return np.where(is_extreme & (is_minority | is_uniform[:, None]), np.nan, sample)

    def find_mismatches(self, sample: np.ndarray, bin_s: float) -> Iterator[str]:
        """Yield a description of each way in which `sample` [bin, channel] is in other units than training."""
        step, std = np.array(self.step), np.array(self.std)
        sample = self._mask_faults(np.where(step > 0, sample, np.nan))
        ratios = _compute_step_ratios(sample, step)
        if len(ratios) < MIN_BINS:
            return
        nonzero = sample[np.abs(sample) > 0]
        divisor = compute_divisor(sample)
        if divisor != self.divisor and divisor and len(nonzero) >= MIN_VALUES:
            if not self.divisor:
                yield "its values are all integers, and the training values were not"
            else:
                in_hz = math.isclose(divisor * bin_s, self.divisor, rel_tol=1e-3)
                hint = f", as for rates in Hz (multiply them by bin_s={bin_s:g})" if in_hz else ""
                yield f"its values are multiples of {divisor}, and were multiples of {self.divisor}{hint}"
        too_large = np.mean(ratios > STEP_FACTOR * self.step_range[1])
        # Counts have smaller steps at rest, and so do their averages over trials.
        too_small = 0 if self.divisor == 1 else np.mean(ratios < self.step_range[0] / STEP_FACTOR)
        if max(too_large, too_small) >= BIN_FRACTION:
            yield f"its changes from bin to bin are {np.median(ratios):.3g} times those in training"
        if self.divisor and not divisor and not self.signed:  # only an average of counts keeps their units
            level = np.nansum(sample) / np.sum(~np.isnan(sample) * self.mean)
            if level > 0 and not 1 / STEP_FACTOR < level < STEP_FACTOR:
                yield f"its values are fractional and {level:.3g} times the mean of the integer training values"
        if not self.signed and np.mean(nonzero < 0) > NEGATIVE_FRACTION:
            yield f"{np.mean(nonzero < 0):.0%} of its values are negative, and no training value was"
        offsets = _average((sample - self.mean) / np.where(std > 0, std, np.nan), axis=1)
        offsets = np.abs(offsets[~np.isnan(offsets)])
        if not divisor == self.divisor == 1 and np.mean(offsets > OFFSET_STDS) >= BIN_FRACTION:
            yield f"its mean is {np.median(offsets):.3g} standard deviations from the training mean"


def sample_bins(recording: Recording, for_training: bool = False) -> np.ndarray:
    """Return evenly spaced segments of `recording.neural` as one [bin, channel] array of bounded size.

    A row of NaN follows each segment, so that no step spans two segments. A sample `for_training` is larger,
    and excludes test trials.
    """
    neural = recording.neural
    value_count = TRAINING_SAMPLE_VALUES if for_training else INPUT_SAMPLE_VALUES
    bin_count = max(SAMPLE_SEGMENTS * MIN_SEGMENT_BINS, value_count // recording.n_channels)
    length = bin_count // SAMPLE_SEGMENTS
    if recording.continuous:
        starts = _select_evenly(np.arange(0, recording.n_bins, length), SAMPLE_SEGMENTS)
        segments = [neural[start : start + length] for start in starts]
    else:
        trials = np.arange(recording.n_trials)
        if for_training and recording.split is not None and (recording.split != "test").any():
            trials = trials[recording.split != "test"]
        lengths = recording.lengths - recording.forward_bins
        trials = _select_evenly(trials, max(SAMPLE_SEGMENTS, bin_count // int(lengths[trials].mean())))
        length = bin_count // len(trials)
        # Segments of long trials begin at staggered positions, so that they cover every phase of the task.
        starts = (np.linspace(0, 1, len(trials)) * (lengths[trials] - length).clip(min=0)).astype(int)
        segments = [
            neural[trial][start : min(start + length, lengths[trial])].copy()
            for trial, start in zip(trials, starts, strict=True)
        ]
    separator = np.full((1, recording.n_channels), np.nan, np.float32)
    return np.concatenate([part for segment in segments for part in (segment, separator)])


def _select_evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def _average(values: np.ndarray, axis: int) -> np.ndarray:
    """Return `np.nanmean(values, axis)` without its warning for an all-NaN slice."""
    counts = np.count_nonzero(~np.isnan(values), axis=axis)
    return np.nansum(values, axis=axis) / np.where(counts > 0, counts, np.nan)


def _compute_log_steps(sample: np.ndarray) -> np.ndarray:
    steps = np.abs(np.diff(sample, axis=0))
    return np.log(np.where(steps > 0, steps, np.nan))


def _compute_step_ratios(sample: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return, for each bin with a step, the geometric mean over channels of that step divided by `step`."""
    log_ratios = _average(_compute_log_steps(sample) - np.log(np.where(step > 0, step, np.nan)), axis=1)
    return np.exp(log_ratios[~np.isnan(log_ratios)])


def compute_divisor(sample: np.ndarray) -> int:
    """Return the greatest common divisor of `sample`, or 0 unless it holds integers. NaN is ignored."""
    values = sample[~np.isnan(sample)]
    is_integer = (values == np.rint(values)).all() and np.abs(values).max(initial=0) < 2**24
    return int(np.gcd.reduce(values.astype(np.int64))) if is_integer else 0
