"""What the reader of one format finds, before it is put on one clock."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lfads_suite.data.lazy import Array
from lfads_suite.data.readers.settings import FIELDS
from lfads_suite.data.readers.time_units import TimeFormat
from lfads_suite.data.resampling import SignalType
from lfads_suite.errors import UserError

if TYPE_CHECKING:
    from lfads_suite.data.spikes import SpikeTrains

MAX_LISTED = 24


@dataclass
class TimedSeries:
    """Behaviour, inputs or events with their own timestamps, in the source's unit of time."""

    name: str
    time_name: str
    ticks: np.ndarray  # [sample]
    values: Array  # [sample, column]
    column_names: list[str] | None = None
    signal_type: SignalType | None = None  # if the source declares one
    trial_keys: np.ndarray | None = None  # [sample]: the id of each sample's trial
    keys_are_positions: bool = False  # whether `trial_keys` are indices among the source's trials instead
    time_format: TimeFormat = TimeFormat()
    source: object = None  # the file that errors name, if it is not the main one


@dataclass
class Contents:
    fields: dict[str, Any] = field(default_factory=dict)  # of a Recording; `neural` unless there are spikes
    spikes: "list[SpikeTrains] | None" = None  # one for each trial, or one for a continuous recording
    spikes_are_trials: bool = False
    row_times_s: np.ndarray | None = None  # [time]: when each row of a [time, channel] array begins
    has_trial_clocks: bool = False  # whether each trial has its own clock, whatever `start_s` suggests
    channel_labels: np.ndarray | None = None  # [channel], from curation
    timed: dict[str, list[TimedSeries]] = field(default_factory=dict)  # by field
    column_names: dict[str, list[str]] = field(default_factory=dict)  # by field, for `signal_types`
    stored_lag_s: float = 0.0  # by which the stored behaviour has been shifted already
    invalid_s: np.ndarray | None = None  # [interval, 2]: times that the source says to leave out
    trials: Any = None  # a DataFrame with one row a trial, from the main source
    neural_name: str | list[str] | None = None  # what was selected as `fields.neural`
    # How the neural data is stored, which other arrays are expected to follow.
    axis_order: list[int] = field(default_factory=lambda: [0, 1])
    cell_paths: list[tuple[int, ...]] | None = None  # the indices of each trial's cell, empty trials included
    trial_rows: np.ndarray | None = None  # the trials among `cell_paths` that are not empty

    @property
    def is_continuous(self) -> bool:
        return not self.spikes_are_trials if self.spikes else self.fields["neural"].ndim == 2


class FileError(UserError):
    """An error whose message already names its file."""


@contextmanager
def attribute_errors(source: object) -> Iterator[None]:
    """Make every error raised within a UserError that names the file `source`, unless that is not a path."""
    if not isinstance(source, str | Path):
        yield
        return
    if not Path(source).expanduser().exists():
        raise FileError(f"{source} does not exist. Check its path; a relative path starts from {Path.cwd()}.")
    try:
        yield
    except FileError:
        raise
    except UserError as error:
        # Fields are found by their names, so one that means something else in this file needs a way out.
        name = str(error).partition(" ")[0].rpartition(".")[2]
        is_optional = name in FIELDS and name not in ("neural", "spike_times") and "false" not in str(error)
        hint = f" Or leave it out with data.fields.{name}=false." if is_optional else ""
        raise FileError(f"{source}: {error}{hint}") from None
    except Exception as error:  # each library has its own errors for a damaged file
        hints = {
            PermissionError: "Check its permissions.",
            MemoryError: "Set data.memory_gb.",
            BlockingIOError: "Another program has it open for writing. Close it there.",
        }
        hint = next(
            (hint for error_class, hint in hints.items() if isinstance(error, error_class)),
            "It may be truncated, damaged or not in the format that its name says. Copy or export it again.",
        )
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise FileError(f"{source} could not be read ({cause}). {hint}") from error


def format_listing(items: Mapping[str, Any], separator: str = ", ", max_count: int = MAX_LISTED) -> str:
    """Return names and shapes, largest first, for messages that say what a file holds."""
    ordered = sorted(items.items(), key=lambda pair: -count_values(pair[1]))
    lines = [f"{name} {_format_shape(item)}".strip() for name, item in ordered[:max_count]]
    lines += [f"and {len(items) - max_count} more"] if len(items) > max_count else []
    return separator.join(lines) or "nothing"


def count_values(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == object:
        item = list(item.flat)
    return sum(map(count_values, item)) if isinstance(item, list) else math.prod(getattr(item, "shape", ()))


def _format_shape(item: Any) -> str:
    if isinstance(item, list):
        largest = max(item, key=lambda cell: cell.size, default=None)
        return f"[{len(item)} cells, up to {_format_shape(largest)}]"
    return str(list(item.shape)) if hasattr(item, "shape") else ""
