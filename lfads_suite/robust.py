"""Sums and scores on which a few outlying trials have a bounded influence."""

from collections.abc import Sequence

import numpy as np

from lfads_suite import metrics

MIN_GROUP_COUNT = 5  # fewer groups do not define a range
GROUPS_PER_OUTLIER = 20
FENCE_FACTOR = 2.0  # least distance of each bound from the central range, in widths of that range


def sum_winsorized(totals: np.ndarray, counts: np.ndarray) -> float:
    """Return the sum of `totals` [group], with outlying group means `totals / counts` clipped.

    The central range excludes the lowest and the highest 5% of the means, and at least one of each. Only means
    more than `FENCE_FACTOR` widths outside it are clipped, so without outliers this is the plain sum.
    """
    totals, counts = totals[counts > 0], counts[counts > 0]
    if len(totals) < MIN_GROUP_COUNT:
        return float(totals.sum())
    means, excluded_count = totals / counts, 1 + len(totals) // GROUPS_PER_OUTLIER
    low, high = np.sort(means)[[excluded_count, -1 - excluded_count]]
    # The range of a few groups can be narrow by chance.
    margin = FENCE_FACTOR * max(1, GROUPS_PER_OUTLIER / len(totals)) * (high - low) or np.inf
    return float(means.clip(low - margin, high + margin) @ counts)


def compute_robust_r_squared(predicted: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> float:
    """Return the mean R² over columns, with every sum winsorized over trials, or over bins if trials are few.

    `predicted` and `true` hold one [time, column] array for each trial. NaN entries are excluded.
    """
    sums = metrics.compute_error_sums(np.concatenate(predicted), np.concatenate(true), ())
    if len(true) >= MIN_GROUP_COUNT:
        sums = np.add.reduceat(sums, np.cumsum([0, *map(len, true[:-1])]), axis=1)
    scores = []
    for counts, totals, squares, errors in sums.transpose(2, 0, 1):
        mean = sum_winsorized(totals, counts) / max(counts.sum(), 1)
        total_sum_of_squares = sum_winsorized(squares - 2 * mean * totals + mean**2 * counts, counts)
        if total_sum_of_squares > 1e-12 * mean**2 * counts.sum():
            scores.append(1 - sum_winsorized(errors, counts) / total_sum_of_squares)
    return float(np.mean(scores)) if scores else np.nan
