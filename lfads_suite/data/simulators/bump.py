"""A bump of activity that holds a remembered angle, and drifts during the delay."""

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators._population import simulate_population

REPORT_NOISE = 0.1  # radians


def simulate_bump(
    n_trials: int = 400,
    n_bins: int = 30,
    n_channels: int = 80,
    n_conditions: int = 8,
    bin_s: float = 0.1,
    rate_hz: float = 20.0,
    diffusion: float = 0.04,
    seed: int = 0,
) -> Recording:
    """Condition k has its target at 2πk / `n_conditions`. `diffusion` is in rad² a second.

    The latents are the cosine and sine of the bump's angle, and `behavior` those of the reported angle.
    """
    rng = np.random.default_rng(seed)
    condition = np.arange(n_trials) % n_conditions
    drift = np.cumsum(rng.normal(size=(n_trials, n_bins)), axis=1) * np.sqrt(max(diffusion, 0) * bin_s)
    angle = 2 * np.pi * condition[:, None] / n_conditions + drift
    reported = angle[:, -1] + rng.normal(0, REPORT_NOISE, n_trials)
    preferred = rng.uniform(0, 2 * np.pi, n_channels)
    return Recording(
        **simulate_population(
            _make_unit_vectors(angle), 1.2 * _make_unit_vectors(preferred).T, rate_hz * bin_s, rng
        ),
        bin_s=bin_s,
        behavior=np.repeat(_make_unit_vectors(reported)[:, None], n_bins, axis=1),
        condition=condition,
        session="bump",
    )


def _make_unit_vectors(angle: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1)
