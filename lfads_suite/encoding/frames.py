"""Recordings as one list of frames, split so that no frame lies in windows of two folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError

TRAINING_FOLDS = 4  # numbered from 0; penalties and stopping are chosen among them
HELD_OUT = TRAINING_FOLDS
# Consecutive blocks go to these folds in turn, which puts held-out blocks among training ones.
FOLD_CYCLE = np.array([0, 1, HELD_OUT, 2, 3])
MAX_CYCLES = 4
WINDOWS_PER_BLOCK = 8  # where the recording is long enough; each border between blocks costs one window
MIN_FRAMES = 20  # in each fold


class Window(NamedTuple):
    """The frames whose features a prediction may use, besides its own."""

    past: int
    future: int

    @property
    def length(self) -> int:
        return self.past + 1 + self.future


@dataclass(frozen=True)
class Frames:
    """Features and activity are standardised with the training folds' means and deviations."""

    timeline: np.ndarray  # [row, feature]: the trials end to end, with a window of zeros around each
    row: np.ndarray  # [frame]: its row in `timeline`, ascending
    activity: np.ndarray  # [frame, channel]; NaN means missing
    fold: np.ndarray  # [frame]
    window: Window

    @property
    def held_out(self) -> np.ndarray:
        return np.flatnonzero(self.fold == HELD_OUT)

    def ablate_features(self, features: Sequence[int]) -> "Frames":
        timeline = self.timeline.copy()
        timeline[:, features] = 0
        return replace(self, timeline=timeline)


def make_frames(recordings: Sequence[Recording], window: Window) -> tuple[Frames, str]:
    """The frames, and what was held out: the last session, the file's test or valid trials, or blocks."""
    sessions = [_flatten(recording, recordings[0]) for recording in recordings]
    if len(sessions) > 1:
        held_out = f"session {recordings[-1].session}"
        folds = [_assign_folds(session.trial, window, np.arange(TRAINING_FOLDS)) for session in sessions[:-1]]
        folds.append(np.full(len(sessions[-1].trial), HELD_OUT))
    else:
        fold, held_out = _split_session(recordings[0].split, sessions[0].trial, window)
        folds = [fold]
    fold = np.concatenate(
        [_exclude_overlapping_frames(*pair, window) for pair in zip(sessions, folds, strict=True)]
    )

    features = np.concatenate([session.features for session in sessions])
    starts_trial = np.concatenate([np.diff(session.trial, prepend=-1) != 0 for session in sessions])
    row = np.arange(len(fold)) + np.cumsum(starts_trial) * window.length
    activity = np.concatenate([session.activity for session in sessions])
    usable = (fold >= 0) & ~np.isnan(features).any(axis=1) & ~np.isnan(activity).all(axis=1)
    sizes = np.bincount(fold[usable], minlength=HELD_OUT + 1)
    if sizes.min() < MIN_FRAMES:
        raise UserError(
            f"The recording is too short for windows of {window.length} frames and the gaps between them: of "
            f"its {len(fold)} frames, {usable.sum()} are complete and outside the gaps, and one of the "
            f"{len(sizes)} folds gets {sizes.min()} where it needs {MIN_FRAMES}. Use a shorter window or "
            "a longer recording."
        )

    training = usable & (fold != HELD_OUT)
    timeline = np.zeros((row[-1] + window.length + 1, features.shape[1]), np.float32)
    timeline[row] = np.nan_to_num(_standardize_columns(features, training))
    return Frames(
        timeline, row[usable], _standardize_columns(activity, training)[usable], fold[usable], window
    ), held_out


class _Session(NamedTuple):
    features: np.ndarray  # [frame, feature]
    activity: np.ndarray  # [frame, channel]
    trial: np.ndarray  # [frame]
    clock: np.ndarray  # [frame]: equal for frames that overlapping trials share


