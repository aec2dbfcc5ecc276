"""From recordings to outputs, a chunk at a time, so that memory does not grow with the data."""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from lfads_suite.data import windows
from lfads_suite.data.batch import Batch
from lfads_suite.data.chunks import Chunk, gather
from lfads_suite.data.layout import ChannelMapping, Layout
from lfads_suite.data.lazy import check_fits_in_memory, iterate_row_blocks
from lfads_suite.data.readers import read
from lfads_suite.data.recording import Recording, find_observed_bins
from lfads_suite.data.store import TrialStore
from lfads_suite.data.transforms import keep_trials
from lfads_suite.errors import UserError
from lfads_suite.inference.decoding import decode_trials
from lfads_suite.inference.limits import check_input_support, clip_behavior, hide_excessive_counts
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.provenance import get_output_metadata, warn_if_untrusted
from lfads_suite.inference.results import Inference, Mode
from lfads_suite.inference.uncertainty import add_stds, get_std_weights, request_variances
from lfads_suite.ops.memory import iterate_releasing_memory
from lfads_suite.ops.torch_state import float32_by_default

# A causal mode takes at most so many bins, and so many values, of a long recording at once.
CAUSAL_CHUNK_BINS, CAUSAL_CHUNK_VALUES = 2**13, 2**21
# A gap longer than both of these is a pause in the recording, and is not interpolated.
PAUSE_S, PAUSE_WINDOWS = 10.0, 4


def infer(
    model: InferenceModel,
    data: Recording | ArrayLike | os.PathLike,
    mode: Mode,
    horizon: int,
    session: str | None,
    inputs: ArrayLike | None,
    check_units: bool,
    uncertainty: bool,
) -> Inference:
    """Implement `LatentModel.infer`, which documents the arguments."""
    model.check_mode(mode)
    check_horizon(mode, horizon)
    if isinstance(data, str | os.PathLike):
        data = read(data, defaults=model.select_session(session).layout.get_read_settings(session))
    model = model.select_session(session, data)
    recording = _convert_to_recording(data, model.layout, inputs)
    matched = model.layout.match(recording, session, check_units, causal=mode != "smooth")
    warn_if_untrusted(model)
    recording = matched.in_output_order
    hint = "Infer a part at a time, or use `lfads-suite infer`, which writes the outputs as it goes."
    with float32_by_default():
        chunks = iterate_output_chunks(model, matched, mode, horizon, uncertainty)
        arrays = gather(
            chunks, len(recording.neural), lambda name, size: check_fits_in_memory(name, size, hint)
        )
    fields = ("channel_id", "trial_id", "condition", "split", "start_s", "alignment_offset_s")
    labels = {name: getattr(recording, name) for name in (*fields, "bin_s", "lengths", "session")}
    labels |= model.get_input_statistics()
    return Inference.of(arrays, **labels, **get_output_metadata(model, mode, horizon))


def _convert_to_recording(data: Recording | ArrayLike, layout: Layout, inputs: ArrayLike | None) -> Recording:
    if isinstance(data, Recording):
        if inputs is None:
            return data
        return replace(
            data, inputs=inputs, input_names=None if hasattr(inputs, "columns") else data.input_names
        )
    recording = Recording(neural=data, bin_s=layout.bin_s, inputs=inputs)
    # An array laid out like the training data gives what the training recording gives.
    like_training = not recording.continuous and recording.n_bins == layout.bins
    if like_training and np.isin(layout.bins - recording.lengths, (0, layout.forward_bins)).all():
        return replace(recording, forward_bins=layout.forward_bins, lengths=None)
    return recording


def check_horizon(mode: Mode, horizon: int) -> None:
    """Raise a `UserError` if `horizon` is not a positive integer, or if `mode` would ignore it."""
    if mode != "predict" and horizon != 1:
        raise UserError(
            f"horizon={horizon!r} is for forecasts, and mode={mode} sees the bin that it estimates. "
            "Add mode=predict, or leave horizon out."
        )
    if mode == "predict" and not (isinstance(horizon, int | np.integer) and horizon >= 1):
        raise UserError(f"horizon is {horizon!r}. Give the number of bins to look ahead, 1 or more.")


