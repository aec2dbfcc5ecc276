"""Spike times of any format to contents: curation, trials, and clocks that restart."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.readers.contents import Contents
from lfads_suite.data.readers.curation import select_channels
from lfads_suite.data.readers.groups import group_rows, has_key
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.spikes import SpikeTrains
from lfads_suite.data.timestamps import convert_ticks, has_restarts, have_trial_clocks, number_runs
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

MAX_CHECKED_TRAINS = 64


def collect_spikes(
    segments: Sequence[Sequence[Any]],
    settings: Settings,
    rate_hz: float = 1.0,
    fields: dict[str, Any] | None = None,
    labels: Any = None,
    trial_keys: Sequence[Any] | None = None,
    observed_s: Sequence[Any] | None = None,
) -> Contents:
    """Return the contents of spike times given as [segment][unit], in ticks of `rate_hz`.

    Several segments are trials. One is continuous, unless its clock restarts or it has `trial_keys`, the trial
    of each spike of each unit. `fields` and `labels` have one value a unit. `observed_s` is [segment][unit].
    """
    units = select_channels(labels, len(segments[0]), settings)
    fields = {name: np.asarray(values)[units] for name, values in (fields or {}).items()}
    if len(units) < len(segments[0]):
        fields.setdefault("channel_id", units)
    spikes = [
        SpikeTrains.from_units([trains[u] for u in units], observed and [observed[u] for u in units], rate_hz)
        for trains, observed in zip(segments, observed_s or [None] * len(segments), strict=True)
    ]
    contents = Contents(fields, spikes, spikes_are_trials=len(spikes) > 1)
    is_plain = spikes[0].was_sorted and not trial_keys
    if is_plain or contents.spikes_are_trials or settings.fields.get("trial_id") is False:
        return contents
    trains = [convert_ticks("Spike times", segments[0][unit], rate_hz).ravel() for unit in units]
    if not (trial_keys or _have_restarts(trains)):
        return contents
    keys = [np.ravel(trial_keys[unit]) for unit in units] if trial_keys else _number_restarts(trains)
    trial_ids, spikes = _split_trials(trains, keys)
    spans_s = np.transpose([trial.get_span_s() for trial in spikes])
    if (settings.has_trial_table or len(spikes) == 1) and not have_trial_clocks(*spans_s):
        return contents  # the table delimits the trials better than their spikes do
    return Contents(fields | ({"trial_id": trial_ids} if trial_keys else {}), spikes, spikes_are_trials=True)


def _have_restarts(trains: Sequence[np.ndarray]) -> bool:
    trains = [train for train in trains if len(train) > 3]
    return has_restarts(trains[:: 1 + len(trains) // MAX_CHECKED_TRAINS])


def _number_restarts(trains: list[np.ndarray]) -> list[np.ndarray]:
    """The run of each spike. Runs can be matched between units only if all have equally many."""
    runs = [number_runs(train) for train in trains]
    run_counts = sorted({int(unit_runs[-1]) + 1 for unit_runs in runs if len(unit_runs)})
    hint = "Name the trial of each spike with data.fields.trial_id; data.fields.trial_id=false sorts them together."
    if len(run_counts) > 1:
        raise UserError(
            f"The spike times start over, {run_counts[0] - 1} to {run_counts[-1] - 1} times a unit. {hint}"
        )
    logger.warning(
        "The spike times of every unit start over: reading them as %d trials. %s", run_counts[0], hint
    )
    return runs


def _split_trials(trains: list[np.ndarray], keys: list[np.ndarray]) -> tuple[np.ndarray, list[SpikeTrains]]:
    """The sorted trial ids, and the spikes of each. Spikes with an empty key belong to no trial."""
    times_s = np.concatenate(trains)
    units = np.repeat(np.arange(len(trains)), list(map(len, trains)))
    flat_keys = convert.to_labels("trial_id", np.concatenate([key for key in keys if len(key)]), len(times_s))
    in_trial = has_key(flat_keys)
    if not in_trial.all():
        logger.warning("%d spikes have no trial, and are in none.", np.count_nonzero(~in_trial))
    keep_mask = in_trial & ~np.isnan(times_s)
    trials = group_rows("trial_id", flat_keys[keep_mask], int(keep_mask.sum()))
    pairs = list(zip(trials.split(times_s[keep_mask]), trials.split(units[keep_mask]), strict=True))
    sampled = pairs[:: 1 + len(pairs) // 8]
    if _have_restarts([train for t, u in sampled for train in np.split(t, np.flatnonzero(np.diff(u)) + 1)]):
        raise UserError(
            "The spike times start over within a trial, so several trials share an id. Name the columns that "
            "identify a trial together, as in data.fields.trial_id=[block,trial]."
        )
    return trials.ids, [SpikeTrains.from_spikes(*pair, len(trains)) for pair in pairs]
