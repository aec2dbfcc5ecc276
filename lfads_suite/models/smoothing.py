"""Gaussian smoothing of each channel by itself. The factors are the smoothed held-in channels."""

from torch import Tensor

from lfads_suite.models.classical.static import StaticModel


class Smoothing(StaticModel):
    name = "smoothing"

    def count_factors(self) -> int:
        return self.channels.count

    def read_bins(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        expected = values * weights  # far from any data, the channel's mean
        return expected, expected


MODEL = Smoothing
