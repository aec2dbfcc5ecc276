"""From the settings of a `data` config to recordings."""

import glob
import importlib
import inspect
import math
import os
import pkgutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from lfads_suite.data import simulators
from lfads_suite.data.readers import read
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError


def load_recordings(source: str, defaults: dict[str, Any] | None = None, **settings: Any) -> list[Recording]:
    """Return the recordings of `source`: "file", with `path` a path, a glob or a list of them, or a simulator.

    `defaults` holds a checkpoint's read settings. They apply to files, wherever `settings` has no value.
    """
    if source == "file":
        return _read_files(defaults=defaults, **settings)
    simulator_names = [
        module.name for module in pkgutil.iter_modules(simulators.__path__) if module.name[0] != "_"
    ]
    if source not in simulator_names:
        raise UserError(
            f"There is no data source '{source}'. Choose one of: file, {', '.join(simulator_names)}."
        )
    simulate = getattr(importlib.import_module(f"{simulators.__name__}.{source}"), f"simulate_{source}")
    settings.pop("memory_gb", None)
    _check_simulator_settings(source, inspect.signature(simulate), settings)
    simulated = simulate(**settings)
    return simulated if isinstance(simulated, list) else [simulated]


def _check_simulator_settings(source: str, signature: inspect.Signature, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name not in signature.parameters:
            raise UserError(
                f"data={source} has no setting '{name}'. It takes: {', '.join(signature.parameters)}."
            )
        default = signature.parameters[name].default
        minimum, requirement = (0, ", zero or more") if name == "seed" else (1, " above zero")
        if type(default) is int and not (isinstance(value, int) and value >= minimum):
            raise UserError(f"data.{name} is {value!r}. It must be a whole number{requirement}.")
        if type(default) is float and not (isinstance(value, int | float) and math.isfinite(value)):
            raise UserError(f"data.{name} is {value!r}. It must be a number.")
        if name.endswith(("bin_s", "rate_hz")) and value <= 0:
            raise UserError(f"data.{name} is {value!r}. It must be a number above zero.")


def expand_paths(path: Any) -> list[Path]:
    patterns = [path] if isinstance(path, str | os.PathLike) else list(path or [])
    if not patterns:
        raise UserError("No file was given. Set data.path to a file, a directory, a glob or a list of them.")
    return [match for pattern in patterns for match in _expand_pattern(Path(pattern).expanduser())]


def _read_files(path: Any = None, **settings: Any) -> list[Recording]:
    paths = expand_paths(path)
    for repeated, count in Counter(path.resolve() for path in paths).items():
        if count > 1:
            raise UserError(
                f"{repeated} is listed twice, which would put its trials in both splits. List it once."
            )
    if isinstance(settings.get("memory_gb"), int | float):
        settings["memory_gb"] /= len(paths)
    return _deduplicate_session_names([read(path, **settings) for path in paths], paths)


def _expand_pattern(pattern: Path) -> list[Path]:
    """A file whose name merely looks like a glob is taken as it is."""
    if pattern.exists() or not any(character in str(pattern) for character in "*?["):
        return [pattern]
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (Path.glob refuses absolute patterns)
    if not matches:
        raise UserError(f"No file matches {pattern}. Check data.path.")
    return [Path(match) for match in matches]


def _deduplicate_session_names(recordings: list[Recording], paths: list[Path]) -> list[Recording]:
    """Sessions that share a name are named by their paths, from the directory where those differ."""
    counts = Counter(recording.session for recording in recordings)
    common = os.path.commonpath([path.resolve().parent for path in paths])
    return [
        recording
        if counts[recording.session] == 1
        else replace(recording, session=str(path.resolve().relative_to(common)).replace(os.sep, "-"))
        for recording, path in zip(recordings, paths, strict=True)
    ]
