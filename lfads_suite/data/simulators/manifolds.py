"""Linear dynamics in the coordinates of a curved surface, seen through many noisy channels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lfads_suite.data.recording import Recording


class Manifold(NamedTuple):
    """state[t + 1] = decay * state[t] + drift + step * N(0, 1), starting from initial_std * N(0, 1)."""

    name: str
    embed: Callable[[np.ndarray], np.ndarray]  # states [..., n] -> points [..., 3], of about unit size
    decay: tuple[float, ...]
    drift: tuple[float, ...]
    step: tuple[float, ...]
    initial_std: tuple[float, ...]


def loadings(n_channels: int, seed: int) -> np.ndarray:
    """[3, channel]: each channel reads the point along a direction of its own."""
    directions = np.random.default_rng([seed, 0]).normal(size=(3, n_channels))
    return directions / np.linalg.norm(directions, axis=0)


def simulate_manifold(
    manifold: Manifold,
    n_trials: int = 250,
    n_bins: int = 100,
    n_channels: int = 40,
    noise: float = 0.5,
    bin_s: float = 0.02,
    seed: int = 0,
) -> Recording:
    """The point in three dimensions is both the true latent and the behaviour."""
    rng = np.random.default_rng([seed, 1])
    states = rng.normal(size=(n_trials, n_bins, len(manifold.decay)))
    states[:, 0] *= manifold.initial_std
    for t in range(1, n_bins):
        states[:, t] = manifold.decay * states[:, t - 1] + manifold.drift + manifold.step * states[:, t]
    points = manifold.embed(states).astype(np.float32)
    signal = points @ loadings(n_channels, seed).astype(np.float32)
    return Recording(
        neural=signal + noise * rng.standard_normal(signal.shape, np.float32),
        bin_s=bin_s,
        behavior=points,
        true_rates=signal,
        true_latents=points,
        session=manifold.name,
    )
