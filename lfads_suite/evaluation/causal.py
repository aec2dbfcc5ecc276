"""The behaviour score of a trained model's filter mode, which is what a real-time decoder achieves."""

from dataclasses import replace

import numpy as np

from lfads_suite.data.lazy import take
from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import as_continuous, keep_trials
from lfads_suite.evaluation.scores import Scorer, Scores
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.models.base import LatentModel

MAX_BINS = 20_000  # filtered in each split, over all sessions
MIN_TRIALS = 8
STRETCH_COUNT = 8  # a continuous split with more bins is sampled in this many stretches


def score_causal_behavior(model: LatentModel, recording: Recording, trials: Recording) -> Scores:
    """Return `causal_behavior_r2` for the valid and test splits of `trials`, which were cut from `recording`.

    The result is empty if the model has no filter mode or the session has no behaviour.
    """
    scores = Scores({}, {})
    for name in ("valid", "test"):
        if scorer := score_filter_mode(
            model, recording, trials, name, MAX_BINS // len(model.layout.sessions)
        ):
            values, intervals = scorer.scores()
            scores.values.update({f"{name}/causal_behavior_r2": value for value in values.values()})
            scores.intervals.update({f"{name}/causal_behavior_r2": limits for limits in intervals.values()})
    return scores


def score_filter_mode(
    model: LatentModel, recording: Recording, trials: Recording, split: str, max_bins: int = MAX_BINS
) -> Scorer | None:
    """Return the scorer of the model's own causal behaviour on about `max_bins` of `split`, if it has any."""
    rows = np.flatnonzero(trials.split == split)
    if "filter" not in model.modes or trials.behavior is None or not len(rows):
        return None
    if recording.n_trials == 1:
        sample = _join_windows(as_continuous(recording), trials.trial_id[rows], trials.n_bins, max_bins)
    else:
        sample = keep_trials(
            trials, subsample_trials(rows, max(MIN_TRIALS, max_bins // int(trials.lengths[rows].mean())))
        )
    matched = model.layout.match(sample, check_units=False)
    scorer = Scorer(matched.in_output_order, counts=False, split=np.full(len(sample.neural), split))
    chunks = iterate_output_chunks(model, matched, "filter")
    return scorer.add_all({"behavior": chunk["behavior"]} for chunk in chunks if "behavior" in chunk)


def _join_windows(recording: Recording, starts: np.ndarray, window_bins: int, max_bins: int) -> Recording:
    """Return the windows' bins as one continuous recording, so that the filter keeps its state as a stream does.

    Each run of consecutive bins is preceded by `window_bins` of its own past, with NaN behaviour. Otherwise its first
    bins would be scored with the state from the end of the previous run.
    """
    bins = np.unique(starts[:, None] + np.arange(window_bins))
    if len(bins) > max_bins:
        bins = np.concatenate(
            [part[: max_bins // STRETCH_COUNT] for part in np.array_split(bins, STRETCH_COUNT)]
        )
    run_starts = np.setdiff1d(bins, bins + 1)
    read_bins = np.union1d(bins, np.maximum(run_starts[:, None] - np.arange(window_bins + 1), 0))
    series = {name: take(values, read_bins) for name, values in recording.series().items()}
    series["behavior"] = np.where(np.isin(read_bins, bins)[:, None], series["behavior"], np.nan)
    return replace(recording, **series, condition=None, forward_bins=0)
