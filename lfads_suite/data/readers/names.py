"""What the name of a column or an array says about it: its meaning and its unit."""

import re
from functools import lru_cache

# Stems, as `parse_name` returns them, in order of preference.
TIME_STEMS = ("time", "times", "t", "timestamp", "timestamps", "onset")
COUNTER_STEMS = ("frame", "frames", "sample", "samples", "bin", "index")
TIME_COLUMN_STEMS = TIME_STEMS + COUNTER_STEMS
TRIAL_STEMS = ("trial", "trials", "sweep", "repeat", "repetition")
UNIT_STEMS = tuple(
    stem + ending
    for stem in ("unit", "cluster", "neuron", "cell", "spikeunit", "channel", "electrode")
    for ending in ("", "s", "name")
)
EVENT_STEMS = ("event", "events", "eventname", "eventtype", "name", "label", "type")
START_STEMS = ("starttime", "start", "trialstart", "begin")
STOP_STEMS = ("stoptime", "stop", "endtime", "end", "trialend", "trialstop")

TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "min": 1 / 60}
TIME_UNITS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s")
TIME_UNITS |= dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), "ms")
TIME_UNITS |= dict.fromkeys(("us", "µs", "μs", "usec", "microseconds"), "us")
TIME_UNITS |= dict.fromkeys(("min", "minutes"), "min")
_COUNTING_UNITS = dict.fromkeys(("frame", "frames", "sample", "samples", "tick", "ticks"), "sample")
_COUNTING_UNITS |= dict.fromkeys(("bin", "bins", "idx", "index"), "bin")
_NUMBERING_WORDS = ("id", "ids", "idx", "index", "no", "nr", "num", "number")


@lru_cache(maxsize=4096)
def parse_name(name: str) -> tuple[str, str | None]:
    """Return the stem and the unit of time in `name`: ('spiketime', 'ms') for 'Spike Time (ms)'.

    The unit may also be "sample" (`start_frame`) or "bin" (`idx_go`). 'Trial No.' has the stem 'trial'.
    """
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if len(words) > 1 and words[-1] in TIME_UNITS:
        return "".join(words[:-1]), TIME_UNITS[words[-1]]
    unit = "bin" if {"idx", "index"} & {*words[:1], *words[-1:]} else None
    if len(words) > 1 and words[-1] in _NUMBERING_WORDS:
        words.pop()
    if words and words[-1] in _COUNTING_UNITS:
        unit = _COUNTING_UNITS[words.pop() if len(words) > 1 else words[0]]
    stem = re.sub(r"^(trial|unit|cluster|neuron|cell|channel)(id|idx|num|number)$", r"\1", "".join(words))
    return stem, unit


def get_stem(path: str) -> str:
    """Return the stem of the last part of a dotted `path`."""
    return parse_name(path.rpartition(".")[2])[0]


def name_columns(names: list[str], widths: list[int]) -> list[str]:
    """Return a name for each column of concatenated arrays: `speed`, `hand[0]`, `hand[1]`."""
    return [
        f"{name}[{index}]" if width > 1 else name
        for name, width in zip(names, widths, strict=True)
        for index in range(width)
    ]
