"""Building, saving and scoring a sweep's two models from its runs. Test trials are scored only here."""

from pathlib import Path

import torch

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.evaluation.cross_validation import cross_validate
from lfads_suite.evaluation.scores import Scores, average_scores, score
from lfads_suite.models.base import LatentModel
from lfads_suite.models.ensemble import Ensemble, select_ensemble
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.callbacks import finalize_fit
from lfads_suite.workflows import fitting
from lfads_suite.workflows.refit import refit_on_validation
from lfads_suite.workflows.sweep.folds import Finalist
from lfads_suite.workflows.sweep.space import apply_values
from lfads_suite.workflows.sweep.state import TrainedRun
from lfads_suite.workflows.sweep.training import load_best_model


class ModelAssembler:
    """Writes ensemble.ckpt and then best.ckpt, whose refit changes a model that the ensemble may hold."""

    def __init__(self, config: Config, folds: dict[int, RecordingDataModule], run_directory: Path):
        self.config, self.folds, self.run_directory = config, folds, run_directory
        is_gpu = config["trainer"]["accelerator"] != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if is_gpu else "cpu")
        self._finalized: dict[Path, LatentModel] = {}  # by checkpoint

    def save_search_ensemble(self, runs: list[TrainedRun]) -> Config:
        """Combine as many of the ranked `runs` of fold 0 as score best on it. Return the ensemble's summary."""
        models = [self._load_model(run) for run in runs]
        ensemble, score_by_size = select_ensemble(models, self.folds[0], self._finalize_model)
        members = [(run.segment.trial, 0) for run in runs[: len(ensemble.members)]]
        self._finalized = {run.checkpoint: model for run, model in zip(runs, ensemble.members, strict=False)}
        return self._save_ensemble(ensemble, members, None) | {"score_by_size": score_by_size}

    def save_fold_ensemble(self, finalists: list[Finalist], size: int) -> Config:
        """Combine the first `size` runs of the ranked `finalists`. Return the ensemble's summary.

        Fold 0 is each finalist's last, because those runs share a seed and were selected for their scores.
        """
        runs = [(each.trial, *item) for each in finalists for item in sorted(each.runs.items(), reverse=True)]
        self._finalized = {run.checkpoint: self._load_model(run, fold) for _, fold, run in runs[:size]}
        for model in self._finalized.values():
            self._finalize_model(model)
        ensemble = Ensemble.of(list(self._finalized.values()))
        data = self.folds[ensemble.layout.valid_fold]
        ensemble.calibrate_on_folds(data.store, data.recordings)
        groups = ensemble.group_by_fold().items()
        valid_scores = cross_validate([(Ensemble.of(members), self.folds[fold]) for fold, members in groups])
        members = [(trial, fold) for trial, fold, _ in runs[:size]]
        return self._save_ensemble(ensemble, members, valid_scores) | {"score_by_size": []}

    def save_best_model(self, run: TrainedRun) -> tuple[LatentModel, Scores]:
        """Finalise and refit the model of `run`, which is on fold 0, as `train` does. Return it and its scores."""
        if (model := self._finalized.get(run.checkpoint)) is None:
            self._finalize_model(model := self._load_model(run))
        config, data = apply_values(self.config, run.segment.values), self.folds[0]
        if config["data"] != self.config["data"]:  # the refit uses the trial's batches
            data = fitting.make_data(config | {"seed": self.config["seed"]})
            data.store.move_to(self.device, resident=False)
        fitting.configure_training(model, fitting.TrainSettings.parse(config), data)
        valid_scores = refit_on_validation(model, data.copy_with_seed(config["seed"]))
        model.save_checkpoint(self.run_directory / "best.ckpt")
        return model, self._score_model(model, valid_scores)

    def _load_model(self, run: TrainedRun, fold: int = 0) -> LatentModel:
        data = self.folds[fold]
        data.store.move_to(torch.device("cpu"))  # a model is built on the CPU
        model = load_best_model(run, apply_values(self.config, run.segment.values), data)
        data.store.move_to(self.device, resident=False)
        return model.to(self.device)

    def _finalize_model(self, model: LatentModel) -> None:
        with RandomSequence(0, self.device).activate():
            finalize_fit(model, self.folds[model.layout.valid_fold])

    def _save_ensemble(
        self, ensemble: Ensemble, members: list[tuple[int, int]], valid_scores: dict[str, Scores] | None
    ) -> Config:
        ensemble.members[0].finalize_assembly(ensemble, self.config["model"])
        ensemble.save_checkpoint(self.run_directory / "ensemble.ckpt")
        scores, (trials, folds) = self._score_model(ensemble, valid_scores), zip(*members, strict=True)
        return {"trials": trials, "folds": folds, "scores": scores.values, "intervals": scores.intervals}

    def _score_model(self, model: LatentModel, valid_scores: dict[str, Scores] | None) -> Scores:
        """`valid_scores`, by session, are for a model that has trained on drawn validation trials."""
        data = self.folds[model.layout.valid_fold]
        data = data.copy_without_drawn_validation() if valid_scores else data
        sessions = {
            trials.session: score(model, trials, model.modes[0], session=trials.session).scores()
            for trials in data.store.recordings
        }
        merged = {name: scores.merge(sessions[name]) for name, scores in (valid_scores or {}).items()}
        return average_scores(sessions | merged)
