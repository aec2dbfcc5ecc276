"""The command's settings, and the train config of each model that it lists."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from lfads_suite.config import Config, compose, options
from lfads_suite.errors import UserError
from lfads_suite.evaluation.measures import MeasureSettings
from lfads_suite.settings import Rate, make_unknown_key_error
from lfads_suite.workflows import fitting
from lfads_suite.workflows.components import complete_model_config
from lfads_suite.workflows.trainer import TrainerSettings

BASELINE = "gru"  # `models=auto` leaves it out if the data has no behaviour
DEFAULT_MODELS = ["smoothing", "fa", "gpfa", "lds", BASELINE]


class CompareSettings(MeasureSettings):
    models: list[str] = Field(min_length=1)
    settings: dict[str, dict[str, Any]]
    factor_dims: Annotated[list[PositiveInt], Field(min_length=1)] | None
    test_fraction: float = Field(gt=0, lt=1)
    heldout_fraction: Rate | None
    heldout_sessions: list[str]
    seeds: PositiveInt = Field(le=1000)
    seed: Annotated[int, Field(ge=0, lt=2**62)]
    patience: PositiveInt | Literal["auto"] | None
    data: dict[str, Any]
    trainer: TrainerSettings
    run_dir: str | None

    @classmethod
    def of(cls, config: Config) -> "CompareSettings":
        lone = [
            key for key in ("models", "heldout_sessions", "factor_dims") if isinstance(config[key], str | int)
        ]
        lists = {key: [config[key]] for key in lone} | (
            {"models": DEFAULT_MODELS} if config["models"] == "auto" else {}
        )
        settings = cls.parse(config | lists)
        settings.trainer.check_devices()
        settings.trainer.get_lightning_arguments()
        if settings.trainer.processes * settings.trainer.num_nodes > 1:
            raise UserError("compare fits each model on one device. Use trainer=auto, cpu or gpu.")
        if len(set(settings.models)) < len(settings.models):
            raise UserError("`models` lists one twice. Give the second a label: settings.LABEL.name=MODEL.")
        for label in set(settings.settings) - set(settings.models):
            raise UserError(f"settings.{label} is for a model that is not listed. Add it to `models`.")
        return settings

    def train_config(self, label: str) -> Config | None:
        """Return the config of `train` for the model `label`, or None for a checkpoint."""
        overrides = self.settings.get(label, {})
        name = overrides.get("name", label)
        if name not in options("model") and "_target_" not in overrides:
            if not overrides and (label.endswith(".ckpt") or Path(label).expanduser().is_file()):
                return None
            raise UserError(
                f"'{name}' is neither a model nor a checkpoint file. Choose from: {', '.join(options('model'))}."
            )
        config = compose("train", ["logger=none", *([] if "_target_" in overrides else [f"model={name}"])])
        model = {"_target_": overrides["_target_"]} if "_target_" in overrides else config["model"]
        config["model"] = complete_model_config(model)
        for key in set(overrides) - set(config["model"]):
            raise make_unknown_key_error(
                f"settings.{label}.{key}", (f"settings.{label}.{valid_key}" for valid_key in config["model"])
            )
        if "decoder_features" in overrides or "decoder_lags" in overrides:
            raise UserError(
                "All models share one decoder protocol. Set decoder_features and decoder_lags themselves."
            )
        config["model"] |= overrides | {"name": config["model"]["name"]}
        config |= {"data": self.data, "trainer": self.trainer.model_dump(), "patience": self.patience}
        fitting.parse_model_settings(config)
        return config
