"""Spike times in a catalogue: one list with the unit of each spike, or one cell or field for each unit."""

from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.readers import cells, curation
from lfads_suite.data.readers.catalog import FieldFinder
from lfads_suite.data.readers.containers import load_entry, load_labels
from lfads_suite.data.readers.contents import Contents, count_values, format_listing
from lfads_suite.data.readers.directories import CLUSTER_LABELS
from lfads_suite.data.readers.groups import group_rows
from lfads_suite.data.readers.names import TRIAL_STEMS, name_columns
from lfads_suite.data.readers.spike_lists import collect_spikes
from lfads_suite.data.readers.time_units import Clock
from lfads_suite.errors import UserError

SPIKE_TRIAL_STEMS = (*TRIAL_STEMS, "spiketrial", "spiketrials")
UNIT_NAMES = ("spike_clusters", "spike_ids", "spike_templates", "clusters", "units")


def read_spike_arrays(names: list[str], finder: FieldFinder) -> Contents:
    """Return the spikes of the entries `names`, whose units follow one another."""
    catalog, settings = finder.catalog, finder.settings
    entries = [load_entry(name, catalog[name]) for name in names]
    is_cell = isinstance(entries[0], list)
    sample = max(entries[0], key=np.size, default=np.empty(0)) if is_cell else entries[0][:1000]
    rate_hz = Clock(settings).get_tick_rate(names[0], sample, finder.time_format, are_spikes=True)
    unit_names = (
        (finder.find_named("spike_units") or []) if is_cell else finder.find_all("spike_units", UNIT_NAMES)
    )
    trial_name = _find_trial_name(names, finder)
    ids: Any = None
    trial_keys = None
    if is_cell and unit_names:
        ids, segments = _split_units(names[0], unit_names[0], finder)
    elif segments := _arrange_trials(names, entries, finder):
        ids = names if len(names) == len(segments[0]) > 1 else None
    elif len(unit_names) == len(names):
        ids, segments = [], [[]]
        for name, unit_name, entry in zip(names, unit_names, entries, strict=True):
            groups = group_rows(unit_name, load_labels(unit_name, catalog[unit_name]), entry.size)
            ids += [f"{name}[{unit}]" if len(names) > 1 else unit for unit in groups.ids]
            segments[0] += groups.split(entry.ravel())
        if trial_name:
            trial_keys = groups.split(load_labels(trial_name, catalog[trial_name]).ravel())
    elif len(names) == 1 and not is_cell:
        raise UserError(
            f"{names[0]} is one array. Name the array with the unit of each spike as "
            f"data.fields.spike_units. The file holds: {format_listing(catalog)}."
        )
    else:
        areas = list(map(cells.list_cells, entries))
        segments = [[train for area in areas for train in area]]
        trial_keys = cells.list_cells(catalog[trial_name]) if trial_name else None
        ids = name_columns(names, list(map(len, areas))) if len(names) > 1 else None
    if not unit_names and (id_name := finder.find_one("channel_id")):
        ids = convert.to_labels(id_name, load_labels(id_name, catalog[id_name]), len(segments[0]))
    labels = curation.find_labels(catalog, finder.parent and f"{finder.parent}.", len(segments[0]))
    if CLUSTER_LABELS in catalog and ids is not None:
        by_id = dict(catalog[CLUSTER_LABELS].tolist())
        labels = np.array([by_id.get(str(unit), "unsorted") for unit in ids])
    fields = {} if ids is None else {"channel_id": ids}
    return collect_spikes(segments, settings, rate_hz, fields, labels, trial_keys)


def _split_units(name: str, unit_name: str, finder: FieldFinder) -> tuple[np.ndarray, Any]:
    """The unit ids and the trains as [trial][unit], from one cell of times and one of units for each trial."""
    times, units = (cells.list_cells(finder.catalog[key]) for key in (name, unit_name))
    if [cell.size for cell in times] != [cell.size for cell in units]:
        raise UserError(f"{unit_name} must have one unit for each spike of {name}, in the same cells.")
    flat_units = np.concatenate([cell.ravel() for cell in units])
    ids = np.unique(convert.to_labels(unit_name, flat_units, len(flat_units)))
    return ids, [[t.ravel()[u.ravel() == unit] for unit in ids] for t, u in zip(times, units, strict=True)]


def _find_trial_name(names: list[str], finder: FieldFinder) -> str | None:
    """The entry with the trial of each spike."""
    spike_count = count_values(finder.catalog[names[0]])
    if len(names) > 1 or finder.settings.fields.get("trial_id") is False:
        return None
    candidates = finder.find_named("trial_id") or finder.find_by_stem(SPIKE_TRIAL_STEMS)
    return next((name for name in candidates if count_values(finder.catalog[name]) == spike_count), None)


def _arrange_trials(names: list[str], entries: list[Any], finder: FieldFinder) -> list[Any] | None:
    """The trains as [trial][unit] if they form such a matrix, and None if each cell is a unit."""
    settings, rows = finder.settings, entries if len(entries) > 1 else entries[0]
    if not isinstance(rows, list) or not rows or not all(map(cells.is_nested, rows)):
        if settings.axes == ["channel"]:
            settings.apply("axes")
        return None
    axes = settings.apply("axes")
    is_matrix = len(rows) > 1 and len(set(map(len, rows))) == 1
    has_window = settings.trial_window_s and not settings.has_trial_table
    if axes == ["channel"] or not (axes or is_matrix or has_window):
        return None
    if set(axes or ()) != {"trial", "channel"}:
        raise UserError(
            f"{', '.join(names[:3])} holds {len(rows)} x {len(rows[0])} spike trains. Say which is which with "
            "data.axes=[trial,channel] or data.axes=[channel,trial], or data.axes=[channel] for units."
        )
    if len(lengths := set(map(len, rows))) > 1:
        raise UserError(
            f"{names[0]} has rows of {sorted(lengths)} spike trains. Give every trial the same units."
        )
    # Separate fields are units, whichever way round `axes` lists the two.
    return rows if axes[0] == "trial" and len(names) == 1 else list(zip(*rows, strict=True))
