"""The behaviour decoder on a model's outputs: applying it to trials and to consecutive bins, and the ridge fit."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.errors import UserError
from lfads_suite.inference.protocol import AnyDecoder, InferenceModel
from lfads_suite.nn.decoder import FOLDS, Decoder, RidgeFit, assign_folds_by_content
from lfads_suite.nn.recurrent_decoder import RecurrentDecoder, make_activity_input

WINDOW_BLOCKS = 4 * FOLDS  # neighbouring windows share bins, so they go to a fold in long runs


class LinearState(NamedTuple):
    history: Tensor  # [1, largest lag, feature]: the features of the previous bins, latest last
    weight: Tensor  # this and the rest are constant
    bias: Tensor
    positions: Tensor  # [lag]: the index of each lag in the history followed by the current bin


class RecurrentState(NamedTuple):
    hidden: Tensor  # [member, 1, width]
    decoder: RecurrentDecoder  # constant


DecoderState = LinearState | RecurrentState


def make_decoder_state(decoder: AnyDecoder, device: torch.device) -> DecoderState:
    if isinstance(decoder, RecurrentDecoder):
        return RecurrentState(decoder.make_state(1), decoder)  # it runs on the CPU, as for whole trials
    weight, bias, lags = (torch.tensor(part, device=device) for part in decoder)
    history = weight.new_zeros(1, max(decoder.lags), len(weight) // len(lags))
    return LinearState(history, weight, bias, max(decoder.lags) - lags)


def select_features(model: InferenceModel, series: dict[str, Tensor]) -> Tensor:
    """Return the entry of `series` that `model.decoder_features` names."""
    if (name := model.settings.decoder_features) not in series:
        raise UserError(f"{model.name} has no {name} to decode from. Set model.decoder_features=factors.")
    return series[name]


def make_decoder_inputs(model: InferenceModel, series: dict[str, Tensor], batch: Batch | None) -> Tensor:
    """Return the features in `series`, followed by the activity of `batch` if the model's GRU decoder reads it."""
    features = select_features(model, series)
    if batch is None or not model.settings.decoder_reads_activity:
        return features
    activity = model.normalize_activity(batch)
    return (
        features
        if activity is None
        else torch.cat([features, make_activity_input(activity, batch.shown)], -1)
    )


def decode_bins(
    model: InferenceModel,
    state: DecoderState,
    series: dict[str, Tensor],
    batch: Batch | None,
    has_started: Tensor,
) -> tuple[DecoderState, Tensor]:
    """Return the next state and the behaviour for the outputs `series` [1, time, ...], as `decode_trials` does.

    `batch` is None for a forecast, which must not see the activity of its bin. While `has_started` is false, the
    first bin replaces a linear decoder's history.
    """
    if isinstance(state, RecurrentState):
        inputs = make_decoder_inputs(model, series, batch)
        hidden, behavior = state.decoder.decode(state.hidden, inputs.cpu())
        return RecurrentState(hidden, state.decoder), behavior.to(inputs.device)
    (history, weight, bias, positions), features = state, select_features(model, series)
    if (positions.shape[0], history.shape[1]) == (1, 0):
        return state, features @ weight + bias
    bin_count = features.shape[1]
    joined = torch.cat([history.where(has_started, features[:, :1]), features], 1)
    lagged = joined[:, torch.arange(bin_count, device=joined.device)[:, None] + positions].flatten(2)
    return LinearState(joined[:, bin_count:], weight, bias, positions), lagged @ weight + bias


@torch.no_grad()
def decode_trials(
    model: InferenceModel, series: dict[str, Tensor], batch: Batch, mode: str
) -> dict[str, Tensor]:
    """Return `series`, the model's outputs for `batch` in `mode`, with the decoded behaviour if it has a decoder."""
    sessions = batch.session.cpu().numpy()
    decoders = {s: decoder for s in np.unique(sessions).tolist() if (decoder := model.get_decoder(mode, s))}
    if not decoders:
        return series
    features = select_features(model, series)
    reads_activity = mode == "filter" and any(isinstance(d, RecurrentDecoder) for d in decoders.values())
    inputs = make_decoder_inputs(model, series, batch if reads_activity else None).cpu().numpy()
    behavior = np.empty((*inputs.shape[:2], model.layout.n_behavior), np.float32)
    for session, decoder in decoders.items():
        width = features.shape[-1] if isinstance(decoder, Decoder) else None
        behavior[sessions == session] = decoder(inputs[sessions == session, :, :width])
    return series | {"behavior": torch.from_numpy(behavior).to(features.device)}


def serialize_decoder(decoder: AnyDecoder) -> dict[str, Any]:
    """Return `decoder` as plain values and tensors."""
    if isinstance(decoder, RecurrentDecoder):
        return decoder._asdict()
    return {"weight": torch.tensor(decoder.weight), "bias": torch.tensor(decoder.bias), "lags": decoder.lags}


def deserialize_decoder(stored: dict[str, Any]) -> AnyDecoder:
    if "recurrent" in stored:
        return RecurrentDecoder(**{name: tensor.cpu() for name, tensor in stored.items()})
    return Decoder(stored["weight"].cpu().numpy(), stored["bias"].cpu().numpy(), stored["lags"])


def subsample_trials(trials: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `trials`, in order, drawn with a fixed seed."""
    if len(trials) <= max_count:
        return trials
    return np.sort(np.random.default_rng(0).choice(trials, max_count, replace=False))


def assign_folds(batch: Batch, chunk: np.ndarray, trials: np.ndarray, are_windows: bool) -> np.ndarray:
    """Return the cross-validation fold of each trial of `batch`, which holds the `chunk` of all `trials`."""
    if are_windows:
        return (chunk - trials.min()) * WINDOW_BLOCKS // (np.ptp(trials) + 1) % FOLDS
    assert batch.behavior is not None
    return assign_folds_by_content(batch.behavior.cpu().numpy(), batch.neural.sum(-1).cpu().numpy())


def fit_ridge(
    chunks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], lags: list[int], prior: Decoder | None = None
) -> Decoder | None:
    """Regress behaviour on features, from `chunks` of (features, behaviour, folds). Return None if no bin has both.

    The penalty shrinks the weights towards those of `prior`, or towards zero without one.
    """
    fit = RidgeFit(lags)
    for features, behavior, folds in chunks:
        fit.add(features, behavior if prior is None else behavior - prior(features), folds)
    decoder = fit.solve()
    if prior is None or decoder is None:
        return decoder or prior
    weight, bias = np.nan_to_num(decoder.weight), np.nan_to_num(decoder.bias)  # NaN for an absent column
    return Decoder(prior.weight + weight, prior.bias + bias, prior.lags)
