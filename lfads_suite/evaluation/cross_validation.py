"""Validation scores that pool several folds, each predicted by a model that did not train on it."""

from collections.abc import Sequence

import numpy as np

from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.splits import has_own_validation
from lfads_suite.data.transforms import keep_trials
from lfads_suite.evaluation.causal import MAX_BINS, score_filter_mode
from lfads_suite.evaluation.scores import Scorer, Scores
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.models.base import LatentModel


def cross_validate(folds: Sequence[tuple[LatentModel, RecordingDataModule]]) -> dict[str, Scores]:
    """Return the `valid/` scores of each session whose validation trials were drawn.

    Each of `folds` is a model and the data that it was trained with. True latents are not scored, because
    the models' factors are in different spaces.
    """
    sessions = {}
    for index, recording in enumerate(folds[0][1].recordings):
        if has_own_validation(recording):
            continue
        scorers, causal_scorers = [], []
        for model, data in folds:
            trials, max_bins = data.store.recordings[index], MAX_BINS // len(data.recordings) // len(folds)
            valid = keep_trials(trials, np.flatnonzero(trials.split == "valid"))
            matched = model.layout.match(valid, recording.session, check_units=False)
            chunks = iterate_output_chunks(model, matched, model.modes[0])
            outputs = ({name: chunk[name] for name in chunk if name != "factors"} for chunk in chunks)
            scorers.append(Scorer(valid, model.likelihood.for_counts).add_all(outputs))
            causal_scorers.append(score_filter_mode(model, recording, trials, "valid", max_bins))
        causal = _pool_scorers(list(filter(None, causal_scorers)))
        renamed = Scores(_mark_causal(causal.values), _mark_causal(causal.intervals))
        sessions[recording.session] = _pool_scorers(scorers).merge(renamed)
    return sessions


def _mark_causal[T](entries: dict[str, T]) -> dict[str, T]:
    return {key.replace("/", "/causal_"): entry for key, entry in entries.items()}


def _pool_scorers(scorers: Sequence[Scorer]) -> Scores:
    """Return the scores of the units of all `scorers`, which hold validation trials only."""
    if not scorers:
        return Scores({}, {})
    pooled = scorers[0]
    pooled.sums = {name: np.concatenate([scorer.sums[name] for scorer in scorers]) for name in pooled.sums}
    pooled.units = {"valid": np.arange(sum(scorer.n_units for scorer in scorers))}
    return pooled.scores()
