"""A trained model's scores on recordings, with the data that it was trained on scored apart."""

import logging
from collections.abc import Iterator

import numpy as np

from lfads_suite.data.recording import SPLITS, Recording
from lfads_suite.evaluation.leakage import get_fingerprint_caveat, label_rows
from lfads_suite.evaluation.scores import Scores, average_scores, score
from lfads_suite.inference.provenance import get_alignment_warning
from lfads_suite.inference.results import Mode
from lfads_suite.models.base import LatentModel

log = logging.getLogger(__name__)


class Evaluation(dict[str, float]):
    """Scores by `split/name`.

    Attributes:
        intervals: The limits of each score's 95% interval, by the same keys.
        caveats: Sentences that qualify the scores, such as an overlap with the training data.
    """

    intervals: dict[str, list[float]]
    caveats: list[str]


class ModelEvaluator:
    """Accumulates the scores of one recording at a time. The arguments are those of `LatentModel.infer`."""

    def __init__(self, model: LatentModel, mode: Mode, horizon: int, session: str | None, check_units: bool):
        self._model, self._session = model, session
        self._arguments = mode, horizon, session, check_units
        self.reset()

    def reset(self) -> None:
        self.sessions: dict[str, Scores] = {}
        self._caveats: list[str] = []

    def add_recording(self, recording: Recording, input_name: str) -> None:
        """Score `recording`. `input_name` distinguishes it from an earlier one with the same session name."""
        model = self._model.select_session(self._session, recording)
        split = label_rows(model, recording, self._session)
        scorer = score(model, recording, *self._arguments, split=split)
        if recording.split is None:
            scorer.include_total()
        name = recording.session
        self.sessions[f"{name} ({input_name})" if name in self.sessions else name] = scorer.scores()
        self._caveats.extend(_iterate_caveats(model, recording, split))

    def summarize(self) -> Evaluation:
        """Return the mean over the recordings, and log their caveats."""
        scores = average_scores(self.sessions)
        for caveat in self._caveats:
            log.warning(caveat)
        result = Evaluation(scores.values)
        alignment = filter(None, [get_alignment_warning(self._model)])  # the caller logs this one
        result.intervals, result.caveats = scores.intervals, [*self._caveats, *alignment]
        return result


def _iterate_caveats(model: LatentModel, recording: Recording, split: np.ndarray | None) -> Iterator[str]:
    if split is not None:
        counts = ", ".join(f"{np.count_nonzero(split == name)} {name}" for name in SPLITS)
        quotable = "the test scores" if (split == "test").any() else "scores on new data"
        yield (
            f"The model was trained on some of '{recording.session}', so its "
            f"{'bins' if recording.continuous else 'trials'} are scored by how training used them: {counts}. "
            f"Quote {quotable} only: fitting or selection inflates the others, and those under `all`."
        )
    elif recording.split is None and (caveat := get_fingerprint_caveat(model, recording)):
        yield caveat
    if caveat := model.layout.get_lag_warning(recording):
        yield caveat
    column_count = model.layout.n_behavior
    is_named = model.layout.behavior_names and recording.behavior_names is not None
    if (
        column_count
        and recording.behavior is not None
        and not is_named
        and recording.behavior.shape[-1] != column_count
    ):
        yield (
            f"Behaviour is not scored: the model decodes {column_count} columns, and '{recording.session}' has "
            f"{recording.behavior.shape[-1]}. Select the model's columns with data.fields.behavior."
        )
