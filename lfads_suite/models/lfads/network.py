"""LFADS between its read-in and its read-out: the part that sessions share. Matrices are [in, out]."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from lfads_suite.models.lfads.settings import LfadsSettings
from lfads_suite.models.lfads.steps import count_steps, interpolate_steps, pool_bins, repeat_steps
from lfads_suite.nn.priors import AutoregressivePrior
from lfads_suite.ops import gru
from lfads_suite.ops.backends import Backend
from lfads_suite.ops.dense import linear
from lfads_suite.ops.masks import dropout_mask
from lfads_suite.ops.sparse import SparseInput

FIRST_POSTERIOR_VARIANCE = 0.1  # of the prior's: noise at the start would mask the encoders' signal


class InputProjections(NamedTuple):
    """Each bin's input, projected for the GRUs. Overlapping windows share it."""

    ic_encoder: Any  # [trial, time, 2, 3 * width], or a SparseDrive
    ci_encoder: Any  # likewise; None without a controller
    generator: Tensor | None  # [trial, time, 3 * generator], from known inputs


class Encoded(NamedTuple):
    ic_mean: Tensor  # [trial, ic]
    ic_log_variance: Tensor  # [trial, ic]
    controller_drive: Tensor | gru.DenseDrive | None  # [trial, time, 3 * controller]
    generator_drive: Tensor | None  # [trial, time, 3 * generator], from known inputs
    context: Tensor | None = None  # [trial, time, encoder]: the states of a forward-only encoder


def _make_matrix(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / max(shape[-2], 1) ** 0.5)


def _make_gru_bias(width: int, memory_bins: float) -> Tensor:
    """Update gates start with time constants from two bins to `memory_bins`, whatever the bin width."""
    return pad(torch.linspace(0, math.log(max(memory_bins - 1, 2)), width), (0, 2 * width))


def _apply_dropout(values: Tensor, rate: Tensor | None) -> Tensor:
    return values if rate is None else values * dropout_mask(values.shape, rate)


class Encoder(nn.Module):
    initial: Tensor

    def __init__(self, n_in: int, width: int, memory_bins: float):
        super().__init__()
        self.weight = _make_matrix(n_in, 6 * width)
        self.bias = nn.Parameter(_make_gru_bias(width, memory_bins).repeat(2))
        self.recurrent = _make_matrix(2, width, 3 * width)
        # Starting from zero makes the backward states in padding equal to those beyond a trial's end.
        self.register_buffer("initial", torch.zeros(2, width), persistent=False)

    def drive(self, x: Tensor | SparseInput) -> Tensor | gru.SparseDrive:
        """[trial, time, in] -> [trial, time, direction, 3 * width]."""
        if isinstance(x, Tensor):
            return linear(x, self.weight, self.bias).unflatten(-1, (2, -1))
        biases = linear(-x.offset, self.weight, self.bias).expand(x.values.shape[1], -1)
        return gru.SparseDrive(x.values, torch.cat([self.weight, biases]).unflatten(-1, (2, -1)))

    def forward(
        self, drive: Tensor | gru.SparseDrive, lengths: Tensor, backend: Backend, final_only: bool = False
    ) -> Tensor:
        """[trial, time (unless `final_only`), direction, width]."""
        return gru.encode(drive, self.recurrent, self.initial, lengths, backend, final_only)


class ForwardEncoder(nn.Module):
    """A GRU that reads forward in time only. It runs on the generator's loop, which takes an initial state."""

    initial: Tensor

    def __init__(self, n_in: int, width: int, memory_bins: float):
        super().__init__()
        self.weight = _make_matrix(n_in, 3 * width)
        self.bias = nn.Parameter(_make_gru_bias(width, memory_bins))
        self.recurrent = _make_matrix(width, 3 * width)
        self.register_buffer("initial", torch.zeros(width), persistent=False)

    def forward(
        self, x: Tensor, initial: Tensor, projection: Tensor, dropout: Tensor | None, backend: Backend
    ) -> gru.Generated:
        """Run from `initial` [trial, width]. The result's `factors` are its states times `projection`."""
        mask = None if dropout is None else dropout_mask((*x.shape[:2], initial.shape[-1]), dropout)
        drive = linear(x, self.weight)
        return gru.generate(
            initial, self.recurrent, self.bias, projection, x.shape[1], drive, mask, None, backend
        )


