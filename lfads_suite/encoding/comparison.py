"""Fit each encoding model, score it on held-out frames, and refit it without each group of features."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from scipy.stats import false_discovery_control

from lfads_suite.data.recording import Recording
from lfads_suite.encoding.frames import HELD_OUT, Frames, make_frames
from lfads_suite.encoding.regressions import (
    make_decay_design,
    make_linear_design,
    make_polynomial_design,
    select_decay,
)
from lfads_suite.encoding.ridge import fit_ridge
from lfads_suite.encoding.scores import CorrelationScorer
from lfads_suite.encoding.settings import EncodeSettings
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

MAX_FEATURES, MAX_POLYNOMIAL_FEATURES = 2000, 80  # cross-products grow with the square of the columns
MAX_VARIANCE_INFLATION = 100
MIN_PARTIAL_CORRELATION = 0.3  # links two collinear features into one set


@dataclass(frozen=True)
class Encoding:
    """The result of `encode`."""

    scores: pd.DataFrame  # model, channel, r, r_sd (over seeds), p, q (false discovery rate)
    ablation: pd.DataFrame  # model, group, channel, r (without the group), drop
    recorded: np.ndarray  # [held-out frame, channel], standardised
    predicted: dict[str, np.ndarray]  # the same for each model, from its first seed
    held_out: str  # in words
    training_frames: int  # the number of frames that were fitted
    decay_s: float | None  # the time constant of the `decay` and `polynomial` models
    bin_s: float  # the bin width in seconds
    warnings: list[str]  # about the data and the split

    def summary(self) -> pd.DataFrame:
        """One row a model. Channels without a score are not counted."""
        scores = self.scores.assign(significant=self.scores.p < 0.05, discoveries=self.scores.q < 0.05)
        table = scores.groupby("model", sort=False).agg(
            median_r=("r", "median"),
            mean_r=("r", "mean"),
            r_sd=("r_sd", "mean"),
            channels=("r", "count"),
            significant=("significant", "sum"),
            discoveries=("discoveries", "sum"),
        )
        return table.reset_index()


@dataclass(frozen=True)
class Problem:
    """The validated inputs of `compare_models`. `prepare_problem` raises every input error before any fit."""

    frames: Frames
    held_out: str
    groups: dict[str, list[int]]
    channel_id: np.ndarray
    bin_s: float
    warnings: list[str]
    settings: EncodeSettings


def prepare_problem(recordings: Sequence[Recording], settings: EncodeSettings) -> Problem:
    first = recordings[0]
    count = 0 if first.inputs is None else first.inputs.shape[-1]
    if count > (max_count := MAX_POLYNOMIAL_FEATURES if "polynomial" in settings.models else MAX_FEATURES):
        raise UserError(
            f"There are {count} features, and these models take at most {max_count}. Use fewer features, or leave "
            "out the polynomial model with 'models=[linear,decay,cnn]'."
        )
    frames, held_out = make_frames(recordings, settings.get_frame_window())
    names = [str(name) for name in (range(count) if first.input_names is None else first.input_names)]
    warnings, collinear = _check_features(frames, names)
    groups = _resolve_groups(settings.groups, names) if settings.ablation else {}
    for members in collinear if settings.ablation else ():
        label = [names[index] for index in members]
        if settings.groups is None:  # ablating one alone would leave its information in the others
            groups = {name: columns for name, columns in groups.items() if name not in label}
            groups["+".join(dict.fromkeys(label))] = [
                index for index, name in enumerate(names) if name in label
            ]
        elif not any(set(members) <= set(columns) for columns in groups.values()):
            warnings.append(
                f"The features {', '.join(label)} are collinear, so ablating one leaves its information in the "
                "others. Put them in one of `groups`."
            )
    for warning in warnings:
        logger.warning(warning)
    return Problem(frames, held_out, groups, first.channel_id, first.bin_s, warnings, settings)


def compare_models(problem: Problem) -> Encoding:
    frames, settings = problem.frames, problem.settings
    activity = frames.activity[frames.held_out]
    scorer = CorrelationScorer(activity)
    decay_frames = np.nan
    if {"decay", "polynomial"} & set(settings.models):
        decay_frames = select_decay(frames) if settings.decay_s is None else settings.decay_s / problem.bin_s

    def predict(model: str, model_frames: Frames, seed: int) -> np.ndarray:
        if model == "cnn":
            from lfads_suite.encoding.cnn import predict_cnn

            return predict_cnn(model_frames, settings.cnn_width, settings.cnn_steps, seed)
        if model == "linear":
            return fit_ridge(make_linear_design(model_frames), model_frames).predicted
        design = make_decay_design if model == "decay" else make_polynomial_design
        return fit_ridge(design(model_frames, decay_frames), model_frames).predicted

    scores, ablation = [], []
    predicted: dict[str, np.ndarray] = {}
    for model in dict.fromkeys(settings.models):
        started = time.perf_counter()
        seeds = range(settings.seed, settings.seed + (settings.seeds if model == "cnn" else 1))
        logger.info("Fitting %s: %d seed(s) and %d ablation(s)", model, len(seeds), len(problem.groups))
        predictions = [predict(model, frames, seed) for seed in seeds]
        predicted[model] = predictions[0]
        scores.append(_score_predictions(predictions, scorer).assign(model=model, channel=problem.channel_id))
        # The same seed with and without a group keeps the variance across seeds out of the difference.
        full = scorer.compute_correlation(predictions[0])
        for group, features in problem.groups.items():
            r = scorer.compute_correlation(predict(model, frames.ablate_features(features), settings.seed))
            columns = {
                "model": model,
                "group": group,
                "channel": problem.channel_id,
                "r": r,
                "drop": full - r,
            }
            ablation.append(pd.DataFrame(columns))
        logger.info("Fitted %s in %.1f s", model, time.perf_counter() - started)
    return Encoding(
        scores=pd.concat(scores, ignore_index=True)[["model", "channel", "r", "r_sd", "p", "q"]],
        ablation=pd.concat(ablation, ignore_index=True) if ablation else pd.DataFrame(),
        recorded=activity,
        predicted=predicted,
        held_out=problem.held_out,
        training_frames=len(frames.row) - len(activity),
        decay_s=None if np.isnan(decay_frames) else decay_frames * problem.bin_s,
        bin_s=problem.bin_s,
        warnings=problem.warnings,
    )


def _score_predictions(predictions: list[np.ndarray], scorer: CorrelationScorer) -> pd.DataFrame:
    """The mean r over seeds, its standard deviation, and the significance of that mean."""
    r = np.stack([scorer.compute_correlation(prediction) for prediction in predictions])
    p = scorer.compute_p_values(reduce(np.add, map(scorer.normalize, predictions)))
    q = p.copy()
    q[np.isfinite(p)] = false_discovery_control(p[np.isfinite(p)])
    return pd.DataFrame(
        {"r": r.mean(axis=0), "r_sd": r.std(axis=0, ddof=1) if len(r) > 1 else np.nan, "p": p, "q": q}
    )


def _resolve_groups(groups: dict[str, list[str | int]] | None, names: list[str]) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        columns.setdefault(name, []).append(index)
    if groups is None:
        return columns
    columns = {str(index): [index] for index in range(len(names))} | columns
    for group, members in groups.items():
        for member in members:
            if str(member) not in columns:
                raise UserError(
                    f"The group {group} lists '{member}', which is not a feature. Give column numbers from 0 "
                    f"to {len(names) - 1}, or names out of: {', '.join(names[:50])}."
                )
    return {
        group: [i for member in members for i in columns[str(member)]] for group, members in groups.items()
    }


def _check_features(frames: Frames, names: list[str]) -> tuple[list[str], list[list[int]]]:
    """Return a warning about any constant features, and the sets of features that are collinear with each other."""
    features = frames.timeline[frames.row[frames.fold != HELD_OUT]].astype(float)
    varies = features.any(axis=0)
    if not varies.any():
        raise UserError(
            "No task feature varies in the training frames. Check the inputs, and the events' clock."
        )
    covariance = features.T @ features / len(features)
    precision = np.linalg.inv(covariance + 1e-8 * np.eye(len(names)))
    collinear = np.flatnonzero(varies & (np.diag(precision) > MAX_VARIANCE_INFLATION))
    scale = np.sqrt(np.diag(precision)[collinear])
    is_linked = np.abs(precision[np.ix_(collinear, collinear)]) > MIN_PARTIAL_CORRELATION * np.outer(
        scale, scale
    )
    count, group = connected_components(is_linked, directed=False)
    constant = ", ".join(np.array(names)[~varies])
    warnings = (
        [f"The features {constant} never vary in the training frames, and are ignored."] if constant else []
    )
    return warnings, [collinear[group == index].tolist() for index in range(count)]
