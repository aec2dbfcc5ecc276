"""Detection of zeros that pad trials, as distinct from bins in which no channel was active."""

import numpy as np

from lfads_suite.data.lazy import Array, iterate_row_blocks
from lfads_suite.data.recording import Recording

# The surprisal of a run of silent bins is its negative log-probability in nats. For real silence its mean is 1.
SIGNIFICANT_SURPRISAL = 20.0
MEAN_SURPRISAL = 2.0  # over trials
MAX_TRIAL_SURPRISAL = 10.0  # that one trial adds to the mean
MIN_FILL_CHANNELS = 3
MIN_EDGE_ACTIVITY = 0.6  # of the mean, in the last bins before padding; real activity fades out


def find_zero_padding(trials: Recording) -> np.ndarray:
    """Return [trial, time]: whether a bin belongs to zero padding at the start or the end of its trial."""
    in_trial = np.arange(trials.n_bins) < trials.lengths[:, None]
    activity, is_fill = _compute_activity(trials.neural)
    activity, is_fill = np.where(in_trial, activity, np.nan), is_fill & in_trial
    # A negative fill value, such as -1, is padding if it occurs only at the ends of trials, with varying lengths.
    is_trailing = _mark_tail(in_trial & ~is_fill)
    if np.ptp(is_fill.sum(1)) > 0 and is_trailing[is_fill].all():
        return is_fill
    is_silent = activity == 0
    if not is_silent.any() or not (activity > 0).any():
        return np.zeros_like(is_silent)
    has_behavior = np.zeros_like(is_silent)
    if trials.behavior is not None:
        has_behavior = (_compute_activity(trials.behavior)[0] > 0) & in_trial
    trailing = _find_trailing_padding(activity, has_behavior)
    reversed_activity = np.where(trailing, np.nan, activity)[:, ::-1]
    return trailing | _find_trailing_padding(reversed_activity, has_behavior[:, ::-1])[:, ::-1]


def _compute_activity(values: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return two [trial, time] arrays.

    The first is the sum of absolute values over columns, or NaN if every column is missing. The second is whether
    all columns hold one negative value.
    """
    sums, fills = [], []
    for rows in iterate_row_blocks(values):
        block = values[rows]
        first, last = block[..., 0], block[..., -1]
        is_fill = (first < 0) & (first == last) & (block.shape[-1] >= MIN_FILL_CHANNELS)
        is_fill[is_fill] = np.ptp(block[is_fill], axis=-1) == 0
        fills.append(is_fill)
        block = np.abs(block)
        is_observed = block == block
        sums.append(np.where(is_observed.any(-1), block.sum(-1, where=is_observed), np.nan))
    return np.concatenate(sums), np.concatenate(fills)


def _mark_tail(has_content: np.ndarray) -> np.ndarray:
    """Return [trial, time]: whether a bin is after its trial's last bin with content."""
    return ~np.logical_or.accumulate(has_content[:, ::-1], axis=1)[:, ::-1]


def _find_trailing_padding(activity: np.ndarray, has_behavior: np.ndarray) -> np.ndarray:
    is_silent, is_active = activity == 0, activity > 0
    in_tail = _mark_tail(is_active)
    is_last = is_active & np.pad(in_tail[:, 1:], ((0, 0), (0, 1)), constant_values=True)
    is_interior = (is_silent | is_active) & ~in_tail & ~is_last & ~_mark_tail(is_active[:, ::-1])[:, ::-1]
    is_gap, in_tail = is_silent & is_interior, in_tail & is_silent

    # Behaviour that is padded alike gives the exact lengths, even where the activity is sparse.
    behavior_tail = _mark_tail(has_behavior) & has_behavior.any(1, keepdims=True) & (is_silent | is_active)
    bin_surprisal = -np.log((is_gap.sum() + 1) / (is_interior.sum() + 1))
    if not is_active[behavior_tail].any() and behavior_tail.sum() * bin_surprisal > SIGNIFICANT_SURPRISAL:
        return behavior_tail

    # The probability of silence at each time comes from the trials that are active later, so a silence that is
    # common to all trials is not padding. It is raised to the probability that a silence continues.
    continuation = (is_gap[:, 1:] & is_gap[:, :-1]).sum() / (is_gap.sum() + 1)
    probability = np.maximum((is_gap.sum(0) + 1) / (is_interior.sum(0) + 1), continuation)
    surprisal = in_tail @ -np.log(probability)
    edge_activity = activity[is_last & in_tail.any(1, keepdims=True)]
    if len(edge_activity) and edge_activity.mean() < MIN_EDGE_ACTIVITY * activity[is_active].mean():
        return np.zeros_like(in_tail)
    # Silent states, such as down states, outlast the gaps that fit inside a trial, so the mean does not apply.
    gap_fraction = is_gap.sum() / (is_interior.sum() + 1)
    has_silent_states = gap_fraction > 0.01 and continuation > (1 + 2 * gap_fraction) / 3
    excess_surprisal = (surprisal.clip(max=MAX_TRIAL_SURPRISAL) - MEAN_SURPRISAL).sum()
    if excess_surprisal > SIGNIFICANT_SURPRISAL and not has_silent_states:
        return in_tail
    # A few padded trials: their silence is also much longer than any inside a trial.
    edges = np.flatnonzero(np.diff(np.pad(is_gap, ((0, 0), (1, 1))).ravel()))
    longest_gap, tail_lengths = np.max(edges[1::2] - edges[::2], initial=0), in_tail.sum(1)
    is_certain = (surprisal > SIGNIFICANT_SURPRISAL) & (tail_lengths > 3 * longest_gap)
    return in_tail & (tail_lengths > longest_gap)[:, None] & is_certain.any()