class Controller(nn.Module):
    def __init__(self, n_in: int, settings: LfadsSettings, memory_bins: float):
        super().__init__()
        width, n_inputs = settings.controller_dim, settings.inferred_input_dim
        context_dim = settings.ci_encoder_dim + (
            settings.ic_encoder_dim if settings.causal else settings.ci_encoder_dim
        )
        self.encoder: Any = (
            ForwardEncoder(n_in, context_dim, memory_bins)
            if settings.causal
            else Encoder(n_in, settings.ci_encoder_dim, memory_bins)
        )
        self.from_context = _make_matrix(context_dim, 3 * width)
        self.bias = nn.Parameter(_make_gru_bias(width, memory_bins))
        self.initial = nn.Parameter(torch.zeros(width))
        self.recurrent = _make_matrix(width, 3 * width)
        self.from_factors = _make_matrix(settings.factor_dim, 3 * width)
        self.to_posterior = _make_matrix(width, 2 * n_inputs)
        self.posterior_bias = _make_posterior_bias(n_inputs, settings.input_prior_variance)
        self.to_generator = _make_matrix(n_inputs, 3 * settings.generator_dim)
        self.prior = AutoregressivePrior(n_inputs, settings.input_prior_bins, settings.input_prior_variance)

    def drive(self, states: Tensor, lag: int, dropout: Tensor | None) -> Tensor | gru.DenseDrive:
        """From the encoder's states [trial, time, direction, width]."""
        mask = None if dropout is None else dropout_mask(states.flatten(2).shape, dropout)
        context = gru.shift_directions(states, lag, mask)
        drive = gru.DenseDrive(context, torch.cat([self.from_context, self.bias[None]]))
        return drive if torch.is_grad_enabled() else drive.compute()  # inference reuses it for each sample

    def in_loop(self, drive: Tensor | gru.DenseDrive, noise: Tensor) -> gru.Controller:
        return gru.Controller(drive, *(getattr(self, name) for name in gru.Controller._fields[1:-1]), noise)  # type: ignore[call-arg]


def _make_posterior_bias(width: int, prior_variance: float) -> nn.Parameter:
    return nn.Parameter(
        pad(torch.full((width,), math.log(FIRST_POSTERIOR_VARIANCE * prior_variance)), (width, 0))
    )


