"""Tables of neural data: one row a spike, or one row a bin."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from lfads_suite.data.readers import columns, curation
from lfads_suite.data.readers.columns import find_column, find_field, format_columns
from lfads_suite.data.readers.contents import Contents
from lfads_suite.data.readers.csv_files import read_table, restore_empty_rows
from lfads_suite.data.readers.groups import group_rows
from lfads_suite.data.readers.names import TIME_COLUMN_STEMS, TIME_STEMS, TRIAL_STEMS, UNIT_STEMS, parse_name
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.readers.time_units import Clock, TimeFormat
from lfads_suite.data.recording import NAME_FIELDS
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

SPIKE_STEMS = ("spiketime", "spiketimes", *TIME_STEMS, "spike", "sample")
AREA_STEMS = ("area", "region", "brainarea", "brainregion", "array", "probe", "shank", "tetrode")
SITE_STEMS = ("electrode", "channel")


def read_neural_table(source: Any, settings: Settings) -> Contents:
    """Return the contents of a CSV file or a DataFrame."""
    table = read_table(source)
    time = find_field(table, "spike_times", settings, SPIKE_STEMS)
    is_binned = bool(settings.fields.get("neural")) and not settings.is_optional("fields.neural")
    units = [] if is_binned else find_field(table, "spike_units", settings, UNIT_STEMS)
    trial = find_field(table, "trial_id", settings, TRIAL_STEMS)
    if time and units and (pivoted := _pivot_bins(table, time, units, trial)) is not None:
        return _read_binned_table(pivoted, time, trial, settings)
    if time and units:
        return _read_spike_table(source, table, time[0], units, trial, settings)
    if not is_binned and (units or "spike_times" in settings.fields or table.shape[1] - len(trial) <= 2):
        raise UserError(
            f"Its columns are: {format_columns(table)}. For one row a spike, name two of them with "
            "data.fields.spike_times and data.fields.spike_units. For one row a bin, list the channels as "
            "data.fields.neural."
        )
    return _read_binned_table(table if time else restore_empty_rows(table, source), time, trial, settings)


def _pivot_bins(
    table: pd.DataFrame, time: list[str], units: list[str], trial: list[str]
) -> pd.DataFrame | None:
    """One column a unit, if the table has one value for each unit at each time, and so does not list spikes."""
    labels = [name for name in table if parse_name(name)[0] in ("condition", "split")]
    index, sizes = [*labels, *trial, *time], table[units[-1]].value_counts(sort=False)
    others = [name for name in table if name not in index + units and not columns.is_text(table[name])]
    if not others or len(table) < 20 or sizes.min() < 0.8 * sizes.max():
        return None
    unit_ids, codes = columns.encode_labels(table, *units)
    if len(unit_ids) < 2 or len(table) < 0.9 * len(unit_ids) * len(table[index].drop_duplicates()):
        return None
    if len(others) > 1 or table[index].assign(unit=codes).duplicated().any():
        raise UserError(
            f"It has a row for each unit at each time, with the columns {format_columns(table)}. Keep one column "
            "of values and one row for each unit and time, or give each unit its own column."
        )
    pivoted = table.set_index([*index, codes])[others[0]].unstack()
    return pivoted.set_axis(unit_ids.astype(str), axis=1).reset_index().sort_values([*trial, *labels, *time])


def _read_spike_table(
    source: Any, table: pd.DataFrame, time: str, units: list[str], trial: list[str], settings: Settings
) -> Contents:
    from lfads_suite.data.readers.spike_lists import collect_spikes

    if counts := find_column(table, ("count", "counts", "spikecount", "nspikes", "rate")):
        raise UserError(
            f"It has a '{counts}' column, so a row is not one spike. Give each channel its own column."
        )
    ticks = columns.get_numbers(table, time)
    if (is_missing := np.isnan(ticks)).all():
        raise UserError(f"Column '{time}' is empty. Name the spike times with data.fields.spike_times.")
    if is_missing.any():
        line = table.index[is_missing][0]
        logger.warning("Leaving out %d spikes that have no time, first on line %s.", is_missing.sum(), line)
        table, ticks = table[~is_missing], ticks[~is_missing]
    for column in units:
        columns.check_filled(table, column)
    if not settings.fields.get("spike_units"):
        units = [*columns.find_grouping_columns(table, units[0], AREA_STEMS), *units]
        for site in columns.find_grouping_columns(table, units[0], SITE_STEMS) if len(units) == 1 else ():
            raise UserError(
                f"The same '{units[0]}' occurs on more than one '{site}'. If units are numbered anew on each, "
                f"set data.fields.spike_units=[{site},{units[0]}]; if not, data.fields.spike_units={units[0]}."
            )
    if table[units[-1]].dtype.kind == "f" and (table[units[-1]] % 1).any():
        written = read_table(source, as_text=True)[units[-1]]
        if written.nunique() > table[units[-1]].nunique():  # 1.10 is not 1.1
            table = table.assign(**{units[-1]: written})
    unit_ids, codes = columns.encode_labels(table, *units)
    groups = group_rows("The unit", codes, len(codes))
    first_rows = groups.order[np.append(0, groups.boundaries)]
    label_names = [name for name in table if parse_name(name)[0] in curation.LABEL_NAMES]
    unit_labels = {parse_name(n)[0]: columns.get_labels(table.iloc[first_rows], n) for n in label_names}
    trial = columns.qualify_trials(table, trial)
    keys = columns.get_labels(table, *trial) if trial else None
    rate_hz = Clock(settings).get_tick_rate(time, ticks[:1000], TimeFormat(), are_spikes=True)
    labels = curation.find_labels(unit_labels, "", len(unit_ids))
    trains, trial_keys = groups.split(ticks), None if keys is None else groups.split(keys)
    contents = collect_spikes([trains], settings, rate_hz, {"channel_id": unit_ids}, labels, trial_keys)
    used = {time, *units, *trial, *label_names}
    if keys is not None and "trial_id" in contents.fields:
        distinct_keys, key_rows = np.unique(keys, return_index=True)
        trial_rows = table.iloc[key_rows[np.searchsorted(distinct_keys, contents.fields["trial_id"])]]
        for field in ("condition", "split"):
            if names := find_field(table, field, settings, [field]):
                contents.fields[field] = columns.get_labels(trial_rows, *names)
                used |= set(names)
    if unused := [name for name in table if name not in used]:
        logger.warning(
            "Not reading the columns %s. If they tell units or trials apart, add them to "
            "data.fields.spike_units or data.fields.trial_id.",
            ", ".join(unused),
        )
    return contents


def _read_binned_table(
    table: pd.DataFrame, time: list[str], trial: list[str], settings: Settings
) -> Contents:
    selected = {field: find_field(table, field, settings) for field in NAME_FIELDS}
    labels = {field: find_field(table, field, settings, [field]) for field in ("condition", "split")}
    labels["trial_id"] = trial
    used = {*time, *(name for names in (selected | labels).values() for name in names)}
    used |= {name for name in table if parse_name(name)[0] in TIME_COLUMN_STEMS + TRIAL_STEMS}
    text = [name for name in table if name not in used and columns.is_text(table[name])]
    if not selected["neural"]:
        selected["neural"] = [name for name in table if name not in used and name not in text]
        if text and settings.axes != ["channel", "time"]:
            logger.warning("Not reading the text columns %s.", ", ".join(text))
    if not selected["neural"]:
        raise UserError(f"None of its columns ({format_columns(table)}) holds a channel's numbers.")
    selected = {field: names for field, names in selected.items() if names}
    fields: dict[str, Any] = {field: columns.get_matrix(table, names) for field, names in selected.items()}
    if settings.axes == ["channel", "time"] and not time:
        settings.apply("axes")
        ids = {"channel_id": columns.get_labels(table, text[0])} if text else {}
        return Contents({"neural": fields["neural"].T} | ids)
    if settings.axes == ["time", "channel"]:
        settings.apply("axes")
    elif not time and len(table) < len(selected["neural"]):
        raise UserError(
            "It has more columns than rows. Set data.axes=[time,channel] or data.axes=[channel,time]."
        )
    if any(map(_is_increasing, fields["neural"].T)):
        raise UserError(
            f"Of its columns ({format_columns(table)}), some only ever increase, as times do. Call the column "
            "of bin times 'time' or list the channels as data.fields.neural; give spike times one row "
            "each, under 'unit' and 'time'."
        )
    if columns.has_header(table):
        fields |= {NAME_FIELDS[field]: names for field, names in selected.items()}
    fields |= {field: columns.get_labels(table, *names) for field, names in labels.items() if names}
    contents = Contents(fields)
    if statuses := table.attrs.get("statuses"):
        contents.channel_labels = np.array([statuses.get(name, "undecided") for name in selected["neural"]])
    column = time[0] if time else columns.find_time_column(table)
    if column and settings.fields.get("start_s") is not False:
        ticks, clock = columns.get_ticks(table, column), Clock(settings)
        if clock.get_unit(column, ticks) in ("sample", "bin") and not settings.sample_rate_hz:
            bins = (ticks - np.nanmin(ticks)) / np.nanmedian(np.diff(ticks))
            contents.row_times_s = bins * settings.require_bin_s()
        else:
            contents.row_times_s = columns.get_seconds(table, column, clock)
    return contents


def _is_increasing(column: np.ndarray) -> bool:
    if (np.diff(column[:100]) <= 0).any():
        return False
    steps = np.diff(column[~np.isnan(column)])
    return len(steps) >= 10 and bool((steps > 0).all())
