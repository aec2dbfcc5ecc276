"""Two angles that drift and diffuse around a torus."""

from functools import partial

import numpy as np

from lfads_suite.data.simulators.manifolds import Manifold, simulate_manifold


def _embed(state: np.ndarray) -> np.ndarray:
    around, through = state[..., 0], state[..., 1]
    radius = 1 + 0.5 * np.cos(through)
    return np.stack([radius * np.cos(around), radius * np.sin(around), 0.5 * np.sin(through)], axis=-1)


MANIFOLD = Manifold(
    "torus", _embed, decay=(1.0, 1.0), drift=(0.12, 0.3), step=(0.08, 0.1), initial_std=(np.pi, np.pi)
)
simulate_torus = partial(simulate_manifold, MANIFOLD)
