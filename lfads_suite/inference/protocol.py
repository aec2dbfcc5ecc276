"""What inference requires of a model. `LatentModel` implements it, and documents the members."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.layout import Layout
from lfads_suite.inference.results import Mode, Prediction
from lfads_suite.nn.decoder import Decoder
from lfads_suite.nn.likelihoods import Likelihood
from lfads_suite.nn.recurrent_decoder import RecurrentDecoder

# Tensors of fixed shapes in nested tuples. Each model has its own structure, which only that model reads.
FilterState = Any
AnyDecoder = Decoder | RecurrentDecoder


class DecoderSettings(Protocol):
    decoder: str
    decoder_features: str
    decoder_lags: list[int] | Literal["auto"]
    decoder_reads_activity: bool


class InferenceModel(Protocol):
    name: ClassVar[str]
    modes: ClassVar[tuple[Mode, ...]]
    has_posterior: ClassVar[bool]
    predicts_behavior: ClassVar[bool]
    layout: Layout
    settings: DecoderSettings
    stored: dict[str, Any]

    @property
    def likelihood(self) -> Likelihood: ...

    @property
    def device(self) -> torch.device: ...

    def get_members(self) -> Sequence["InferenceModel"]: ...

    def get_input_statistics(self) -> dict[str, Any]: ...

    def select_session(self, session: str | None = None, data: object = None) -> "InferenceModel": ...

    def check_mode(self, mode: str) -> None: ...

    def get_decoder(self, mode: str, session: int) -> AnyDecoder | None: ...

    def normalize_activity(self, batch: Batch) -> Tensor | None: ...

    def predict(self, batch: Batch, mode: Mode, horizon: int) -> Prediction: ...

    def predict_for_validation(self, batch: Batch) -> Prediction: ...

    def make_filter_state(self, session: int) -> FilterState: ...

    def run_filter(
        self, state: FilterState, batch: Batch, horizon: int
    ) -> tuple[FilterState, Prediction]: ...

    def make_initial_state(self, session: int) -> FilterState: ...

    def step(
        self, state: FilterState, batch: Batch, horizon: int = 0
    ) -> tuple[FilterState, dict[str, Tensor]]: ...
