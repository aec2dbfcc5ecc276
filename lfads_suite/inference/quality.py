"""`signal_quality`: whether the recent input fits the model, from 0 to 1. docs/streaming.md defines it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.inference.protocol import InferenceModel
from lfads_suite.nn.likelihoods import Gaussian

SMOOTHING = 0.25  # the weight of the latest bin in the running means
OUTLIER_STDS = 100.0
OUTLIER_FACTOR = 0.25  # each channel that is `OUTLIER_STDS` from its mean multiplies the quality by this
MAX_SQUARED_ERROR = 36.0  # of one channel, in training variances
HALF_QUALITY_ERROR = 8.0  # the mean squared error is about 0.5 on the training day, and 1 to 6 on other days
HALF_QUALITY_SURPRISAL = 30.0  # in nats, of a run of unchanged values; activity at a tenth makes it 3 nats
MAX_SPARSE_SURPRISAL, CONTINUOUS_SURPRISAL = 1.0, 5.0  # of one unchanged value


class QualityState(NamedTuple):
    previous: Tensor  # [channel]: the latest measured values
    channel_surprisal: Tensor  # [channel]: of the time since the value last changed
    array_surprisal: Tensor  # of the time since any value last changed
    error: Tensor  # the running mean of the squared error of the model's rates
    quality: Tensor  # the running mean, without the outliers' factor


class QualityMonitor:
    """Compares the bins of the session with index `session` with its training statistics, in the model's units."""

    def __init__(self, model: InferenceModel, session: int):
        trained, layout = model.layout.sessions[session], model.layout
        self._mean, variance = get_channel_moments(model, session)
        is_used = ~torch.tensor(trained.heldout) & (variance > 0)
        is_sparse = layout.support in ("counts", "nonnegative") and not trained.cleaning.is_digitized
        surprisal = torch.full_like(variance, CONTINUOUS_SURPRISAL)
        if is_sparse:
            # For Poisson counts the ratio is -log P(0). Pooling keeps a rare event from being a large error.
            surprisal = (self._mean.square() / variance).clamp(max=MAX_SPARSE_SURPRISAL)
            variance = (variance + variance[is_used].mean().nan_to_num()) / 2
        self._surprisal = surprisal.where(is_used, 0)
        self._weights = self._surprisal / self._surprisal.sum().clamp(min=1e-30)
        self._precision = variance.reciprocal().where(variance > 0, 0)
        limit = OUTLIER_STDS * (variance.sqrt() + (layout.support == "counts"))
        self._outlier_limit = limit.where(limit > 0, torch.inf)

    def make_initial_state(self) -> QualityState:
        zero = self._mean.new_zeros(())
        return QualityState(self._mean.clone(), torch.zeros_like(self._mean), zero, zero + 0, zero + 1)

    def step(
        self, state: QualityState, values: Tensor, shown: Tensor, rates: Tensor
    ) -> tuple[QualityState, Tensor]:
        """Return the next state and the quality. The tensors are [channel].

        Args:
            state: From `make_initial_state`, or from the previous step.
            values: The bin before artefacts are masked, with NaN where it is missing or held out.
            shown: 1 where the model received the value, and otherwise 0.
            rates: The model's estimate for the bin.
        """
        is_shown = shown > 0
        has_changed = is_shown & (values != state.previous)
        added = self._surprisal * shown
        channel_surprisal = (state.channel_surprisal + added).where(~has_changed, 0)
        array_surprisal = (state.array_surprisal + added.sum()).where(~has_changed.any(), 0)
        live_fraction = (
            self._weights * shown * _compute_discount(channel_surprisal / HALF_QUALITY_SURPRISAL)
        ).sum()

        errors = (values - rates).square() * self._precision
        errors = errors.where(errors < MAX_SQUARED_ERROR, MAX_SQUARED_ERROR) * shown  # NaN is replaced too
        error = state.error.lerp(errors.sum() / shown.sum().clamp(min=1), SMOOTHING)
        fit = _compute_discount(array_surprisal / HALF_QUALITY_SURPRISAL) * _compute_discount(
            error / HALF_QUALITY_ERROR
        )
        quality = state.quality.lerp(live_fraction * fit, SMOOTHING)

        outlier_count = ((values - self._mean).abs() > self._outlier_limit).sum(dtype=values.dtype)
        previous = values.where(is_shown, state.previous)
        next_state = QualityState(previous, channel_surprisal, array_surprisal, error, quality)
        return next_state, (quality * OUTLIER_FACTOR**outlier_count).clamp(0, 1)


def find_dead_channels(state: QualityState, values: Tensor) -> Tensor:
    """Return [channel]: whether `values` continue a run of one value that is too long for a working channel."""
    is_unchanged = values == state.previous
    is_array_dead = (state.array_surprisal > HALF_QUALITY_SURPRISAL) & (is_unchanged | values.isnan()).all()
    return is_unchanged & ((state.channel_surprisal > HALF_QUALITY_SURPRISAL) | is_array_dead)


def _compute_discount(ratio: Tensor) -> Tensor:
    """Return 1 / (1 + ratio ** 4): 0.94 at a `ratio` of 0.5, 0.5 at 1 and 0.06 at 2."""
    return (ratio.square().square() + 1).reciprocal()


def get_channel_moments(model: InferenceModel, session: int) -> tuple[Tensor, Tensor]:
    """Return the training mean and variance [channel]. Without stored statistics, they are the model's own."""
    trained, likelihood = model.layout.sessions[session], model.likelihood
    channels = slice(len(trained.heldout))
    if trained.statistics:
        moments = torch.tensor([trained.statistics.mean, trained.statistics.std], dtype=torch.float32)
        mean, std = moments / trained.cleaning.count_unit
        return mean, std.square()
    if isinstance(likelihood, Gaussian):
        return likelihood.location[session, channels], likelihood.scale[session, channels].square()
    nothing = torch.zeros(1, 1, model.layout.n_channels, dtype=torch.float32)
    inputs = nothing.new_tensor([[model.layout.input_mean]]) if model.layout.n_inputs else None
    batch = Batch.unscored(nothing, nothing, torch.tensor([session]), inputs)
    mean = model.step(model.make_initial_state(session), batch)[1]["rates"][0, 0, channels]
    return mean, mean if likelihood.for_counts else mean.square()
