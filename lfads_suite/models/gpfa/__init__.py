"""Gaussian-process factor analysis (Yu et al. 2009), with one learned timescale a latent."""

from lfads_suite.models.gpfa.model import Gpfa

MODEL = Gpfa