def _flatten(recording: Recording, first: Recording) -> _Session:
    if recording.inputs is None:
        raise UserError(
            f"{recording.session} has no task features to predict from. Give the file an `inputs` array, "
            "name one with data.fields.inputs=NAME, or give a table of event times with data.events=FILE."
        )
    if not np.isclose(recording.bin_s, first.bin_s) or set(recording.channel_id) != set(first.channel_id):
        raise UserError(
            f"{recording.session} and {first.session} differ in their channels or bin width, so one cannot "
            "be predicted from the other. Run encode on each file."
        )
    features, activity = (np.asarray(values[:]) for values in (recording.inputs, recording.neural))
    same_names = np.array_equal(recording.input_names, first.input_names)
    if features.shape[-1] != first.inputs.shape[-1] or not same_names:
        raise UserError(
            f"{recording.session} and {first.session} have different features. Give them the same, in order."
        )
    if not np.array_equal(recording.channel_id, first.channel_id):
        column = {name: index for index, name in enumerate(recording.channel_id)}
        activity = activity[..., [column[name] for name in first.channel_id]]
    if recording.continuous:
        return _Session(features, activity, np.zeros(len(features), int), np.arange(len(features)))
    trial, time = np.nonzero(np.arange(recording.n_bins) < recording.lengths[:, None])
    starts = np.arange(recording.n_trials) * recording.n_bins
    # Equal starts are times from each trial's own alignment event, not places on a shared clock.
    if (
        recording.start_s is not None
        and np.isfinite(recording.start_s).all()
        and np.ptp(recording.start_s) > 0
    ):
        starts = np.round(recording.start_s / recording.bin_s).astype(int)
    order = np.argsort(starts[trial], kind="stable")
    trial, time = trial[order], time[order]
    return _Session(features[trial, time], activity[trial, time], trial, starts[trial] + time)


def _split_session(split: np.ndarray | None, trial: np.ndarray, window: Window) -> tuple[np.ndarray, str]:
    for name in ("test", "valid") if split is not None else ():
        held_out = np.asarray(split)[trial] == name
        if held_out.any() and not held_out.all():
            fold = np.full(len(trial), HELD_OUT)
            fold[~held_out] = _assign_folds(trial[~held_out], window, np.arange(TRAINING_FOLDS))
            return fold, f"the file's {name} trials"
    return _assign_folds(trial, window, FOLD_CYCLE), "one block in five"


def _assign_folds(trial: np.ndarray, window: Window, cycle: np.ndarray) -> np.ndarray:
    """[frame]: the folds of equal consecutive blocks, made of whole trials if there are enough of them."""
    cycles = np.clip(len(trial) // (len(cycle) * WINDOWS_PER_BLOCK * window.length), 1, MAX_CYCLES)
    blocks = cycles * len(cycle)
    rank = np.cumsum(np.diff(trial, prepend=trial[0]) != 0)
    unit = rank if rank[-1] + 1 >= blocks else np.arange(len(trial))
    return cycle[unit * blocks // (unit[-1] + 1) % len(cycle)]


def _exclude_overlapping_frames(session: _Session, fold: np.ndarray, window: Window) -> np.ndarray:
    """Give fold -1 to each frame whose window shares a frame with a window of a higher fold."""
    edges = np.flatnonzero(np.diff(session.trial, prepend=-1, append=-1))
    first, last = (np.repeat(session.clock[ends], np.diff(edges)) for ends in (edges[:-1], edges[1:] - 1))
    start = np.maximum(session.clock - window.past, first)
    stop = np.minimum(session.clock + window.future, last)
    fold = fold.copy()
    for current in reversed(range(TRAINING_FOLDS)):
        indices, higher = np.flatnonzero(fold == current), fold > current
        # A window is clear if every higher window that has begun by its end has also ended before its start.
        begun = np.searchsorted(np.sort(start[higher]), stop[indices], side="right")
        ended = np.searchsorted(np.sort(stop[higher]), start[indices], side="left")
        fold[indices[begun > ended]] = -1
    return fold


def _standardize_columns(values: np.ndarray, training: np.ndarray) -> np.ndarray:
    """Z-score `values` in place by the rows `training`. A column that is constant there becomes zero."""
    is_observed = training[:, None] & ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    varies = values.max(axis=0, where=is_observed, initial=-np.inf) > values.min(
        axis=0, where=is_observed, initial=np.inf
    )
    values -= values.sum(axis=0, where=is_observed, dtype=float) / counts
    deviation = np.sqrt(np.square(values).sum(axis=0, where=is_observed, dtype=float) / counts)
    values /= np.where(varies & (deviation > 0), deviation, np.inf)
    return values