def iterate_output_chunks(
    model: InferenceModel,
    matched: ChannelMapping,
    mode: Mode = "smooth",
    horizon: int = 1,
    uncertainty: bool = False,
) -> Iterator[Chunk]:
    """Yield named arrays for consecutive trials, or for consecutive time ranges of a continuous recording."""
    model.check_mode(mode)
    if uncertainty:
        weights = get_std_weights(model, mode, matched.session)
        chunks = iterate_output_chunks(request_variances(model), matched, mode, horizon)
        return add_stds(chunks, model, matched, mode, horizon, weights)
    chunks = _iterate_unclipped_chunks(model, matched, mode, horizon)
    return chunks if mode == "smooth" else (_clip_chunk(chunk, model.layout) for chunk in chunks)


def _clip_chunk(chunk: Chunk, layout: Layout) -> Chunk:
    if "behavior" not in chunk:
        return chunk
    return chunk | {"behavior": clip_behavior(torch.from_numpy(chunk["behavior"]), layout).numpy()}


def _iterate_unclipped_chunks(
    model: InferenceModel, matched: ChannelMapping, mode: Mode, horizon: int
) -> Iterator[Chunk]:
    recording = matched.in_model_order
    if not recording.continuous:
        max_smoothed_bins = model.layout.bins if model.layout.windowed else recording.n_bins
        if recording.n_bins > (max_smoothed_bins if mode == "smooth" else CAUSAL_CHUNK_BINS):
            return _iterate_long_trial_chunks(model, matched, mode, horizon)
        return _iterate_trial_chunks(model, matched, recording, mode, horizon)
    if mode != "smooth":  # cross-fading windows would use later bins
        return _iterate_causal_chunks(model, matched, int(horizon) if mode == "predict" else 0)
    window = model.layout.bins - model.layout.forward_bins
    covering = windows.split_into_windows(recording, window)
    if window >= recording.n_bins:
        chunks = _iterate_trial_chunks(model, matched, covering, mode, horizon)
        return ({name: values[0] for name, values in chunk.items()} for chunk in chunks)
    return windows.merge(_iterate_window_chunks(model, matched, covering), recording.n_bins, window)


def _iterate_window_chunks(
    model: InferenceModel, matched: ChannelMapping, covering: Recording
) -> Iterator[Chunk]:
    """Yield the smoothed outputs of the windows `covering`. Those within a pause are NaN, and are not computed."""
    recording, window = matched.in_model_order, covering.n_bins
    edges = np.r_[-1, np.flatnonzero(find_observed_bins(recording.neural)), recording.n_bins]
    following = np.searchsorted(edges, covering.trial_id)  # a window's id is its first bin
    gap_bins = edges[following] - edges[following - 1] - 1
    in_pause = (edges[following] >= covering.trial_id + window) & (gap_bins * recording.bin_s > PAUSE_S)
    in_pause &= gap_bins > PAUSE_WINDOWS * window
    for rows in np.split(np.arange(len(in_pause)), np.flatnonzero(np.diff(in_pause)) + 1):
        if not in_pause[rows[0]]:
            trials = keep_trials(covering, rows) if in_pause.any() else covering
            yield from _iterate_trial_chunks(model, matched, trials, "smooth", 1)
            continue
        (template,) = _iterate_trial_chunks(model, matched, covering.select(rows[:1]), "smooth", 1)
        for block in iterate_row_blocks(covering.neural, len(rows)):
            count = block.stop - block.start
            yield {name: np.full((count, *v.shape[1:]), np.nan, v.dtype) for name, v in template.items()}


