"""Which rows of a recording a model has seen, from the fingerprints in its checkpoint."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from lfads_suite.data.fingerprints import STORED_STRIDE, add_fingerprints, iterate_segments
from lfads_suite.data.lazy import iterate_row_blocks
from lfads_suite.data.recording import Recording
from lfads_suite.data.store import TrialStore
from lfads_suite.inference.protocol import InferenceModel

CHANCE_FRACTION = 0.02  # of the rows, which the weaker checksums of version 0.2.0 can match by chance


def record_seen_trials(stored: dict[str, Any], store: TrialStore) -> None:
    """Add the training and validation trials of `store` to the fingerprints in `stored`, a model's attribute."""
    for trials in store.recordings:
        stored["seen"] = add_fingerprints(stored.get("seen", {}), trials, trials.split)


def find_seen_rows(
    model: InferenceModel, recording: Recording, session: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over the trials, or the bins, of `recording`: fitted, and used for selection only.

    A trial counts if any part of it was seen. `session` names the model's session whose channels these are.
    """
    matched = model.layout.match(recording, session, check_units=False)
    activity = replace(matched.in_model_order, heldout=model.layout.sessions[matched.session].heldout)
    seen = get_fingerprints(model)
    masks = {name: _match_checksums(model, activity, seen.get(name, [])) for name in ("train", "valid")}
    stored = {name: np.sort(seen[f"{name}_segments"]) for name in masks if seen.get(f"{name}_segments")}
    for segments in iterate_segments(activity) if stored else ():
        for name, hashes in stored.items():
            is_match = hashes[np.searchsorted(hashes, segments.hash) % len(hashes)] == segments.hash
            if recording.continuous:
                for start, stop in zip(segments.start[is_match], segments.stop[is_match], strict=True):
                    masks[name][start : max(stop, start + STORED_STRIDE)] = True
            else:
                masks[name][segments.trial[is_match]] = True
    return masks["train"], masks["valid"] & ~masks["train"]


def get_fingerprints(model: InferenceModel) -> dict[str, list[int]]:
    """Return the hashes of the data that `model` has seen. An ensemble has seen whatever any member has."""
    merged: dict[str, set[int]] = {}
    for member in model.get_members():
        for name, hashes in member.stored.get("seen", {}).items():
            merged.setdefault(name, set()).update(hashes)
    return {name: list(hashes) for name, hashes in merged.items()}


def _match_checksums(model: InferenceModel, activity: Recording, checksums: list[int]) -> np.ndarray:
    """Return the rows that contain a whole trial with one of the `checksums` that version 0.2.0 stored."""
    mask, stored = np.zeros(len(activity.neural), bool), set(checksums)
    if not stored:
        return mask
    totals = np.concatenate(
        [
            np.nansum(activity.neural[rows], -1, float).astype(np.float32)
            for rows in iterate_row_blocks(activity.neural)
        ]
    )

    def is_stored(values: np.ndarray) -> bool:
        return zlib.crc32(values.data) << 30 ^ zlib.adler32(values.data) in stored

    window = model.layout.bins - model.layout.forward_bins
    if activity.continuous:
        for start in range(len(totals) - window + 1):
            if is_stored(totals[start : start + window]):
                mask[start : start + window] = True
    else:
        for row, length in enumerate(activity.lengths - activity.forward_bins):
            starts = range(max(1, length - window + 1))
            mask[row] = any(is_stored(totals[row, start : min(start + window, length)]) for start in starts)
    return mask & (mask.mean() > CHANCE_FRACTION)
