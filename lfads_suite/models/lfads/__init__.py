"""LFADS: latent factor analysis via dynamical systems (Pandarinath et al. 2018)."""

from lfads_suite.models.lfads.model import Lfads

MODEL = Lfads
