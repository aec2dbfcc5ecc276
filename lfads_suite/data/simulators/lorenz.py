"""Poisson spikes driven by the three states of a Lorenz system."""

import numpy as np

from lfads_suite.data.recording import Recording

TIME_PER_SECOND = 2.0  # Lorenz time units: an orbit takes about a third of a second
MAX_STEP = 0.005


def simulate_lorenz(
    n_trials: int = 400,
    n_bins: int = 100,
    n_channels: int = 40,
    n_conditions: int = 40,
    bin_s: float = 0.01,
    rate_hz: float = 15.0,
    seed: int = 0,
) -> Recording:
    """Each condition starts at its own point on the attractor. Behaviour is a linear view of the state."""
    rng = np.random.default_rng(seed)
    state = _integrate(rng.normal([0, 0, 25], 8, (n_conditions, 3)), 3.0)
    paths = np.empty((n_conditions, n_bins, 3))
    for t in range(n_bins):
        paths[:, t] = state
        state = _integrate(state, TIME_PER_SECOND * bin_s)
    paths = (paths - [0.0, 0.0, 23.5]) / [7.9, 9.0, 8.6]  # the attractor's mean and standard deviation

    loadings = rng.normal(size=(3, n_channels))
    loadings *= 0.8 / np.linalg.norm(loadings, axis=0)
    rates = np.exp(paths @ loadings)
    rates *= rate_hz * bin_s / rates.mean(axis=(0, 1))
    behavior = paths @ np.linalg.qr(rng.normal(size=(3, 2)))[0]

    condition = np.arange(n_trials) % n_conditions
    true_rates = rates.astype(np.float32)[condition]
    return Recording(
        neural=sample_poisson_counts(true_rates, rng),
        bin_s=bin_s,
        behavior=behavior[condition],
        condition=condition,
        true_rates=true_rates,
        true_latents=paths[condition],
        session="lorenz",
    )


def sample_poisson_counts(rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Drawn a trial at a time, so that no int64 copy of the whole recording is made."""
    counts = np.empty(rates.shape, np.float32)
    for trial, trial_rates in zip(counts, rates, strict=True):
        trial[:] = rng.poisson(trial_rates)
    return counts


def _compute_velocity(state: np.ndarray) -> np.ndarray:
    x, y, z = state.T
    return np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)


def _integrate(state: np.ndarray, duration: float) -> np.ndarray:
    """Midpoint steps on [condition, 3] states."""
    n_steps = int(np.ceil(duration / MAX_STEP))
    step = duration / n_steps
    for _ in range(n_steps):
        state = state + step * _compute_velocity(state + step / 2 * _compute_velocity(state))
    return state