def _iterate_causal_chunks(model: InferenceModel, matched: ChannelMapping, horizon: int) -> Iterator[Chunk]:
    """Yield what the continuous recording gives as one trial, by passing the state from chunk to chunk."""
    recording = matched.in_model_order
    chunk_bins = max(1, horizon, min(CAUSAL_CHUNK_BINS, CAUSAL_CHUNK_VALUES // recording.n_channels))
    with torch.no_grad():
        state = model.make_initial_state(matched.session)
    for start in iterate_releasing_memory(range(0, max(1, recording.n_bins - horizon), chunk_bins)):
        trial = windows.slice_time_range(
            recording, start, min(recording.n_bins, start + chunk_bins + horizon)
        )
        (batch,) = _iterate_batches(model, matched, trial)
        with torch.no_grad():
            state, outputs = model.step(state, batch, horizon)
        chunk = {name: values[0].cpu().numpy() for name, values in outputs.items()}
        yield chunk | {"rates": _convert_rates(model, matched, chunk["rates"])}


def _iterate_long_trial_chunks(
    model: InferenceModel, matched: ChannelMapping, mode: Mode, horizon: int
) -> Iterator[Chunk]:
    """Yield the outputs of each trial, computed as for a continuous recording."""
    trials = matched.in_model_order
    for index, length in enumerate(trials.lengths):
        neural = trials.neural[index][:length].copy()
        neural[length - trials.forward_bins :] = np.nan
        inputs = None if trials.inputs is None else trials.inputs[index][:length]
        continuous = Recording(neural, trials.bin_s, inputs=inputs, heldout=trials.heldout)
        outputs = gather(
            iterate_output_chunks(model, matched._replace(in_model_order=continuous), mode, horizon), length
        )
        yield {
            name: _pad_trials(values[None], length[None], trials.n_bins) for name, values in outputs.items()
        }


def _iterate_batches(model: InferenceModel, matched: ChannelMapping, trials: Recording) -> Iterator[Batch]:
    """Yield `trials` in batches on the model's device, with their values checked against its likelihood."""
    cleaning = model.layout.sessions[matched.session].cleaning
    store = TrialStore(
        [replace(trials, behavior=None)], [matched.session], model.layout.n_channels, [cleaning.count_unit]
    )
    store.input_mean = torch.tensor(model.layout.input_mean)
    store.move_to(model.device, resident=False)
    for batch in iterate_releasing_memory(store.batches()):
        check_input_support(
            model.likelihood, batch.neural.where(batch.shown > 0, torch.nan).cpu().numpy(), cleaning
        )
        # The masks of other batches stay as small as they are.
        is_excessive = cleaning.max_count is not None and batch.neural.max() > cleaning.max_count
        yield hide_excessive_counts(batch, cleaning) if is_excessive else batch


def _iterate_trial_chunks(
    model: InferenceModel, matched: ChannelMapping, trials: Recording, mode: Mode, horizon: int
) -> Iterator[Chunk]:
    for batch in _iterate_batches(model, matched, trials):
        with torch.no_grad():
            prediction = model.predict(batch, mode, horizon)
        series = decode_trials(model, prediction.series(), batch, mode)
        chunk = {name: values.cpu().numpy() for name, values in series.items()}
        chunk["rates"] = _convert_rates(model, matched, chunk["rates"])
        lengths = batch.lengths.cpu().numpy()
        chunk = {name: _pad_trials(values, lengths, trials.n_bins) for name, values in chunk.items()}
        if not matched.in_model_order.continuous:
            chunk |= {name: values.detach().cpu().numpy() for name, values in prediction.trial_extras.items()}
        yield chunk


def _convert_rates(model: InferenceModel, matched: ChannelMapping, rates: np.ndarray) -> np.ndarray:
    """Return the model's `rates` [..., channel] in the channel order and the units of the input."""
    count_unit = model.layout.sessions[matched.session].cleaning.count_unit
    return rates[..., : matched.in_model_order.n_channels][..., matched.order] * count_unit


def _pad_trials(values: np.ndarray, lengths: np.ndarray, bin_count: int) -> np.ndarray:
    """Return `values` as [trial, bin_count, ...], with NaN past each trial's length."""
    if lengths.min() == bin_count:
        return values
    padded = np.full((len(values), bin_count, *values.shape[2:]), np.nan, values.dtype)
    for trial, length in enumerate(lengths):
        padded[trial, :length] = values[trial, :length]
    return padded
