"""Label-free adaptation of a stream: running channel moments, and the map from them to those of training.

There are two estimates of the moments. The primary one ignores the bins in which the array's activity is much lower
or higher than its own, so it survives rest and noise. The secondary one also follows those, unless the activity is
low and unmodulated, and is used while it is nearer to the input. docs/streaming.md describes the rules.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lfads_suite.data.batch import Moments
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.inference.quality import get_channel_moments
from lfads_suite.nn.likelihoods import Gaussian
from lfads_suite.nn.renormalization import compute_channel_scales

# The rows of the running moments. `CHECKS` average the same bins as the two `ESTIMATES`, with a shorter memory.
RECENT, LEVEL, TREND, PRIMARY, CHECKS, ESTIMATES = 0, 1, 2, 5, slice(3, 5), slice(5, 7)
MEMORY_S = (0.5, 2.0, 5.0, 10.0, 10.0, 300.0, 300.0)
PRIOR_S = 150.0  # the weight of the training moments, until a change is detected
# Without a change, the squared distance from an estimate to a mean over T seconds is below these divided by T,
# in variances. The mean over channels also has a constant margin, for slow changes of the behaviour.
ARRAY_NOISE_S, CHANNEL_NOISE_S, ARRAY_MARGIN = 0.25, 15.0, 0.03
RELEARNING_S = 0.1  # an estimate's weight is at most this divided by the squared distance beyond that bound
EXPLAINED_FRACTION = 0.05  # how much a squared distance counts if the model's rates explain it
LOW_LEVEL, HIGH_LEVEL = 0.7, 2.0
LOW_OFFSET_STDS = -0.5  # for a continuous signal, this mean z-score is equivalent to `LOW_LEVEL`
SETTLING_S = 9.0  # until then, the primary estimate also follows high activity
MODULATION_MEMORY_S, MIN_MODULATION = 10.0, 0.2
SETTLED_LEVEL = 0.8  # of row `TREND`; below it the activity is still falling, which is no modulation
SECONDARY_DISTANCE_RATIO = 0.85
MAX_DEVIATION_STDS, ARTIFACT_STDS = 8.0, 5.0
START_S = 2.0  # until then, changed rates cannot be distinguished from an artefact


class AdaptationState(NamedTuple):
    mean: Tensor  # [row, channel]
    variance: Tensor  # [row, channel]
    weight_s: Tensor  # [row, channel]: the duration of input that each mean is equivalent to
    modulation: Tensor  # the running regression coefficient of a low bin on the `RECENT` mean, both detrended
    residual: Tensor  # [channel]: the running mean of the mapped bin minus the model's rates
    residual_rate: Tensor  # [channel]: the weight of the latest bin in that mean
    remainder: Tensor  # [channel]: of rounding to counts, which is added to the next bin


class Adapter:
    """Maps the bins of the session with index `session` to its training moments, in the model's units."""

    def __init__(self, model: InferenceModel, session: int):
        trained, self._bin_s = model.layout.sessions[session], model.layout.bin_s
        self._are_counts = model.layout.support == "counts" and not trained.cleaning.is_digitized
        settings = model.get_members()[0].settings
        # The square root of a zero that is mapped to 0.05 is 0.22, which would bias such a model.
        self._rounds = self._are_counts and getattr(settings, "square_root", False)
        self._artifacts = trained.cleaning.artifacts
        mean, variance = (part.double() for part in get_channel_moments(model, session))
        # Those moments are of a small sample. These two have seen more of the training data.
        likelihood, channels = model.likelihood, slice(len(mean))
        if isinstance(likelihood, Gaussian) and likelihood.location[session].any():
            mean = likelihood.location[session, channels].double()
            variance = likelihood.scale[session, channels].square() * (variance > 0).double()
        elif self._artifacts:
            mean = mean.new_tensor(self._artifacts.mean)
        self._is_used = ~torch.tensor(trained.heldout) & ((variance > 0) | self._are_counts)
        self._reference = Moments(mean, variance.where(self._is_used, 1))
        # With wide bins, the memories and the sampling noise scale with the bin width.
        self._step_s = min(self._bin_s, MEMORY_S[RECENT] / 5)
        self._memory_s = mean.new_tensor(MEMORY_S)[:, None]

    def make_initial_state(self) -> AdaptationState:
        mean, variance = (part.repeat(len(MEMORY_S), 1) for part in self._reference)
        weight_s = torch.zeros_like(mean)
        weight_s[ESTIMATES] = PRIOR_S
        return AdaptationState(mean, variance, weight_s, mean.new_zeros(()), *(0 * mean[:3]).unbind())

    def step(self, state: AdaptationState, values: Tensor) -> tuple[AdaptationState, Tensor, Tensor, Tensor]:
        """Return the next state, the mapped bin, and the gain and offset that give rates in the present scale.

        `values` and the last three results are [channel]. The mapped bin is NaN where `values` is, and for an artefact.
        """
        reference, step_s = self._reference, self._step_s
        is_present = (values == values) & self._is_used
        present = is_present.double()
        weights = present / present.sum().clamp(min=1)  # for means over channels
        mean, variance = state.mean[ESTIMATES], state.variance[ESTIMATES]
        values = values.double()
        scales = compute_channel_scales(reference, Moments(mean, variance), self._are_counts, self._bin_s)
        mapped = reference.mean + scales * (values - mean)
        values = values.where(is_present, mean[0])

        pooled = self._pool_variance((variance + state.variance[CHECKS]) / 2, weights)
        distances = ((state.mean[RECENT] - mean).square() / pooled.sum(0) * weights).sum(-1)
        use_secondary = distances[1] < SECONDARY_DISTANCE_RATIO * distances[0]

        def select(rows: Tensor) -> Tensor:
            return rows[1].where(use_secondary, rows[0])

        has_started = state.weight_s[TREND].amax() >= START_S
        is_masked = self._artifacts.flag_bins(mapped) if self._artifacts else torch.zeros(2, dtype=torch.bool)
        is_artifact = is_masked | (((values - mean).abs() / pooled.sqrt() * weights).sum(-1) > ARTIFACT_STDS)
        is_artifact = torch.stack([is_artifact[0], is_artifact[1] & has_started])
        is_valid = ~is_artifact.all()
        limit = MAX_DEVIATION_STDS * pooled.amax(0).sqrt() + self._are_counts
        values = values.clamp(mean.amin(0) - limit, mean.amax(0) + limit)

        is_paused, modulation = self._classify_activity(state, values, weights * is_valid)
        is_learning = ~is_artifact & ~is_paused

        added_s = step_s * present * torch.cat([is_valid.expand(3), is_learning, is_learning])[:, None]
        max_weight_s = self._limit_weights(state, pooled, weights).where(added_s[ESTIMATES] > 0, torch.inf)
        weight_s = torch.cat(
            [state.weight_s[: ESTIMATES.start], state.weight_s[ESTIMATES].minimum(max_weight_s)]
        )
        weight_s = (weight_s + added_s).minimum(self._memory_s)
        rate, deviation = added_s / weight_s.clamp(min=step_s), values - state.mean
        moments = state.mean + rate * deviation, (1 - rate) * (state.variance + rate * deviation.square())

        mapped = select(mapped).where(~(select(is_masked) & has_started), torch.nan)
        remainder = state.remainder
        if self._rounds:
            total = mapped + remainder
            mapped = total.round().clamp(min=0)
            remainder = (total - mapped).clamp(min=-1).where(total == total, remainder)
        gain, mean = select(scales).reciprocal(), select(mean)
        if self._are_counts:  # the inverse map could give a negative rate where the mean has fallen
            gain = gain.minimum(mean / reference.mean.clamp(min=1e-12)).where(reference.mean > 0, gain)
        offset = mean - gain * reference.mean
        return (
            AdaptationState(*moments, weight_s, modulation, state.residual, rate[CHECKS][1], remainder),
            mapped,
            gain,
            offset,
        )

    def add_residual(self, state: AdaptationState, residual: Tensor) -> AdaptationState:
        """Return `state` after `residual` [channel]: the mapped bin minus the model's rates, or 0 if it is missing."""
        return state._replace(residual=state.residual + state.residual_rate * (residual - state.residual))

    def _classify_activity(
        self, state: AdaptationState, values: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return whether each estimate ignores `values` because of the array's activity, and the next modulation."""
        levels = self._compute_levels(state, weights)
        is_low = levels[LEVEL, ESTIMATES] < LOW_LEVEL
        is_high = (levels[RECENT, PRIMARY] > HIGH_LEVEL) & (state.weight_s[CHECKS][0].amax() >= SETTLING_S)
        recent = state.mean[RECENT] - state.mean[TREND]
        regressor = recent / self._pool_variance(state.variance[TREND], weights) * weights
        slope = (regressor * (values - state.mean[TREND])).sum() / (regressor * recent).sum().clamp(min=1e-12)
        evidence = slope.clamp(-3, 3) * (is_low[1] & (levels[LEVEL, TREND] > SETTLED_LEVEL))
        modulation = state.modulation.lerp(evidence, self._step_s / MODULATION_MEMORY_S)
        return torch.stack([is_low[0] | is_high, is_low[1] & (modulation < MIN_MODULATION)]), modulation

    def _pool_variance(self, variance: Tensor, weights: Tensor) -> Tensor:
        """Return `variance` [..., channel] with a lower bound, so that a nearly silent channel does not dominate."""
        if self._are_counts:
            return (variance + (variance * weights).sum(-1, keepdim=True)) / 2 + 1e-6
        return variance + 0.01 * self._reference.variance

    def _compute_levels(self, state: AdaptationState, weights: Tensor) -> Tensor:
        """Return [2, row]: the array's activity in rows `RECENT` and `LEVEL`, as a multiple of that in each row."""
        if self._are_counts:
            weights = weights / (state.mean + self._reference.mean.mean())  # so that no channel dominates
            return state.mean[:TREND] @ weights.T / (state.mean * weights).sum(-1).clamp(min=1e-12)
        variance = self._pool_variance(state.variance, weights)
        std_ratios = (state.variance[:TREND] @ (weights / variance).T).sqrt()
        offsets = ((state.mean[:TREND, None] - state.mean) * (weights / variance.sqrt())).sum(-1)
        return std_ratios.minimum(1 + offsets * (LOW_LEVEL - 1) / LOW_OFFSET_STDS)

    def _limit_weights(self, state: AdaptationState, variance: Tensor, weights: Tensor) -> Tensor:
        """Return the largest weight [estimate, channel] that agrees with the estimates' distance from `CHECKS`."""
        distances = (state.mean[CHECKS] - state.mean[ESTIMATES]).square()
        if not self._are_counts:
            distances += (state.variance[CHECKS].sqrt() - state.variance[ESTIMATES].sqrt()).square()
        distances, duration_s = distances / variance, state.weight_s[CHECKS].clamp(min=1e-12)
        # A slow change of the behaviour also moves the means, but then the model's rates follow them.
        unexplained = state.residual.square() / self._pool_variance(self._reference.variance, weights)
        distances = unexplained.clamp(EXPLAINED_FRACTION * distances, distances)
        excess = distances - CHANNEL_NOISE_S / duration_s
        array_excess = (
            (distances - excess.clamp(min=0) - ARRAY_NOISE_S / duration_s - ARRAY_MARGIN) * weights
        ).sum(-1, keepdim=True)
        return RELEARNING_S / excess.maximum(array_excess).clamp(min=1e-12)
