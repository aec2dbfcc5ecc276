"""From a config's `data` group to recordings and a data module."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lfads_suite.config import Config
from lfads_suite.data.readers import read
from lfads_suite.data.recording import Recording
from lfads_suite.data.sources import load_recordings
from lfads_suite.data.writers import write_recording
from lfads_suite.errors import UserError
from lfads_suite.settings import Rate, Settings

IN_MEMORY = "memory"  # the `source` of recordings that were passed from Python


class Batching(Settings):
    batch_size: PositiveInt
    valid_fraction: float = Field(gt=0, lt=1)
    window_s: PositiveFloat | Literal["auto"] | None
    overlap: Rate
    clean: bool = False  # the stored config of a run from 0.2.0 does not have this key

    @classmethod
    def of(cls, data: Config) -> "Batching":
        return cls.parse({name: data[name] for name in cls.model_fields if name in data}, "data.")


def load_data(data: Config, defaults: Config | None = None) -> Sequence[Recording]:
    """Return the recordings that `data` describes. `defaults` comes from `Layout.get_read_settings`."""
    if data["source"] == IN_MEMORY:
        if "copy_directory" in data and Path(data["copy_directory"]).exists():
            return _read_copies(Path(data["copy_directory"]))
        raise UserError("This run's data came from Python. Repeat the call there, with resume=True.")
    return load_recordings(
        defaults=defaults,
        **{name: value for name, value in data.items() if name not in Batching.model_fields},
    )


def write_copies(data: Config, recordings: Sequence[Recording], directory: Path) -> Config:
    """Write `recordings` to `directory`. Return the `data` group with which any process can load them."""
    for index, recording in enumerate(recordings):
        write_recording(directory / f"{index}.h5", recording)
    fields = [{"session": each.session, "read_settings": each.read_settings} for each in recordings]
    (directory / "fields.json").write_text(json.dumps(fields), encoding="utf-8")
    return data | {"copy_directory": str(directory)}


def _read_copies(directory: Path) -> list[Recording]:
    fields = json.loads((directory / "fields.json").read_text(encoding="utf-8"))
    return [replace(read(directory / f"{index}.h5"), **each) for index, each in enumerate(fields)]
