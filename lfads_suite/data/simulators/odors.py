"""Odour responses: a transient at onset, a fixed point while the odour lasts, a transient at offset."""

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators._population import simulate_population

# As fractions of the trial.
ONSET, OFFSET, TRANSIENT_PEAK = 0.1, 0.7, 0.05


def simulate_odors(
    n_trials: int = 150,
    n_bins: int = 80,
    n_channels: int = 60,
    n_conditions: int = 5,
    bin_s: float = 0.05,
    rate_hz: float = 15.0,
    seed: int = 0,
) -> Recording:
    """The odours' fixed points lie close together, and their transients far apart."""
    rng = np.random.default_rng(seed)
    time = np.arange(n_bins) / n_bins
    since = np.maximum(time[:, None] - [ONSET, OFFSET], 0) / TRANSIENT_PEAK  # [time, 2]
    onset, offset = (since**2 * np.exp(2 - 2 * since)).T
    plateau = (1 - np.exp(-since[:, 0])) * np.exp(-since[:, 1])
    directions = rng.normal(size=(3, n_conditions, 1, 6))
    fixed_points = 0.6 * rng.normal(size=6) + 0.3 * directions[0]
    paths = (
        plateau[:, None] * fixed_points + onset[:, None] * directions[1] + offset[:, None] * directions[2] / 2
    )
    condition = np.arange(n_trials) % n_conditions
    fields = simulate_population(paths[condition], rng.normal(0, 0.25, (6, n_channels)), rate_hz * bin_s, rng)
    return Recording(**fields, bin_s=bin_s, condition=condition, session="odors")
