"""Fitting a trained model's behaviour decoders, and choosing among them on validation data."""

from lfads_suite.training.decoders.refit import DecoderRefit
from lfads_suite.training.decoders.selection import fit_decoders

__all__ = ["DecoderRefit", "fit_decoders"]
