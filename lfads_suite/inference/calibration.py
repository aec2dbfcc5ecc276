"""Fitting the weights of `inference.uncertainty` on validation data, with and without hidden input."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lfads_suite.data import windows
from lfads_suite.data.chunks import Chunk, gather
from lfads_suite.data.layout import ChannelMapping
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import dilate_mask
from lfads_suite.data.store import TrialStore
from lfads_suite.data.transforms import keep_trials
from lfads_suite.errors import UserError
from lfads_suite.inference import uncertainty
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.results import Mode
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.inference.uncertainty import CONSTANT_TERM, MISSING_TERMS, OWN_TERM
from lfads_suite.ops.torch_state import float32_by_default

log = logging.getLogger(__name__)

COVERAGE, NORMAL_QUANTILE = 0.9, 1.645  # mean ± NORMAL_QUANTILE * std covers this fraction of behaviour
MAX_QUANTILE = 0.95  # bound on the finite-sample correction of COVERAGE
# A session's sample has about SAMPLE_BINS, and more if that gives fewer than MIN_TRIALS, up to MAX_SAMPLE_BINS.
SAMPLE_BINS, MIN_TRIALS, MAX_SAMPLE_BINS = 3000, 40, 20_000
MIN_PERTURBED_TRIALS = 16
BLOCK_COUNT = 8  # of consecutive bins, in the sample of a continuous recording
MIN_LABELLED_BINS = 10
MIN_GAP_FRACTION = 0.25  # of the channels missing, from which a bin counts as part of a gap
GAP_SCALE_RANGE = (0.25, 4.0)
DEGREES_OF_FREEDOM, ITERATION_COUNT = 4, 60  # of the Student t fit to the errors of behaviour
VARIANCE_FLOOR = 1e-4  # as a fraction of an output's variance over bins


class Outputs(NamedTuple):
    """Of one pass over a sample, with trials and time flattened to one axis."""

    arrays: Chunk  # [bin, column]: the outputs and their posterior variances
    terms: np.ndarray  # [bin, shared term]

    def select(self, bins: np.ndarray) -> "Outputs":
        return Outputs({name: values[bins] for name, values in self.arrays.items()}, self.terms[bins])


def calibrate_on_validation(
    model: InferenceModel, store: TrialStore, recordings: Sequence[Recording]
) -> None:
    """Store the calibration of each session in `store`, whose trials come from `recordings`, from its `valid` split."""
    if not model.has_posterior:
        return
    for index, (trials, original) in enumerate(zip(store.recordings, recordings, strict=True)):
        if len(rows := np.flatnonzero(trials.split == "valid")):
            are_windows = original.n_trials == 1 and original.split is None
            sample = _draw_sample(keep_trials(trials, rows), are_windows, SAMPLE_BINS // len(recordings))
            _calibrate_session(model, sample, int(store.session[store.source == index][0]))
    _inherit_behavior_weights(model.stored.get("uncertainty", {}))


def calibrate_on_recording(model: InferenceModel, recording: Recording, session: str | None) -> None:
    """Store the calibration that `LatentModel.calibrate_uncertainty` documents."""
    uncertainty.check_posterior(model)
    if not isinstance(recording, Recording):
        raise UserError(
            "calibrate_uncertainty requires a Recording, from lfads_suite.read or lfads_suite.Recording."
        )
    matched = model.layout.match(recording, session)
    if warning := model.layout.get_lag_warning(recording):
        log.warning(warning)
    recording = matched.in_model_order
    column_count = 0 if recording.behavior is None else recording.behavior.shape[-1]
    if column_count and model.layout.n_behavior not in (0, column_count):
        raise UserError(
            f"The model decodes {model.layout.n_behavior} behaviour columns and this data has {column_count}. "
            "Give the same ones (data.fields.behavior), or none."
        )
    if recording.split is not None:
        is_valid = recording.split == "valid"
        rows = np.flatnonzero(is_valid if is_valid.any() else recording.split != "test")
        if not len(rows):
            raise UserError(
                "Every trial is a test trial, and those are never fitted. Label some of them `valid`."
            )
        recording = keep_trials(recording, rows)
    trials = windows.split_into_windows(recording, model.layout.bins) if recording.continuous else recording
    is_fitted = find_seen_rows(model, recording, model.layout.sessions[matched.session].name)[0]
    if recording.continuous:
        is_fitted = is_fitted[trials.trial_id[:, None] + np.arange(trials.n_bins)].any(1)
    if is_fitted.all():
        raise UserError(
            "The model was fitted on all of this data, so its errors there would give intervals that are too "
            "narrow. Give calibrate_uncertainty the run's validation trials, or new data."
        )
    trials = keep_trials(trials, np.flatnonzero(~is_fitted))
    _calibrate_session(model, _draw_sample(trials, recording.continuous, MAX_SAMPLE_BINS), matched.session)


@float32_by_default()
def _calibrate_session(model: InferenceModel, sample: Recording, session: int) -> None:
    """Store the calibration of the session with index `session`. `sample` is in the model's channel order.

    If `sample` has too little behaviour, any earlier weights of behaviour stay.
    """
    if not model.layout.n_inputs:  # an adapted model's data may have inputs that its source lacked
        sample = replace(sample, inputs=None)
    trial_bins = model.layout.bins if sample.continuous else int(sample.lengths.mean())
    # A trial has between one and `trial_bins` independent errors. Adjacent windows also depend on each other.
    dependent_bins = trial_bins if sample.continuous else trial_bins**0.5
    halved, gapped = _hide_input(sample, trial_bins)
    calibration = dict(model.stored.get("uncertainty", {}))
    for mode in (mode for mode in model.modes if mode != "predict"):
        clean, half, gaps = (_run_model(model, each, session, mode) for each in (sample, halved, gapped))
        weights: dict[str, Any] = {
            name: _fit_latent_weights(name, clean, half, gaps) for name in ("rates", "factors")
        }
        key = f"{mode}/{session}"
        if sample.behavior is not None and "behavior" in clean.arrays:
            behavior = np.asarray(sample.behavior).reshape(len(clean.terms), -1)
            if behavior.shape == clean.arrays["behavior"].shape:
                weights |= _fit_behavior_weights(behavior, clean, gaps, dependent_bins)
        calibration[key] = calibration.get(key, {}) | weights
    model.stored["uncertainty"] = calibration


def recalibrate_for_decoder(
    model: InferenceModel, store: TrialStore, recordings: Sequence[Recording]
) -> None:
    """Discard every session's weights of behaviour, which are an earlier decoder's, then `calibrate_on_validation`."""
    model.stored["uncertainty"] = {
        key: {name: weights[name] for name in weights.keys() & {"rates", "factors"}}
        for key, weights in model.stored.get("uncertainty", {}).items()
    }
    calibrate_on_validation(model, store, recordings)


def copy_behavior_weights(weights: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of one calibration that a session without behaviour can take over."""
    return {"behavior": weights["behavior"], "is_inherited": True} if "behavior" in weights else {}


