"""Which channels were accepted in spike sorting or cell segmentation, in whichever form a format records it."""

import logging
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.readers.containers import Catalog, load_entry, load_labels
from lfads_suite.data.readers.settings import Settings
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

EXCLUDED_LABELS = ("noise", "rejected")
KNOWN_LABELS = (*EXCLUDED_LABELS, "good", "mua", "unsorted", "accepted", "undecided")
# Names in lower case without underscores, with manual curation before automatic classification.
LABEL_NAMES = ("quality", "group", "label", "cellstatus", "status", "kslabel")
_FLAG_NAMES = dict.fromkeys(("iscell", "accepted", "isaccepted", "validroi"), True)
_FLAG_NAMES |= dict.fromkeys(("rejected", "isrejected"), False)
_ALIASES = {"cell": "accepted", "other": "rejected"}


def find_labels(catalog: Catalog, prefix: str, channel_count: int) -> np.ndarray | None:
    """Return a label for each channel from the curation entries whose names start with `prefix`, if any."""
    paths = [name for name in catalog if name.startswith(prefix)]
    names = {name.removeprefix(prefix).lower().replace("_", ""): name for name in paths}
    for key, is_accepted in _FLAG_NAMES.items():
        if (name := names.get(key)) and not isinstance(catalog[name], list):
            flags = load_entry(name, catalog[name])
            flags = flags.T if flags.shape[-1:] == (channel_count,) != flags.shape[:1] else flags
            if flags.shape[:1] == (channel_count,) and flags.dtype.kind in "biuf":
                # suite2p's second column is a probability.
                is_set = flags.reshape(channel_count, -1)[:, 0] > 0
                if (is_set == is_accepted).any() or key == "iscell":  # converters fill unused flags with 0
                    return np.where(is_set == is_accepted, "accepted", "rejected")
            elif key == "iscell" and flags.size != channel_count:
                logger.warning(
                    "%s has shape %s for %d channels; ignoring it.", name, flags.shape, channel_count
                )

    def load_indices(key: str) -> Any:
        """CaImAn stores the text 'NoneType' in place of indices that are not set."""
        indices = load_entry(names[key], catalog[names[key]]) if key in names else np.array("")
        return indices.astype(int).ravel() if indices.dtype.kind in "iuf" and indices.size else None

    accepted, rejected = load_indices("acceptedlist"), load_indices("rejectedlist")
    accepted = load_indices("idxcomponents") if accepted is None else accepted
    if accepted is not None or rejected is not None:
        channels = np.arange(channel_count)
        is_kept = np.isin(channels, channels if accepted is None else accepted)
        is_kept &= ~np.isin(channels, [] if rejected is None else rejected)
        return np.where(is_kept, "accepted", "rejected")

    candidates = []
    for name in (names[key] for key in LABEL_NAMES if key in names):
        entry = catalog[name]
        if (len(entry),) == (channel_count,) if isinstance(entry, list) else channel_count in entry.shape:
            labels = load_labels(name, entry)
            if labels.size == channel_count and labels.dtype.kind == "U":
                candidates.append(np.char.lower(labels.ravel()))
    curated = [labels for labels in candidates if np.isin(labels, KNOWN_LABELS).any()]
    return next(iter(curated + candidates), None)


def select_channels(labels: np.ndarray | None, channel_count: int, settings: Settings) -> np.ndarray:
    """Return the indices of the channels with one of `settings.labels`; by default, of those not rejected."""
    if labels is None:
        return np.arange(channel_count)
    labels = np.char.lower(np.char.strip(convert.to_labels("labels", labels, channel_count).astype(str)))
    if (requested := settings.apply("labels")) is None:
        keep_mask = ~np.isin(labels, EXCLUDED_LABELS)
    else:
        requested = [label.lower() for label in requested]
        keep_mask = np.isin(labels, requested + [_ALIASES.get(label, label) for label in requested])
        keep_mask |= "all" in requested
    if not keep_mask.all():
        distinct, sizes = np.unique(labels, return_counts=True)
        counts = ", ".join(f"{size} {label}" for label, size in zip(distinct, sizes, strict=True))
        if not keep_mask.any():
            raise UserError(
                f"No channel is left after choosing by label. Set data.labels; there are {counts}."
            )
        logger.info("Keeping %d channels of %s; data.labels changes that.", keep_mask.sum(), counts)
    return np.flatnonzero(keep_mask)
