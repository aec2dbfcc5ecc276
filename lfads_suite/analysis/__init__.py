"""Analyses of neural trajectories. Each returns a named result with a control and `plot()`."""

from lfads_suite.analysis.bump import BumpDrift, bump_drift
from lfads_suite.analysis.rotations import Rotations, jpca
from lfads_suite.analysis.separation import Discriminability, discriminability
from lfads_suite.analysis.slow_points import FixedPoints, fixed_points, generator_fixed_points
from lfads_suite.analysis.targeted import TargetedAxes, targeted_dimensionality_reduction

__all__ = [
    "BumpDrift",
    "Discriminability",
    "FixedPoints",
    "Rotations",
    "TargetedAxes",
    "bump_drift",
    "discriminability",
    "fixed_points",
    "generator_fixed_points",
    "jpca",
    "targeted_dimensionality_reduction",
]
