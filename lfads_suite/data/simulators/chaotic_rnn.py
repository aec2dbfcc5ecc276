"""Poisson spikes from a chaotic rate network that gets one pulse a trial (Sussillo et al. 2016).

tau dy/dt = -y + gain W tanh(y) + B q(t), with W ~ N(0, 1 / N), B ~ N(0, 1) and q a pulse one bin long.
"""

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators.lorenz import sample_poisson_counts

TAU_S = 0.025
MAX_STEP_S = 0.005
PULSE_AMPLITUDE = 2.0  # the jump in y, in units of B


def pulse_bins(n_trials: int = 800, n_bins: int = 100, seed: int = 0) -> np.ndarray:
    """[trial]: the first bin that the pulse affects, in the middle half of the trial."""
    return np.random.default_rng([seed, 1]).integers(n_bins // 4, max(1, 3 * n_bins // 4), n_trials)


def simulate_chaotic_rnn(
    n_trials: int = 800,
    n_bins: int = 100,
    n_channels: int = 50,
    n_conditions: int = 80,
    bin_s: float = 0.01,
    gain: float = 1.5,
    max_rate_hz: float = 30.0,
    seed: int = 0,
) -> Recording:
    """Each condition is one initial state. The pulse is in no field: `pulse_bins` gives its times."""
    rng = np.random.default_rng(seed)
    weights = gain * rng.normal(size=(n_channels, n_channels)) / np.sqrt(n_channels)
    input_weights = PULSE_AMPLITUDE * rng.normal(size=n_channels)
    condition = np.arange(n_trials) % n_conditions
    state = rng.normal(size=(n_conditions, n_channels))[condition]
    pulses = pulse_bins(n_trials, n_bins, seed)

    n_steps = int(np.ceil(bin_s / MAX_STEP_S))
    rates = np.empty((n_trials, n_bins, n_channels), np.float32)
    for t in range(n_bins):
        state[pulses == t] += input_weights
        rates[:, t] = (np.tanh(state) + 1) / 2 * max_rate_hz * bin_s
        for _ in range(n_steps):
            state += bin_s / n_steps / TAU_S * (np.tanh(state) @ weights - state)
    return Recording(
        neural=sample_poisson_counts(rates, rng),
        bin_s=bin_s,
        condition=condition,
        true_rates=rates,
        session="chaotic_rnn",
    )
