"""Short sessions of one task, each with its own neurons, its own number of trials and its own trial length."""

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators._population import simulate_population
from lfads_suite.data.simulators.lorenz import simulate_lorenz


def simulate_sessions(
    n_sessions: int = 6,
    n_trials: int = 40,
    n_bins: int = 40,
    n_channels: int = 24,
    n_conditions: int = 8,
    bin_s: float = 0.02,
    rate_hz: float = 10.0,
    seed: int = 0,
) -> list[Recording]:
    """All see one Lorenz system. The sizes are the largest session's; others are up to a quarter smaller."""
    task = simulate_lorenz(n_trials, n_bins, 1, n_conditions, bin_s, rate_hz, seed)
    rng, sessions = np.random.default_rng([seed, 1]), []
    for index in range(n_sessions):
        fractions = rng.uniform(0.75, 1, 3) if index else 1
        trial_count, bin_count, channel_count = np.ceil(
            np.multiply((n_trials, n_bins, n_channels), fractions)
        ).astype(int)
        loadings = rng.normal(size=(3, channel_count))
        loadings *= 0.8 / np.linalg.norm(loadings, axis=0)
        subset = task.select(slice(trial_count))
        fields = simulate_population(subset.true_latents[:, :bin_count], loadings, rate_hz * bin_s, rng)
        fields |= {"behavior": subset.behavior[:, :bin_count], "condition": subset.condition}
        sessions.append(Recording(**fields, bin_s=bin_s, session=f"session{index + 1}"))  # type: ignore[arg-type]
    return sessions
