"""A model's settings and other contents, and their conversion to and from a checkpoint."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import lightning
import torch
from pydantic import Field, NonNegativeInt, model_validator

from lfads_suite.data.layout import Layout
from lfads_suite.errors import UserError
from lfads_suite.inference import decoding
from lfads_suite.inference.protocol import AnyDecoder
from lfads_suite.metadata import __version__
from lfads_suite.models.checkpoint_file import read_checkpoint, write_checkpoint
from lfads_suite.models.migrations import FORMAT_VERSION
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.settings import Settings
from lfads_suite.training.module import TrainingModule


class ModelSettings(Settings):
    decoder: Literal["auto", "linear", "recurrent"] = "auto"
    decoder_features: Literal["factors", "rates", "generator_states"] = "factors"
    decoder_lags: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=100)] | Literal["auto"] = (
        "auto"
    )
    decoder_reads_activity: bool = True

    @model_validator(mode="after")
    def check_decoder_lags(self) -> Self:
        if self.decoder == "recurrent" and self.decoder_lags != "auto":
            raise UserError(
                f"model.decoder_lags={self.decoder_lags} applies to the linear decoder, and model.decoder is "
                "recurrent. Set model.decoder_lags=auto or model.decoder=linear."
            )
        return self


class SerializableModel(TrainingModule):
    """Holds what a checkpoint stores beside the weights."""

    name: ClassVar[str]
    settings_class: ClassVar[type[ModelSettings]] = ModelSettings
    settings: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):  # with an inherited name, its checkpoints would open as the parent class
            cls.name = cls.__name__

    def __init__(self, layout: Layout | dict[str, Any], settings: dict[str, Any]):
        super().__init__()
        self.layout = Layout.model_validate(layout)
        self.settings = self.settings_class.parse(settings, "model.")
        self.save_hyperparameters(self.settings.model_dump())
        self.decoders: dict[str, AnyDecoder] = {}  # see `get_decoder`
        self.stored: dict[str, Any] = {}  # plain values and tensors, from `finalize_model`

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return the entries of a checkpoint other than `state_dict`: plain values and tensors only."""
        return {
            "format_version": FORMAT_VERSION,
            "model": self.name,
            "hyper_parameters": {"layout": self.layout.model_dump(), "settings": self.settings.model_dump()},
            "decoders": {name: decoding.serialize_decoder(each) for name, each in self.decoders.items()},
            "stored": self.stored,
            "versions": {"lfads_suite": __version__}
            | {name: version(name) for name in ("torch", "lightning", "numpy")},
            "pytorch-lightning_version": lightning.__version__,
        }

    def serialize(self) -> dict[str, Any]:
        """Return the contents of the model's checkpoint file."""
        return self.get_checkpoint_metadata() | {
            "state_dict": {name: value.cpu() for name, value in self.state_dict().items()}
        }

    def save_checkpoint(self, path: str | os.PathLike) -> None:
        """Write the model, with its decoder, to `path`. `lfads_suite.load` opens the file."""
        write_checkpoint(self.serialize(), Path(path).expanduser())

    @classmethod
    def deserialize(cls, checkpoint: dict[str, Any], **overrides: object) -> Self:
        """Return the model that `checkpoint` holds, with `overrides` in place of its stored settings."""
        arguments = checkpoint["hyper_parameters"]
        changed = [name for name, value in overrides.items() if arguments["settings"].get(name) != value]
        if checkpoint["decoders"] and set(changed) & set(ModelSettings.model_fields):
            raise UserError(
                "The decoder's settings cannot be overridden: the decoder is already fitted. Use refit_decoder."
            )
        with RandomSequence(0).activate():
            model = cls(arguments["layout"], arguments["settings"] | overrides)
        model.on_load_checkpoint(checkpoint)
        try:
            model.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            if not changed:
                raise
            raise UserError(
                f"Overriding {', '.join(changed)} changes the shapes of the stored weights."
            ) from error
        return model.eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike,
        map_location: str | torch.device | None = None,
        **overrides: object,
    ) -> Self:
        """Open a checkpoint of this class, as Lightning's method does, but without unpickling anything.

        Args:
            checkpoint_path: A file from a run, from `save_checkpoint` or from Lightning's `ModelCheckpoint`.
            map_location: The device to put the model on. The default is the CPU.
            **overrides: Settings to replace, such as `posterior_samples=0`.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        if checkpoint["model"] != getattr(cls, "name", None):
            raise UserError(
                f"{checkpoint_path} holds a {checkpoint['model']} model, not a {cls.__name__}. Use lfads_suite.load."
            )
        return cls.deserialize(checkpoint, **overrides).to(map_location or "cpu")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint.update(self.get_checkpoint_metadata())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.decoders = {
            name: decoding.deserialize_decoder(each) for name, each in checkpoint["decoders"].items()
        }
        self.stored = checkpoint["stored"]
