"""`read`: any supported file, directory or Python object to a Recording."""

import os
from pathlib import Path
from typing import Any

from lfads_suite.data.lazy import LazyArray
from lfads_suite.data.readers.arrays import read_catalog
from lfads_suite.data.readers.assemble import assemble_recording
from lfads_suite.data.readers.contents import Contents, attribute_errors, format_listing
from lfads_suite.data.readers.directories import TABLE_SUFFIXES, open_catalog
from lfads_suite.data.readers.settings import Settings, parse_settings
from lfads_suite.data.recording import UNNAMED, Recording

__all__ = ["describe_contents", "read"]

NWB_METADATA = ("specifications.", "general.")
MAX_DESCRIBED = 80


def read(path: Any, *, defaults: dict[str, Any] | None = None, **settings: Any) -> Recording:
    """Read a recording.

    Args:
        path: A file, a directory, a DataFrame, or a pynapple or Neo object.
        defaults: Settings that hold where `settings` has none, such as another recording's `read_settings`.
            Those that do not apply to this source are skipped.
        **settings: The settings of `data=file`, such as `bin_s=0.02` or `fields={"neural": "spikes"}`.

    Returns:
        The recording. Its files are closed, unless it is too large to load and reads them as needed.

    Raises:
        UserError: The source is unreadable or ambiguous, or one of `settings` does not apply to it.
    """
    parsed = parse_settings(settings, defaults or {})
    session = UNNAMED
    if isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
        session = path.resolve().name if path.is_dir() else path.stem
    with parsed.open_files, attribute_errors(path):
        recording = assemble_recording(_read_contents(path, parsed.for_main_source()), parsed, session)
        if any(isinstance(values, LazyArray) for values in recording.series().values()):
            parsed.open_files.pop_all()  # they close when the arrays are released
    return recording


def describe_contents(path: Path) -> str:
    """Return the largest arrays in a file, or the files in a directory, one a line. A table gives an empty string."""
    settings = Settings()
    with settings.open_files, attribute_errors(path):
        if path.is_dir():
            items = dict.fromkeys(sorted(child.name for child in path.iterdir()))
        elif path.suffix.lower() in TABLE_SUFFIXES:
            return ""
        else:
            catalog, _ = open_catalog(path, settings)
            items = {name: catalog[name] for name in catalog if not name.startswith(NWB_METADATA)}
        return format_listing(items, "\n", MAX_DESCRIBED)


def _read_contents(source: Any, settings: Settings) -> Contents:
    """Each format's library is imported only when it is needed."""
    suffix = source.suffix.lower() if isinstance(source, Path) and not source.is_dir() else None
    if suffix in TABLE_SUFFIXES or type(source).__name__ == "DataFrame":
        from lfads_suite.data.readers.tables import read_neural_table

        return read_neural_table(source, settings)
    if not isinstance(source, Path):
        from lfads_suite.data.readers.objects import read_object

        return read_object(source, settings)
    if suffix == ".nwb":
        from lfads_suite.data.readers.nwb import read_nwb

        return read_nwb(source, settings)
    catalog, time_format = open_catalog(source, settings)
    return read_catalog(catalog, settings, time_format)
