"""Choosing the trials, conditions, bins and columns that a figure shows."""

import re
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import to_rgba_array

from lfads_suite.analysis.plotting import BLUE, distinct_colours, shorten
from lfads_suite.data.lazy import Array, take_columns
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.inference.results import Inference

MAX_CONDITIONS = 8  # by default; more colours are hard to tell apart
CONTINUOUS_BINS = 500  # of a continuous recording, by default

type TimeRange = tuple[float, float] | None
type Labels = Sequence[object] | np.ndarray | None


def sample_trials(recording: Recording, trials: np.ndarray, count: int) -> np.ndarray:
    """Return `count` of `trials` in which each condition appears, in proportion to its size.

    Within a condition, trials that the model was not trained on come first. Any prefix is such a sample too.
    """
    trials = np.random.default_rng(0).permutation(trials)
    if recording.split is not None:
        trials = trials[np.argsort(recording.split[trials] == "train", kind="stable")]
    if recording.condition is None or recording.continuous:
        return trials[:count]
    _, groups, sizes = np.unique(recording.condition[trials], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(groups, kind="stable")) - (np.cumsum(sizes) - sizes)[groups]
    return trials[np.argsort(ranks / sizes[groups], kind="stable")[:count]]


def find_labels(name: str, requested: Labels, available: Labels) -> np.ndarray:
    """Return the index in `available` of each label of the argument `name`, whose value is `requested`."""
    labels = np.ravel(np.asarray(requested, object)).tolist()
    indices = {label: index for index, label in enumerate(np.asarray(available).tolist())}
    if not labels or any(label not in indices for label in labels):
        raise UserError(
            f"{name}={requested!r} must be among {list(indices)[:20]}{'...' * (len(indices) > 20)}."
        )
    return np.array([indices[label] for label in labels])


class Selection:
    """The part of `recording` that a figure draws on. A continuous recording counts as one trial.

    Attributes:
        times_s: The start of each selected bin.
        centres_s: The centre of each selected bin, at which lines are drawn.
        trials: The indices of the trials of the selected conditions.
        group: For each trial of the recording, the index of its condition in `names` and `colours`, or -1.
        names: The labels of the selected conditions; empty if the recording has none.
    """

    def __init__(self, recording: Recording, output: Inference, conditions: Labels, time_range_s: TimeRange):
        if not isinstance(recording, Recording) or not isinstance(output, Inference):
            raise UserError(
                "A figure takes a Recording, and then the output of model.infer on that recording."
            )
        if output.rates.shape[:-1] != tuple(recording.neural.shape[:-1]):
            raise UserError(
                f"output.rates has shape {output.rates.shape} and recording.neural has "
                f"{tuple(recording.neural.shape)}. Give the output of model.infer(recording)."
            )
        self.recording = recording
        self._select_bins(time_range_s)
        self._select_conditions(conditions)
        self.trials = np.flatnonzero(self.group >= 0)

    def _select_bins(self, time_range_s: TimeRange) -> None:
        recording = self.recording
        self.is_aligned = not recording.continuous and recording.alignment_offset_s is not None
        self.time_label = "time from the event (s)" if self.is_aligned else "time (s)"
        first_s = recording.start_s if recording.continuous else recording.alignment_offset_s
        times_s = np.round((first_s or 0.0) + np.arange(recording.n_bins) * recording.bin_s, 9)
        self._bins = slice(0, CONTINUOUS_BINS if recording.continuous else recording.lengths.max())
        if time_range_s is not None:
            self._bins = (
                slice(*np.searchsorted(times_s, time_range_s)) if np.shape(time_range_s) == (2,) else slice(0)
            )
        self.times_s = times_s[self._bins]
        self.centres_s = self.times_s + recording.bin_s / 2
        if not len(self.times_s):
            raise UserError(
                f"time_range_s={time_range_s!r} must be a (start, stop) that overlaps "
                f"{times_s[0]:g} to {times_s[-1]:g} s."
            )

    def _select_conditions(self, conditions: Labels) -> None:
        recording = self.recording
        if recording.condition is None or recording.continuous:
            if conditions is not None:
                raise UserError("conditions needs a recording of trials with Recording.condition.")
            self.names: list[str] = []
            self.group, self.colours = np.zeros(recording.n_trials, int), to_rgba_array(BLUE)
            return
        labels, groups, sizes = np.unique(recording.condition, return_inverse=True, return_counts=True)
        if conditions is None:
            commonest = np.argsort(-sizes, kind="stable")[:MAX_CONDITIONS]
            indices = np.array(sorted(commonest, key=lambda index: _make_sort_key(labels[index])))
        else:
            indices = find_labels("conditions", conditions, labels)
        positions = np.full(len(labels), -1)
        positions[indices] = np.arange(len(indices))
        self.group, self.colours = positions[groups], distinct_colours(len(indices))
        self.names = [
            f"{label:g}" if labels.dtype.kind == "f" else shorten(label) for label in labels[indices]
        ]

    def sample_trials(self, count: int, trials: np.ndarray | None = None) -> np.ndarray:
        """Return a sample of `trials`, by default of all that are selected."""
        if not isinstance(count, int | np.integer) or count < 1:
            raise UserError(f"trial_count={count!r} must be a whole number above zero.")
        return sample_trials(self.recording, self.trials if trials is None else trials, count)

    def take(self, values: Array, trials: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Return the selected bins of a series as [trial, time, column], with NaN in the padding."""
        values = values if columns is None else take_columns(values, columns)
        if self.recording.continuous:
            part = np.array(values[self._bins][None], np.float32)
        else:
            part = np.array(values[trials][:, self._bins], np.float32)
            part[self._bins.start + np.arange(part.shape[1]) >= self.recording.lengths[trials, None]] = np.nan
        part[np.isinf(part)] = np.nan
        return part

    def average_conditions(self, values: np.ndarray) -> np.ndarray:
        """Return the mean [condition, time, column] of `values`, which `take` gave for all of `trials`.

        A bin that fewer than half of a condition's trials reach is NaN, since its mean would be mostly noise.
        """
        means = []
        for index in range(len(self.colours)):
            part = values[self.group[self.trials] == index]
            counts = np.isfinite(part).sum(0)
            means.append(np.where(2 * counts >= counts.max(0), compute_nanmean(part, 0), np.nan))
        return np.stack(means)

    def format_trial_name(self, trial: int) -> str:
        recording = self.recording
        if recording.continuous:
            return shorten(recording.session)
        split = "" if recording.split is None else f"{recording.split[trial]} "
        condition = f", condition {self.names[self.group[trial]]}" if self.names else ""
        return f"{split}trial {shorten(recording.trial_id[trial])}{condition}"


def _make_sort_key(label: object) -> list[object]:
    """Numbers within text sort by value, so that "45°" precedes "135°"."""
    if not isinstance(label, str):
        return [label]
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", label))]


def subsample_indices(total: int, max_count: int) -> np.ndarray:
    return np.linspace(0, total - 1, min(total, max_count)).round().astype(int)


def compute_nanmean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Like `np.nanmean`, without its warning where everything is missing."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=axis) / np.isfinite(values).sum(axis=axis)


def compute_nanstd(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """`axis` must be the leading axes."""
    return np.sqrt(compute_nanmean((values - compute_nanmean(values, axis)) ** 2, axis))
