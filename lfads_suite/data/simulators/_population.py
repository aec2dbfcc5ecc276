"""Spiking neurons that read out a few latent variables."""

from typing import Any

import numpy as np

from lfads_suite.data.simulators.lorenz import sample_poisson_counts


def simulate_population(
    latents: np.ndarray, loadings: np.ndarray, counts_per_bin: float, rng: np.random.Generator
) -> dict[str, Any]:
    """`Recording` fields of log-linear Poisson neurons. latents [trial, time, k], loadings [k, channel]"""
    rates = np.exp(latents.astype(np.float32) @ loadings.astype(np.float32))
    rates *= counts_per_bin / rates.mean(axis=(0, 1))
    return {"neural": sample_poisson_counts(rates, rng), "true_rates": rates, "true_latents": latents}
