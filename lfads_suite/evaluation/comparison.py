"""From each model's estimates to the table of scores and the table of paired differences."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lfads_suite.evaluation.resampling import Estimate, Estimates, average_estimates, average_over_seeds

SCORES = {
    "co_bps": "co-bps",
    "co_r2": "held-out R²",
    "forward_bps": "forward bps",
    "forward_r2": "forward R²",
    "behavior_r2": "behaviour R²",
    "causal_behavior_r2": "causal behaviour R²",
    "online_behavior_r2": "online behaviour R²",
    "psth_r2": "PSTH R²",
    "leave_neuron_out_error": "leave-neuron-out error",
    "true_rates_r2": "true rates R²",
    "variance_explained": "variance explained",
}
LOWER_IS_BETTER = ("leave_neuron_out_error",)


@dataclass
class ComparisonRow:
    """The results of one model."""

    label: str
    supervised: bool = False
    factor_dim: int | None = None
    fits: list[Estimates] = field(default_factory=list)  # one for each seed
    fit_s: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)  # the score of each latent dimension tried
    notes: list[str] = field(default_factory=list)
    error: str = ""

    def get_estimate(self, score: str) -> Estimate | None:
        """Return the mean of `score` over seeds, or None if the model has no such score."""
        if not self.fits or any(score not in fit or np.isnan(fit[score].value) for fit in self.fits):
            return None
        return average_over_seeds([fit[score] for fit in self.fits], self.label)


def average_session_scores(sessions: Sequence[Estimates]) -> Estimates:
    """Return each score's unweighted mean over the sessions that have it."""
    by_score: dict[str, list[Estimate]] = {}
    for index, estimates in enumerate(sessions):
        for name, estimate in estimates.items():
            if not np.isnan(estimate.value):
                by_score.setdefault(name, []).append(estimate.with_source(index))
    return {name: average_estimates(estimates) for name, estimates in by_score.items()}


def list_scores(rows: Sequence[ComparisonRow]) -> list[str]:
    """Return the names of the scores that any of `rows` has."""
    return [score for score in SCORES if any(row.get_estimate(score) for row in rows)]


def make_score_table(rows: Sequence[ComparisonRow]) -> pd.DataFrame:
    """Return the contents of comparison.csv."""
    records, scores = [], list_scores(rows)
    for row in rows:
        record = {"model": row.label, "supervised": row.supervised, "factor_dim": row.factor_dim}
        record["seeds"] = len(row.fits)
        for score in scores:
            estimate = row.get_estimate(score)
            values = estimate.compute_interval() if estimate else (np.nan,) * 3
            record |= dict(zip((score, f"{score}_low", f"{score}_high"), values, strict=True))
            has_seeds = estimate and len(row.fits) > 1
            record[f"{score}_sd"] = (
                np.std([fit[score].value for fit in row.fits], ddof=1) if has_seeds else np.nan
            )
        record["fit_s"] = np.median(row.fit_s) if row.fit_s else np.nan
        records.append(record | {"error": row.error, "note": " ".join(dict.fromkeys(row.notes))})
    return pd.DataFrame(records).astype({"factor_dim": "Int64"})


def make_difference_table(rows: Sequence[ComparisonRow]) -> pd.DataFrame:
    """Return the contents of differences.csv: `model` minus `other`, paired by trial."""
    records = []
    for score in list_scores(rows):
        estimates = [(row.label, estimate) for row in rows if (estimate := row.get_estimate(score))]
        for (model, first), (other, second) in itertools.permutations(estimates, 2):
            records.append((score, model, other, *(first - second).compute_interval()))
    return pd.DataFrame(records, columns=["score", "model", "other", "difference", "low", "high"])
