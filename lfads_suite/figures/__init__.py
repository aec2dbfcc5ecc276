"""Figures of a model's outputs. Each function takes a recording and its `infer` output, and returns a Figure."""

from lfads_suite.figures.activity import plot_psths, plot_rates
from lfads_suite.figures.behavior import plot_behavior
from lfads_suite.figures.latents import plot_inferred_inputs, plot_trajectories

__all__ = ["plot_behavior", "plot_inferred_inputs", "plot_psths", "plot_rates", "plot_trajectories"]
