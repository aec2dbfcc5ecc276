"""Tanh MLPs whose first or last layer may belong to a session."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lfads_suite.nn.sessions import SessionLinear
from lfads_suite.ops.dense import Layer, apply_layers


class Mlp(nn.Module):
    def __init__(self, widths: Sequence[int], outer: int, session_count: int, gain: float):
        """Layer `outer` (0 or -1) is next to the data: it has weights for each session, scaled by `gain`."""
        super().__init__()
        pairs = list(pairwise(widths))
        self.layers: Any = nn.ModuleList(
            SessionLinear(session_count, *pair, gain) if i == outer % len(pairs) else SessionLinear(1, *pair)
            for i, pair in enumerate(pairs)
        )

    def get_weights(self) -> list[Layer]:
        return [(layer.weight, layer.bias) for layer in self.layers]

    def forward(self, x: Tensor, session: Tensor) -> Tensor:
        """[trial, time, in] -> [trial, time, out]."""
        weights, hidden_count = self.get_weights(), len(self.layers) - 1
        if weights[-1][0].shape[0] > 1:
            return self.layers[-1](apply_layers(x, weights[:-1], hidden_count), session)
        if weights[0][0].shape[0] > 1:
            return apply_layers(self.layers[0](x, session).tanh(), weights[1:], hidden_count - 1)
        return apply_layers(x, weights, hidden_count)
