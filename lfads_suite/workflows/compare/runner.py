"""The shared data, and fitting and scoring one model on it."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.windows import lengthen_windows
from lfads_suite.errors import UserError
from lfads_suite.evaluation import protocol
from lfads_suite.evaluation.comparison import ComparisonRow, average_session_scores
from lfads_suite.evaluation.leakage import check_no_leakage
from lfads_suite.evaluation.measures import SessionEvaluator
from lfads_suite.inference.provenance import get_alignment_warning
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import load
from lfads_suite.models.em import EmModel
from lfads_suite.process import set_log_level
from lfads_suite.workflows import fitting
from lfads_suite.workflows.compare.settings import CompareSettings
from lfads_suite.workflows.loading import Batching

CHECKS_LOGGER = "lfads_suite.data.checks"  # it would repeat its warnings for each copy of the data


class Fit(NamedTuple):
    models: list[LatentModel]  # one a session, which may be the same one
    seconds: float
    data: list[RecordingDataModule]  # one for each distinct model

    @property
    def validation_score(self) -> float:
        return float(np.mean([model.training_state.best_score for model in self.models]))


class ComparisonRunner:
    def __init__(
        self, settings: CompareSettings, recordings: Sequence[Recording], checkpoints: Sequence[LatentModel]
    ):
        self.settings, self._recordings = settings, recordings
        self._batching = batching = Batching.of(settings.data)
        self.windowed = any(recording.n_trials == 1 and recording.split is None for recording in recordings)
        cuts = batching.valid_fraction, batching.window_s, batching.overlap, settings.seed
        if settings.heldout_sessions:
            sessions = [protocol.pool_sessions(recordings, settings.heldout_sessions, *cuts)]
        else:
            sessions = [
                protocol.assign_test_trials(each, settings.test_fraction, *cuts) for each in recordings
            ]
        for index, session in enumerate(sessions):
            stored_sessions = [
                each
                for model in checkpoints
                for each in model.layout.sessions
                if each.name == session.session or len(sessions) == len(model.layout.sessions) == 1
            ]
            sessions[index] = protocol.assign_heldout_channels(
                session, stored_sessions, settings.heldout_fraction, settings.seed
            )
        self.together = self._make_data(sessions)
        self._apart = [self.together] if len(sessions) == 1 else []
        self._by_window_factor = {1: self.together}
        counts = self.together.layout.support == "counts"
        sources = [None] if settings.heldout_sessions else recordings
        self.evaluators = [
            SessionEvaluator(trials, settings, counts, self.windowed, source)
            for trials, source in zip(self.together.store.recordings, sources, strict=True)
        ]

    def _make_data(self, sessions: Sequence[Recording], **changes: object) -> RecordingDataModule:
        data = fitting.make_data({"data": self.settings.data | changes, "seed": self.settings.seed}, sessions)
        data.layout.windowed = self.windowed
        return data

    def _get_joint_data(self, window_factor: int) -> RecordingDataModule:
        """Return all sessions, with training windows as long as `train` gives a model with `window_factor`."""
        batching, heldout_sessions = self._batching, self.settings.heldout_sessions
        if not self.windowed or batching.window_s != "auto":
            return self.together
        if window_factor not in self._by_window_factor:
            cuts, shared = (batching.window_s, batching.overlap), self.together.recordings
            if heldout_sessions:
                arguments = *cuts, self.settings.seed, window_factor
                pooled = protocol.pool_sessions(
                    self._recordings, heldout_sessions, batching.valid_fraction, *arguments
                )
                sessions = [replace(pooled, heldout=shared[0].heldout)]
            else:
                sessions = [
                    lengthen_windows(each, trials, *cuts, window_factor) if each.n_trials == 1 else trials
                    for each, trials in zip(self._recordings, shared, strict=True)
                ]
            # A step keeps its number of bins.
            batch_size = (
                batching.batch_size * self.together.layout.bins // max(each.n_bins for each in sessions)
            )
            with set_log_level(CHECKS_LOGGER, logging.ERROR):
                self._by_window_factor[window_factor] = self._make_data(
                    sessions, batch_size=max(min(batching.batch_size, 2), batch_size)
                )
        return self._by_window_factor[window_factor]

    def score_checkpoint(self, entry: ComparisonRow, model: LatentModel) -> None:
        entry.supervised = model.supervised
        entry.notes += filter(None, [get_alignment_warning(model), *self._check_no_leakage(model)])
        entry.notes += filter(None, map(model.layout.get_lag_warning, self._recordings))
        for evaluator in self.evaluators:
            if (model.layout.match(evaluator.test).in_output_order.heldout != evaluator.test.heldout).any():
                entry.notes.append("It holds out channels that the others see.")
        self._score(entry, [model] * len(self.evaluators))

    def _check_no_leakage(self, model: LatentModel) -> list[str]:
        caveats = (check_no_leakage(model, each.trials, each.decoded) for each in self.evaluators)
        return list(filter(None, caveats))

    def _check_source(self, source: LatentModel) -> list[str]:
        """Like `_check_no_leakage`, for a model whose channels may be those of another recording."""
        caveats = []
        for evaluator, session in itertools.product(self.evaluators, source.layout.sessions):
            try:
                source.layout.match(evaluator.trials, session.name, check_units=False)
            except UserError:
                continue
            caveats.append(check_no_leakage(source, evaluator.trials, evaluator.decoded, session.name))
        return list(filter(None, caveats))

    def score_model(self, entry: ComparisonRow, config: Config) -> None:
        settings, (model_class, _) = self.settings, fitting.parse_model_settings(config)
        entry.supervised = model_class.supervised
        for key in (key for key, value in config["model"].items() if value == "???"):
            raise UserError(f"It needs settings.{entry.label}.{key}=...")
        if source := config["model"].get("source"):
            try:
                caveats = self._check_source(load(source))
            except UserError as error:
                raise UserError(f"Its source: {error}") from None
            entry.notes += [f"Its source: {caveat}" for caveat in caveats]
        overrides = settings.settings.get(entry.label, {})
        if settings.factor_dims and "factor_dim" in config["model"] and "factor_dim" not in overrides:
            config, fit = self._choose_dimension(entry, config)
        else:
            fit = self._fit(config, settings.seed)
        # Closed-form and EM fits draw nothing at random, so further seeds would repeat the first.
        for offset in range(1 if issubclass(model_class, EmModel) else settings.seeds):
            fit = self._fit(config, settings.seed + offset) if offset else fit
            entry.supervised = fit.models[0].supervised or getattr(fit.models[0], "uses_labels", False)
            if not source:  # an aligned model keeps its source's decoder
                self._fit_causal_decoders(fit)
            self._score(entry, fit.models)
            entry.fit_s.append(fit.seconds)

    def _fit_causal_decoders(self, fit: Fit) -> None:
        """Give each unsupervised model the decoder that `train` would, for the online score."""
        is_scored = any(evaluator.has_test_behavior for evaluator in self.evaluators)
        for model, data in zip(fit.models, fit.data, strict=False):
            if is_scored and not model.supervised and "filter" in model.get_decoded_modes():
                data.store.move_to(model.device, resident=False)
                model.fit_decoders(data.store, ["filter"], self.windowed)
                data.store.move_to(torch.device("cpu"))

    def _score(self, entry: ComparisonRow, models: Sequence[LatentModel]) -> None:
        test = self.evaluators[0].test
        entry.factor_dim = models[0].infer(test.select(0), check_units=False).factors.shape[-1]
        entry.fits.append(
            average_session_scores(
                [evaluator.measure(m) for evaluator, m in zip(self.evaluators, models, strict=True)]
            )
        )

    def _choose_dimension(self, entry: ComparisonRow, config: Config) -> tuple[Config, Fit]:
        best, refusals = None, []
        for size in sorted(set(self.settings.factor_dims or ())):
            candidate = config | {"model": config["model"] | {"factor_dim": size}}
            try:
                fit = self._fit(candidate, self.settings.seed)
            except UserError as error:
                refusals.append(error)
                continue
            entry.validation[size] = fit.validation_score
            if best is None or fit.validation_score > best[1].validation_score:
                best = candidate, fit
        if best is None:
            raise refusals[0]
        entry.notes += map(str, refusals)
        return best

    def _fit(self, config: Config, seed: int) -> Fit:
        """Models that take one session are fitted to each in turn, and the others to all at once."""
        config, (model_class, _) = config | {"seed": seed}, fitting.parse_model_settings(config)
        fits_separately = issubclass(model_class, EmModel) or config["model"].get("source")
        if fits_separately and not self._apart:
            with set_log_level(CHECKS_LOGGER, logging.ERROR):
                self._apart = [self._make_data([session]) for session in self.together.recordings]
        window_factor = fitting.get_window_factor(config["model"])
        modules = self._apart if fits_separately else [self._get_joint_data(window_factor)]
        # Copies, because a model with a source changes the windows and the epochs of its data.
        modules = [data.copy_with_seed(seed) for data in modules]
        models, started = [], time.perf_counter()
        for data in modules:
            data.store.move_to(torch.device("cpu"))
            model = fitting.make_model(config, data)
            fitting.fit_model(config, model, data)
            if model.supervised or config["model"].get("source"):
                model.finalize_model(data)
            data.store.move_to(torch.device("cpu"))
            models.append(model)
        return Fit(
            models if fits_separately else models * len(self.evaluators),
            time.perf_counter() - started,
            modules,
        )
