"""Calcium traces of neurons that respond nonlinearly to a few of many task features."""

import numpy as np
from scipy.signal import lfilter

from lfads_suite.data.recording import Recording

FEATURE_TYPES = ("cue", "speed", "context")
RELEVANT_FEATURES = 4
MOTIFS_PER_NEURON = 2


def simulate_calcium(
    n_bins: int = 5845,
    n_channels: int = 100,
    n_features: int = 15,
    bin_s: float = 0.1,
    noise: float = 0.4,
    related: bool = True,
    seed: int = 0,
) -> Recording:
    """Features take turns at being a cue, a speed and a context. Only the first four drive the neurons.

    `noise` is relative to each neuron's signal. Without `related`, the neurons follow hidden features.
    """
    rng = np.random.default_rng(seed)
    inputs = _simulate_features(n_bins, max(n_features, RELEVANT_FEATURES), bin_s, rng)
    cue, speed, context, second_cue = (
        inputs if related else _simulate_features(n_bins, RELEVANT_FEATURES, bin_s, rng)
    )[:, :RELEVANT_FEATURES].T
    motifs = np.stack(
        [
            cue * context,
            cue * (1 - context),
            cue * (speed > 0),
            np.concatenate([np.zeros(3), second_cue])[:n_bins],
            second_cue * context,
            second_cue * (speed < 0),
            np.abs(speed),
            np.maximum(speed * (2 * context - 1), 0),
            *(np.exp(-4 * (speed - preferred) ** 2) for preferred in (-1.0, 0.0, 1.0)),
        ],
        axis=1,
    )
    true_rates = np.empty((n_bins, n_channels), np.float32)
    for trace in true_rates.T:
        selected_motifs = motifs[:, rng.choice(motifs.shape[1], MOTIFS_PER_NEURON, replace=False)]
        filtered = _standardize_columns(
            lfilter([1], [1, -np.exp(-bin_s / rng.uniform(0.4, 0.9))], selected_motifs, axis=0)
        )
        trace[:] = _standardize_columns(filtered @ rng.uniform(0.5, 1, MOTIFS_PER_NEURON))
    neural = true_rates + noise * rng.standard_normal(true_rates.shape, dtype=np.float32)
    names = [f"{FEATURE_TYPES[index % 3]}_{index // 3 + 1}" for index in range(n_features)]
    return Recording(
        neural,
        bin_s,
        inputs=inputs[:, :n_features],
        input_names=names,
        true_rates=true_rates,
        session="calcium",
    )


def _simulate_features(n_bins: int, feature_count: int, bin_s: float, rng: np.random.Generator) -> np.ndarray:
    features = np.empty((n_bins, feature_count))
    for index, column in enumerate(features.T):
        if index % 3 == 0:  # an event every two seconds or so
            column[:] = rng.random(n_bins) < bin_s / 2
        elif index % 3 == 1:
            column[:] = _standardize_columns(lfilter([1], [1, -np.exp(-bin_s)], rng.normal(size=n_bins)))
        else:  # switches every eight seconds or so
            column[:] = np.cumsum(rng.random(n_bins) < bin_s / 8) % 2
    return features


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)
