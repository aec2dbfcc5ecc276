"""The sizes at which training steps are timed, and matching data. Every implementation gets the same ones."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LfadsSize:
    batch: int
    bins: int
    channels: int
    ic_encoder: int
    ci_encoder: int
    controller: int
    inferred_inputs: int
    ic: int
    generator: int
    factors: int


@dataclass(frozen=True)
class DfineSize:
    batch: int
    bins: int
    channels: int
    manifold: int
    state: int
    hidden: tuple[int, ...] = (32, 32, 32)
    steps_ahead: int = 4
    missing: float = 0.0  # fraction of bins dropped, independently in each trial


LFADS = {
    # A small recording, where per-operation overhead dominates.
    "small": LfadsSize(16, 100, 30, 64, 64, 32, 2, 32, 64, 8),
    # The Neural Latents Benchmark's LFADS baseline for MC_Maze, at 20 ms and 5 ms bins.
    "maze": LfadsSize(100, 35, 137, 100, 80, 80, 4, 100, 100, 40),
    "maze_5ms": LfadsSize(100, 140, 137, 100, 80, 80, 4, 100, 100, 40),
    # A Neuropixels-sized population, where matrix products dominate.
    "wide": LfadsSize(64, 60, 800, 128, 128, 96, 4, 128, 256, 64),
}

DFINE = {
    "trials": DfineSize(32, 200, 30, 16, 16),
    "long": DfineSize(4, 2000, 100, 16, 16),
    "gaps": DfineSize(32, 200, 30, 16, 16, missing=0.3),
}

SIZES = {"lfads": LFADS, "dfine": DFINE}


def make_workload(size, trial_count):
    """Return random data [trial, time, channel] and the model settings that give `size`."""
    rng, shape = np.random.default_rng(0), (trial_count, size.bins, size.channels)
    if isinstance(size, DfineSize):
        neural = rng.standard_normal(shape, np.float32)
        neural[rng.random(shape[:2]) < size.missing] = np.nan
        settings = {"factor_dim": size.state, "manifold_dim": size.manifold, "steps_ahead": size.steps_ahead}
        return neural, settings | {"hidden_dims": list(size.hidden)}
    names = ("ic_encoder", "ci_encoder", "controller", "ic", "generator")
    settings = {f"{name}_dim": getattr(size, name) for name in names}
    settings |= {"factor_dim": size.factors, "inferred_input_dim": size.inferred_inputs}
    settings |= {"read_out_hidden_dim": 0, "posterior_samples": 0}  # the baselines' read-out is linear
    return rng.poisson(0.2, shape).astype(np.uint8), settings
