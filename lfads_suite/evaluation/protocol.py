"""What every model in a comparison shares: one split and one set of held-out channels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lfads_suite.data.layout import Session
from lfads_suite.data.lazy import Array, LazyArray, concatenate_rows, make_nan_array, take_columns
from lfads_suite.data.matching import get_column_names, match_channels, select_columns
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import assign_split, hold_out_channels
from lfads_suite.data.store import TrialStore
from lfads_suite.data.windows import WindowSeconds, as_trials
from lfads_suite.errors import UserError

MIN_CHANNELS = 5  # with fewer, none can be spared


def assign_test_trials(
    recording: Recording,
    test_fraction: float,
    valid_fraction: float,
    window_s: WindowSeconds,
    overlap: float,
    seed: int,
) -> Recording:
    """Return the trials of `recording`, labelled train, valid and test.

    Without test trials of its own, those that `train` would validate on with this seed become the test trials.
    """
    trials = as_trials(
        recording, window_s, overlap, valid_fraction if has_test(recording) else test_fraction, seed
    )
    if has_test(trials):
        return trials
    if np.count_nonzero(trials.split == "train") < 2:
        raise UserError(
            f"Session '{recording.session}' has {trials.n_trials} trials, too few to fit, validate and test on. "
            "Give at least three, or lower test_fraction."
        )
    return assign_split(
        replace(trials, split=np.where(trials.split == "valid", "test", "train")), valid_fraction, seed
    )


def has_test(recording: Recording) -> bool:
    return recording.split is not None and bool((recording.split == "test").any())


def assign_heldout_channels(
    recording: Recording, checkpoint_sessions: Sequence[Session], fraction: float | None, seed: int
) -> Recording:
    """Hold out the recording's own held-out channels, else those of `checkpoint_sessions`, else `fraction`."""
    heldout = recording.heldout.copy()
    for session in () if heldout.any() else checkpoint_sessions:
        columns = match_channels(session, recording, "partial")
        if (columns >= 0).all():
            heldout |= np.array(session.heldout)[columns]
    if heldout.any() or not fraction or recording.n_channels < MIN_CHANNELS:
        return replace(recording, heldout=heldout)
    return hold_out_channels(recording, fraction, seed)


def pool_sessions(
    recordings: Sequence[Recording],
    heldout: Sequence[str],
    valid_fraction: float,
    window_s: WindowSeconds,
    overlap: float,
    seed: int,
    window_factor: int = 1,
) -> Recording:
    """The sessions as one recording, whose test trials are all those of the `heldout` sessions, and no others."""
    names = [recording.session for recording in recordings]
    if unknown := [name for name in heldout if name not in names]:
        raise UserError(f"There is no session '{unknown[0]}' to hold out. The data has: {', '.join(names)}.")
    if set(names) == set(heldout):
        raise UserError("heldout_sessions names every session, which leaves none to train on. Name fewer.")
    sessions = [
        (
            each
            if each.n_trials > 1
            else as_trials(replace(each, split=None), window_s, 0.0, valid_fraction, seed)
        )
        if each.session in heldout
        else as_trials(each, window_s, overlap, valid_fraction, seed, window_factor)
        for each in recordings
    ]
    first = next(session for session in sessions if session.session not in heldout)
    behavior_names = next(filter(None, (get_column_names(session, "behavior") for session in sessions)), None)
    sessions = [select_columns(session, "behavior", behavior_names) for session in sessions]
    sessions = [select_columns(session, "inputs", get_column_names(first, "inputs")) for session in sessions]
    widths = TrialStore(sessions).widths  # which refuses inputs or behaviour that differ between sessions
    bins, parts, splits = max(session.n_bins for session in sessions), [], []
    for session in sessions:
        series, columns = session.series(), _match_session_columns(first, session)
        series |= {
            name: take_columns(series[name], columns) for name in ("neural", "true_rates") if name in series
        }
        if widths["behavior"]:
            series.setdefault("behavior", make_nan_array((session.n_trials, bins, widths["behavior"])))
        parts.append({name: pad_bins(values, bins) for name, values in series.items()})
        if session.session in heldout:
            splits.append(np.full(session.n_trials, "test"))
        else:
            splits.append(np.where(session.split == "test", "train", session.split))
    shared = set.intersection(*map(set, parts)) - {"true_latents"}
    conditions = [session.condition for session in sessions]
    joined: dict[str, Array] = {name: concatenate_rows([part[name] for part in parts]) for name in shared}
    return Recording(
        **joined,
        bin_s=first.bin_s,
        lengths=np.concatenate([session.lengths for session in sessions]),
        split=np.concatenate(splits),
        forward_bins=first.forward_bins,
        session=first.session,
        heldout=first.heldout,
        condition=None if any(each is None for each in conditions) else np.concatenate(conditions),
        channel_id=first.channel_id if first.has_channel_ids else None,
        input_names=first.input_names,
        behavior_names=behavior_names,
    )


def _match_session_columns(first: Recording, session: Recording) -> np.ndarray:
    """Return, for each channel of `first`, its column in `session`."""
    columns = match_channels(session, first, "partial")
    alike = np.isclose(session.bin_s, first.bin_s, rtol=1e-4) and session.forward_bins == first.forward_bins
    if not alike or (columns < 0).any() or session.n_channels != first.n_channels:
        raise UserError(
            f"Sessions '{first.session}' and '{session.session}' differ in their channels or bins, so a model of "
            "one cannot be applied to the other. Leave heldout_sessions out, or adapt a model with model=nomad "
            "or `lfads-suite calibrate`."
        )
    return columns


def pad_bins(values: Array, bins: int) -> Array:
    """Return `values` [trial, time, column], padded with NaN to the length `bins`."""
    filler = ((0, 0), (0, bins - values.shape[1]), (0, 0))
    return LazyArray(
        (len(values), bins, values.shape[2]),
        lambda start, stop: np.pad(values[start:stop], filler, constant_values=np.nan),
    )
