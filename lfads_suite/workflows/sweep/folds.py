"""Cross-validation of a search's finalists: its best trials and its first one, which has the default values."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.workflows.members.plan import prepare_folds
from lfads_suite.workflows.sweep.settings import SweepSettings
from lfads_suite.workflows.sweep.state import FAILURES, SweepState, TrainedRun, TrialSegment, Values

MAX_AUTO_TRIALS = 256  # training trials, up to which sweep.folds=auto cross-validates
MAX_AUTO_FOLDS = 5
MIN_FINALIST_COUNT = 2  # besides the defaults


def prepare_sweep_folds(
    config: Config, settings: SweepSettings, data: RecordingDataModule
) -> dict[int, RecordingDataModule]:
    """Return the data of each fold that `sweep.folds` selects, by `valid_fold`. Fold 0 is `data`."""
    auto_count = MAX_AUTO_FOLDS if len(data.train_trials) <= MAX_AUTO_TRIALS else 1
    modules = prepare_folds(config, data, auto_count if settings.folds == "auto" else settings.folds)
    if settings.folds not in ("auto", len(modules)):
        raise UserError(
            f"sweep.folds={settings.folds}, but the number of usable folds is {len(modules)}. There are at most "
            "1 / data.valid_fraction, and one if the data labels its own `valid` trials or model.source is set. "
            "Lower sweep.folds, or set it to auto."
        )
    return {module.layout.valid_fold: module for module in modules}


def count_finalists(settings: SweepSettings, fold_count: int) -> int:
    """Return the number of finalists besides the defaults. Their runs are enough to fill the ensemble."""
    return min(settings.ensemble, max(MIN_FINALIST_COUNT, math.ceil(settings.ensemble / fold_count)))


@dataclass
class Finalist:
    trial: int
    values: Values
    is_default: bool
    runs: dict[int, TrainedRun]  # the finished ones, by fold
    failure_count: int = 0
    mean_score: float | None = None  # over the folds on which all ranked finalists have a run


class _PlannedRun(NamedTuple):
    finalist: Finalist
    fold: int
    values: Values  # the finalist's, with `valid_fold` and a seed


class FoldScheduler:
    """Trains each finalist of `search` on each of `folds`, one fold after another.

    The runs are stored in `state`, and are identified by their values. A resumed search may therefore have other
    finalists, and no run is repeated.
    """

    def __init__(
        self, search: SweepState, state: SweepState, folds: list[int], settings: SweepSettings, config: Config
    ):
        self.state, self.max_epochs = state, config["trainer"]["max_epochs"]
        defaults = Finalist(0, search.trials[0][0].values, True, {})
        others = []
        for segment in search.ranking[: settings.ensemble]:  # the checkpoints of the rest are deleted
            run = search.get_run(segment)
            if segment.values != defaults.values:
                others.append(Finalist(segment.trial, segment.values, False, {0: run}))
            elif run.last_segment.status == "finished":
                defaults.runs[0] = run
        self._finalists = [defaults, *others[: count_finalists(settings, len(folds))]]
        self._plan = []
        for fold in folds:
            for finalist in self._finalists:
                if fold not in finalist.runs:
                    # The members of an ensemble need different starting weights.
                    (seed,) = np.random.SeedSequence([config["seed"], finalist.trial, fold]).generate_state(1)
                    changes: Values = {"valid_fold": fold, "seed": int(seed)} if fold else {}
                    self._plan.append(_PlannedRun(finalist, fold, finalist.values | changes))
        self.trial_count = len(self._plan)

    def get_next_segment(self) -> TrialSegment | None:
        """Add a segment to `state` and return it; None if every run has started and none is paused."""
        for planned in self._plan:
            if (last := self._find_last_segment(planned.values)) is None:
                return self.state.add_segment(len(self.state.trials), planned.values, self.max_epochs)
            if last.status == "paused" and last.epoch < self.max_epochs:
                return self.state.add_segment(last.trial, last.values, self.max_epochs, last)
        return None

    def rank_finalists(self) -> list[Finalist]:
        """Return the finalists that have a run on fold 0, best first; none unless one has a further run.

        A finalist that failed on more folds than another is ranked last, without a `mean_score`.
        """
        runs = {segment.trial: self.state.get_run(segment) for segment in self.state.ranking}
        for finalist, fold, values in self._plan:
            if (last := self._find_last_segment(values)) is not None:
                finalist.failure_count += last.status in FAILURES
                if last.status == "finished":
                    finalist.runs[fold] = runs[last.trial]
        finalists = [finalist for finalist in self._finalists if 0 in finalist.runs]
        if all(len(finalist.runs) == 1 for finalist in finalists):
            return []
        min_failure_count = min(finalist.failure_count for finalist in finalists)
        ranked = [finalist for finalist in finalists if finalist.failure_count == min_failure_count]
        shared_folds = set.intersection(*(set(finalist.runs) for finalist in ranked))
        for finalist in ranked:
            finalist.mean_score = fmean(finalist.runs[fold].score for fold in shared_folds)
        return sorted(finalists, key=lambda finalist: (finalist.failure_count, -(finalist.mean_score or 0)))

    def _find_last_segment(self, values: Values) -> TrialSegment | None:
        return next((each[-1] for each in self.state.trials.values() if each[0].values == values), None)
