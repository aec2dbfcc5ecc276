"""Rotations whose phase and amplitude are set by the preparatory state, as in motor cortex."""

from collections.abc import Sequence

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators._population import simulate_population


def simulate_rotations(
    n_trials: int = 320,
    n_bins: int = 50,
    n_channels: int = 60,
    n_conditions: int = 16,
    bin_s: float = 0.01,
    rate_hz: float = 30.0,
    frequencies_hz: Sequence[float] = (2.5, 1.0),
    rotating: bool = True,
    seed: int = 0,
) -> Recording:
    """Each frequency has a plane of two latents. Without `rotating`, the latents oscillate independently."""
    rng = np.random.default_rng(seed)
    planes = len(frequencies_hz)
    angle = 2 * np.pi * bin_s * np.arange(n_bins)[:, None] * np.asarray(frequencies_hz)  # [time, plane]

    def sample_rotation() -> np.ndarray:
        preparatory = rng.normal(size=(n_conditions, 1, planes, 2)) @ [1, 1j]
        return preparatory * np.exp(1j * angle)

    first = sample_rotation()
    second = first if rotating else sample_rotation()
    paths = np.stack([first.real, second.imag], axis=-1).reshape(n_conditions, n_bins, 2 * planes)
    # Orthogonal loadings keep the planes' circles round in the population.
    left, _, right = np.linalg.svd(rng.normal(size=(2 * planes, n_channels)), full_matrices=False)
    loadings = 0.4 * np.sqrt(n_channels / (2 * planes)) * left @ right
    condition = np.arange(n_trials) % n_conditions
    fields = simulate_population(paths[condition], loadings, rate_hz * bin_s, rng)
    return Recording(**fields, bin_s=bin_s, condition=condition, session="rotations")
