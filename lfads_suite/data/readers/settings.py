"""The settings of `read`, which are also those of `data=file`. conf/data/file.yaml explains each."""

import difflib
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from lfads_suite.data.recording import COLUMN_FIELDS, SCALAR_FIELDS, SERIES_FIELDS, TRIAL_FIELDS
from lfads_suite.data.resampling import SignalType
from lfads_suite.errors import UserError

NATIVE_FIELDS = SERIES_FIELDS + TRIAL_FIELDS + COLUMN_FIELDS + SCALAR_FIELDS
FIELDS = (*NATIVE_FIELDS, "spike_times", "spike_units", "behavior_times", "channel_offsets_s")
TRIAL_LABELS = ("trial_id", "condition", "split")
TABLE_SETTINGS = ("trials", "behavior", "events")
DEFAULT_SUBFRAMES = 3

# Settings that only some sources use: the value that is true of any source, and what other values require.
_REQUIREMENTS: dict[str, tuple[Any, str]] = {
    "axes": (None, "an array whose axes the format does not fix"),
    "time_unit": ("s", "times whose unit is given by neither their name nor the format"),
    "sample_rate_hz": (None, "spike times, or a column of sample numbers with a name such as start_frame"),
    "time_range_s": (None, "continuous spike times; data.trials cuts other data"),
    "labels": (["all"], "curation labels for the channels, such as iscell or a quality column"),
    "align": (None, "a column of data.trials, or an array of event times in the file"),
    "trial_window_s": (None, "trials or events: set data.trials or data.align"),
    "behavior_lag_s": (0, "behaviour: set data.fields.behavior or data.behavior"),
    "subframes": (DEFAULT_SUBFRAMES, "data.channel_offsets_s"),
    "heldout_seed": (0, "data.heldout_fraction"),
}

Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    """The settings of one read. Readers record those that they apply, so that none is ignored silently.

    A setting is identified by its key: `bin_s`, `fields.neural` or `signal_types.heading`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    bin_s: Positive | None = None
    rebin_s: Positive | None = None
    fields: dict[str, str | list[str] | Literal[False]] = {}
    axes: list[Literal["trial", "time", "channel"]] | None = None
    session: str | None = None
    day: float | None = None
    time_unit: Literal["s", "ms", "us"] | None = None
    sample_rate_hz: Positive | None = None
    time_range_s: tuple[float, float] | None = None
    labels: list[str] | None = None
    trials: Any = None
    align: str | list[str] | None = None
    trial_window_s: tuple[float, float] | None = None
    behavior: Any = None
    behavior_lag_s: float | None = None
    events: Any = None
    signal_types: dict[str, SignalType] | None = None
    channel_offsets_s: list[float] | None = None
    subframes: Annotated[int, Field(ge=1, le=100)] | None = None
    heldout_fraction: float | None = None
    heldout_seed: Annotated[int, Field(ge=0)] = 0
    memory_gb: Positive | None = None

    # Copies share these.
    _applied_keys: set[str] = PrivateAttr(default_factory=set)
    _optional_keys: set[str] = PrivateAttr(default_factory=set)
    _open_files: ExitStack = PrivateAttr(default_factory=ExitStack)

    @field_validator("axes", "labels", mode="before")
    @classmethod
    def _split_on_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator("time_range_s", "trial_window_s")
    @classmethod
    def _check_order(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] >= value[1]:
            raise ValueError("it must be [start, stop], with start first")
        return value

    @property
    def open_files(self) -> ExitStack:
        """The files that this read has opened."""
        return self._open_files

    @property
    def has_trial_table(self) -> bool:
        return self.trials is not None and self.trials is not False

    @property
    def has_side_tables(self) -> bool:
        return self.has_trial_table or self.behavior is not None or self.events is not None

    def apply(self, key: str, resolve: Callable[[Any], Any] | None = None) -> Any:
        """Record that the setting `key` is used, and return its value, passed through `resolve` if it is set.

        If `resolve` raises UserError for an optional setting, the result is None.
        """
        group, _, name = key.partition(".")
        value = (getattr(self, group) or {}).get(name) if name else getattr(self, key)
        if resolve and value:
            try:
                value = resolve(value)
            except UserError:
                if not self.is_optional(key):
                    raise
                return None
        if value is not None:
            self._applied_keys.add(key)
        return value

    def is_optional(self, key: str) -> bool:
        """Whether the setting came from the `defaults` of `read`, and may therefore be left unapplied."""
        return key in self._optional_keys

    def check_all_applied(self) -> None:
        """Raise UserError for a setting that the source had no use for."""
        hints = {
            key: f"It requires {requirement}."
            for key, (neutral_value, requirement) in _REQUIREMENTS.items()
            if getattr(self, key) not in (None, neutral_value)
        }
        hints |= {f"fields.{field}": "The source has no such part." for field, v in self.fields.items() if v}
        hints |= {
            f"signal_types.{n}": "It requires a series or column of that name."
            for n in self.signal_types or ()
        }
        for key, hint in hints.items():
            if key not in self._applied_keys | self._optional_keys:
                raise UserError(f"The setting data.{key} does not apply to this data. {hint}")

    def to_plain(self, neural_name: str | list[str] | None) -> dict[str, Any]:
        """Return the settings in effect, as JSON values, without defaults and in-memory tables."""
        plain = self.model_dump(mode="json", exclude_defaults=True, exclude=set(TABLE_SETTINGS))
        for name in TABLE_SETTINGS:
            if isinstance(table := getattr(self, name), str | os.PathLike | bool):
                plain[name] = table and os.fspath(table)  # type: ignore[arg-type]
        for key in self._optional_keys - self._applied_keys:
            group, _, name = key.partition(".")
            if name or group in (*_REQUIREMENTS, "bin_s", "trials"):
                (plain.get(group, {}) if name else plain).pop(name or group, None)
        if neural_name not in (None, "neural"):
            plain["fields"] = {"neural": neural_name} | plain.get("fields", {})
        return {name: value for name, value in plain.items() if value != {}}

    def for_main_source(self) -> "Settings":
        """Return a copy without the `fields` that name parts of the side tables."""
        fields = dict(self.fields)
        if self.has_trial_table:
            fields = {field: name for field, name in fields.items() if not name or field not in TRIAL_LABELS}
        if self.behavior is not None:
            fields |= {"behavior": False, "behavior_times": False, "behavior_names": False}
        return self.model_copy(update={"fields": fields})

    def require_bin_s(self) -> float:
        if self.bin_s is None:
            raise UserError("The bin width is not known. Set it in seconds, for example data.bin_s=0.02.")
        return self.apply("bin_s")

    def is_too_large_to_load(self, byte_count: float) -> bool:
        """Data gets a quarter of the cap; the rest is for the model and its batches."""
        return self.memory_gb is not None and byte_count > self.memory_gb * 1e9 / 4


def parse_settings(values: dict[str, Any], defaults: dict[str, Any]) -> Settings:
    """Return `values` as checked settings. `defaults` fill in those that are None, and are optional."""
    _check_known("", defaults | values, tuple(Settings.model_fields))
    merged: dict[str, Any] = {}
    is_optional: dict[str, bool] = {}
    for source in (defaults, values):
        for name, value in source.items():
            if name in ("fields", "signal_types") and hasattr(value, "items"):
                entries = {key: entry for key, entry in value.items() if entry is not None}
                merged[name] = merged.get(name, {}) | entries
                is_optional |= {f"{name}.{key}": source is defaults for key in entries}
            elif value is not None:
                merged[name], is_optional[name] = value, source is defaults
    try:
        settings = Settings(**merged)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"data.{problem['loc'][0]}={problem['input']!r} is not valid: {problem['msg']}."
        ) from None
    _check_known("fields.", settings.fields, FIELDS)
    settings._optional_keys.update(key for key, flag in is_optional.items() if flag)
    return settings


def to_list(value: Any) -> list[Any]:
    """Return a setting that takes one name or several as a list, which is empty if it is not set."""
    return [value] if isinstance(value, str) else list(value or [])


def _check_known(prefix: str, values: dict[str, Any], known_names: tuple[str, ...]) -> None:
    for name in values.keys() - set(known_names):
        close = difflib.get_close_matches(name, known_names, n=1)
        hint = f"Did you mean {prefix}{close[0]}?" if close else f"Choose from: {', '.join(known_names)}."
        raise UserError(f"There is no data setting '{prefix}{name}'. {hint}")
