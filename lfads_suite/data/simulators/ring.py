"""An angle that drifts and diffuses around a ring bent like a saddle."""

from functools import partial

import numpy as np

from lfads_suite.data.simulators.manifolds import Manifold, simulate_manifold


def _embed(state: np.ndarray) -> np.ndarray:
    angle = state[..., 0]
    return np.stack([np.cos(angle), np.sin(angle), np.sin(2 * angle)], axis=-1)


MANIFOLD = Manifold("ring", _embed, decay=(1.0,), drift=(0.2,), step=(0.1,), initial_std=(np.pi,))
simulate_ring = partial(simulate_manifold, MANIFOLD)
