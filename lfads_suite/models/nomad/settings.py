"""NoMAD's settings. conf/model/nomad.yaml explains each."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lfads_suite.models.lfads.settings import LfadsSettings
from lfads_suite.ops.backends import Backend
from lfads_suite.settings import Settings


class NomadSettings(Settings):
    """What users choose. Everything else is the source's."""

    source: str
    source_session: str | None
    method: Literal["auto", "renormalisation", "paper"]
    distillation_weight: NonNegativeFloat
    aligned: Literal["factors", "generator_states"]
    kl_alignment_weight: NonNegativeFloat
    retuning_rounds: NonNegativeInt
    backend: Backend
    steps: PositiveInt
    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt
    plateau_steps: PositiveInt
    weight_decay: NonNegativeFloat
    average_steps: PositiveInt
    gradient_clip: PositiveFloat = 200.0


class AlignedSettings(NomadSettings, LfadsSettings):  # type: ignore[misc]
    """NoMAD's settings over its source's: all that a checkpoint needs to stand alone."""
