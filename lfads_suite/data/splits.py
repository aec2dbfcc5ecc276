"""Seeded choices of validation trials and held-out channels."""

import logging
from dataclasses import replace

import numpy as np
from scipy import sparse

from lfads_suite.data import dependence
from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import keep_trials
from lfads_suite.errors import UserError

log = logging.getLogger(__name__)

MAX_BLOCKS = 8
GAPS_PER_BLOCK = 40  # so that the two gaps around a validation block cost at most 5% of the trials
# The correlation of neighbouring trials' behaviour above which an interleaved split is refused.
INTERLEAVED_CORRELATION = 0.5


def has_own_validation(recording: Recording) -> bool:
    """Return whether `recording` labels its validation trials, so that none are drawn."""
    return recording.split is not None and "valid" in recording.split


def count_folds(valid_fraction: float) -> int:
    """Return the number of validation sets of the size `valid_fraction` that together cover the data."""
    return round(1 / valid_fraction)


def get_fold_offset(valid_fraction: float, fold: int) -> float:
    """Return the fraction of the data by which the validation set of `fold` is rotated from that of fold 0."""
    check_fraction("valid_fraction", valid_fraction)
    if not 0 <= fold < (fold_count := count_folds(valid_fraction)):
        raise UserError(
            f"valid_fold={fold} is out of range: data.valid_fraction={valid_fraction} gives the folds 0 to "
            f"{fold_count - 1}."
        )
    return fold / fold_count


def assign_split(recording: Recording, valid_fraction: float, seed: int, fold: int = 0) -> Recording:
    """Return the trials with their own split; without `valid` trials, draw these from the `train` trials.

    Independent trials are drawn at random, stratified by condition. Trials that share bins stay in one split, and
    slow behaviour is split into blocks with gaps. Training trials that would leak into another split are dropped.
    The folds of one `seed` have different validation trials.
    """
    offset = get_fold_offset(valid_fraction, fold)
    split = np.full(recording.n_trials, "train") if recording.split is None else recording.split.astype("U5")
    train_count, has_valid = np.count_nonzero(split == "train"), bool((split == "valid").any())
    if train_count < (1 if has_valid else 2):
        raise UserError(
            f"Session '{recording.session}' has {train_count} training trial(s) of {recording.n_trials}; "
            "training needs one to fit and one to validate, and never uses test trials. Label more trials "
            "`train`, or ignore the file's split with data.fields.split=false."
        )
    overlaps = dependence.find_overlaps(recording)
    _check_given_split(recording, split, overlaps)
    rows, is_gap = np.arange(recording.n_trials), np.zeros(recording.n_trials, bool)
    if not has_valid:
        order, group = _order_trials(recording, overlaps)
        train = order[split[order] == "train"]
        valid_count = int(np.clip(round(valid_fraction * train_count), 1, train_count - 1))
        rng = np.random.default_rng(seed)
        runs = np.split(train, np.flatnonzero(np.diff(group[train])) + 1)
        if gap := dependence.estimate_trial_gap(recording):
            split[_select_blocks(train, valid_count, gap, offset)] = "valid"
            is_gap[order] = dilate_mask(split[order] == "valid", gap)
        elif len(runs) < train_count:
            split[_draw_runs(runs, valid_count, rng, offset)] = "valid"
        else:
            train = np.sort(train)
            groups = np.zeros(train_count) if recording.condition is None else recording.condition[train]
            split[train[_draw_stratified(groups, valid_count, rng, offset)]] = "valid"
        if overlaps.nnz and not dependence.has_shared_clock(recording):
            rows = order  # intervals allow for dependence between adjacent rows only
            # An overlap shorter than a segment is not detected, so the neighbours' neighbours are dropped too.
            is_gap |= overlaps @ (overlaps @ (split == "valid"))
        recording = replace(recording, split=split)
    is_dropped = (split == "train") & (is_gap | (overlaps @ (split != "train")))
    if is_dropped.sum() == np.count_nonzero(split == "train"):
        raise UserError(
            f"Session '{recording.session}': every training trial shares bins with a validation trial or lies next "
            "to one. Give the continuous recording or more trials, or lower data.valid_fraction."
        )
    if is_dropped.any():
        log.info(
            "Session '%s': %d trials separate the splits, and are neither fitted nor scored.",
            recording.session, is_dropped.sum(),
        )  # fmt: skip
    rows = rows[~is_dropped[rows]]
    if np.array_equal(rows, np.arange(recording.n_trials)):
        return recording
    is_loaded = isinstance(recording.neural, np.ndarray)
    return recording.select(rows) if is_loaded else keep_trials(recording, rows)


def describe_leak(recording: Recording, window_bins: int) -> str | None:
    """Return why a split of `recording` that ignores dependence would leak, or None if it would not."""
    if recording.continuous:
        is_slow = dependence.estimate_bin_gap(recording, window_bins) > window_bins
    elif dependence.find_overlaps(recording).nnz:
        return "its trials share bins"
    else:
        is_slow = dependence.estimate_trial_gap(recording) > 0
    return "its behaviour changes slowly" if is_slow else None


