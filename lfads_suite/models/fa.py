"""Factor analysis of the smoothed channels: shared latents, and noise of its own for each channel."""

from collections.abc import Iterable

from torch import Tensor

from lfads_suite.estimators.factor_analysis import fit_factor_analysis, summarize_bins
from lfads_suite.models.classical.static import StaticFactorModel


class FactorAnalysis(StaticFactorModel):
    name = "fa"

    def fit_bins(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.loading, self.noise = fit_factor_analysis(summarize_bins(chunks), self.n_factors)


MODEL = FactorAnalysis
