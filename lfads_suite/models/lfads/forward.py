"""Filtering with a causal LFADS, whose forward-only encoder takes one recurrent step a bin."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.models.lfads.causal import roll_out_generator
from lfads_suite.models.lfads.network import Network
from lfads_suite.ops.gru import Generated


class ForwardState(NamedTuple):
    """The states of the three GRUs, each [1, width]."""

    encoder: Tensor
    controller: Tensor
    generator: Tensor


def make_forward_state(network: Network) -> ForwardState:
    """Return the state before the first bin, with the initial condition at its posterior mean."""
    assert network.controller is not None
    generator = network.compute_initial_state(network.ic_bias[None, : network.settings.ic_dim])
    initial = network.controller.encoder.initial[None], network.controller.initial[None], generator
    return ForwardState(*(tensor.detach() for tensor in initial))


def filter_forward(
    network: Network, state: ForwardState, x: Tensor, external_inputs: Tensor | None, horizon: int
) -> tuple[ForwardState, Generated]:
    """Run every trial of `x` [trial, time, width] from `state` through the posterior's mean.

    The next state is the first trial's, `horizon` bins before its end, as `LatentModel.run_filter` specifies.
    """
    (trial_count, bin_count, _), controller = x.shape, network.controller
    assert controller is not None
    backend = "reference" if bin_count == 1 else network.settings.backend  # one bin must be traceable
    encoded = network.encode_forward(x, external_inputs, state.encoder.expand(trial_count, -1), None, backend)
    noise = x.new_zeros(trial_count, bin_count, network.settings.inferred_input_dim)
    assert encoded.controller_drive is not None
    control = controller.in_loop(encoded.controller_drive, noise)._replace(initial=state.controller[0])
    initial = state.generator.expand(trial_count, -1)
    generated = network.run_generator(initial, bin_count, encoded.generator_drive, None, control, backend)
    last_bin = max(1, bin_count - horizon) - 1
    series = encoded.context, generated.control, generated.states
    state = ForwardState(*(values[:1, last_bin] for values in series))  # type: ignore[index]
    return state, _forecast(network, generated, external_inputs, horizon) if horizon else generated


def _forecast(
    network: Network, filtered: Generated, external_inputs: Tensor | None, horizon: int
) -> Generated:
    """Return each bin's estimate from the one `horizon` bins before it. The first `horizon` come from the prior."""
    (trial_count, bin_count, _), input_dim = filtered.states.shape, network.settings.inferred_input_dim
    prior_bins, origin_count = min(horizon, bin_count), max(0, bin_count - horizon)
    drive = network.project_external_inputs(
        None if external_inputs is None else external_inputs[:, :prior_bins]
    )
    prior = network.run_generator(
        make_forward_state(network).generator.expand(trial_count, -1), prior_bins, drive
    )
    prior_series = prior.states, prior.factors, prior.states.new_zeros(trial_count, prior_bins, input_dim)
    results = Generated(*(pad(values, (0, 0, 0, origin_count)) for values in prior_series))
    if origin_count:
        origins = Generated(*(values[:, :origin_count].flatten(0, 1)[:, None] for values in filtered[:3]))
        if external_inputs is not None:
            external_inputs = external_inputs[:, 1:].unfold(1, horizon, 1).flatten(0, 1).mT
        forecast = roll_out_generator(network, origins, external_inputs, horizon)
        for result, values in zip(results[:3], forecast[:3], strict=True):
            result[:, horizon:] = values[:, -1].unflatten(0, (trial_count, -1))
    return results