def dilate_mask(mask: np.ndarray, distance: int) -> np.ndarray:
    """Return whether each element of the one-dimensional `mask` is within `distance` of a true one."""
    total, index = np.append(0, np.cumsum(mask)), np.arange(len(mask))
    return total[np.minimum(index + distance + 1, len(mask))] > total[np.maximum(index - distance, 0)]


def _check_given_split(recording: Recording, split: np.ndarray, overlaps: sparse.csr_array) -> None:
    """Raise a `UserError` for a leak that dropping a minority of the training trials cannot remove."""
    hint = "Set data.fields.split=false to split it into blocks of time, or label such blocks."
    leaking = (overlaps @ (split != "train"))[split == "train"]
    if leaking.mean() > 0.5:
        raise UserError(
            f"Session '{recording.session}': {leaking.sum()} of the {len(leaking)} training trials share bins with "
            f"validation or test trials, which would inflate every score. {hint}"
        )
    name = "test" if (split == "test").any() else "valid"
    is_scored = split[dependence.get_time_order(recording)] == name
    run_count = np.count_nonzero(np.diff(is_scored.astype(int), prepend=0) == 1)
    is_interleaved = run_count >= max(4, is_scored.sum() / 3)
    if is_interleaved and dependence.estimate_trial_gap(recording, INTERLEAVED_CORRELATION):
        raise UserError(
            f"Session '{recording.session}': behaviour changes little from one trial to the next, and the {name} "
            f"trials lie between training trials, so any drift in the activity would decode it. {hint} If "
            "conditions ran in blocks, name them with data.fields.condition."
        )


def _order_trials(recording: Recording, overlaps: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the trial indices in order of time, and each trial's group of trials that are linked by shared bins."""
    order = dependence.get_time_order(recording)
    if not overlaps.nnz:
        return order, np.arange(len(order))
    from scipy.sparse import csgraph

    group = csgraph.connected_components(overlaps, directed=False)[1]
    if not dependence.has_shared_clock(recording):
        # The order of least bandwidth restores a chain of windows, even if they were shuffled.
        order = csgraph.reverse_cuthill_mckee(overlaps, symmetric_mode=True)
        order = order[np.argsort(group[order], kind="stable")]
    return order, group


def _select_blocks(train: np.ndarray, valid_count: int, gap: int, offset: float) -> np.ndarray:
    """Return about `valid_count` of the ordered trials `train`, in blocks that are long compared with `gap`."""
    block_count = np.clip(min(len(train) // (GAPS_PER_BLOCK * gap), valid_count // (4 * gap)), 1, MAX_BLOCKS)
    block_size = valid_count // block_count
    parts = np.array_split(train, block_count)
    return np.concatenate([np.roll(part, round(offset * len(part)))[-block_size:] for part in parts])


def _draw_runs(
    runs: list[np.ndarray], valid_count: int, rng: np.random.Generator, offset: float
) -> np.ndarray:
    """Return about `valid_count` trials as whole runs. A run is cut only if no whole number of runs comes close."""
    shuffled = [runs[index] for index in np.roll(rng.permutation(len(runs)), -round(offset * len(runs)))]
    ends = np.cumsum([len(run) for run in shuffled])
    nearest = ends[np.abs(ends - valid_count).argmin()]
    is_close = valid_count / 2 <= nearest <= min(2 * valid_count, ends[-1] - 1)
    return np.concatenate(shuffled)[: nearest if is_close else valid_count]


def _draw_stratified(groups: np.ndarray, count: int, rng: np.random.Generator, offset: float) -> np.ndarray:
    """Return `count` evenly spaced indices into the shuffled groups, so that each is sampled in proportion."""
    _, group = np.unique(groups, return_inverse=True)
    order = np.lexsort((rng.random(len(group)), rng.permutation(group.max() + 1)[group]))
    return order[((np.arange(count) + (rng.random() + offset) % 1) * len(group) / count).astype(int)]


def hold_out_channels(recording: Recording, fraction: float, seed: int) -> Recording:
    """Hold out a seeded fraction of the channels, beside those held out already."""
    check_fraction("heldout_fraction", fraction)
    shown = np.flatnonzero(~recording.heldout)
    count = min(max(1, round(fraction * len(shown))), len(shown) - 1)
    # Sorting by id makes the choice independent of the order of the columns.
    shown = shown[np.argsort(recording.channel_id[shown])]
    heldout = recording.heldout.copy()
    heldout[np.random.default_rng(seed).choice(shown, count, replace=False)] = True
    return replace(recording, heldout=heldout)


def check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 < value < 1:
        raise UserError(f"{name} is {value!r}. It must lie between 0 and 1, for example 0.2.")
