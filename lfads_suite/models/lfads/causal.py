"""Causal inference for LFADS, whose encoders are bidirectional: each bin ends a window of its own past."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lfads_suite.models.lfads.network import Encoded, InputProjections, Network
from lfads_suite.models.lfads.steps import count_steps
from lfads_suite.ops.gru import Generated

CHUNK_BINS = 8192  # in one pass over windows


class WindowState(NamedTuple):
    history: Tensor  # [1, window - 1, width]: the network's inputs in the previous bins, latest last
    bin_count: Tensor  # [1] int64: how many of those bins exist; the rest is padding


def make_window_state(network: Network, window_bins: int) -> WindowState:
    weight = network.ic_encoder.weight
    return WindowState(weight.new_zeros(1, window_bins - 1, len(weight)), weight.new_zeros(1).long())


def filter_windows(
    network: Network, state: WindowState, x: Tensor, external_inputs: Tensor | None, horizon: int
) -> tuple[WindowState, Generated]:
    """Estimate each bin from the window that ends `horizon` bins before it; see `LatentModel.run_filter`."""
    (trial_count, bin_count, width), history_bins = x.shape, state.history.shape[1]
    x = x if external_inputs is None else torch.cat([x, external_inputs], -1)
    series = torch.cat([state.history.expand(trial_count, -1, -1), x], 1)
    past_count, consumed = state.bin_count, max(1, bin_count - horizon)
    history = series[:1, consumed : consumed + history_bins]
    state = WindowState(history, (past_count + consumed).clamp(max=history_bins))
    if bin_count == 1 and not horizon:  # a window of fixed shape, with the padding moved to its end
        positions = torch.arange(history_bins, 2 * history_bins + 1, device=x.device) - past_count
        window = series.index_select(1, positions % (history_bins + 1)).tensor_split([width], -1)
        encoded = network.encode(window[0], window[1], (past_count + 1).repeat(len(x)))
        generated = _generate_mean(network, encoded, history_bins + 1)
        return state, Generated(*(values.index_select(1, past_count) for values in generated[:3]))
    first_bin = int(past_count)
    x, external_inputs = series[:, history_bins - first_bin :].tensor_split([width], -1)
    return state, _predict_sliding_window(network, history_bins + 1, x, external_inputs, horizon, first_bin)


def _predict_sliding_window(
    network: Network, window_bins: int, x: Tensor, external_inputs: Tensor, horizon: int, first_bin: int
) -> Generated:
    """Return the estimates of the bins from `first_bin` on. The first `horizon` come from the prior's mean."""
    (trial_count, bin_count, _), settings = x.shape, network.settings
    widths = settings.generator_dim, settings.factor_dim, settings.inferred_input_dim
    results = Generated(*(x.new_zeros(trial_count, bin_count - first_bin, width) for width in widths))
    if prior_bins := min(horizon, bin_count - first_bin):
        drive = network.project_external_inputs(external_inputs[:, first_bin : first_bin + prior_bins])
        prior = network.run_generator(network.initial_state_bias.expand(trial_count, -1), prior_bins, drive)
        results.states[:, :prior_bins], results.factors[:, :prior_bins] = prior.states, prior.factors

    span = max(window_bins, CHUNK_BINS // trial_count)  # the bins whose projections are in memory at once
    for start in range(first_bin, bin_count - horizon, span):
        origin, stop = max(0, start - window_bins + 1), min(start + span, bin_count - horizon)
        values, is_pooled = x[:, origin:stop].contiguous(), network.step_bins > 1
        # Windows can share the projections unless their steps begin at different bins.
        projections = () if is_pooled else network.project_inputs(values, external_inputs[:, origin:stop])
        # Early bins have shorter windows, each of its own length; all later bins share the full length.
        for length in range(min(start + 1, window_bins), min(stop, window_bins) + 1):
            window_count = stop - origin - window_bins + 1 if length == window_bins else 1
            indices = torch.arange(trial_count * window_count, device=x.device)
            for index in indices.split(max(1, CHUNK_BINS // (length + horizon))):
                trial, first = index // window_count, index % window_count
                lengths, end = torch.full_like(trial, length), origin + first + length
                windows: list[Any] = [
                    _gather_windows(series, trial, first, length) for series in projections or [values]
                ]
                if is_pooled:
                    encoded = network.encode(windows[0], None, lengths)
                else:
                    encoded = network.encode_projections(InputProjections(*windows), lengths)
                generated = _generate_mean(network, encoded, length)
                if horizon:
                    future_inputs = _gather_windows(external_inputs, trial, end, horizon)
                    generated = roll_out_generator(network, generated, future_inputs, horizon)
                for result, series, width in zip(results[:3], generated[:3], widths, strict=True):
                    result[trial, end + horizon - 1 - first_bin] = series[:, -1, :width]
    return results


def _generate_mean(network: Network, encoded: Encoded, bin_count: int) -> Generated:
    """Run the generator on encoded windows through the posterior's mean."""
    zeros = encoded.ic_mean.new_zeros
    input_noise = zeros(len(encoded.ic_mean), bin_count, network.settings.inferred_input_dim)
    return network.generate(encoded, zeros(1), input_noise)


def roll_out_generator(
    network: Network, past: Generated, external_inputs: Tensor | None, bin_count: int
) -> Generated:
    """Run the generator alone from the end of `past`, with inferred inputs decaying as their prior expects."""
    posterior, drive = past.posterior[:, -1:], network.project_external_inputs(external_inputs)
    if network.controller is not None:
        steps = torch.arange(1, count_steps(bin_count, network.step_bins) + 1).to(posterior)
        decay = network.controller.prior.decay() ** steps[:, None]
        posterior = posterior[..., : network.settings.inferred_input_dim] * decay
        drive = posterior @ network.controller.to_generator + (0 if drive is None else drive)
    states, factors, *_ = network.run_generator(past.states[:, -1], bin_count, drive)
    return Generated(states, factors, posterior)


def _gather_windows(series: Tensor | None, trial: Tensor, first: Tensor, length: int) -> Tensor | None:
    """[trial, time, ...] -> [window, length, ...]. Whole rows are copied, which is far faster than indexing."""
    if series is None:
        return None
    rows = (trial * series.shape[1] + first)[:, None] + torch.arange(length, device=series.device)
    return series.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
