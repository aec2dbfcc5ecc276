"""The initial read-in and read-out of a later day, chosen among candidates without labels."""

from typing import Any

import torch
from torch import Tensor

from lfads_suite.data.module import RecordingDataModule
from lfads_suite.models.adaptation.source import ChannelMap, Source
from lfads_suite.models.adaptation.transfer import get_read_in
from lfads_suite.models.lfads.day_zero import compute_latent_statistics
from lfads_suite.models.nomad import retuning
from lfads_suite.models.nomad.layers import compute_whitening
from lfads_suite.nn.stitching import compute_signal_slopes

MIN_UNCHANGED_SIMILARITY = 0.95  # of the channels' tuning, above which renormalisation alone is kept
MIN_RETUNING_GAIN = 1.06  # the factor by which retuning must raise the explained variance to be taken in full
MAX_LOG_RATE_CORRECTION = 1.0  # standard deviation over the bins, for each channel


def initialize_layers(model: Any, source: Source, data: RecordingDataModule, channels: ChannelMap) -> str:
    """Set the read-in and the read-out of `model`, which is renormalised, and return the name of the candidate.

    "renormalised"   the channels' tuning has not changed, so nothing is corrected
    "retuned"        the regression's read-in, since channels were permuted or replaced
    "blended"        the mean of the two, whose errors under gradual drift are of different kinds
    """
    summaries = source.model.stored["day_zero"]
    reference = model.stored["source"]
    method = model.settings.method
    before = reference["loadings"] = channels.average(
        lambda index: retuning.compute_loadings(summaries[index], reference)
    )
    statistics = compute_latent_statistics(model, data.store, data.train_trials)
    similarity = torch.cosine_similarity(
        retuning.compute_loadings(statistics, reference).flatten(), before.flatten(), dim=0
    )
    candidate = "renormalised"
    if method == "paper" or (method == "auto" and similarity < MIN_UNCHANGED_SIMILARITY):
        candidate, renormalised = "retuned", model.read_in.start.clone()
        # [factor, width]: how the encoders' input moved with each factor
        response = (
            retuning.compute_loadings(summaries[source.session], reference)
            @ get_read_in(source.model, source.session)[0]
        )
        shown = torch.from_numpy(data.store.held_in[0])
        min_explained = MIN_RETUNING_GAIN * retuning.compute_explained_variance(statistics)
        for _ in range(model.settings.retuning_rounds):
            measured = retuning.align_loadings_procrustes(
                retuning.compute_loadings(statistics, reference), before
            )
            fraction, change = retuning.estimate_change(measured, before, statistics)
            now, retained = fraction * before + change, fraction[:, None] * renormalised
            model.read_in.start.copy_(retuning.read_in(now, statistics, retained, response, shown))
            statistics = compute_latent_statistics(model, data.store, data.train_trials)
            if method == "auto" and retuning.compute_explained_variance(statistics) < min_explained:
                candidate = "blended"
                model.read_in.start.lerp_(renormalised, 0.5)
                break
    _regress_read_out(model, data, statistics)
    return candidate


def _regress_read_out(model: Any, data: RecordingDataModule, statistics: dict[str, Any]) -> None:
    """Correct the source's read-out where it disagrees with the measured tuning, and match each channel's mean."""
    mean, covariance = statistics["factors"].values()
    white, slopes = compute_whitening(covariance, covariance), model.read_out.weight[0, : len(mean)]
    if (hidden := model.read_out_hidden) is not None:
        # The regression restarts from the read-out's mean slope, to which a unit adds while it is active.
        weight = hidden.weight[0]
        std = (weight * (covariance @ weight)).sum(0).clamp(min=1e-12).sqrt()
        active_fraction = torch.special.ndtr((mean @ weight + hidden.bias[0]) / std)
        slopes = slopes + weight * active_fraction @ model.read_out.weight[0, len(mean) :]
    to_signal: Tensor = compute_signal_slopes(model.normalizer, model.likelihood)[0]
    # By Stein's lemma, these are the loadings that `slopes` imply at the day's own rates.
    implied = (white @ covariance @ slopes / to_signal).where(to_signal > 0, 0)
    fraction, change = retuning.estimate_change(white @ statistics["tuning"], implied, statistics)
    correction, is_log_link = white @ change * to_signal, model.likelihood.name != "gaussian"
    if is_log_link:
        # The regression linearises the link, which fails where a nearly silent channel has a burst.
        variance = (correction * (covariance @ correction)).sum(0)
        correction *= (MAX_LOG_RATE_CORRECTION / variance.abs().sqrt()).clamp(max=1)
    slopes = fraction * slopes + correction
    bias = model.likelihood.fit(data.channel_moments)[0] - mean @ slopes
    model.read_out.weight.zero_()[0, : len(mean)] = slopes
    model.read_out.bias.copy_(bias - is_log_link * (slopes * (covariance @ slopes)).sum(0) / 2)
