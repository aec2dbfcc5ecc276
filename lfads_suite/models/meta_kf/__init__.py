"""Meta-KF: a learner trained so that a least-squares Kalman fit on a few trials decodes well."""

from lfads_suite.models.meta_kf.model import MetaKf

MODEL = MetaKf