class Network(nn.Module):
    def __init__(self, n_in: int, n_known_inputs: int, bin_s: float, settings: LfadsSettings):
        super().__init__()
        self.settings = settings
        self.step_bins = 1 if settings.step_bins == "auto" else settings.step_bins
        width, memory_bins = settings.generator_dim, settings.memory_s / bin_s / self.step_bins
        n_in += n_known_inputs
        if (
            not settings.causal
        ):  # nothing precedes the first bin, so a causal model's trials share one posterior
            self.ic_encoder = Encoder(n_in, settings.ic_encoder_dim, memory_bins)
            self.to_ic = _make_matrix(2 * settings.ic_encoder_dim, 2 * settings.ic_dim)
        self.ic_bias = _make_posterior_bias(settings.ic_dim, settings.ic_prior_variance)
        self.to_initial_state = _make_matrix(settings.ic_dim, width)
        self.initial_state_bias = nn.Parameter(torch.zeros(width))
        self.recurrent = _make_matrix(width, 3 * width)
        self.bias = nn.Parameter(_make_gru_bias(width, memory_bins))
        self.from_known_inputs = _make_matrix(n_known_inputs, 3 * width) if n_known_inputs else None
        self.to_factors = _make_matrix(width, settings.factor_dim)
        self.controller = Controller(n_in, settings, memory_bins) if settings.inferred_input_dim else None

    def encode(
        self,
        x: Tensor | SparseInput,
        external_inputs: Tensor | None,
        lengths: Tensor,
        dropout: Tensor | None = None,
    ) -> Encoded:
        """x [trial, time, in] is read up to `lengths`; external_inputs [trial, time, m] also drives the generator."""
        if self.settings.causal:
            assert isinstance(x, Tensor) and self.controller is not None
            initial = self.controller.encoder.initial.expand(len(x), -1)
            return self.encode_forward(x, external_inputs, initial, dropout, self.settings.backend)
        if self.step_bins > 1:
            assert isinstance(x, Tensor)
            (x, lengths), external_inputs = pool_bins(x, lengths, self.step_bins), None
        return self.encode_projections(self.project_inputs(x, external_inputs), lengths, dropout)

    def encode_forward(
        self,
        x: Tensor,
        external_inputs: Tensor | None,
        initial: Tensor,
        dropout: Tensor | None,
        backend: Backend,
    ) -> Encoded:
        """Encode for a causal model, from the encoder's state `initial` [trial, encoder]."""
        controller = self.controller
        assert controller is not None
        x = x if external_inputs is None else torch.cat([x, external_inputs], dim=-1)
        encoded = controller.encoder(x, initial, controller.from_context, dropout, backend)
        mean, log_variance = self.ic_bias.expand(len(x), -1).chunk(2, dim=-1)
        generator_drive = self.project_external_inputs(external_inputs)
        return Encoded(mean, log_variance, encoded.factors + controller.bias, generator_drive, encoded.states)

    def project_inputs(self, x: Tensor | SparseInput, external_inputs: Tensor | None) -> InputProjections:
        if external_inputs is not None and isinstance(x, SparseInput):
            x = SparseInput(
                torch.cat([x.values, external_inputs], dim=-1), pad(x.offset, (0, external_inputs.shape[-1]))
            )
        elif external_inputs is not None and isinstance(x, Tensor):
            x = torch.cat([x, external_inputs], dim=-1)
        context = None if self.controller is None else self.controller.encoder.drive(x)
        return InputProjections(
            self.ic_encoder.drive(x), context, self.project_external_inputs(external_inputs)
        )

    def encode_projections(
        self, projections: InputProjections, lengths: Tensor, dropout: Tensor | None = None
    ) -> Encoded:
        settings = self.settings
        summary = self.ic_encoder(projections.ic_encoder, lengths, settings.backend, final_only=True).flatten(
            1
        )
        mean, log_variance = linear(_apply_dropout(summary, dropout), self.to_ic, self.ic_bias).chunk(
            2, dim=-1
        )
        drive = None
        if self.controller is not None:
            states = self.controller.encoder(projections.ci_encoder, lengths, settings.backend)
            drive = self.controller.drive(states, settings.context_lag, dropout)
        return Encoded(mean, log_variance, drive, projections.generator)

    def project_external_inputs(self, external_inputs: Tensor | None) -> Tensor | None:
        return (
            None
            if external_inputs is None or self.from_known_inputs is None
            else linear(external_inputs, self.from_known_inputs)
        )

    def compute_initial_state(self, ic: Tensor) -> Tensor:
        return linear(ic, self.to_initial_state, self.initial_state_bias)

    def generate(
        self, encoded: Encoded, ic_noise: Tensor, input_noise: Tensor, dropout: Tensor | None = None
    ) -> gru.Generated:
        """ic_noise [trial or 1, ic] and input_noise [trial, time, input] are standard normal, or zero."""
        ic = torch.addcmul(encoded.ic_mean, torch.exp(encoded.ic_log_variance / 2), ic_noise)
        state = self.compute_initial_state(ic)
        bins, input_noise = input_noise.shape[1], input_noise[:, :: self.step_bins]
        mask = None if dropout is None else dropout_mask((*input_noise.shape[:2], state.shape[-1]), dropout)
        controller = None
        if self.controller is not None and encoded.controller_drive is not None:
            controller = self.controller.in_loop(encoded.controller_drive, input_noise)
        return self.run_generator(state, bins, encoded.generator_drive, mask, controller)

    def run_generator(
        self,
        state: Tensor,
        bins: int,
        drive: Tensor | None,
        mask: Tensor | None = None,
        controller: gru.Controller | None = None,
        backend: Backend | None = None,
    ) -> gru.Generated:
        """Return the series for `bins` bins. `drive`, `mask` and `controller` have one entry for each step."""
        to_factors, step_bins = normalize(self.to_factors, dim=0), self.step_bins
        weights, step_count = (self.recurrent, self.bias, to_factors), count_steps(bins, step_bins)
        generated = gru.generate(
            state, *weights, step_count, drive, mask, controller, backend or self.settings.backend
        )
        if step_bins == 1:
            return generated
        return gru.Generated(
            interpolate_steps(state, generated.states, step_bins, bins),
            interpolate_steps(state @ to_factors, generated.factors, step_bins, bins),
            repeat_steps(generated.posterior, step_bins, bins),
        )
