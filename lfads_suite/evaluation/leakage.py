"""Splits and checks that keep the data that a model was trained on out of its scores."""

import numpy as np

from lfads_suite.data import dependence
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import dilate_mask
from lfads_suite.errors import UserError
from lfads_suite.inference.seen_rows import find_seen_rows, get_fingerprints
from lfads_suite.models.base import LatentModel


def label_rows(model: LatentModel, recording: Recording, session: str | None = None) -> np.ndarray | None:
    """Return the split that each trial or bin of `recording` has for `model`; None if its own labels are right.

    Rows that were fitted are `train`, and those used for selection `valid`. Unlabelled rows are `test` if they are
    far enough from both to be independent, and `train` otherwise.
    """
    is_fitted, is_selected = find_seen_rows(model, recording, session)
    is_seen = is_fitted | is_selected
    if not is_seen.any():
        return None
    if recording.split is not None:
        labels = recording.split.astype("U5")
    elif recording.continuous:
        gap = dependence.estimate_bin_gap(recording, model.layout.bins)
        labels = np.where(dilate_mask(is_seen, gap), "train", "test")
    else:
        order, labels = dependence.get_time_order(recording), np.full(recording.n_trials, "test", "U5")
        labels[order[dilate_mask(is_seen[order], dependence.estimate_trial_gap(recording))]] = "train"
    labels[is_selected & (recording.split is None or recording.split != "train")] = "valid"
    labels[is_fitted] = "train"
    return None if np.array_equal(labels, recording.split) else labels


def check_no_leakage(
    model: LatentModel, trials: Recording, is_decoded: np.ndarray, session: str | None = None
) -> str | None:
    """Raise a `UserError` if `model` was fitted to test trials, or to the behaviour of those in `is_decoded`.

    Returns a caveat, if there is one.
    """
    is_test = trials.split == "test"
    is_fitted, is_selected = find_seen_rows(model, trials, session)
    if is_fitted[is_test | (is_decoded & model.supervised)].any():
        raise UserError(
            "It was fitted to some of the test trials. Compare with the seed of its run and with test_fraction "
            "equal to its data.valid_fraction, or on data that it has not seen. LFADS keeps its validation trials "
            "unseen only with model.refit_steps=0."
        )
    if is_selected[is_test].any():
        return "Its epoch was selected on the test trials."
    return None if is_fitted.any() else get_fingerprint_caveat(model, trials)


def get_fingerprint_caveat(model: LatentModel, recording: Recording) -> str | None:
    """Return a caveat if the checkpoint's fingerprints cannot rule out an overlap with `recording`."""
    seen = get_fingerprints(model)
    if not seen:
        return "The checkpoint does not record its training trials, so some of them may be scored."
    if seen.get("train") and any(session.name == recording.session for session in model.layout.sessions):
        return (
            f"The checkpoint is from version 0.2.0 and was fitted to a session named '{recording.session}'. It "
            "recognises whole training trials only, so trials that were cut differently may overlap them."
        )
    return None
