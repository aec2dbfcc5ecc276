"""The candidate decoders of one mode, and the choice among them."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from lfads_suite.data.store import TrialStore
from lfads_suite.inference.decoding import fit_ridge
from lfads_suite.inference.protocol import AnyDecoder, InferenceModel
from lfads_suite.inference.results import Mode
from lfads_suite.nn.decoder import FOLDS, Decoder
from lfads_suite.training.decoders.recurrent import RecurrentTrainer
from lfads_suite.training.decoders.samples import Sample, collect_samples

log = logging.getLogger(__name__)

LAG_CANDIDATES = ([0], [0, 1, 2], [0, 1, 2, 4, 8], [0, 2, 4, 8, 16, 32])
MAX_LAGGED_FEATURES = 512
MIN_GAIN = 0.03  # the fraction of the validation error that a more complex candidate must remove
# `auto` tries a GRU, which has thousands of weights, from this many labelled training bins on.
MIN_RECURRENT_BINS = 1000
# Each round trains a GRU on the features, and may train one on the activity.
ROUND_COUNTS = {"filter": 2, "smooth": 1}

Decoders = dict[int | None, AnyDecoder]  # by session; None serves each session that has no entry


@torch.no_grad()
def fit_decoders(
    model: InferenceModel,
    store: TrialStore,
    mode: Mode,
    are_windows: bool,
    selected: AnyDecoder | None = None,
) -> dict[str, AnyDecoder]:
    """Return the entries of `model.decoders` for `mode`; none if no training bin has behaviour.

    Weights are fitted on training trials only. The validation trials choose among at most six candidates,
    unless the decoder `selected` by an earlier call supplies the lags or the members.
    """
    settings = model.settings
    decoder_type = settings.decoder if settings.decoder_lags == "auto" else "linear"
    # Smoothed features use later bins too, so a forward pass over the activity adds nothing to them.
    is_linear = decoder_type == "linear" or isinstance(selected, Decoder)
    with_activity = mode == "filter" and not is_linear and settings.decoder_reads_activity
    train = collect_samples(model, store, "train", mode, with_activity, are_windows)
    labelled_bins = sum(np.count_nonzero(~np.isnan(sample.behavior).all(-1)) for sample in train)
    if not labelled_bins:
        return {}
    if isinstance(selected, Decoder):
        decoders = _fit_linear(train, selected.lags)
    elif selected is not None:
        trainer = RecurrentTrainer(train, is_continuous=are_windows and mode == "filter")
        flags = selected.reads_activity.flatten().bool().tolist()
        decoders = trainer.average_members([trainer.train_member(*each) for each in enumerate(flags)])
    elif settings.decoder_lags != "auto":
        decoders = _fit_linear(train, settings.decoder_lags)
    else:
        valid = collect_samples(model, store, "valid", mode, with_activity, are_windows)
        decoders, error = ({}, np.inf) if decoder_type == "recurrent" else _choose_lags(train, valid)
        if not decoders or (decoder_type == "auto" and valid and labelled_bins >= MIN_RECURRENT_BINS):
            trainer = RecurrentTrainer(train, is_continuous=are_windows and mode == "filter")
            decoders = (
                _fit_recurrent(trainer, train, valid, ROUND_COUNTS[mode], (1 - MIN_GAIN) * error) or decoders
            )
    pooled = decoders[None]
    description = f"linear, at lags {pooled.lags}" if isinstance(pooled, Decoder) else "recurrent"
    if selected is None:
        log.info("The %s decoder is %s.", mode, description)

    latent_space = np.array(model.stored.get("latent_space", [0] * len(model.layout.sessions)))
    for session in np.flatnonzero(~np.isin(latent_space, latent_space[[sample.session for sample in train]])):
        # No labelled session has comparable factors, so this one decodes as NaN.
        weight = np.zeros((train[0].feature_count, model.layout.n_behavior), np.float32)
        decoders[int(session)] = Decoder(weight, np.full_like(weight[0], np.nan), [0])
    return {mode if session is None else f"{mode}/{session}": each for session, each in decoders.items()}


def _fit_linear(train: Sequence[Sample], lags: list[int]) -> Decoders:
    """Fit a ridge regression on all sessions, then a ridge correction to it for each session."""

    def fit_samples(samples: Sequence[Sample], prior: Decoder | None = None) -> Decoder:
        decoder = fit_ridge(((each.features, each.behavior, each.folds) for each in samples), lags, prior)
        assert decoder is not None
        return decoder

    pooled = fit_samples(train)
    decoders: Decoders = {None: pooled}
    for session in {sample.session for sample in train}:
        samples = [sample for sample in train if sample.session == session]
        if len(samples) < len(train) and sum(len(sample.lengths) for sample in samples) >= FOLDS:
            decoders[session] = fit_samples(samples, pooled)
    return decoders


def _choose_lags(train: Sequence[Sample], valid: Sequence[Sample]) -> tuple[Decoders, float]:
    """Return the linear decoders with the best lags, and their validation error."""
    best = _fit_linear(train, LAG_CANDIDATES[0])
    best_error, bin_count = _compute_error(best, train, valid), max(s.lengths.max() for s in train)
    for lags in LAG_CANDIDATES[1:] if valid else ():
        if lags[-1] < bin_count and len(lags) * train[0].feature_count <= MAX_LAGGED_FEATURES:
            candidate = _fit_linear(train, lags)
            if (error := _compute_error(candidate, train, valid)) < (1 - MIN_GAIN) * best_error:
                best, best_error = candidate, error
    return best, best_error


def _fit_recurrent(
    trainer: RecurrentTrainer,
    train: Sequence[Sample],
    valid: Sequence[Sample],
    round_count: int,
    max_error: float,
) -> Decoders | None:
    """Return the recurrent decoders, or None if the validation error of the first round exceeds `max_error`."""
    reads_activity = [False, True] if trainer.has_activity else [False]
    members = [trainer.train_member(seed, flag) for seed, flag in enumerate(reads_activity)]
    counts = range(1, len(members) + 1)
    errors = [_compute_error(trainer.average_members(members[:count]), train, valid) for count in counts]
    if min(errors) >= max_error:
        return None
    count = counts[int(np.argmin(errors))]
    later = enumerate(reads_activity[:count] * (round_count - 1), len(members))
    return trainer.average_members(members[:count] + [trainer.train_member(*each) for each in later])


def _compute_error(decoders: Decoders, train: Sequence[Sample], valid: Sequence[Sample]) -> float:
    """Return the squared error on `valid`, with each column in units of its variance in `train`."""
    behavior = np.concatenate([sample.behavior.reshape(-1, sample.behavior.shape[-1]) for sample in train])
    variance, error = np.ma.masked_invalid(behavior.astype(float)).var(0).filled(0), 0.0
    for sample in valid:
        decoder = decoders.get(sample.session, decoders[None])
        decoded = decoder(sample.features if isinstance(decoder, Decoder) else sample.inputs)
        error += np.nansum((decoded - sample.behavior) ** 2 / np.where(variance > 0, variance, np.inf))
    return error
