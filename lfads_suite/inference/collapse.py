"""Which dimensions of a variational posterior say something about single trials."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

ACTIVE_KL = 0.1  # nats a trial above which a latent dimension counts as active
COLLAPSED_KL = 1.0  # nats a trial, over all dimensions, below which none is in use
MIN_VARIATION = 0.1  # of the prior's standard deviation


class PosteriorUsage(NamedTuple):
    """A low KL proves that a dimension is unused. A high one can come from the posterior's width alone, so its mean
    must also vary between trials. An unknown statistic is NaN, and excludes nothing.
    """

    kl: np.ndarray  # [dimension], in nats a trial
    variation: np.ndarray  # [dimension]: the standard deviation of the posterior mean, over that of the prior

    @classmethod
    def measure(
        cls, means: np.ndarray, prior_std: Sequence[float] | float | None, kl: Sequence[float] | None
    ) -> Self:
        """`means` is [trial or bin, dimension] or [trial, time, dimension], with NaN in the padding."""
        values = np.ma.masked_invalid(means)
        # A time course that all trials share is part of the dynamics.
        if values.ndim == 3 and len(values) > 1:
            values = values - values.mean(0)
        std = np.ma.filled(values.reshape(-1, values.shape[-1]).std(0), np.nan)
        return cls(np.array(kl or [np.nan] * len(std)), std / np.array(prior_std or np.nan))

    def find_active(self) -> np.ndarray:
        """Return the indices of the dimensions in use, those that vary most first."""
        is_unused = (self.variation < MIN_VARIATION) | (self.kl <= ACTIVE_KL) | (self.kl.sum() < COLLAPSED_KL)
        order = np.argsort(-self.variation, kind="stable")
        return order[~is_unused[order]]

    def format_evidence(self) -> str:
        kl, variation = self.kl.sum(), self.variation.max()
        clauses = [f"the KL is {kl:.2g} nats a trial"] if np.isfinite(kl) else []
        if np.isfinite(variation):
            clauses.append(f"trials differ by at most {variation:.0%} of the prior's standard deviation")
        return ", and ".join(clauses)
