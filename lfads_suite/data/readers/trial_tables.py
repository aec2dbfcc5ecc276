"""Tables with one row a trial, or one row an event."""

import numpy as np
import pandas as pd

from lfads_suite.data.readers import columns as table_columns
from lfads_suite.data.readers.columns import find_column, format_columns, get_labels, get_seconds
from lfads_suite.data.readers.names import EVENT_STEMS, START_STEMS, STOP_STEMS, TRIAL_STEMS
from lfads_suite.data.readers.settings import to_list
from lfads_suite.data.readers.time_units import Clock
from lfads_suite.data.readers.trials import Trials
from lfads_suite.data.recording import SPLITS, normalize_splits
from lfads_suite.data.timestamps import have_trial_clocks, resolve_trial_times
from lfads_suite.errors import UserError


def read_trial_table(table: pd.DataFrame, clock: Clock, delimits_trials: bool) -> Trials:
    """Return the labels and times in `table`. Unless it `delimits_trials`, it needs no times."""
    settings, window_s = clock.settings, clock.settings.trial_window_s
    columns = {"position": np.arange(len(table)), "trial_id": np.arange(len(table))}
    trial_stems = TRIAL_STEMS[:1] if delimits_trials else TRIAL_STEMS
    stems = {"condition": ("condition",), "split": ("split",), "trial_id": (*trial_stems, "id")}
    for field, field_stems in stems.items():
        # `fields` has already selected the arrays of a table that was made from the main file.
        names = [field] * (field in table) if table.attrs.get("follows_data") else None
        if names := table_columns.find_field(table, field, settings, field_stems) if names is None else names:
            if field == "trial_id" and not delimits_trials:
                names = table_columns.qualify_trials(table, names)
            columns[field] = get_labels(table, *names)
    trials = Trials(columns, len(table), has_ids=bool(names))

    align = to_list(settings.apply("align"))
    start, stop = find_column(table, START_STEMS), find_column(table, STOP_STEMS)
    anchor = start or table_columns.find_time_column(table)
    event = find_column(table, EVENT_STEMS)
    if align and (named := table_columns.match_column(table, align[0], required=not (event and anchor))):
        if len(align) > 1:
            raise UserError(f"data.align takes one of the trials' columns: {format_columns(table)}.")
        anchor, event = named, None
    if start and anchor != start and not pd.api.types.is_numeric_dtype(table[start]):
        start = None  # dates, say, which are not needed
    if anchor:
        columns["origin_s"] = columns["start_s"] = get_seconds(table, start or anchor, clock)
        columns["event_s"] = get_seconds(table, anchor, clock)
        if start:
            columns["event_s"] = resolve_trial_times(columns["event_s"], columns["start_s"])
        if delimits_trials:
            clock.check_span("trials", columns["start_s"])
    if not delimits_trials:
        for name in ["origin_s"] + ["start_s"] * (not start) + ["event_s"] * (not align):
            columns.pop(name, None)
    elif anchor is None:
        raise UserError(
            f"Set data.align to the column with each trial's time. The columns are: {format_columns(table)}."
        )
    elif not window_s and stop and (not align or event):
        columns["stop_s"] = get_seconds(table, stop, clock)
        if np.nanmedian(columns["stop_s"] - columns["start_s"]) < 0:
            columns["stop_s"] = resolve_trial_times(columns["stop_s"], columns["start_s"])
    if not window_s and "stop_s" not in columns and (delimits_trials or align):
        raise UserError(
            f"Set the span to cut around '{anchor}', in seconds: data.trial_window_s=[-0.25,0.45], say."
        )

    if event and anchor and (align or not start):
        trials = _select_events(trials, get_labels(table, event).astype(str), align, format_columns(table))
    times_s = [trials[name] for name in ("event_s", "stop_s") if name in columns]
    trials = trials.exclude(~np.isfinite(sum(times_s, trials["position"])), "that have no time")
    if delimits_trials and len(trials["position"]) > 3:
        _check_one_clock(trials)
    if "split" in columns:
        trials.columns["split"] = splits = normalize_splits(trials["split"])
        if not np.isin(splits, SPLITS).any():
            raise UserError(f"split holds '{splits[0]}'. Label each trial train, valid or test.")
        trials = trials.exclude(~np.isin(splits, SPLITS), "whose split is not train, valid or test")
    return trials


def _select_events(trials: Trials, kinds: np.ndarray, align: list[str], column_names: str) -> Trials:
    """The rows whose kind of event is in `align`. The kind becomes the condition."""
    known_kinds = np.unique(kinds).tolist()
    by_lower_case = {kind.lower(): kind for kind in known_kinds}
    selected = [kind if kind in known_kinds else by_lower_case.get(kind.lower()) for kind in align]
    if None in selected or (not align and len(known_kinds) > 1):
        raise UserError(
            f"Set data.align to the event, or list of events, that marks a trial: "
            f"{', '.join(known_kinds[:40])}. Or set it to one of the columns: {column_names}."
        )
    trials.columns.setdefault("condition", kinds)
    trials = trials.select(np.isin(kinds, selected or known_kinds))  # type: ignore[arg-type]
    trials.columns["position"] = np.arange(len(trials["position"]))
    trials.source_count = len(trials["position"])
    return trials


def _check_one_clock(trials: Trials) -> None:
    start_s = trials["event_s"]
    is_repeated = len(np.unique(start_s)) < len(start_s) / 4
    is_backward = np.diff(start_s) < 0
    may_restart = "stop_s" in trials.columns and 0 < is_backward.mean() < 0.25
    if is_repeated or (may_restart and have_trial_clocks(start_s, trials["stop_s"])):
        raise UserError(
            "The times of the trials start over, so several would be cut from the same data. Give them on the "
            "session's clock."
        )
