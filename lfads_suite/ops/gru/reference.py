"""LFADS's two time loops in plain torch. This file defines what every kernel must compute.

Every `3 * width` axis is ordered update gate, reset gate, candidate. Matrices are [in, out].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lfads_suite.ops.dense import linear

STATE_CLIP = 5.0


class DenseDrive(NamedTuple):
    """The controller's drive, left for the loop to compute so that it is never written out."""

    context: Tensor  # [trial, time, context]
    weight: Tensor  # [context + 1, 3 * controller]: the last row is the bias

    def compute(self) -> Tensor:
        """[trial, time, 3 * controller]."""
        return linear(self.context, self.weight[:-1], self.weight[-1])


class Controller(NamedTuple):
    """Everything that the controller adds to the generator's loop."""

    drive: Any  # [trial, time, 3 * controller], bias included; `gru.generate` also takes a DenseDrive
    initial: Tensor  # [controller]
    recurrent: Tensor  # [controller, 3 * controller]
    from_factors: Tensor  # [factor, 3 * controller]
    to_posterior: Tensor  # [controller, 2 * input]: means, then log variances
    posterior_bias: Tensor  # [2 * input]
    to_generator: Tensor  # [input, 3 * generator]
    noise: Tensor  # [trial, time, input]: standard normal; takes no gradient


class SparseDrive(NamedTuple):
    """An encoder's drive, left for the loop to compute so that it can skip the zeros of x."""

    x: Tensor  # [trial, time, input]; takes no gradient
    table: Tensor  # [input + time, 2, 3 * width]: a weight for each input, then a bias for each bin

    def compute(self) -> Tensor:
        """[trial, time, 2, 3 * width]."""
        weight, bias = self.table.split([self.x.shape[2], self.x.shape[1]])
        return torch.tensordot(self.x, weight, dims=1) + bias


class Generated(NamedTuple):
    states: Tensor  # [trial, time, generator]
    factors: Tensor  # [trial, time, factor]
    posterior: Tensor  # [trial, time, 2 * input]; the last axis is empty without a controller
    control: Tensor | None = None  # [trial, time, controller]: the controller's states; they take no gradient


def gru_cell(state: Tensor, drive: Tensor, recurrent: Tensor) -> Tensor:
    """One step. Unlike `torch.nn.GRU`, the reset gate acts before the product."""
    width = state.shape[-1]
    gates = torch.sigmoid(drive[..., : 2 * width] + state @ recurrent[..., : 2 * width])
    update, reset = gates.chunk(2, dim=-1)
    candidate = torch.tanh(drive[..., 2 * width :] + (reset * state) @ recurrent[..., 2 * width :])
    return (update * state + (1 - update) * candidate).clamp(-STATE_CLIP, STATE_CLIP)


def encode(drive: Tensor, recurrent: Tensor, initial: Tensor, lengths: Tensor) -> Tensor:
    """A bidirectional GRU. Direction 0 runs forward in time and direction 1 backward.

    Bins at or past a trial's length leave the state as it is, so `states[:, -1, 0]` and
    `states[:, 0, 1]` are the final states whatever the padding.

    drive [trial, time, 2, 3 * width], recurrent [2, width, 3 * width], initial [2, width],
    lengths [trial] int64 -> states [trial, time, 2, width]
    """
    trials, bins = drive.shape[:2]
    directions = []
    for direction, order in enumerate((range(bins), reversed(range(bins)))):
        drives = drive[:, :, direction].unbind(1)
        state = initial[direction].expand(trials, -1)
        states = [state] * bins
        for t in order:
            stepped = gru_cell(state, drives[t], recurrent[direction])
            state = states[t] = torch.where((t < lengths)[:, None], stepped, state)
        directions.append(torch.stack(states, dim=1))
    return torch.stack(directions, dim=2)


def generate(
    initial: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    to_factors: Tensor,
    bins: int,
    drive: Tensor | None = None,
    dropout: Tensor | None = None,
    controller: Controller | None = None,
) -> Generated:
    """The generator, with the controller in its loop if there is one.

    initial [trial, generator], recurrent [generator, 3 * generator], bias [3 * generator],
    to_factors [generator, factor], drive [trial, time, 3 * generator] from known inputs,
    dropout [trial, time, generator]: multiplies the states on their way to the factors; takes no gradient.
    """
    state, factors = initial, initial @ to_factors
    posterior = control = initial[:, :0]
    external_drives = None if drive is None else drive.unbind(1)
    if controller is not None:
        context = controller.drive.unbind(1)
        control = controller.initial.expand(len(initial), -1)
    steps = []
    for t in range(bins):
        total = bias if external_drives is None else bias + external_drives[t]
        if controller is not None:
            control = gru_cell(control, context[t] + factors @ controller.from_factors, controller.recurrent)
            posterior = control @ controller.to_posterior + controller.posterior_bias
            mean, log_variance = posterior.chunk(2, dim=-1)
            inferred_input = mean + torch.exp(log_variance / 2) * controller.noise[:, t]
            total = total + inferred_input @ controller.to_generator
        state = gru_cell(state, total, recurrent)
        factors = (state if dropout is None else state * dropout[:, t]) @ to_factors
        steps.append((state, factors, posterior, control.detach()))
    return Generated(*(torch.stack(column, dim=1) for column in zip(*steps, strict=True)))
