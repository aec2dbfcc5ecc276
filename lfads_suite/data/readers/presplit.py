"""Layouts that store each split apart: original LFADS files and the Neural Latents Benchmark's tensors."""

import logging
import re
from functools import partial
from typing import Any

import numpy as np

from lfads_suite.data import convert, lazy
from lfads_suite.data.lazy import LazyArray
from lfads_suite.data.readers.axes import get_neural_order, view_entry
from lfads_suite.data.readers.containers import Catalog, load_labels, load_number
from lfads_suite.data.readers.contents import Contents, format_listing
from lfads_suite.data.readers.settings import Settings, to_list
from lfads_suite.data.recording import SPLIT_SPELLINGS
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

_LFADS_ANCHORS = ("data", "recon_data", "neural", "spikes")
# Beside each field's own name.
_SERIES_SUFFIXES = {
    "behavior": (),
    "inputs": ("ext_input",),
    "true_rates": ("truth",),
    "true_latents": ("lowd",),
}
_LABEL_SUFFIXES = {"trial_id": ("inds",), "condition": ("condition_labels",), "lengths": (), "start_s": ()}


def read_splits(catalog: Catalog, settings: Settings) -> Contents | None:
    """Return the contents of a file that stores each split apart, and None for any other."""
    requested = settings.fields.get("neural")
    names_one_array = any(name in catalog for name in ["neural", *to_list(requested)])
    if names_one_array or settings.fields.get("spike_times"):
        return None
    anchors: tuple[str, ...] = ("spikes_heldin", *_LFADS_ANCHORS)
    if requested:
        anchors = (str(requested), *anchors) if settings.is_optional("fields.neural") else (str(requested),)
    for anchor in anchors:
        if (splits := _Splits(catalog, settings, anchor)).trial_counts:
            if anchor == requested:
                settings.apply("fields.neural")
            return Contents(_read_nlb(splits) if anchor == "spikes_heldin" else _read_lfads(splits, anchor))
    return None


class _Splits:
    """The arrays `<split>_<suffix>`, `<suffix>_<split>` or `<split>.<suffix>`, joined along trials."""

    def __init__(self, catalog: Catalog, settings: Settings, anchor: str):
        self.catalog, self.settings = catalog, settings
        names = {prefix: name for prefix in SPLIT_SPELLINGS if (name := self.find_name(prefix, anchor))}
        is_known = anchor == "spikes_heldin" or {f"train_{anchor}", f"valid_{anchor}"} & set(names.values())
        if len(names) < 2 and not (is_known and anchor not in ("neural", "spikes")):
            names = {}
        self.trial_counts = {prefix: len(self._view(name)) for prefix, name in names.items()}
        shapes = [catalog[name].shape for name in names.values()]
        for name, entry in catalog.items() if shapes else ():
            is_alike = sum(a == b for a, b in zip(getattr(entry, "shape", ()), shapes[0], strict=False)) >= 2
            is_split_name = re.fullmatch(rf"[^_.]+[_.]{anchor}|{anchor}_[^_.]+", name) if is_alike else None
            if is_split_name and name not in names.values():
                logger.warning("Not reading %s: only train, valid and test are splits.", name)

    def find_name(self, prefix: str, suffix: str) -> str | None:
        names = (f"{prefix}_{suffix}", f"{suffix}_{prefix}", f"{prefix}.{suffix}")
        return next((name for name in names if name in self.catalog), None)

    def _view(self, name: str) -> LazyArray:
        entry = self.catalog[name]
        if isinstance(entry, list) or len(entry.shape) != 3:
            raise UserError(
                f"{format_listing({name: entry})} must be an array of shape [trial, time, channel]. To leave one out, "
                "set its field to false, as in data.fields.behavior=false."
            )
        order = get_neural_order(name, entry.shape, self.settings) if self.settings.axes else None
        return view_entry(name, entry, self.settings, order)

    def join_series(self, suffix: str) -> LazyArray | None:
        """Splits that lack the array get NaN."""
        parts = {p: self._view(name) for p in self.trial_counts if (name := self.find_name(p, suffix))}
        if not parts:
            return None
        shape = next(iter(parts.values())).shape[1:]
        for prefix, trial_count in self.trial_counts.items():
            part = parts.setdefault(prefix, lazy.make_nan_array((trial_count, *shape)))
            if part.shape != (trial_count, *shape):
                raise UserError(
                    f"{prefix}_{suffix} has shape {list(part.shape)} where the other arrays imply "
                    f"{[trial_count, *shape]}. Export the file again with matching shapes."
                )
        return lazy.concatenate_rows([parts[prefix] for prefix in self.trial_counts])

    def read_field(self, field: str, suffix: str) -> Any:
        """Return `field` from the arrays with `suffix`, which may be given with a split's name."""
        suffix = re.sub(r"^train[_./]|_train$", "", str(suffix))
        names = {prefix: self.find_name(prefix, suffix) for prefix in self.trial_counts}
        if field in _SERIES_SUFFIXES and any(names.values()):
            return self.join_series(suffix)
        if not all(names.values()):
            absent = ", ".join(f"{prefix}_{suffix}" for prefix, name in names.items() if not name)
            raise UserError(f"{field} needs {absent}. The file holds: {format_listing(self.catalog)}.")
        labels = {prefix: load_labels(str(name), self.catalog[str(name)]) for prefix, name in names.items()}
        return np.concatenate([convert.to_labels(field, labels[p], n) for p, n in self.trial_counts.items()])

    def read_other_fields(self, bin_count: int) -> dict[str, Any]:
        split = np.repeat([SPLIT_SPELLINGS[p] for p in self.trial_counts], list(self.trial_counts.values()))
        fields: dict[str, Any] = {"split": None if self.settings.fields.get("split") is False else split}
        for field, suffixes in (_SERIES_SUFFIXES | _LABEL_SUFFIXES).items():
            name, is_series = self.settings.fields.get(field), field in _SERIES_SUFFIXES
            if not is_series and name in list(self.catalog) and not re.search("^train|train$", str(name)):
                continue  # one array for all splits
            values = self.settings.apply(f"fields.{field}", partial(self.read_field, field))
            for suffix in (field, *suffixes) if values is None else ():
                present = [self.find_name(prefix, suffix) for prefix in self.trial_counts]
                if all(present) or (any(present) and is_series):
                    values = self.read_field(field, suffix)
                elif any(present):
                    logger.warning("Not reading %s, which some splits lack.", next(filter(None, present)))
            if values is not None and values is not False:
                fields[field] = _concatenate_in_time(values, None, bin_count) if is_series else values
        return fields


