"""Grouping rows by a key."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.errors import UserError


@dataclass
class Groups:
    """Rows grouped by a key, such as spikes by unit, in their original order within each group."""

    ids: np.ndarray  # [group], sorted
    order: np.ndarray  # [row]
    boundaries: np.ndarray  # [group - 1], in `order`

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values.take(self.order), self.boundaries) if len(self.ids) else []


def group_rows(name: str, keys: Any, row_count: int) -> Groups:
    keys = convert.to_labels(name, keys, row_count)
    if keys.dtype.kind == "f" and np.isnan(keys).any():
        raise UserError(f"{name} is NaN in {np.isnan(keys).sum()} rows. Remove those rows, or fill it in.")
    if keys.dtype.kind in "iu" and row_count and keys.min() >= 0 and (max_key := keys.max()) < 2**16:
        order = np.argsort(keys.astype(np.min_scalar_type(max_key)), kind="stable")  # a radix sort
        sizes = np.bincount(keys.astype(np.intp, copy=False))
        ids = np.flatnonzero(sizes)
        return Groups(ids.astype(keys.dtype), order, np.cumsum(sizes[ids])[:-1])
    order = np.argsort(keys, kind="stable")
    ids, firsts = np.unique(keys[order], return_index=True)
    return Groups(ids, order, firsts[1:])


def has_key(keys: np.ndarray) -> np.ndarray:
    """Return whether each of `keys`, text or numbers, is neither empty nor NaN."""
    return keys != "" if keys.dtype.kind == "U" else ~np.isnan(keys)
