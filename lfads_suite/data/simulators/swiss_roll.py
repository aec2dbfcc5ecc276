"""A point that wanders along and across a rolled-up sheet."""

from functools import partial

import numpy as np

from lfads_suite.data.simulators.manifolds import Manifold, simulate_manifold


def _embed(state: np.ndarray) -> np.ndarray:
    angle, height = state[..., 0] + 3 * np.pi, state[..., 1]
    radius = angle / (3 * np.pi)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=-1)


MANIFOLD = Manifold(
    "swiss_roll", _embed, decay=(0.995, 0.98), drift=(0.0, 0.0), step=(0.2, 0.1), initial_std=(2.0, 0.5)
)
simulate_swiss_roll = partial(simulate_manifold, MANIFOLD)
