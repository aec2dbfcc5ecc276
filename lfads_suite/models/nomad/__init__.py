"""NoMAD: nonlinear manifold alignment with dynamics (Karpowicz et al. 2025)."""

from lfads_suite.models.nomad.model import Nomad

MODEL = Nomad
