"""Scoring series of manifold factors against the data, through the decoder.

Each series is a term of the loss: the forecasts 1, 2, ... bins ahead, then perhaps the smoother's estimate.
They go through the decoder together, as [trial, term, time, ...], since large products are the fastest.
"""

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.nn.likelihoods import Gaussian, Likelihood, Poisson
from lfads_suite.nn.mlp import Mlp
from lfads_suite.nn.sessions import gather_rows
from lfads_suite.ops import dense, losses


def compute_loss(
    decoder: Mlp,
    likelihood: Likelihood,
    manifolds: Tensor,
    hidden: Tensor | None,
    scales: Tensor,
    batch: Batch,
    use_reference: bool,
) -> tuple[Tensor, Tensor]:
    """Return the weighted negative log-kernels: the sum over terms of scale * total, and each term's detached mean.

    With `hidden` weights, the last term is the smoother's. `use_reference` selects one pass under plain autograd.
    """
    _, term_count, bin_count, _ = manifolds.shape
    values, session, forecast_count = batch.neural, batch.session, term_count - (hidden is not None)
    start_mask = values.new_ones(forecast_count, min(forecast_count, bin_count)).triu()[..., None]
    weights = losses.Weights(batch.observed, start_mask, hidden)
    weight_sums = weights.sum_over_time(*values.shape)
    is_fused = not use_reference and isinstance(likelihood, Gaussian | Poisson)
    is_squared_error = not use_reference and isinstance(likelihood, Gaussian)
    if is_squared_error:
        minimum, precision = _get_quadratic_coefficients(likelihood, session)
        values = likelihood.link(values, session)
        # Repeated over time, since torch is slow to broadcast along short rows.
        weights = weights.multiply(precision.detach().repeat(1, bin_count, 1))

    def sum_chunk(manifolds: Tensor, trials: slice, bins: slice) -> Tensor:
        """Return the weighted losses of a chunk, summed over time: [trial, term, channel]."""
        signal = decoder(manifolds.flatten(1, 2), session[trials]).unflatten(1, manifolds.shape[1:3])
        targets, chunk_weights = values[trials, bins], weights.select_chunk(trials, bins)
        if is_fused:
            return losses.FusedLosses.apply(signal, targets[:, None], chunk_weights, is_squared_error)
        kernels = likelihood.log_kernel(signal.transpose(0, 1), targets, session[trials]).transpose(0, 1)
        return -(kernels * chunk_weights.apply_(torch.ones_like(signal))).sum(2)

    if is_fused and dense.suits_mlp_kernel(manifolds, layers := decoder.get_weights()):
        from lfads_suite.ops.mlp import FusedMlpLoss

        network = dense.flatten_layers(layers, len(layers) - 1)
        total, sums = FusedMlpLoss.apply(manifolds, *network, values, weights, scales, is_squared_error)
    else:
        floats_per_bin = (
            0 if use_reference else term_count * sum(layer.bias.shape[1] for layer in decoder.layers)
        )
        parameters = [*decoder.parameters(), *likelihood.parameters()]
        total, sums = losses.sum_in_chunks(
            sum_chunk, manifolds, scales, parameters, values.shape[2], floats_per_bin
        )
    if is_squared_error:  # the minimum, and a zero that carries the precision's gradient
        remainder = weight_sums * minimum + sums * (precision / precision.detach() - 1)
        total, sums = total + scales.dot(remainder.sum((0, 2))), sums + remainder.detach()
    return total, sums.sum((0, 2)) / weight_sums.sum((0, 2)).clamp(min=1)


def _get_quadratic_coefficients(likelihood: Likelihood, session: Tensor) -> tuple[Tensor, Tensor]:
    """A Gaussian's negative log-kernel is minimum + precision * error² / 2. Return both, [trial or 1, 1, channel]."""
    errors = torch.arange(2.0, device=session.device)[None, :, None]
    kernels = likelihood.log_kernel(errors, gather_rows(likelihood.get_buffer("location"), session), session)
    at_zero, at_one = kernels.split(1, 1)
    return -at_zero, 2 * (at_zero - at_one)
