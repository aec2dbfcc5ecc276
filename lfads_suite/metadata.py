"""Constants of the distribution, in a module that any layer may import."""

__version__ = "0.3.0"
MODEL_ENTRY_POINTS = "lfads_suite.models"  # the group under which other packages register their models
