"""Principal components of the smoothed channels. Gaps are filled in by probabilistic PCA."""

from collections.abc import Iterable

from torch import Tensor

from lfads_suite.estimators.factor_analysis import fit_probabilistic_pca, summarize_bins
from lfads_suite.models.classical.static import StaticFactorModel


class Pca(StaticFactorModel):
    name = "pca"

    def fit_bins(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> None:
        loading, noise = fit_probabilistic_pca(summarize_bins(chunks), self.n_factors)
        self.loading.copy_(loading)
        self.noise.fill_(noise)

    def get_factor_axes(self) -> tuple[Tensor, Tensor]:
        # Undoing the posterior's shrinkage gives the plain projection, or its expectation in a gap.
        length = self.loading.norm(dim=0)
        return length + self.noise[0] / length, self.loading / length


MODEL = Pca
