"""Model outputs as a new NWB file: pynwb lays it out, and the chunks are then written into it."""

import uuid
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import h5py
import numpy as np
import pynwb
from hdmf.common import DynamicTable, VectorData

from lfads_suite.data.chunks import Chunk, Chunks, is_series, iterate_row_slices
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError

MODULE = "lfads_suite"
METADATA = ("mode", "horizon", "behavior_lag_s", "alignment_offset_s", "trusted")


def write_nwb(file: h5py.File, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    """Write each output with a time axis as a series in the module `lfads_suite`: unpadded trials in time order."""
    nwb = _create_file(recording, labels)
    chunks = iter(chunks)
    first = {name: values for name, values in next(chunks).items() if values is not None}
    series = {name: values for name, values in first.items() if is_series(values, recording)}
    clock: dict[str, Any]
    if recording.continuous:
        row_count = recording.n_bins
        clock = {"starting_time": recording.start_s or 0.0, "rate": 1 / recording.bin_s}
    else:
        row_count = int(recording.lengths.sum())
        order = np.argsort(recording.start_s) if recording.on_one_clock else np.arange(recording.n_trials)
        table_rows = np.argsort(order)
        outputs = {name: values for name, values in first.items() if name not in series}
        nwb.trials = _make_trials_table(recording, order, labels, outputs)
        starts, first_rows, lengths = (
            nwb.trials[name].data for name in ("start_time", "first_row", "lengths")
        )
        bins = np.arange(row_count) - np.repeat(first_rows, lengths)
        clock = {"timestamps": np.repeat(starts, lengths) + bins * recording.bin_s}

    for name, values in series.items():
        columns = values.shape[1 if recording.continuous else 2 :]
        item = pynwb.TimeSeries(
            name=name,
            data=pynwb.H5DataIO(shape=(row_count, *columns), dtype=values.dtype),
            unit="input units per bin" if name in ("rates", "rates_std") else "a.u.",
            description=f"One row for each bin of {recording.bin_s:g} s, timed at the bin's start",
            **clock,
        )
        nwb.processing[MODULE].add(item)
        if isinstance(clock.get("timestamps"), np.ndarray):
            clock = {"timestamps": item}  # the rest link to the first one's
    with pynwb.NWBHDF5IO(mode="w", file=file) as io:
        io.write(nwb)
        for name, rows, values in iterate_row_slices(chain([first], chunks), len(recording.neural)):
            dataset = file[
                f"processing/{MODULE}/{name}/data" if name in series else f"intervals/trials/{name}"
            ]
            if recording.continuous:
                dataset[rows] = values
                continue
            for row, trial in zip(table_rows[rows], values, strict=True):
                if name in series:
                    dataset[first_rows[row] : first_rows[row] + lengths[row]] = trial[: lengths[row]]
                else:
                    dataset[row] = trial


def _create_file(recording: Recording, labels: Chunk) -> pynwb.NWBFile:
    try:
        started = datetime.fromisoformat(recording.session_start or "1970-01-01")
    except ValueError:
        raise UserError(
            f"session_start is '{recording.session_start}', and NWB needs a time such as "
            "2024-05-01T09:30:00+02:00. Correct it, or leave it out with data.fields.session_start=false."
        ) from None
    nwb = pynwb.NWBFile(
        session_description=f"Latent dynamics inferred from {recording.session}",
        identifier=str(uuid.uuid4()),
        session_start_time=started.astimezone(started.tzinfo)
        if recording.session_start
        else started.replace(tzinfo=UTC),
        session_id=recording.session,
    )
    module = nwb.create_processing_module(MODULE, f"Model outputs, format {labels['format_version']}")
    tables: dict[str, tuple[str, dict[str, Any]]] = {
        "channels": (
            "One row for each column of rates",
            {name: labels[name] for name in ("channel_id", "heldout")},
        ),
        "behavior_columns": (
            "One row for each column of behavior",
            {"behavior_name": labels.get("behavior_names")},
        ),
        "metadata": (
            "How the outputs were computed",
            {key: labels[key][None] for key in METADATA if key in labels},
        ),
    }
    for name, (description, table) in tables.items():
        if columns := _make_columns({key: values for key, values in table.items() if values is not None}):
            module.add(DynamicTable(name=name, description=description, columns=columns))
    return nwb


def _make_trials_table(
    recording: Recording, order: np.ndarray, labels: Chunk, outputs: Chunk
) -> pynwb.epoch.TimeIntervals:
    """Return the trials in `order`, with a blank column for each of `outputs`.

    Timestamps must increase, so trials that overlap or have no common clock are timed end to end. The column
    `start_s` then keeps their recorded start times.
    """
    lengths = recording.lengths[order]
    durations = lengths * recording.bin_s
    names = ["trial_id", "lengths", "split", "condition"]
    starts = recording.start_s[order] if recording.on_one_clock else None
    if starts is None or (np.diff(starts) < (lengths[:-1] - 0.999) * recording.bin_s).any():
        starts = np.cumsum(durations) - durations
        names.append("start_s")
    table = {"start_time": starts, "stop_time": starts + durations}
    table |= {name: labels[name][order] for name in names if name in labels}
    table |= {"first_row": np.cumsum(lengths) - lengths, "input_index": order}
    table |= {name: np.zeros((len(starts), *v.shape[1:]), v.dtype) for name, v in outputs.items()}
    ids = recording.trial_id[order]
    usable = ids.dtype.kind in "iu" and len(np.unique(ids)) == len(ids)
    return pynwb.epoch.TimeIntervals(
        name="trials",
        description="A trial is `lengths` rows of each series, from `first_row`",
        columns=_make_columns(table),
        id=ids.astype(np.int64) if usable else np.arange(len(ids)),
    )


def _make_columns(table: Chunk) -> list[VectorData]:
    return [
        VectorData(name=name, description=name, data=values.tolist() if values.dtype.kind == "U" else values)
        for name, values in table.items()
    ]