def _read_lfads(splits: _Splits, anchor: str) -> dict[str, Any]:
    catalog, settings = splits.catalog, splits.settings
    neural: Any = splits.join_series(anchor)
    fields = {"neural": neural} | splits.read_other_fields(neural.shape[1])
    if anchor == "recon_data" and (shown := splits.join_series("encod_data")):
        fields["heldout"] = np.arange(neural.shape[2]) >= shown.shape[2]
        fields["forward_bins"] = neural.shape[1] - shown.shape[1]
    for name in (settings.apply("fields.bin_s"), "bin_s", "dt"):
        if name in catalog:
            fields.setdefault("bin_s", load_number(name, catalog))
    first_prefix = next(iter(splits.trial_counts))
    if (truth := fields.get("true_rates")) and not splits.find_name(first_prefix, "true_rates"):
        scale = fields.get("bin_s") or settings.require_bin_s()
        if "conversion_factor" in catalog:
            # Files differ in whether this multiplies or divides; the one that matches the counts is meant.
            factor = load_number("conversion_factor", catalog)
            rows = next(lazy.iterate_row_blocks(neural))
            ratio = np.nanmean(neural[rows]) / np.nanmean(truth[rows])
            scale = min((factor, 1 / factor), key=lambda candidate: abs(np.log(candidate / ratio)))
        fields["true_rates"] = lazy.map_rows(truth, truth.shape, lambda block: block * scale)
    return fields


def _read_nlb(splits: _Splits) -> dict[str, Any]:
    catalog = splits.catalog
    suffixes = ("spikes_heldin", "spikes_heldout")
    groups = [(splits.join_series(suffix), splits.join_series(f"{suffix}_forward")) for suffix in suffixes]
    present = [(main, forward) for main, forward in groups if main]
    n_shown = present[0][0].shape[1]
    forward_bins = max(forward.shape[1] if forward else 0 for _, forward in present)
    for main, forward in present:
        if main.shape[1] != n_shown or (forward and forward.shape[1:] != (forward_bins, main.shape[2])):
            raise UserError(
                f"The held-in, held-out and forward arrays do not fit together: {format_listing(catalog)}."
            )
    bin_count = n_shown + forward_bins
    neural = lazy.concatenate_columns([_concatenate_in_time(*group, bin_count) for group in present])
    return {
        "neural": neural,
        "heldout": np.arange(neural.shape[2]) >= present[0][0].shape[2],
        "forward_bins": forward_bins,
        "lengths": np.full(len(neural), bin_count),
    } | splits.read_other_fields(bin_count)


def _concatenate_in_time(first: LazyArray, second: LazyArray | None, bin_count: int) -> LazyArray:
    """Two [trial, time, column] arrays joined in time; without a second, NaN fills up to `bin_count`."""
    n_trials, n_first, width = first.shape
    if n_first >= bin_count:
        return first
    rest = second or lazy.make_nan_array((n_trials, bin_count - n_first, width))
    return LazyArray(
        (n_trials, bin_count, width), lambda a, b: np.concatenate([first[a:b], rest[a:b]], axis=1), first.step
    )
