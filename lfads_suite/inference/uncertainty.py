"""Standard deviations of the outputs: a calibrated sum of posterior variances and terms for missing input.

`model.stored["uncertainty"]` holds, under "MODE/SESSION", the weights [column, term] of each output.
`inference.calibration` fits them.
"""

import logging
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.chunks import Chunk, Chunks
from lfads_suite.data.layout import ChannelMapping
from lfads_suite.data.lazy import iterate_row_blocks
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.inference.posterior import UNCERTAIN_OUTPUTS
from lfads_suite.inference.protocol import FilterState, InferenceModel
from lfads_suite.inference.results import Mode, Prediction

log = logging.getLogger(__name__)

MEMORY_BINS = (1.0, 4.0, 16.0)  # time constants of the running means of the fraction of missing channels
MISSING_POWERS = (1, 4)  # of those means, since error grows slowly until most channels are missing
# An output's terms: its own posterior variance, a constant, the factors' mean variance, then those of missing input.
OWN_TERM, CONSTANT_TERM, MISSING_TERMS = 0, 1, slice(3, None)
HINT = "model.calibrate_uncertainty(recording) calibrates a model on data that it was not fitted on."


class VarianceRequest:
    """A proxy for a model, which sets `needs_variances` in each batch that the model receives."""

    def __init__(self, model: InferenceModel):
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction:
        return self._model.predict(batch._replace(needs_variances=True), mode, horizon)

    def step(
        self, state: FilterState, batch: Batch, horizon: int = 0
    ) -> tuple[FilterState, dict[str, Tensor]]:
        return self._model.step(state, batch._replace(needs_variances=True), horizon)


def request_variances(model: InferenceModel) -> InferenceModel:
    """Return a proxy for `model` whose outputs include posterior variances."""
    return cast(InferenceModel, VarianceRequest(model))


def check_posterior(model: InferenceModel) -> None:
    """Raise a `UserError` if `model` supplies no posterior variances."""
    if not model.has_posterior:
        raise UserError(
            f"uncertainty=true requires a posterior distribution, and {model.name} has none. "
            "Use a model that has one, such as fa, lds or lfads."
        )


def get_std_weights(model: InferenceModel, mode: Mode, session: int) -> dict[str, Any]:
    """Return the calibration of `mode` for the session with index `session`, or raise a `UserError`."""
    check_posterior(model)
    weights = model.stored.get("uncertainty", {}).get(
        f"{'filter' if mode == 'predict' else mode}/{session}", {}
    )
    if "rates" not in weights:
        raise UserError(
            "uncertainty=true requires calibration on validation data, and this model has none: it is from version "
            f"0.2.0, from an unfinished fit or from `calibrate`. {HINT}"
        )
    if weights.get("is_inherited"):
        log.warning(
            "behavior_std was calibrated on another session's behaviour, and may be too small. %s", HINT
        )
    elif "behavior" not in weights and model.layout.n_behavior:
        log.warning("There is no behavior_std, since too few validation bins had behaviour. %s", HINT)
    return weights


def compute_missing_means(recording: Recording, mode: Mode, horizon: int) -> np.ndarray:
    """Return [..., time, memory]: running means of the fraction of held-in channels that the model does not see."""
    from scipy.signal import lfilter

    fraction = np.empty(recording.neural.shape[:-1], np.float32)
    for rows in iterate_row_blocks(recording.neural):
        fraction[rows] = np.isnan(recording.neural[rows]).mean(-1, where=~recording.heldout)
    if not recording.continuous:
        times, lengths = np.arange(recording.n_bins), recording.lengths[:, None]
        fraction[times >= lengths - recording.forward_bins] = 1
        fraction[times >= lengths] = 0
    means = np.empty((*fraction.shape, len(MEMORY_BINS)), np.float32)
    for index, memory_bins in enumerate(MEMORY_BINS):
        decay = np.exp(-1 / memory_bins)
        mean = lfilter([1 - decay], [1, -decay], fraction)
        if mode == "smooth":
            mean = (mean + lfilter([1 - decay], [1, -decay], fraction[..., ::-1])[..., ::-1]) / 2
        elif mode == "predict":  # a forecast is a filter whose last `horizon` bins are missing
            earlier = np.zeros_like(mean)
            earlier[..., horizon:] = mean[..., :-horizon]
            mean = 1 - decay**horizon * (1 - earlier)
        means[..., index] = mean
    return means


def compute_shared_terms(outputs: Chunk, missing_means: np.ndarray) -> np.ndarray:
    """Return [..., time, term]: every term after `OWN_TERM`, which all columns of all outputs share."""
    factor_variance = outputs["factors_variance"].mean(-1, keepdims=True)
    missing_terms = (missing_means**power for power in MISSING_POWERS)
    return np.concatenate([np.ones_like(factor_variance), factor_variance, *missing_terms], -1)


def convert_rate_variances(
    model: InferenceModel, matched: ChannelMapping, variances: np.ndarray
) -> np.ndarray:
    """Return the variances of the model's rates in the channel order and the units of the input."""
    count_unit = model.layout.sessions[matched.session].cleaning.count_unit
    return variances[..., : matched.in_model_order.n_channels][..., matched.order] * count_unit**2


def add_stds(
    chunks: Chunks,
    model: InferenceModel,
    matched: ChannelMapping,
    mode: Mode,
    horizon: int,
    weights: dict[str, Any],
) -> Iterator[Chunk]:
    """Yield the `chunks` from `request_variances` with calibrated standard deviations in place of the variances."""
    missing_means, start = compute_missing_means(matched.in_model_order, mode, horizon), 0
    for chunk in chunks:
        stop = start + len(chunk["rates"])
        shared, start = compute_shared_terms(chunk, missing_means[start:stop]), stop
        chunk["rates_variance"] = convert_rate_variances(model, matched, chunk["rates_variance"])
        for name in UNCERTAIN_OUTPUTS:
            variance = chunk.pop(f"{name}_variance", 0)
            if name in weights and name in chunk:
                weight = weights[name].cpu().numpy()[matched.order if name == "rates" else slice(None)]
                variance = variance * weight[:, OWN_TERM] + shared @ weight[:, CONSTANT_TERM:].T
                chunk[f"{name}_std"] = np.sqrt(np.where(np.isnan(chunk[name]), np.nan, variance)).astype(
                    np.float32
                )
        yield chunk
