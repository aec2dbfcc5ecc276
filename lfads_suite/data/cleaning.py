"""Values that are not measured counts: zero padding, array-wide artefacts, and counts that were scaled."""

import logging
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from lfads_suite.data.artifacts import ArtifactRule, get_array_module
from lfads_suite.data.lazy import Array, LazyArray, iterate_row_blocks
from lfads_suite.data.padding import find_zero_padding
from lfads_suite.data.recording import HIGH_HZ, Recording
from lfads_suite.data.units import compute_divisor, infer_support

log = logging.getLogger(__name__)

SAMPLE_VALUES = 2**22
MIN_NONZERO_VALUES = 64  # this many counts do not share a divisor by chance
ROUNDING_TOLERANCE = 0.05  # in counts; rates in Hz are often stored with few digits
FANO_RANGE = (0.25, 4.0)
MIN_DIGITIZED_MEAN = 10.0
MAX_COUNT_FACTOR = 10  # `max_count` is this multiple of the largest training count
MIN_MAX_COUNT = 100
MAX_RESPONSE_LATENCY_S = 0.15


class Cleaning(BaseModel):
    """What was learned from one session's training trials, and applies to all its input. The default does nothing.

    It holds plain values only, since checkpoints store it.
    """

    count_unit: float = 1.0  # the value of one count: 20 for rates in Hz with bin_s=0.05
    artifacts: ArtifactRule | None = None  # applies to values divided by `count_unit`
    detects_padding: bool = False
    is_digitized: bool = False  # the values are integers of a continuous signal, such as raw fluorescence
    max_count: float | None = None  # inference treats a larger count as missing

    @classmethod
    def fit(cls, trials: Recording) -> Self:
        """Return the cleaning for `trials`, from a bounded sample of the shown values of its training trials."""
        rows, sample = _sample_training_trials(trials)
        unit = find_count_unit(sample)
        sample = convert_to_counts(sample, unit)
        are_integers = infer_support(sample) == "counts" and not np.isnan(sample).all()
        is_digitized = are_integers and _is_digitized_signal(sample, trials.bin_s)
        follows_input = _mark_input_responses(trials, rows)[:, : sample.shape[1]]
        artifacts = ArtifactRule.fit(sample, trials.bin_s, are_integers and not is_digitized, follows_input)
        cleaning = cls(count_unit=unit, artifacts=artifacts, detects_padding=True, is_digitized=is_digitized)
        if are_integers and not is_digitized:
            counts = sample[~artifacts.flag_bins(sample)] if artifacts else sample
            cleaning.max_count = max(MAX_COUNT_FACTOR * float(np.nanmax(counts, initial=0)), MIN_MAX_COUNT)
        return cleaning

    def clean_bins(self, values: Any) -> Any:
        """Return `values` [..., channel], an array or a tensor, divided by `count_unit` and with NaN artefacts."""
        values = convert_to_counts(values, self.count_unit)
        if self.artifacts is None:
            return values
        is_artifact = self.artifacts.flag_bins(values[..., : len(self.artifacts.mean)])
        return get_array_module(values).where(is_artifact[..., None], np.nan, values)

    def are_scaled_counts(self, sample: np.ndarray) -> bool:
        """Return whether training had scaled counts, and `sample` [bin, channel] has exactly their unit."""
        if self.count_unit == 1 or self.is_digitized:
            return False
        counts = convert_to_counts(sample, self.count_unit)
        return infer_support(counts) == "counts" and compute_divisor(counts) == 1

    def find_artifacts(self, recording: Recording) -> np.ndarray:
        """Return [..., time]: whether each bin of `recording` is an artefact, from its held-in channels."""
        neural, mask = recording.neural, np.zeros(recording.neural.shape[:-1], bool)
        if self.artifacts is None:
            return mask
        for rows in iterate_row_blocks(neural):
            values = convert_to_counts(neural[rows], self.count_unit)
            mask[rows] = self.artifacts.flag_bins(np.where(recording.heldout, np.nan, values))
        if recording.continuous:
            return mask
        return mask & (np.arange(recording.n_bins) < recording.lengths[:, None])


def clean_training_trials(trials: Recording) -> tuple[Recording, Cleaning]:
    """Return `trials` with zero padding and artefacts as missing values, and the `Cleaning` for later input."""
    padding = find_zero_padding(trials)
    trials = remove_padding(trials, padding)
    cleaning = Cleaning.fit(trials)
    artifacts = cleaning.find_artifacts(trials)
    for mask, description in ((padding, "zero padding"), (artifacts, "array-wide artefacts")):
        if mask.any():
            log.warning(
                "Session '%s': %.2g%% of the bins are %s, and are treated as missing. data.clean=false keeps them.",
                trials.session, 100 * mask.mean(), description,
            )  # fmt: skip
    if cleaning.count_unit != 1:
        log.info(
            "Session '%s': every value is a multiple of %.6g, so the model is fitted to the counts. "
            "Its rates are in the units of the data.",
            trials.session, cleaning.count_unit,
        )  # fmt: skip
    return mask_bins(trials, artifacts), cleaning


