"""DFINE's settings. conf/model/dfine.yaml explains each."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lfads_suite.models.adaptation.model import AdaptableSettings
from lfads_suite.nn.likelihoods import LikelihoodName
from lfads_suite.ops.backends import Backend
from lfads_suite.settings import Rate


class DfineSettings(AdaptableSettings):
    factor_dim: int = Field(ge=1, le=256)
    manifold_dim: PositiveInt
    hidden_dims: list[PositiveInt]
    steps_ahead: int = Field(ge=1, le=100)
    likelihood: LikelihoodName
    backend: Backend
    coordinated_dropout: Rate
    channel_dropout: Rate
    smoothing_weight: NonNegativeFloat
    supervised: bool
    behavior_weight: PositiveFloat
    behavior_hidden_dims: list[PositiveInt]
    decoder_features: Literal["factors", "manifold_factors", "rates"]  # type: ignore[assignment]
