"""Matching channels by id, and behaviour and input columns by name."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np

from lfads_suite.data.lazy import take_columns
from lfads_suite.data.recording import NAME_FIELDS, Recording
from lfads_suite.errors import UserError

log = logging.getLogger(__name__)


class Channels(Protocol):
    """A `Session` or a `Recording`."""

    channel_id: Any
    has_channel_ids: bool
    heldout: Any


def match_channels(
    reference: Channels, new: Channels, policy: Literal["exact", "partial", "align"]
) -> np.ndarray:
    """Return, for each channel of `new`, its index in `reference`, or -1 if it has none.

    Channels are matched by id if both have ids. Otherwise they are matched by position, provided that `new` has as
    many channels as `reference`, with or without the held-out ones. `policy` decides the remaining cases:

    - "exact" (inference) raises a `UserError` unless `new` has every held-in channel and no unknown one.
    - "partial" (calibration) returns -1 for each unknown channel.
    - "align" (NoMAD) does the same, but needs a shared id, and pairs any number of channels without ids by
      position.
    """
    held_in, count = ~np.array(reference.heldout), len(new.heldout)
    by_id = find_indices(reference.channel_id, new.channel_id)
    absent = np.setdiff1d(np.flatnonzero(held_in), by_id)
    if new.has_channel_ids and (by_id >= 0).all() and not len(absent):
        return by_id
    if new.has_channel_ids and reference.has_channel_ids:
        if policy == "exact":
            examples = [str(reference.channel_id[index]) for index in absent[:3]]
            examples += [str(new.channel_id[index]) for index in np.flatnonzero(by_id < 0)[:3]]
            raise UserError(
                f"This data has other channels than the model: by id, {len(absent)} of the model's are absent and "
                f"{(by_id < 0).sum()} are new (such as {', '.join(examples)}). Use the channels it was trained on, "
                "or align it with model=nomad."
            )
        if policy == "align" and (by_id < 0).all():
            raise UserError(
                f"The days share no channel_id (such as {reference.channel_id[0]} and {new.channel_id[0]}), and "
                "alignment needs some channels in common. Give the same channel the same id on both days, or pair "
                "them by position with data.fields.channel_id=false (channel_id=None in Python)."
            )
        return by_id
    for indices in (np.arange(len(held_in)), np.flatnonzero(held_in)):
        if len(indices) == count:
            return indices
    if policy == "exact":
        without = "" if held_in.all() else f" ({held_in.sum()} without the held-out ones)"
        raise UserError(
            f"The model was trained on {len(held_in)} channels{without} and this data has {count}. "
            "Use the channels it was trained on, on the last axis, or align it with model=nomad."
        )
    if new.has_channel_ids and (by_id >= 0).all():
        return by_id  # the ids are positions in `reference`
    if policy == "partial":
        return np.full(count, -1)
    log.warning(
        "The days share no channel ids, so their %d and %d channels are paired by position. "
        "Give both a `channel_id` if that is wrong.", len(held_in), count,
    )  # fmt: skip
    return np.where(np.arange(count) < len(held_in), np.arange(count), -1)


def find_indices(labels: Iterable[object], queries: Iterable[object]) -> np.ndarray:
    """Return the index in `labels` of each of `queries`, or -1. They are compared as text."""
    index = {str(label): position for position, label in enumerate(labels)}
    return np.array([index.get(str(query), -1) for query in queries])


def get_column_names(recording: Recording, field: str) -> list[str] | None:
    """Return the column names of `field`, "behavior" or "inputs", or None if they are absent or not unique."""
    labels = getattr(recording, NAME_FIELDS[field])
    names = [] if labels is None else [str(label) for label in labels]
    return names if names and len(set(names)) == len(names) else None


def select_columns(recording: Recording, field: str, expected: list[str] | None) -> Recording:
    """Return `recording` with the columns `expected` of `field`, "behavior" or "inputs", in that order.

    An absent column of behaviour becomes NaN. An absent input is an error, and so is behaviour with none of the
    columns. If either side has no names, the columns keep their positions.
    """
    names = get_column_names(recording, field)
    if not names or not expected or names == expected:
        return recording
    columns = find_indices(names, expected)
    if (columns < 0).all() or (field == "inputs" and (columns < 0).any()):
        raise UserError(
            f"Session '{recording.session}' has the {'known inputs' if field == 'inputs' else 'behaviour columns'} "
            f"{names}, expected {expected}. Select or rename them (data.fields.{field}), or match them by position "
            f"with data.fields.{NAME_FIELDS[field]}=false."
        )
    values = take_columns(getattr(recording, field), columns)
    changes: dict[str, Any] = {field: values, NAME_FIELDS[field]: expected}
    return replace(recording, **changes)


def unite_column_names(recordings: Sequence[Recording], field: str) -> list[str] | None:
    """Return the column names of the widest session, which must include those of every other session."""
    by_session = {r.session: names for r in recordings if (names := get_column_names(r, field))}
    names = max(by_session.values(), key=len, default=None)
    if any(set(each) - set(names or ()) for each in by_session.values()):
        raise UserError(
            f"The sessions' `{field}` columns have different names: {by_session}. Select or rename them "
            f"(data.fields.{field}), or match them by position with data.fields.{NAME_FIELDS[field]}=false."
        )
    return names
