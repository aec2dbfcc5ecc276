"""Labelled trials as the fits take them, and the preparing and checking of a calibration set."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lfads_suite.data import windows
from lfads_suite.data.layout import Layout
from lfads_suite.data.matching import match_channels, select_columns
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.models.decoding.least_squares import Bins, compute_state_covariance, standardize

log = logging.getLogger(__name__)

FIT_VALUES = 20_000_000  # bins times channels in one session's fit; more no longer helps least squares
WINDOW_COUNT = 20  # of a continuous recording that has more
# The variance of calibration behaviour along its narrowest direction, as a fraction of that in training.
MIN_COVERAGE, WARNING_COVERAGE = 1e-4, 0.02
MAX_CLIPPED_FRACTION = 0.005  # of a channel's fitted values, so that a heavy-tailed signal keeps its peaks
MIN_COUNT_DEVIATION = 2.0  # a sparse channel's single spikes are many standard deviations from its mean


class Trials(NamedTuple):
    states: Tensor  # [..., trial, time, state]: z-scored behaviour and any appended features, zero where not labelled
    labelled: Tensor  # [..., trial, time] bool
    values: Tensor  # [..., trial, time, channel]
    shown: Tensor  # [..., trial, time, channel] bool

    def bins(self) -> Bins:
        """Return the labelled bins in float64. If no bin is partly missing, a channel never shown reads as zero."""
        shown = (self.shown & self.labelled[..., None]).flatten(-3, -2)
        values = self.values.flatten(-3, -2).where(shown, 0.0).double()
        # NumPy reduces bools many times faster than torch does.
        mask = shown.cpu().numpy()
        bins, channels = mask.max(-1, keepdims=True), mask.max(-2, keepdims=True)
        if np.count_nonzero(mask) == (bins.sum(-2) * channels.sum(-1)).sum():
            shown = torch.from_numpy(bins)
        return Bins(self.states.flatten(-3, -2), values, shown.to(values))


def compute_value_bounds(trials: Trials, std_count: float, for_counts: bool) -> Tensor:
    """Return [lower or upper, channel]: each channel's mean, minus and plus at least `std_count` of its std."""
    z_scores, scale = standardize(trials.bins(), for_counts)
    top_count = 1 + int(MAX_CLIPPED_FRACTION * z_scores.count.max())
    quantile = z_scores.values.abs_().topk(top_count, dim=0).values[-1]
    deviation = (quantile.clamp(min=std_count) * scale.std).clamp(min=MIN_COUNT_DEVIATION * for_counts)
    return torch.stack([scale.mean - deviation, scale.mean + deviation])


def make_calibration_set(
    layout: Layout, neural: Recording | ArrayLike, behavior: ArrayLike | None, session: str | None
) -> Recording:
    """Return the arguments of `calibrate` as trials. Channels that were held out in `session` stay so."""
    if not isinstance(neural, Recording):
        recording = Recording(neural=neural, bin_s=layout.bin_s, behavior=behavior)
    else:
        recording = neural if behavior is None else replace(neural, behavior=behavior)
    layout.check_bin_width(recording.bin_s)
    recording = select_columns(recording, "behavior", layout.behavior_names)
    width = 0 if recording.behavior is None else recording.behavior.shape[-1]
    if width != layout.n_behavior:
        raise UserError(
            f"The model decodes {layout.n_behavior} columns of behaviour and the calibration set has "
            f"{width}. Give the same behaviour as in training."
        )
    if recording.split is not None and (recording.split == "test").all():
        raise UserError(
            "Every trial is a test trial, and those are never fitted. Label some of them `train`."
        )
    source_session = layout.sessions[-1 if session is None else layout.find_session(session)]
    columns = match_channels(source_session, recording, "partial")
    heldout = recording.heldout | (np.array(source_session.heldout)[columns] & (columns >= 0))
    recording = replace(recording, heldout=heldout, inputs=None, input_names=None)
    if not recording.continuous:
        return recording
    max_bins = FIT_VALUES // recording.n_channels
    return windows.split_into_windows(
        recording, max_bins if recording.n_bins <= max_bins else max_bins // WINDOW_COUNT
    )


def check_determined(trials: Trials, training_sums: Tensor, description: str) -> None:
    """Raise a `UserError` if `trials`, whose states are the behaviour, cannot determine the channels' tuning."""
    usable = trials.labelled & trials.shown.any(-1)
    states, min_bins = trials.states[usable], trials.states.shape[-1] + 2
    if len(states) < min_bins:
        raise UserError(
            f"{description} cannot determine the fit: {len(states)} bins have both activity and behaviour, and at "
            f"least {min_bins} must. Give more labelled trials."
        )
    values, shown = trials.values.flatten(0, 1), (trials.shown & usable[..., None]).flatten(0, 1)
    if not (values.where(shown, -torch.inf).amax(0) > values.where(shown, torch.inf).amin(0)).any():
        raise UserError(
            f"{description} cannot determine the fit: no held-in channel varies. Check the activity."
        )
    width = states.shape[-1]
    variances, axes = torch.linalg.eigh(compute_state_covariance(training_sums[-1])[:width, :width])
    varied = variances > 1e-6
    whitened = (states - states.mean(0)) @ axes[:, varied] * variances[varied].rsqrt()
    coverage = torch.linalg.eigvalsh(whitened.T @ whitened / len(states))[0].item() if varied.any() else 0.0
    hint = "Give trials that move in more directions, in the units of the training behaviour."
    if coverage < MIN_COVERAGE:
        raise UserError(
            f"{description} cannot determine the fit: the behaviour does not vary in every direction. {hint}"
        )
    if coverage < WARNING_COVERAGE:
        log.warning(
            "%s can barely determine the fit: along one direction the behaviour has %.2g%% of its variance in "
            "training. %s",
            description,
            100 * coverage,
            hint,
        )
