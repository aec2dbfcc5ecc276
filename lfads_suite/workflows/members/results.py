"""Combining the trained members into an ensemble, with its validation scores and its history."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd
from lightning.pytorch.loggers import Logger

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import DivergenceError
from lfads_suite.evaluation.cross_validation import cross_validate
from lfads_suite.evaluation.scores import Scores
from lfads_suite.models.checkpoint import load
from lfads_suite.models.ensemble import Ensemble, compute_selection_score
from lfads_suite.training.state import TrainingState
from lfads_suite.workflows.members.fit import MemberFit
from lfads_suite.workflows.members.scheduling import MemberScheduler
from lfads_suite.workflows.members.workers import MemberWorkers


class TrainedEnsemble(NamedTuple):
    model: Ensemble
    data: RecordingDataModule  # of its first member
    valid_scores: dict[str, Scores] | None  # by session, if the members validated on different folds
    member_rows: list[Config]


def train_ensemble(
    fits: Sequence[MemberFit], workers: MemberWorkers, run_directory: Path, logger: Logger | None
) -> TrainedEnsemble:
    """Train or resume the `fits` under `run_directory`, and return the ensemble of those that finish."""
    for index, fit in enumerate(fits):
        fit.config["run_dir"] = str(run_directory / "members" / str(index))
    scheduler, device = MemberScheduler(fits, workers, run_directory, logger), workers.device
    states = scheduler.run()
    if not (finished := [fit for fit, state in zip(fits, states, strict=True) if state]):
        raise DivergenceError(f"All {len(fits)} members diverged. Member 0: {scheduler.errors[0]}")
    ensemble = Ensemble.of([load(fit.directory / "best.ckpt", device, type(fit.model)) for fit in finished])
    modules = {fit.data.layout.valid_fold: fit.data for fit in finished}
    folds = [(Ensemble.of(members), modules[fold]) for fold, members in ensemble.group_by_fold().items()]
    for _, data in folds:
        data.store.move_to(device, resident=False)
    data = folds[0][1]
    ensemble.calibrate_on_folds(data.store, data.recordings)
    ensemble.training_state = _average_states([state for state in states if state])
    ensemble.training_state.best_score = fmean(compute_selection_score(*fold) for fold in folds)
    rows = [
        {"member": index, "seed": fit.config["seed"], "valid_fold": fit.config["valid_fold"]}
        | (_describe_state(state) if state else {"status": "diverged", "error": scheduler.errors[index]})
        for index, (fit, state) in enumerate(zip(fits, states, strict=True))
    ]
    return TrainedEnsemble(ensemble, data, cross_validate(folds) if len(folds) > 1 else None, rows)


def _describe_state(state: TrainingState) -> Config:
    return {"status": "finished", "epochs": state.epoch, "best_epoch": state.best_epoch} | {
        "best_score": state.best_score,
        "train_s": state.elapsed_s,
    }


def _average_states(states: Sequence[TrainingState]) -> TrainingState:
    """Return the mean history, in which a member that has stopped keeps its last row, and the mean best epoch."""
    tables = [pd.DataFrame(state.history) for state in states]
    longest = max(tables, key=len)
    mean = (
        pd.concat([table.reindex(longest.index, method="ffill") for table in tables]).groupby(level=0).mean()
    )
    return TrainingState(
        epoch=max(state.epoch for state in states),
        step=sum(state.step for state in states),
        elapsed_s=sum(state.elapsed_s for state in states),
        best_epoch=round(fmean(state.best_epoch for state in states)),
        last_gain_epoch=max(state.last_gain_epoch for state in states),
        history=mean.assign(epoch=longest["epoch"], step=longest["step"]).to_dict("records"),
    )
