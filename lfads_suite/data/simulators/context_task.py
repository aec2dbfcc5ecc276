"""Context-dependent integration: motion and colour both arrive, and only the cued one is summed."""

import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.simulators._population import simulate_population

COHERENCES = (-1.0, -0.4, -0.15, 0.15, 0.4, 1.0)


def simulate_context_task(
    n_trials: int = 600,
    n_bins: int = 30,
    n_channels: int = 80,
    bin_s: float = 0.025,
    rate_hz: float = 30.0,
    seed: int = 0,
) -> Recording:
    """The latents are choice, motion, colour and context, along orthogonal directions of the log rates.

    `inputs` holds motion, colour and context (+1 cues motion), and `behavior` the choice (±1).
    """
    rng = np.random.default_rng(seed)
    motion, colour = rng.choice(np.array(COHERENCES), size=(2, n_trials))
    context = rng.choice([-1.0, 1.0], size=n_trials)
    noise = rng.normal(size=(n_trials, n_bins)) * 0.4 * np.sqrt(n_bins)
    evidence = np.cumsum(np.reshape(np.where(context > 0, motion, colour), (-1, 1)) + noise, axis=1) / n_bins
    choice = np.sign(evidence[:, -1])
    pulse = np.sin(np.pi * (np.arange(n_bins) + 0.5) / n_bins) ** 2
    steady = np.ones(n_bins)
    latents = np.stack(
        [
            np.tanh(3 * evidence),
            np.outer(motion, pulse),
            np.outer(colour, pulse),
            np.outer(context, steady / 2),
        ],
        axis=-1,
    )
    left, _, right = np.linalg.svd(rng.normal(size=(4, n_channels)), full_matrices=False)
    return Recording(
        **simulate_population(latents, 0.3 * np.sqrt(n_channels) * left @ right, rate_hz * bin_s, rng),
        bin_s=bin_s,
        inputs=np.stack([np.outer(values, steady) for values in (motion, colour, context)], axis=-1),
        input_names=["motion", "colour", "context"],
        behavior=np.outer(choice, steady)[..., None],
        condition=2 * (context > 0) + (choice > 0),
        session="context_task",
    )