def _inherit_behavior_weights(calibration: dict[str, dict[str, Any]]) -> None:
    for key, weights in calibration.items():
        for other_key, other in calibration.items():
            if "behavior" not in weights and key.split("/")[0] == other_key.split("/")[0]:
                weights |= copy_behavior_weights(other)


def _draw_sample(trials: Recording, are_windows: bool, bin_count: int) -> Recording:
    """Return some of `trials` in random order. Windows, whose ids are their first bins, give a continuous recording."""
    trial_bins, rows = int(trials.lengths.mean()), np.arange(trials.n_trials)
    trial_count = max(2, min(max(bin_count // trial_bins, MIN_TRIALS), MAX_SAMPLE_BINS // trial_bins))
    if not are_windows:
        return _select_rows(trials, np.random.default_rng(0).permutation(rows)[:trial_count])
    rows = np.concatenate(
        [block[: -(-trial_count // BLOCK_COUNT)] for block in np.array_split(rows, BLOCK_COUNT)]
    )
    times, bins = np.unique(trials.trial_id[rows, None] + np.arange(trial_bins), return_index=True)
    series: dict[str, Any] = {
        name: np.concatenate(values[rows])[bins] for name, values in trials.series().items()
    }
    if "behavior" in series:  # the errors next to a join between two blocks are not those of a real recording
        is_join = np.diff(times, prepend=times[0]) > 1
        series["behavior"][dilate_mask(is_join, trial_bins // 3)] = np.nan
    return Recording(bin_s=trials.bin_s, heldout=trials.heldout, **series)


def _select_rows(recording: Recording, rows: np.ndarray) -> Recording:
    """Return a copy in memory of the trials, or the bins of a continuous recording, with the indices `rows`."""
    series: dict[str, Any] = {name: np.array(values[rows]) for name, values in recording.series().items()}
    series["lengths"] = None if recording.continuous else recording.lengths[rows]
    return Recording(
        bin_s=recording.bin_s, heldout=recording.heldout, forward_bins=recording.forward_bins, **series
    )


def _hide_input(sample: Recording, trial_bins: int) -> tuple[Recording, Recording]:
    """Return two leading parts of `sample`: one without half of the channels, and one with random gaps."""
    rng, rows_per_trial = np.random.default_rng(0), trial_bins if sample.continuous else 1
    parts = []
    for divisor in (8, 3):
        row_count = max(len(sample.neural) // divisor, MIN_PERTURBED_TRIALS * rows_per_trial)
        parts.append(_select_rows(sample, np.arange(len(sample.neural))[:row_count]))
    halved, gapped = (np.array(part.neural) for part in parts)

    def split_trials(neural: np.ndarray) -> list[np.ndarray]:
        return (
            np.split(neural, range(trial_bins, len(neural), trial_bins))
            if sample.continuous
            else list(neural)
        )

    held_in = np.flatnonzero(~sample.heldout)
    for trial in split_trials(halved):
        trial[:, rng.permutation(held_in)[: len(held_in) // 2]] = np.nan
    for index, trial in enumerate(split_trials(gapped)):
        if index % 2:
            trial[:, rng.random(sample.n_channels) < rng.random()] = np.nan
        else:
            bin_count = rng.integers(1, trial_bins + 1)
            start = rng.integers(trial_bins - bin_count + 1)
            trial[start : start + bin_count] = np.nan
    return replace(parts[0], neural=halved), replace(parts[1], neural=gapped)


def _run_model(model: InferenceModel, sample: Recording, session: int, mode: Mode) -> Outputs:
    matched = ChannelMapping(session, sample, sample, slice(None))
    names = [name + suffix for name in uncertainty.UNCERTAIN_OUTPUTS for suffix in ("", "_variance")]
    chunks = iterate_output_chunks(uncertainty.request_variances(model), matched, mode)
    arrays = gather(({name: c[name] for name in names if name in c} for c in chunks), len(sample.neural))
    arrays["rates_variance"] = uncertainty.convert_rate_variances(model, matched, arrays["rates_variance"])
    terms = uncertainty.compute_shared_terms(arrays, uncertainty.compute_missing_means(sample, mode, 1))
    flattened = {name: values.reshape(-1, values.shape[-1]) for name, values in arrays.items()}
    return Outputs(flattened, terms.reshape(-1, terms.shape[-1]))


def _fit_latent_weights(name: str, clean: Outputs, half: Outputs, gaps: Outputs) -> torch.Tensor:
    """Return [column, term] for an output that has no ground truth, from how hidden input changes it.

    By the law of total variance, the mean squared change equals the growth of a correct posterior's variance.
    Half of the channels at most double a Gaussian posterior's variance, so that change is also a lower bound on it.
    """
    from scipy.optimize import nnls

    is_finite = np.isfinite(clean.terms).all(1)
    scale = clean.arrays[name][is_finite].var(0, dtype=np.float64)
    scale = scale + VARIANCE_FLOOR * scale.mean() + 1e-30

    def compare(hidden: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each bin, the squared change, the variance before and after, and the added missing terms."""
        bins = np.flatnonzero(np.isfinite(hidden.terms).all(1) & is_finite[: len(hidden.terms)])
        before, after = clean.select(bins), hidden.select(bins)
        change = (after.arrays[name] - before.arrays[name]) ** 2
        parts = change, before.arrays[f"{name}_variance"], after.arrays[f"{name}_variance"]
        added_terms = (after.terms - before.terms)[:, MISSING_TERMS.start - 1 :]
        return *(part @ (1 / scale) / len(scale) for part in parts), added_terms  # type: ignore[return-value]

    weights = np.zeros((len(scale), 1 + clean.terms.shape[1]))
    half_change, variance, half_variance, half_terms = compare(half)
    gain = max(1.0, half_change.sum() / (variance.sum() or np.inf))
    half_shortfall = half_change - gain * (half_variance - variance)
    change, variance, gap_variance, gap_terms = compare(gaps)
    missing_weights = nnls(gap_terms, np.nan_to_num(change - gain * (gap_variance - variance)))[0]
    # A posterior that responds to missing bins but not to missing channels would get no weight from `gaps` alone.
    remainder = (half_shortfall - half_terms @ missing_weights).sum()
    missing_weights[0] += max(0.0, remainder / (half_terms[:, 0].sum() or np.inf))
    weights[:, OWN_TERM], weights[:, CONSTANT_TERM] = gain, VARIANCE_FLOOR * scale
    weights[:, MISSING_TERMS] = np.outer(scale, missing_weights)
    return torch.tensor(weights, dtype=torch.float32)


def _fit_behavior_weights(
    behavior: np.ndarray, clean: Outputs, gaps: Outputs, dependent_bins: float
) -> dict[str, Any]:
    """Return the calibration's entries for `behavior` [bin, column], or none if no column has enough labels.

    The errors with and without gaps set the weights' proportions. Quantiles set their scale.
    """
    passes = clean, gaps
    errors = np.concatenate([each.arrays["behavior"] - behavior[: len(each.terms)] for each in passes])
    variances = np.concatenate(
        [each.arrays.get("behavior_variance", np.zeros_like(each.arrays["behavior"])) for each in passes]
    )
    shared, is_clean = np.concatenate([clean.terms, gaps.terms]), np.arange(len(errors)) < len(clean.terms)
    weights = np.full((behavior.shape[1], 1 + shared.shape[1]), np.nan)
    for column, weight in enumerate(weights):
        terms, squares = np.column_stack([variances[:, column], shared]), errors[:, column].astype(float) ** 2
        is_used = np.isfinite(squares) & np.isfinite(terms).all(1)
        if (count := np.count_nonzero(is_used & is_clean)) < MIN_LABELLED_BINS:
            continue
        # The conformal correction for a finite sample, in which runs of `dependent_bins` count as one.
        quantile = min(COVERAGE * (1 + dependent_bins / count), MAX_QUANTILE)
        terms, squares = terms[is_used].astype(float), squares[is_used] / NORMAL_QUANTILE**2
        squares = squares + 1e-30  # a constant column is decoded exactly
        weight[:] = _scale_weights(
            _fit_variance_components(terms, squares), terms, squares, is_clean[is_used], quantile
        )
    if np.isnan(weights).all():
        return {}
    return {"behavior": torch.tensor(weights, dtype=torch.float32), "is_inherited": False}


def _scale_weights(
    weights: np.ndarray, terms: np.ndarray, squares: np.ndarray, is_clean: np.ndarray, quantile: float
) -> np.ndarray:
    """Return `weights` scaled so that `terms @ weights` exceeds the fraction `quantile` of `squares`.

    The terms of missing input have their own scale, since errors in a gap have lighter tails than the others.
    """

    def scale_on_clean_bins(weights: np.ndarray) -> np.ndarray:
        return weights * np.quantile(squares[is_clean] / (terms[is_clean] @ weights), quantile)

    weights = scale_on_clean_bins(weights)
    added = terms[:, MISSING_TERMS] @ weights[MISSING_TERMS]
    is_gap = ~is_clean & (terms[:, MISSING_TERMS.start] > MIN_GAP_FRACTION) & (added > 0)
    if np.count_nonzero(is_gap) >= MIN_LABELLED_BINS:
        required = 1 + (squares - terms @ weights)[is_gap] / added[is_gap]
        weights[MISSING_TERMS] *= np.quantile(required, quantile).clip(*GAP_SCALE_RANGE)
    return scale_on_clean_bins(weights)


def _fit_variance_components(terms: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return nonnegative weights [term] of greatest likelihood for Student t errors of variance `terms @ weights`.

    The multiplicative updates are a majorise-minimise algorithm, so they need no step size.
    """
    squares, means = squares + 1e-9 * squares.mean() + 1e-30, terms.mean(0)
    weights = squares.mean() / len(means) / np.where(means > 0, means, np.inf)
    for _ in range(ITERATION_COUNT):
        precision = 1 / (terms @ weights)
        ratios = squares * precision
        bounded = ratios * (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + ratios)
        weights *= np.sqrt((bounded * precision) @ terms / np.maximum(precision @ terms, 1e-300))
    return weights
