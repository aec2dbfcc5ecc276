"""The settings of `encode`, described in conf/encode.yaml."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lfads_suite.encoding.frames import Window
from lfads_suite.errors import UserError
from lfads_suite.settings import Settings

ModelName = Literal["linear", "decay", "polynomial", "cnn"]


class EncodeSettings(Settings):
    models: Annotated[list[ModelName], Field(min_length=1)]
    window: Annotated[int, Field(ge=1, le=2000)]
    target_frame: PositiveInt | None
    causal: bool
    decay_s: PositiveFloat | None
    cnn_width: Annotated[int, Field(ge=1, le=1024)]
    cnn_steps: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**62)]
    seeds: Annotated[int, Field(ge=1, le=1000)]
    ablation: bool
    groups: dict[str, Annotated[list[str | int], Field(min_length=1)]] | None

    def get_frame_window(self) -> Window:
        target = self.target_frame or (self.window if self.causal else max(1, 3 * self.window // 4))
        if target > self.window or (self.causal and target != self.window):
            raise UserError(
                f"target_frame={target} does not fit {'a causal' if self.causal else 'the'} window of "
                f"{self.window} frames. Set it to null, or change the window."
            )
        return Window(past=target - 1, future=self.window - target)
