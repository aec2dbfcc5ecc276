"""The pure step of a causal model: its filter, then its decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.inference import decoding
from lfads_suite.inference.protocol import FilterState, InferenceModel


class StepState(NamedTuple):
    filter: FilterState
    decoder: decoding.DecoderState | None
    has_started: Tensor  # bool: false until the first bin


def make_initial_state(model: InferenceModel, session: int) -> StepState:
    """Implement `LatentModel.make_initial_state`."""
    decoder = model.get_decoder("filter", session)
    decoder_state = None if decoder is None else decoding.make_decoder_state(decoder, model.device)
    return StepState(
        model.make_filter_state(session), decoder_state, torch.tensor(False, device=model.device)
    )


def run_step(
    model: InferenceModel, state: StepState, batch: Batch, horizon: int
) -> tuple[StepState, dict[str, Tensor]]:
    """Implement `LatentModel.step`, which documents the arguments."""
    filter_state, prediction = model.run_filter(state.filter, batch, horizon)
    outputs, decoder_state = prediction.series(), state.decoder
    if horizon and state.has_started:
        outputs = {name: values[:, horizon:] for name, values in outputs.items()}
    if decoder_state is not None:
        decoder_state, outputs["behavior"] = decoding.decode_bins(
            model, decoder_state, outputs, None if horizon else batch, state.has_started
        )
    return StepState(filter_state, decoder_state, torch.ones_like(state.has_started)), outputs
