"""Finding the entries of each field in a catalogue."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lfads_suite.data.readers.containers import Catalog
from lfads_suite.data.readers.contents import count_values, format_listing
from lfads_suite.data.readers.names import TIME_STEMS, TRIAL_STEMS, get_stem
from lfads_suite.data.readers.settings import FIELDS, Settings, to_list
from lfads_suite.data.readers.time_units import TimeFormat
from lfads_suite.errors import UserError


def match_names(catalog: Catalog, key: str, patterns: Any) -> list[str]:
    """Return the entries that the setting `key` names: by path, glob, parent group or the end of a path.

    The end of a path may match several entries only if they belong to imaging planes.
    """
    names: list[str] = []
    for pattern in to_list(patterns):
        path = pattern.strip("/").replace("/", ".").removesuffix(".npy")
        matches = [path] if path in catalog else [name for name in catalog if fnmatch.fnmatchcase(name, path)]
        if not matches:
            members = [name for name in catalog if f".{path}." in f".{name}"]
            matches = [name for name in members if get_stem(name) not in TIME_STEMS + TRIAL_STEMS]
            matches = [name for name in catalog if name.endswith(f".{path}")] or matches
            owners = {re.sub(r"plane\d+", "", f".{name}.".partition(f".{path}.")[0]) for name in matches}
            if len(owners) > 1:
                raise UserError(
                    f"data.{key}={pattern} fits several names: {', '.join(matches)}. Give one in full."
                )
        if not matches:
            raise UserError(
                f"data.{key}={pattern} is not in the file, which holds: {format_listing(catalog)}."
            )
        # unit2 comes before unit10.
        names += sorted(matches, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
    return list(dict.fromkeys(names))


@dataclass
class FieldFinder:
    """Finds a field where `settings.fields` says, or else under its own name beside the neural data."""

    catalog: Catalog
    settings: Settings
    time_format: TimeFormat
    parent: str = ""  # the group or struct that holds the neural data

    def find_named(self, field: str) -> Any:
        """Return the entries that the settings name, False if they leave `field` out, and otherwise None."""
        key = f"fields.{field}"
        return self.settings.apply(key, lambda patterns: match_names(self.catalog, key, patterns))

    def find_all(self, field: str, aliases: Sequence[str] = ()) -> list[str]:
        if (names := self.find_named(field)) is not None:
            return names or []
        paths = [path for name in (field, *aliases) for path in (f"{self.parent}.{name}", name)]
        return [path for path in paths if path in self.catalog][:1]

    def find_one(self, field: str, aliases: Sequence[str] = ()) -> str | None:
        if len(names := self.find_all(field, aliases)) > 1:
            raise UserError(f"data.fields.{field} takes one name, and matches {', '.join(names)}.")
        return names[0] if names else None

    def find_by_stem(self, stems: Sequence[str], value_count: int | None = None) -> list[str]:
        """Return the entries with one of `stems` and `value_count` values, nearest to the neural data first."""
        names = [name for name in self.catalog if get_stem(name) in stems]
        names = [name for name in names if value_count in (None, count_values(self.catalog[name]))]
        return sorted(names, key=lambda name: name.rpartition(".")[0] != self.parent)

    def find_only_matrix(self) -> str | None:
        """Return the one matrix that no field claims, if all else is small or labels one of its axes."""
        patterns = [pattern for names in self.settings.fields.values() for pattern in to_list(names)]
        claimed = {pattern.strip("/").replace("/", ".") for pattern in [*patterns, *FIELDS]}
        # Links give one entry several names.
        names = {id(entry): name for name, entry in self.catalog.items() if name not in claimed}.values()
        matrices = [name for name in names if _is_matrix(self.catalog[name])]
        if len(self.catalog) == 1 or len(matrices) != 1:
            return next(iter(self.catalog)) if len(self.catalog) == 1 else None
        matrix = self.catalog[matrices[0]]
        sizes = [count_values(self.catalog[name]) for name in names if name != matrices[0]]
        stands_out = isinstance(matrix, list) or all(
            size in matrix.shape or size - 1 in matrix.shape or 10 * size < count_values(matrix)
            for size in sizes
        )
        return matrices[0] if stands_out else None


def _is_matrix(entry: Any) -> bool:
    if isinstance(entry, list):
        return any(map(_is_matrix, entry))
    return entry.dtype.kind in "biuf" and sum(size > 1 for size in entry.shape) >= 2
