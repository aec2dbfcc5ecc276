"""Data quality checks of a recording. Each finding has a message and a hint."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lfads_suite.data.cleaning import Cleaning, remove_padding
from lfads_suite.data.dependence import subtract_condition_means
from lfads_suite.data.orientation import is_channel_axis_implausible, is_time_axis_last
from lfads_suite.data.padding import find_zero_padding
from lfads_suite.data.recording import HIGH_HZ, LOW_MEAN_HZ, Recording
from lfads_suite.data.statistics import SampleStatistics
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

DUPLICATE_CORRELATION = 0.9999
CROSS_TALK_CORRELATION = 0.3
WIDE_BIN_S = 0.03  # in wider bins real shared activity also changes from one bin to the next
WIDE_BIN_CORRELATION = 0.5
SIGNAL_CORRELATION = 0.8  # for data other than counts, such as fluorescence
DRIFT_RATIO = 1.5
DRIFT_PARTS = 5
DRIFT_F = 12.0  # variance between the parts over that within them


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    hint: str
    channels: tuple[int, ...] = ()  # column positions
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.message} {self.hint}"


def find_problems(recording: Recording) -> list[Finding]:
    """Findings from a sample of at most 16 million values."""
    return inspect_recording(recording)[1]


def inspect_recording(recording: Recording) -> tuple[SampleStatistics, list[Finding]]:
    """Return the statistics of `recording`, in counts if its values are scaled counts, and its findings."""
    statistics = SampleStatistics(recording)
    trials = statistics.select_trials()
    padding = find_zero_padding(trials)
    trials = remove_padding(trials, padding)
    cleaning = Cleaning.fit(trials)
    if cleaning.count_unit != 1:
        statistics = SampleStatistics(recording, count_unit=cleaning.count_unit)
    return statistics, [
        *_find_uncleaned_values(trials, padding, cleaning),
        *_find_remaining_problems(statistics),
    ]


def validate_recording(recording: Recording, count_unit: float = 1.0) -> Recording:
    """Log the findings in the training trials, and raise a `UserError` for a fatal one.

    Returns `recording` with the same `twin_of` for duplicated or cross-talking channels, so that training hides
    them together and no score counts a held-out one. The values are checked after division by `count_unit`.
    """
    statistics = SampleStatistics(recording, training_only=True, count_unit=count_unit)
    if not len(statistics.chunks):
        return recording
    findings = _find_remaining_problems(statistics)
    for finding in findings:
        if finding.fatal:
            raise UserError(f"Session '{recording.session}': {finding}")
        logger.warning("Session '%s': %s", recording.session, finding)
    return replace(recording, twin_of=_group_duplicates(recording, findings))


def find_duplicate_groups(recording: Recording) -> np.ndarray | None:
    """Return the `twin_of` [channel] of `recording` from all its splits, or None if no channel duplicates another."""
    return _group_duplicates(recording, list(_check_duplicates(SampleStatistics(recording))))


def _group_duplicates(recording: Recording, findings: list[Finding]) -> np.ndarray | None:
    """Return each channel's representative: the first held-in channel of its group, or else the group's first."""
    groups = [list(finding.channels) for finding in findings if finding.kind in ("duplicate", "cross-talk")]
    twin_of = np.arange(recording.n_channels)
    for channels in groups:
        twin_of[channels] = channels[recording.heldout[channels].argmin()]
    return twin_of if groups else None


def _find_remaining_problems(statistics: SampleStatistics) -> list[Finding]:
    return [
        *_check_axes(statistics),
        *_check_rates(statistics),
        *_check_constant_channels(statistics),
        *_check_duplicates(statistics),
        *_check_drift(statistics),
    ]


def _find_uncleaned_values(trials: Recording, padding: np.ndarray, cleaning: Cleaning) -> Iterator[Finding]:
    """Yield what `data.clean` corrects in training."""
    hint = "Training, inference and scores treat them as missing, unless data.clean=false."
    masks = {"padding": padding, "artifact": cleaning.find_artifacts(trials)}
    for kind, description in (("padding", "zero padding"), ("artifact", "array-wide artefacts")):
        if masks[kind].any():
            yield Finding(kind, f"{100 * masks[kind].mean():.2g}% of the bins are {description}.", hint)
    if cleaning.count_unit != 1:
        message = f"Every value is a multiple of {cleaning.count_unit:.6g}, so these are scaled counts."
        yield Finding("scaled", message, "Models are fitted to the counts, unless data.clean=false.")


def _check_axes(statistics: SampleStatistics) -> Iterator[Finding]:
    """The readers refuse most transposed arrays, but not those named `neural` or passed from Python."""
    recording = statistics.recording
    if recording.continuous:
        layout, is_suspect = "time, channel", recording.n_channels > recording.n_bins
    else:
        layout, is_suspect = "trial, time, channel", is_channel_axis_implausible(recording.neural)
        is_confirmed = recording.has_channel_ids or len(recording.series()) > 1
        is_confirmed |= bool(recording.read_settings.get("axes"))
        if is_suspect and not is_confirmed and is_time_axis_last(recording.neural):
            message = f"The last axis of `neural`, of size {recording.n_channels}, varies like time, not like channels."
            hint = (
                "Transpose the array or set data.axes. If it does hold the channels, give their channel_id."
            )
            yield Finding("axes", message, hint, fatal=True)
            return
        is_suspect &= statistics.are_counts
    if is_suspect:
        message = f"The axes, {list(recording.neural.shape)}, do not look like [{layout}]."
        yield Finding("axes", message, "If they are in another order, set data.axes or transpose the array.")


def _check_rates(statistics: SampleStatistics) -> Iterator[Finding]:
    bin_s = statistics.recording.bin_s
    if not (statistics.maximum > statistics.minimum).any():
        message = "No channel ever changes: the data is constant, zero or missing throughout."
        hint = "Check data.fields and the unit of the times."
        yield Finding("empty", message, hint, fatal=statistics.is_complete)
    elif statistics.are_counts:
        rates_hz = statistics.means[np.isfinite(statistics.means)] / bin_s
        hint = f"Check that the bin width, {bin_s:g}, and any spike times are in seconds and not ms."
        if rates_hz.mean() < LOW_MEAN_HZ and rates_hz.max() < 4 * LOW_MEAN_HZ:
            # Sparse imaging events can be this rare, but not in bins of a second or more.
            message = f"Impossible firing rates: channels average {rates_hz.mean():.2g} Hz."
            yield Finding("rates", message, hint, fatal=bin_s >= 1 or rates_hz.mean() < LOW_MEAN_HZ / 25)
        elif (median_hz := np.median(rates_hz)) > HIGH_HZ:
            message = f"Impossible firing rates for neurons: the median channel has {median_hz:.5g} Hz."
            likelihood_note = "model.likelihood=auto is Gaussian unless their noise is that of counts."
            yield Finding("rates", message, f"{hint} If these are not spikes, {likelihood_note}")


def _check_constant_channels(statistics: SampleStatistics) -> Iterator[Finding]:
    flat = statistics.minimum == statistics.maximum
    where = " the training data" if statistics.training_only else ""
    where += "" if statistics.is_complete else " in the sample checked"
    hint = "That carries no information; check the electrodes or the sorting. Training works regardless."
    kinds = {
        "silent": flat & (statistics.maximum == 0),
        "constant": flat & (statistics.maximum != 0),
        "missing": statistics.counts.sum(axis=0) == 0,
    }
    for kind, mask in kinds.items():
        if channels := tuple(np.flatnonzero(mask).tolist()):
            message = f"{_format_channels(statistics, channels)} {kind} throughout{where}."
            yield Finding(kind, message, hint, channels)


def _check_duplicates(statistics: SampleStatistics) -> Iterator[Finding]:
    """Groups of channels whose changes from bin to bin agree far more than with other channels."""
    from scipy.sparse.csgraph import connected_components

    for block, products in zip(statistics.channel_blocks, statistics.change_products, strict=True):
        scale = np.sqrt(np.diag(products))
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation = np.nan_to_num(products / scale / scale[:, None])
        np.fill_diagonal(correlation, 0)
        linked = _find_linked_pairs(statistics, block, correlation, products)
        _, group = connected_components(linked, directed=False)
        for label in np.flatnonzero(np.bincount(group) > 1):
            members = np.flatnonzero(group == label)
            channels = tuple((members + block.start).tolist())
            within = correlation[np.ix_(members, members)][linked[np.ix_(members, members)]]
            kind, problem = "duplicate", "duplicates"
            if within.min() <= DUPLICATE_CORRELATION:
                kind, problem = "cross-talk", f"cross-talking (correlation {within.max():.2f} bin by bin)"
            hint = (
                "A model could copy one from another, so training hides them together and no score counts a "
                "held-out copy. Merge or remove them at the source."
            )
            yield Finding(kind, f"{_format_channels(statistics, channels)} {problem}.", hint, channels)


def _find_linked_pairs(
    statistics: SampleStatistics, block: slice, correlation: np.ndarray, products: np.ndarray
) -> np.ndarray:
    n_channels = len(correlation)
    n_bins = statistics.counts.sum(axis=0)[block].clip(min=1)
    threshold = WIDE_BIN_CORRELATION if statistics.recording.bin_s > WIDE_BIN_S else CROSS_TALK_CORRELATION
    threshold = threshold if statistics.are_counts else SIGNAL_CORRELATION
    # Shared activity raises a channel's correlation with many others; cross-talk, with a few.
    rank = min(8, n_channels // 2)
    background = np.partition(correlation, -rank - 1, axis=1)[:, -rank - 1]
    linked = (correlation > np.maximum(threshold, 8 / np.sqrt(n_bins))) & (correlation > 2 * background)
    moments = np.round(np.stack([statistics.means, statistics.deviations])[:, block], 9)
    identical = (moments[:, :, None] == moments[:, None]).all(axis=0) & (correlation > DUPLICATE_CORRELATION)
    linked = (linked & linked.T) | identical
    # Each coincident spike adds 2 to the product, and a handful of them can be chance.
    return linked & (products >= (20 if statistics.are_counts else 0))


def _check_drift(statistics: SampleStatistics) -> Iterator[Finding]:
    varying = statistics.maximum > statistics.minimum
    usable = (statistics.counts[:, varying] > 0).any(axis=1)
    if usable.sum() < 4 * DRIFT_PARTS:
        return
    sums, counts = statistics.sums[usable][:, varying], statistics.counts[usable][:, varying]
    means = statistics.means[varying]
    # Level 1 is a channel's mean. Signed data has no natural zero, so there one deviation counts as 1.
    unit = means if statistics.minimum.min() >= 0 else statistics.deviations[varying]
    change = sums - counts * means
    with np.errstate(invalid="ignore", divide="ignore"):
        overall = 1 + change.sum(axis=1) / (counts * unit).sum(axis=1)
        per_channel = 1 + np.nan_to_num(change / (counts * unit))
    levels = np.column_stack([overall, per_channel])
    if statistics.recording.condition is not None and not statistics.recording.continuous:
        condition = statistics.recording.condition[statistics.chunks[usable]]
        levels = 1 + subtract_condition_means(levels - 1, condition)

    # Noise is judged between quarters of each part, not between trials: neighbouring trials are often alike.
    quarters = np.array([rows.mean(axis=0) for rows in np.array_split(levels, 4 * DRIFT_PARTS)])
    quarters = quarters.reshape(DRIFT_PARTS, 4, -1)
    part_means, noise = quarters.mean(axis=1), quarters.var(axis=1, ddof=1).mean(axis=0) / 4
    is_significant = part_means.var(axis=0, ddof=1) > DRIFT_F * noise
    low, high = part_means.min(axis=0), part_means.max(axis=0)
    hint = (
        "A model will spend factors on it. Train on a stable stretch, or treat early and late trials as "
        "two sessions and align them with model=nomad. If conditions ran in blocks, name them: "
        "data.fields.condition."
    )
    channels = tuple(np.flatnonzero(varying)[(is_significant & (high > 2 * DRIFT_RATIO * low))[1:]].tolist())
    if is_significant[0] and high[0] > DRIFT_RATIO * low[0]:
        time_course = ", ".join(f"{level:.2f}" for level in part_means[:, 0])
        message = f"Slow drift: mean activity over fifths of the session is {time_course} of its average."
        yield Finding("drift", message, hint)
    elif channels:
        subject = _format_channels(statistics, channels)
        message = f"{subject} drifting slowly, threefold or more over the session."
        yield Finding("drift", message, hint, channels)


def _format_channels(statistics: SampleStatistics, channels: tuple[int, ...]) -> str:
    ids = ", ".join(map(str, statistics.recording.channel_id[list(channels[:12])]))
    more = f" and {len(channels) - 12} more" if len(channels) > 12 else ""
    return f"Channel {ids} is" if len(channels) == 1 else f"Channels {ids}{more} are"
