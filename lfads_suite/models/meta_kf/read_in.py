"""The read-in: a least-squares fit of each channel's tuning, shrunk towards the training channels it resembles."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lfads_suite.models.decoding import least_squares
from lfads_suite.models.decoding.least_squares import Bins, Prior, Scale
from lfads_suite.models.decoding.observation import ObservationModel

MATCHING_ROUNDS = 3
TYPICAL_BINS = 100  # the weights are powers of the calibration set's size, measured against this
MAX_LOG_SIZE = 3.0  # and they stop changing beyond this
MASKED_SCORE = -1e9


class Reference(NamedTuple):
    """A training session's channels, in z-scores."""

    loading: Tensor  # [..., reference channel, feature]
    noise: Tensor  # [..., reference channel, reference channel]
    mean: Tensor  # [..., reference channel]
    std: Tensor
    is_nonconstant: Tensor

    @classmethod
    def fit(cls, bins: Bins, depth: Tensor, counts: bool) -> "Reference":
        bins, scale = least_squares.standardize(bins, counts)
        coefficients = least_squares.fit_coefficients(bins, pad(1 / depth, (0, 1)))
        identity = torch.eye(len(coefficients)).to(depth)
        noise = least_squares.fit_noise(bins, coefficients, identity, len(identity))
        return cls(coefficients[:, :-1], noise, *scale)


class Weights(NamedTuple):
    """Learned, and positive. The first five weigh the evidence that a channel is a given reference channel."""

    tuning: Tensor
    level: Tensor
    std: Tensor
    correlation: Tensor
    competition: Tensor
    new_channel_odds: Tensor  # the odds that a channel is not in the reference
    shrinkage: Tensor
    matched_shrinkage: Tensor  # further shrinkage for a channel that is recognised
    noise_shrinkage: Tensor


INITIAL_WEIGHTS = Weights(*torch.tensor([0.5, 1.0, 1.0, 0.5, 1.0, 0.1, 2.0, 5.0, 4.0]))


class ReadIn(nn.Module):
    def __init__(self, counts: bool):
        super().__init__()
        self.counts = counts
        self.log_weights = nn.Parameter(
            torch.stack([torch.stack(INITIAL_WEIGHTS).log(), torch.zeros(len(INITIAL_WEIGHTS))])
        )

    def forward(
        self, bins: Bins, depth: Tensor, reference: Reference, reference_indices: Tensor
    ) -> ObservationModel:
        """Every argument has an axis of episodes. `reference_indices` [episode, channel] is -1 for no match."""
        bins, scale = least_squares.standardize(bins, self.counts)
        size = bins.count.amax(-1).clamp(min=1)[:, None, None]
        log_size = (size / TYPICAL_BINS).log().clamp(max=MAX_LOG_SIZE)
        level, slope = self.log_weights.double()[..., None, None, None]
        weights = Weights(*(level + slope * log_size).exp())
        match = _compute_match_probabilities(bins, scale, depth, reference, reference_indices, weights)

        certainty = match.square().sum(-1, keepdim=True)
        strength = pad(weights.shrinkage * (1 + weights.matched_shrinkage * certainty) / depth, (0, 1))
        noise = match @ reference.noise @ match.mT
        variance = match @ _get_diagonal(reference.noise)[..., None] + 1 - match.sum(-1, keepdim=True)
        noise = noise + torch.diag_embed(variance[..., 0] - _get_diagonal(noise))
        noise_strength = weights.noise_shrinkage * scale.is_nonconstant.sum(-1).clamp(min=1)[:, None, None]
        prior = Prior(pad(match @ reference.loading, (0, 1)), strength, noise, noise_strength)
        return least_squares.fit_observation_model(bins, prior, scale)


def _get_diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _compute_match_probabilities(
    bins: Bins, scale: Scale, depth: Tensor, reference: Reference, reference_indices: Tensor, weights: Weights
) -> Tensor:
    """[episode, channel, reference channel]: the probability of each match. The rest is that of no match."""
    bin_count = bins.count[..., None]
    labelled = bins.shown.amax(-1, keepdim=True)
    size = labelled.sum(-2, keepdim=True).clamp(min=1)
    centred = (bins.states - (bins.states * labelled).sum(-2, keepdim=True) / size) * labelled
    covariance, cross = centred.mT @ centred / size, bins.cross[..., :-1]  # as the values are centred
    free = least_squares.fit_coefficients(bins, pad(1 / depth, (0, 1)))
    # Log-likelihoods of each reference tuning, against a tuning fitted freely.
    tuning = (
        cross @ reference.loading.mT
        - bin_count / 2 * (reference.loading @ covariance * reference.loading).sum(-1)[:, None]
    )
    tuning = tuning - (cross * free[..., :-1]).sum(-1, keepdim=True) / 2
    level = (scale.mean[..., None] - reference.mean[:, None]) / reference.std[:, None]
    std = scale.std.log()[..., None] - reference.std.log()[:, None]
    scores = (
        weights.tuning * tuning
        - weights.level * (level / 0.5).square().log1p()
        - weights.std * (std / 0.2).square().log1p()
    ).masked_fill(~reference.is_nonconstant[:, None], MASKED_SCORE)

    identity = torch.eye(reference_indices.shape[-1]).to(depth)
    correlation = least_squares.fit_noise(bins, free, identity, 1.0) * (1 - identity)
    reference_correlation = reference.noise - torch.diag_embed(_get_diagonal(reference.noise))
    has_same_id = reference_indices[..., None] == torch.arange(reference.mean.shape[-1], device=depth.device)
    is_nonconstant = scale.is_nonconstant[..., None].double()
    reference_count = reference.is_nonconstant.sum(-1).clamp(min=1)[:, None, None]
    same_fraction = moved_fraction = new_fraction = torch.full_like(size, 1 / 3)  # re-estimated each round
    evidence = scores
    for remaining in reversed(range(MATCHING_ROUNDS)):
        prior = torch.where(has_same_id, same_fraction, moved_fraction / reference_count)
        odds = prior.log() - (new_fraction * weights.new_channel_odds).log()
        match = pad(evidence + odds, (0, 1)).softmax(-1)[..., :-1] * is_nonconstant
        if remaining:
            parts = match * has_same_id, match * ~has_same_id, is_nonconstant - match.sum(-1, keepdim=True)
            same_fraction, moved_fraction, new_fraction = (x.sum((1, 2), keepdim=True) + 1 for x in parts)
            # A match should reproduce the reference channel's correlations, and be one to one.
            expected = match @ reference_correlation
            agreement = bin_count * (correlation @ expected - expected.square().sum(1, keepdim=True) / 2)
            other_matches = match.sum(1, keepdim=True) - match
            evidence = scores + weights.correlation * agreement - weights.competition * other_matches
    return match
