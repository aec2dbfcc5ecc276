"""The one rule by which every source's times become seconds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lfads_suite.data.readers.names import TICKS_PER_SECOND, parse_name
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.timestamps import convert_ticks
from lfads_suite.errors import UserError

OTHER_UNIT_RATIO = 300  # between the spans of two clocks; units of time are a thousand apart


@dataclass(frozen=True)
class TimeFormat:
    """What a file format says about its times."""

    is_seconds: bool = False  # by specification, which some files violate
    first_index: int = 0  # the number of the first frame or bin
    sample_rate_hz: float | None = None  # of the spike times


@dataclass(frozen=True)
class Clock:
    """The extent of the neural data, against which other times are interpreted. NaN means unknown."""

    settings: Settings
    start_s: float = 0.0
    stop_s: float = math.nan
    bin_s: float | None = None  # of the source, if it is binned

    def to_seconds(self, name: str, ticks: ArrayLike, time_format: TimeFormat) -> np.ndarray:
        """Return the times `ticks` of the column or array `name` in seconds."""
        ticks = np.asarray(ticks)
        unit = self.get_unit(name, ticks)
        if unit == "bin" and self.bin_s:
            return self.start_s + (convert_ticks(name, ticks) - time_format.first_index) * self.bin_s
        rate_hz = self.get_tick_rate(name, ticks, time_format, are_spikes=False)
        offset = time_format.first_index if unit == "sample" else 0
        return convert_ticks(name, ticks - float(offset) if offset else ticks, rate_hz)

    @staticmethod
    def get_unit(name: str, ticks: np.ndarray) -> str | None:
        """Return the unit in `name`. Samples and bins are counted in whole numbers only."""
        unit = parse_name(name)[1]
        return None if unit in ("sample", "bin") and not _are_whole(ticks) else unit

    def get_tick_rate(self, name: str, ticks: np.ndarray, time_format: TimeFormat, are_spikes: bool) -> float:
        """Return the ticks per second of the times `name`, and record the settings that agree with it."""
        settings, unit = self.settings, self.get_unit(name, ticks)
        unit_rate_hz = TICKS_PER_SECOND[settings.time_unit or "s"]
        sample_rate_hz = settings.sample_rate_hz or time_format.sample_rate_hz
        rate_hz = 1.0 if time_format.is_seconds else unit_rate_hz
        if unit in TICKS_PER_SECOND:
            rate_hz = TICKS_PER_SECOND[unit]
        elif sample_rate_hz and (unit or are_spikes):
            rate_hz = sample_rate_hz
        elif unit and not settings.time_unit:
            raise UserError(
                f"'{name}' counts frames or samples. Set their rate, for example data.sample_rate_hz=30."
            )
        elif self.stop_s > 0 and len(finite := np.abs(ticks[np.isfinite(ticks)])):
            # The times may be in a finer unit that the settings allow, if they then end near the neural data.
            end_rate_hz = float(finite.max()) / self.stop_s
            if end_rate_hz > math.sqrt(rate_hz * unit_rate_hz):
                rate_hz = unit_rate_hz
            if sample_rate_hz and end_rate_hz > max(sample_rate_hz / 5, 2 * rate_hz) and _are_whole(ticks):
                rate_hz = sample_rate_hz
        for key, key_rate_hz in (("time_unit", unit_rate_hz), ("sample_rate_hz", settings.sample_rate_hz)):
            if rate_hz == key_rate_hz:
                settings.apply(key)
        return rate_hz

    def check_span(self, name: str, times_s: np.ndarray, duration_s: float | None = None) -> None:
        """Raise UserError if `times_s` span so much more or less than the data that their unit is wrong."""
        duration_s = self.stop_s - self.start_s if duration_s is None else duration_s
        times_s = times_s[:: 1 + len(times_s) // 10_000]
        times_s = times_s[np.isfinite(times_s)]
        if len(times_s) < 4:
            return
        span_s = 2 * np.ptp(np.quantile(times_s, [0.25, 0.75]))  # robust to outliers
        time_unit = self.settings.time_unit
        spans = f"The times of the {name} span about {span_s:.3g} s and the neural data {duration_s:.3g} s"
        if time_unit is None and span_s > OTHER_UNIT_RATIO * duration_s:
            raise UserError(
                f"{spans}, so they are probably not in seconds. Convert them, put the unit in the column's name "
                "(time_ms), or set data.time_unit=ms; data.time_unit=s insists on seconds."
            )
        if time_unit != "s" and len(times_s) >= 10 and 0 < OTHER_UNIT_RATIO * span_s < duration_s:
            for key in ("time_unit", "sample_rate_hz"):
                if value := getattr(self.settings, key):
                    raise UserError(
                        f"{spans}, so data.{key}={value} probably does not hold for them. Convert them, or put "
                        "their unit in the column's name (time_s)."
                    )


def _are_whole(ticks: np.ndarray) -> bool:
    return ticks.dtype.kind in "iu" or (ticks.dtype.kind == "f" and not (ticks > np.floor(ticks)).any())
