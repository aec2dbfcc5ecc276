"""A bounded sample of a model's features with their behaviour, computed once for all the candidate decoders."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from lfads_suite.data.batch import Batch
from lfads_suite.data.store import CHUNK_BINS, CHUNK_VALUES, TrialStore
from lfads_suite.inference.decoding import (
    WINDOW_BLOCKS,
    assign_folds,
    make_decoder_inputs,
    select_features,
    subsample_trials,
)
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.results import Mode
from lfads_suite.nn.decoder import FOLDS
from lfads_suite.ops.memory import iterate_releasing_memory

MAX_BINS = {"train": 40_000, "valid": 10_000}  # of one session; several sessions each get fewer
MAX_VALUES_PER_BIN = 512  # with more channels than this, the sample has fewer bins
MIN_SEQUENCES = 8


class Sample(NamedTuple):
    """Sequences of one session: trials, windows, or runs of consecutive windows."""

    inputs: np.ndarray  # [sequence, time, input]: the features, then any activity
    feature_count: int
    behavior: np.ndarray  # [sequence, time, k]; NaN where missing, and in the padding
    lengths: np.ndarray  # [sequence]
    folds: np.ndarray  # [sequence]
    session: int

    @property
    def features(self) -> np.ndarray:
        return self.inputs[..., : self.feature_count]


def collect_samples(
    model: InferenceModel, store: TrialStore, split: str, mode: Mode, with_activity: bool, are_windows: bool
) -> list[Sample]:
    """Return the outputs of `mode` for labelled trials of `split`.

    If the trials `are_windows` of continuous recordings, filter mode joins consecutive ones, as in a stream.
    """
    labelled, samples = store.get_labelled_trials(split), []
    sessions = np.unique(store.session[labelled]).tolist()
    for session in sessions:
        trials = labelled[store.session[labelled] == session]
        max_bins = (
            MAX_BINS[split] * min(1, MAX_VALUES_PER_BIN / store.widths["neural"]) / len(sessions) ** 0.5
        )
        starts = _get_window_starts(store, trials) if are_windows else None
        batches = (
            _iterate_joined_windows(store, trials, starts, max_bins)
            if mode == "filter" and starts is not None
            else _iterate_trials(store, trials, max_bins, are_windows)
        )
        for batch, folds in iterate_releasing_memory(batches):
            assert batch.behavior is not None
            series = _predict_series(model, batch, mode)
            inputs = make_decoder_inputs(model, series, batch if with_activity else None)
            is_padding = batch.make_length_mask(batch.lengths) == 0
            behavior = batch.behavior.masked_fill(is_padding, torch.nan)
            values, targets, lengths = (each.cpu().numpy() for each in (inputs, behavior, batch.lengths))
            feature_count = select_features(model, series).shape[-1]
            samples.append(Sample(values, feature_count, targets, lengths, folds, session))
    return samples


def _predict_series(model: InferenceModel, batch: Batch, mode: Mode) -> dict[str, torch.Tensor]:
    """The default mode takes validation's cheaper prediction: for LFADS, one pass through the posterior's mean."""
    is_default = mode == model.modes[0]
    return (model.predict_for_validation(batch) if is_default else model.predict(batch, mode, 1)).series()


def _get_window_starts(store: TrialStore, trials: np.ndarray) -> np.ndarray | None:
    """Return the first bin of each of one session's `trials`, or None if their times are unknown."""
    recording = store.recordings[store.source[trials[0]]]
    if np.ndim(recording.start_s) == 0:
        return None
    start_s = np.asarray(recording.start_s)[store.row[trials]]
    return np.round((start_s - start_s[0]) / recording.bin_s).astype(int)


def _iterate_trials(
    store: TrialStore, trials: np.ndarray, max_bins: float, are_windows: bool
) -> Iterator[tuple[Batch, np.ndarray]]:
    trials = subsample_trials(trials, max(MIN_SEQUENCES, int(max_bins / store.lengths[trials].mean())))
    for chunk in store.chunks(trials):
        batch = store.batch(chunk)
        yield batch, assign_folds(batch, chunk, trials, are_windows)


def _iterate_joined_windows(
    store: TrialStore, trials: np.ndarray, starts: np.ndarray, max_bins: float
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yield batches whose trials are runs of adjacent or overlapping windows, with the fold of each run."""
    lengths, strides = store.lengths[trials], np.diff(starts, append=starts[-1])
    is_continued = (strides > 0) & (strides <= lengths)
    new_bins = np.where(is_continued, strides, lengths)
    chunk_bins = min(CHUNK_BINS, CHUNK_VALUES // store.widths["neural"])
    run_bins = int(np.clip(min(new_bins.sum(), max_bins) / WINDOW_BLOCKS, 1, chunk_bins))
    is_continued &= np.diff(np.cumsum(new_bins) // run_bins, append=0) == 0
    new_bins = np.where(is_continued, strides, lengths)
    runs = np.split(np.arange(len(trials)), np.flatnonzero(~is_continued)[:-1] + 1)
    kept = subsample_trials(
        np.arange(len(runs)), max(MIN_SEQUENCES, int(len(runs) * max_bins / new_bins.sum()))
    )
    runs_per_batch = max(1, chunk_bins // (run_bins + store.n_bins))
    for first in range(0, len(kept), runs_per_batch):
        group = [runs[index] for index in kept[first : first + runs_per_batch]]
        windows = np.concatenate(group)
        batch = _join_windows(store.batch(trials[windows]), new_bins[windows], [len(run) for run in group])
        yield batch, np.arange(first, first + len(group)) % FOLDS


def _join_windows(windows: Batch, bin_counts: np.ndarray, run_sizes: list[int]) -> Batch:
    """Concatenate the first `bin_counts` bins of each window, with `run_sizes` windows in each resulting trial."""
    device, (_, window_bins, _) = windows.neural.device, windows.neural.shape
    is_kept = np.arange(window_bins) < bin_counts[:, None]
    lengths = np.add.reduceat(bin_counts, np.cumsum(run_sizes) - run_sizes)
    index = np.zeros((len(lengths), lengths.max()), int)  # the padding repeats the first bin
    index[np.arange(lengths.max()) < lengths[:, None]] = np.flatnonzero(is_kept)
    joined = {
        name: values.expand(*is_kept.shape, -1).flatten(0, 1)[torch.from_numpy(index).to(device)]
        for name in ("neural", "shown", "inputs", "behavior")
        if (values := getattr(windows, name)) is not None
    }
    session, behavior = windows.session[: len(lengths)], joined.pop("behavior")
    batch, run_lengths = Batch.unscored(session=session, **joined), torch.from_numpy(lengths).to(device)
    return batch._replace(behavior=behavior, lengths=run_lengths, shown_lengths=run_lengths)