def remove_padding(trials: Recording, padding: np.ndarray) -> Recording:
    """Return `trials` with NaN in the bins `padding` [trial, time], and with `lengths` that end before them."""
    if not padding.any():
        return trials
    is_kept = ~padding & (np.arange(trials.n_bins) < trials.lengths[:, None])
    lengths = trials.n_bins - is_kept[:, ::-1].argmax(axis=1)
    # A trial with no data keeps its length: it is missing, not empty.
    lengths = np.where(is_kept.any(axis=1) & (lengths > trials.forward_bins), lengths, trials.lengths)
    series: dict[str, Any] = {name: _mask_array(values, padding) for name, values in trials.series().items()}
    return replace(trials, **series, lengths=lengths)


def mask_bins(recording: Recording, mask: np.ndarray) -> Recording:
    """Return `recording` with NaN in `neural` for the bins `mask` [..., time]. The array is not copied."""
    return replace(recording, neural=_mask_array(recording.neural, mask)) if mask.any() else recording


def _mask_array(values: Array, mask: np.ndarray) -> LazyArray:
    return LazyArray(
        values.shape,
        lambda start, stop: np.where(mask[start:stop, ..., None], np.nan, values[start:stop]),
        getattr(values, "step", 1),
    )


def convert_to_counts(values: Any, count_unit: float) -> Any:
    """Return `values / count_unit`, an array or a tensor, with the rounding error of positive counts removed."""
    if count_unit == 1:
        return values
    quotients = values / count_unit
    counts = quotients.round()
    is_count = (abs(quotients - counts) <= ROUNDING_TOLERANCE) & (counts > 0)
    return get_array_module(values).where(is_count, counts, quotients)


def find_count_unit(sample: np.ndarray) -> float:
    """Return the value of one count if `sample` [trial, time, channel] holds scaled counts, and otherwise 1."""
    nonzero = sample[np.abs(sample) > 0]
    if len(nonzero) < MIN_NONZERO_VALUES or nonzero.min() < 0:
        return 1.0
    values = np.unique(nonzero).astype(np.float64)
    are_integers = bool((values == np.rint(values)).all())
    if are_integers and (divisor := int(np.gcd.reduce(values.astype(np.int64)))) > 1:
        return float(divisor)
    # The estimate is refined from the smallest values up, since its error grows with the multiple.
    unit = spacing = float(np.diff(values, prepend=0 if (sample == 0).any() else -values[-1]).min())
    if unit < values[-1] * 1e-4 or (are_integers and unit < 1 / (2 * ROUNDING_TOLERANCE)):
        return 1.0
    for value in values:
        unit = value / max(1, round(value / unit))
    counts = convert_to_counts(sample, unit)
    if abs(unit / spacing - 1) > 0.2 or infer_support(counts) != "counts":
        return 1.0
    # A continuous signal that was quantised is on a grid too, but its noise is not that of counts.
    return float(unit) if FANO_RANGE[0] < _estimate_fano_factor(counts) < FANO_RANGE[1] else 1.0


def _is_digitized_signal(integers: np.ndarray, bin_s: float) -> bool:
    """Return whether `integers` [trial, time, channel] are too smooth, or too large and noisy, to be counts."""
    mean = np.nanmean(integers)
    if mean < MIN_DIGITIZED_MEAN:
        return False
    fano_factor = _estimate_fano_factor(integers)
    return bool(fano_factor < FANO_RANGE[0] or (fano_factor > FANO_RANGE[1] and mean > HIGH_HZ * bin_s))


def _estimate_fano_factor(counts: np.ndarray) -> float:
    """Return the noise variance over the mean of `counts` [trial, time, channel]: near 1 for Poisson counts.

    Second differences in time remove most of the variance that changing rates add. Without any, it is 1.
    """
    differences = np.diff(counts, n=2, axis=1)
    count = np.count_nonzero(differences == differences)
    return float(np.nansum(differences**2) / count / 6 / np.nanmean(counts)) if count else 1.0


def _mark_input_responses(trials: Recording, rows: np.ndarray) -> np.ndarray:
    """Return [row, time]: whether a known input changed at most `MAX_RESPONSE_LATENCY_S` before a bin."""
    if trials.inputs is None:
        return np.zeros((len(rows), trials.n_bins), bool)
    changes = [(abs(np.diff(trials.inputs[row], axis=0)) > 0).any(-1) for row in rows]
    latency = round(MAX_RESPONSE_LATENCY_S / trials.bin_s) + 1
    totals = np.pad(changes, ((0, 0), (latency + 1, 0))).cumsum(1)
    return totals[:, latency:] > totals[:, :-latency]


def _sample_training_trials(trials: Recording) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced training trials, and their values [trial, time, channel] with NaN where not shown."""
    rows = np.arange(trials.n_trials)
    if trials.split is not None and (trials.split == "train").any():
        rows = rows[trials.split == "train"]
    bin_count = min(trials.n_bins, max(2, SAMPLE_VALUES // trials.n_channels))
    trial_count = min(len(rows), max(1, SAMPLE_VALUES // (bin_count * trials.n_channels)))
    rows = rows[np.linspace(0, len(rows) - 1, trial_count).astype(int)]
    sample = np.array(trials.neural[rows][:, :bin_count])
    sample[np.arange(bin_count) >= (trials.lengths - trials.forward_bins)[rows, None]] = np.nan
    sample[..., trials.heldout] = np.nan
    return rows, sample
