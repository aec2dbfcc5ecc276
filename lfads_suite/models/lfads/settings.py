"""LFADS's settings. conf/model/lfads.yaml explains each."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lfads_suite.data.layout import Layout
from lfads_suite.models.adaptation.model import AdaptableSettings
from lfads_suite.nn.likelihoods import LikelihoodName
from lfads_suite.ops.backends import Backend
from lfads_suite.settings import Rate

# What "auto" stands for: (bidirectional, causal). All that a causal model knows of a trial passes through its
# inferred inputs, and it sees each bin once, so it has more of them and hides whole channels rather than entries.
AUTOMATIC_VALUES = {
    "inferred_input_dim": (4, 16),
    "coordinated_dropout": (0.45, 0.1),
    "channel_dropout": (0.1, 0.25),
    "kl_input_weight": (0.35, 0.1),
    "dropout": (0.15, 0.2),
    "weight_decay": (0.7, 2.5),
    "max_decay_scale": (2.5, 1.0),
    "decay_exponent": (0.5, 1.0),
    "posterior_samples": (16, 0),
}
READ_OUT_HIDDEN_DIM = 96
MAX_NONLINEAR_TRIALS = 512  # training trials; with more, the hidden units gain under 1%
MIN_NONLINEAR_FACTORS = 16  # hidden units would let fewer factors fold several latents into one


class LfadsSettings(AdaptableSettings):
    causal: bool
    supervised: bool
    behavior_weight: NonNegativeFloat
    factor_dim: PositiveInt
    ic_encoder_dim: PositiveInt
    ci_encoder_dim: PositiveInt
    controller_dim: PositiveInt
    inferred_input_dim: NonNegativeInt
    ic_dim: PositiveInt
    generator_dim: PositiveInt
    read_in_dim: PositiveInt | None
    read_out_hidden_dim: NonNegativeInt | Literal["auto"] = 0
    likelihood: LikelihoodName
    backend: Backend
    step_bins: PositiveInt | Literal["auto"] = 1
    context_lag: NonNegativeInt
    memory_s: PositiveFloat
    ic_prior_variance: PositiveFloat
    input_prior_variance: PositiveFloat
    input_prior_bins: PositiveFloat
    dropout: Rate
    coordinated_dropout: Rate
    channel_dropout: Rate
    jitter_s: NonNegativeFloat | Literal["auto"]
    kl_ic_weight: NonNegativeFloat
    kl_input_weight: NonNegativeFloat
    l2_generator_weight: NonNegativeFloat
    l2_controller_weight: NonNegativeFloat
    read_out_precision: NonNegativeFloat
    ramp_steps: NonNegativeInt
    max_decay_scale: PositiveFloat = 1.0
    decay_exponent: NonNegativeFloat = 1.0
    refit_steps: NonNegativeInt | Literal["auto"] = 0
    posterior_samples: NonNegativeInt
    filter_bins: PositiveInt

    def choose_read_out_hidden_dim(self, layout: Layout) -> int:
        """Return the value of "auto". Factors that must be decoded, stitched or few keep a linear read-out."""
        is_linear = self.causal or self.supervised or len(layout.sessions) > 1
        is_useful = self.factor_dim >= MIN_NONLINEAR_FACTORS and layout.n_train_trials <= MAX_NONLINEAR_TRIALS
        return READ_OUT_HIDDEN_DIM if is_useful and not is_linear else 0

    @model_validator(mode="before")
    @classmethod
    def _resolve_automatic_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):  # the assignment of one field
            return values
        index = values.get("causal") is True
        return values | {
            name: pair[index] for name, pair in AUTOMATIC_VALUES.items() if values.get(name) == "auto"
        }
