"""The settings of the `sweep` group. conf/sweep/search.yaml explains each."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt

from lfads_suite.errors import UserError
from lfads_suite.settings import Settings

MAX_TRIALS = 5_000


class SweepSettings(Settings):
    method: Literal["search", "pbt"]
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None
    minutes: PositiveFloat | None
    space: dict[str, JsonValue]
    default_space: bool
    round_epochs: PositiveInt | Literal["auto"]
    ensemble: int = Field(ge=1, le=100)
    folds: PositiveInt | Literal["auto"] = 1  # a sweep that was stored without this setting had one
    address: str | None
    cores: PositiveInt | Literal["auto"]
    threads: PositiveInt | Literal["auto"]
    trials_per_gpu: int = Field(ge=1, le=100)

    def check_budget(self) -> None:
        if self.method == "pbt" and (self.trials or 0) < 2:
            raise UserError(
                "With sweep=pbt, sweep.trials is the size of the population. Set it to 2 or more."
            )
        if self.trials is None and self.minutes is None:
            raise UserError("The sweep would never end. Set sweep.trials or sweep.minutes.")
