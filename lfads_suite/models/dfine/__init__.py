"""DFINE (Abbaspourazad et al. 2024): a Kalman filter between an encoder and a decoder."""

from lfads_suite.models.dfine.model import Dfine

MODEL = Dfine
