"""Grouping of trials that share one factorisation, since their missing-data masks are prefixes of one mask."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class MaskGroups(NamedTuple):
    """Groups of equal size, which are solved as one batch. Each row is a group, with its longest trial first."""

    trials: np.ndarray  # [group, member]
    ends: np.ndarray  # [group, member]: the bin from which a member lacks what the first one has
    bins: int  # of the longest trial


def group_trials_by_mask(
    shown: np.ndarray, lengths: np.ndarray, max_length_difference: int, max_group_count: int
) -> Iterator[MaskGroups]:
    """Yield batches of at most `max_group_count` groups. Trials of length zero are omitted.

    `shown` is bool [trial, time, channel or 1]. A group's members end within `max_length_difference` bins.
    """
    ends = (shown.any(-1) * np.arange(1, shown.shape[1] + 1)).max(1)
    gaps = [rows[:end].tobytes() for rows, end in zip(np.packbits(~shown, axis=-1), ends, strict=True)]
    groups: list[list[int]] = []
    # In this order a trial comes right after those that it is the beginning of.
    for trial in sorted(np.flatnonzero(lengths > 0).tolist(), key=gaps.__getitem__, reverse=True):
        first = groups[-1][0] if groups else None
        if (
            first is None
            or not gaps[first].startswith(gaps[trial])
            or ends[first] - ends[trial] > max_length_difference
        ):
            groups.append([])
        groups[-1].append(trial)

    groups_by_size = defaultdict(list)  # by size, the groups whose members end together
    for group in sorted(groups, key=lambda group: lengths[group[0]]):
        if ends[group[0]] == ends[group[-1]]:
            groups_by_size[len(group)].append(group)
        else:
            yield MaskGroups(np.array([group]), ends[None, group], int(lengths[group].max()))
    for same_size_groups in groups_by_size.values():
        for start in range(0, len(same_size_groups), max_group_count):
            trials = np.array(same_size_groups[start : start + max_group_count])
            bins = int(lengths[trials].max())
            yield MaskGroups(trials, np.full(trials.shape, bins), bins)
