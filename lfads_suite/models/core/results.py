"""The result types, at the import path that docs/extending.md gives to model authors."""

from lfads_suite.inference.results import Inference, Mode, Prediction

__all__ = ["Inference", "Mode", "Prediction"]
