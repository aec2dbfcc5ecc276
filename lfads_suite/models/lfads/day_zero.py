"""What an LFADS checkpoint keeps of its training data, so that later days can be aligned without that data."""

from collections import defaultdict
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.store import TrialStore
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.models.lfads.network import Encoded, Network
from lfads_suite.nn.augmentations import coordinated_dropout
from lfads_suite.nn.outliers import OutlierLimits
from lfads_suite.nn.sessions import Normalizer, gather_rows
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.validation import MAX_ENTRY_LOSS

# Stored moments hold for this much hiding, and alignment hides as much. Part of the checkpoint format.
HIDDEN_ENTRIES, HIDDEN_CHANNELS = 0.15, 0.2
SURVEY_TRIALS, SURVEY_BINS = 256, 8192  # a survey reads the larger of these, whatever the recording's size
PASSES = 3  # at most, over few trials, so that each entry is hidden about once


class LfadsModel(InferenceModel, Protocol):
    """The members of `Lfads` that this module uses."""

    network: Network
    normalizer: Normalizer
    limits: OutlierLimits

    def encode(self, batch: Batch, visible: Tensor) -> Encoded: ...
    def compute_signal(self, factors: Tensor, session: Tensor) -> Tensor: ...


def summarize(model: LfadsModel, data: RecordingDataModule) -> list[dict[str, Any]]:
    """One entry a session: the statistics of its training trials, its `day` and `held_out_gain`."""
    store, sessions = data.store, []
    for index, recording in enumerate(data.recordings):
        train, valid = (t[store.session[t] == index] for t in map(store.trials, ("train", "valid")))
        summary = compute_latent_statistics(model, store, train)
        summary["held_out_gain"] = compute_latent_statistics(model, store, valid)["gain"]
        summary["day"] = recording.day
        sessions.append(summary)
    return sessions


@torch.no_grad()
def compute_latent_statistics(model: LfadsModel, store: TrialStore, trials: np.ndarray) -> dict[str, Any]:
    """Run the model on one session's trials as alignment does: posterior samples, with entries hidden.

    factors, generator_states   each its `mean` and `covariance` over the bins
    tuning [factor, channel]    the covariance of the factors with each normalised channel, where it was hidden
    variance [channel]          of the normalised channels
    gain                        nats by which a hidden entry is likelier than under its channel's mean
    trials, bins                how much data this rests on
    """
    trials = _surveyed(store, trials)
    passes = min(PASSES, max(1, SURVEY_TRIALS // len(trials)))
    sums: dict[str, Any] = defaultdict(float)
    with RandomSequence(0, model.device).activate():
        for chunk in store.chunks(np.tile(trials, passes)):
            for name, value in _sums(model, store.batch(chunk)).items():
                sums[name] += value.cpu().double()

    summary: dict[str, Any] = {"trials": len(trials), "bins": int(store.shown_lengths[trials].sum())}
    for name in ("factors", "generator_states"):
        moments = sums[name] / sums[name][0, 0]
        mean = moments[0, 1:]
        summary[name] = {"mean": mean.float(), "covariance": (moments[1:, 1:] - mean.outer(mean)).float()}
    hidden = sums["hidden"].clamp(min=1e-9)
    mean = sums["cross"][0] / hidden
    summary["tuning"] = (sums["cross"][1:] / hidden - sums["factors_hidden"] / hidden * mean).float()
    summary["variance"] = (sums["squares"] / hidden - mean.square()).clamp(min=0).float()
    summary["gain"] = float(sums["gain"] / hidden.sum())
    return summary


def _surveyed(store: TrialStore, trials: np.ndarray) -> np.ndarray:
    return subsample_trials(trials, max(SURVEY_TRIALS, SURVEY_BINS // store.n_bins))


def _sums(model: LfadsModel, batch: Batch) -> dict[str, Tensor]:
    batch = model.limits.clip_activity(batch, model.normalizer, robust=True)  # outliers would set the moments
    rates = batch.neural.new_tensor([HIDDEN_ENTRIES, HIDDEN_CHANNELS])
    visible, weight = coordinated_dropout(batch, *rates)
    encoded = model.encode(batch, visible)
    noise = torch.randn(
        *batch.neural.shape[:2], model.network.settings.inferred_input_dim, device=model.device
    )
    generated = model.network.generate(encoded, torch.randn_like(encoded.ic_mean), noise)

    within = batch.make_length_mask(batch.shown_lengths)  # another day may have no forward bins
    factors, states = (
        torch.cat([within, values * within], dim=-1).flatten(0, 1).double()
        for values in (generated.factors, generated.states)
    )
    likelihood, session, activity = model.likelihood, batch.session, model.normalizer.standardize(batch)
    signal = model.compute_signal(generated.factors, session)
    flat = likelihood.link(gather_rows(model.normalizer.mean, session), session).expand_as(signal)
    gain = likelihood.log_kernel(signal, batch.neural, session)
    # One outlying bin on a nearly silent channel would otherwise outweigh all the other entries.
    gain = (gain - likelihood.log_kernel(flat, batch.neural, session)).clamp(min=-MAX_ENTRY_LOSS)
    # A channel that was constant in training says nothing about the factors.
    weight = weight * within * (gather_rows(model.normalizer.inverse_scale, session) > 0)
    return {
        "factors": factors.T @ factors,
        "generator_states": states.T @ states,
        "hidden": weight.sum((0, 1)),
        "factors_hidden": factors[:, 1:].float().T @ weight.flatten(0, 1),
        "cross": factors.float().T @ (weight * activity).flatten(0, 1),
        "squares": (weight * activity.square()).sum((0, 1)),
        "gain": (weight * gain).where(weight > 0, 0).sum(),
    }
