"""The `trainer` group of a config, and the Lightning Trainer that it describes."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from lightning import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from lfads_suite.errors import UserError
from lfads_suite.settings import Settings, make_unknown_key_error
from lfads_suite.workflows.callbacks import EpochProgressBar, LastCheckpoint, SafeCheckpointIO, StopOnSigterm
from lfads_suite.workflows.distributed import FlatGradientDDPStrategy

LIGHTNING_ARGUMENTS = [name for name in inspect.signature(Trainer.__init__).parameters if name != "self"]
# The Trainer's arguments that another setting supplies.
REPLACED_ARGUMENTS = {
    "logger": "logger=",
    "callbacks": "callbacks=",
    "default_root_dir": "run_dir=",
    "strategy": "trainer=ddp",
    "plugins": "lfads_suite.build_modules with your own Trainer",
    "gradient_clip_algorithm": "trainer.gradient_clip_val alone, which clips the norm",
}


class TrainerSettings(Settings):
    """Any further key is an argument of `lightning.Trainer`."""

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["auto", "cpu", "gpu"]
    devices: PositiveInt | Literal["auto"] | Annotated[list[NonNegativeInt], Field(min_length=1)]
    num_nodes: PositiveInt
    max_epochs: PositiveInt
    precision: Literal["float32", "bfloat16", 32, "32", "32-true", "bf16-mixed"]
    cuda_graph: bool | Literal["auto"]
    # Lightning refuses these two under manual optimisation, so the gradient step applies them.
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: PositiveFloat | None = None

    @property
    def on_gpu(self) -> bool:
        return self.accelerator != "cpu" and torch.cuda.is_available()

    @property
    def device(self) -> torch.device:
        """That of a fit in one process."""
        index = self.devices[0] if isinstance(self.devices, list) else 0
        return torch.device(f"cuda:{index}" if self.on_gpu else "cpu")

    @property
    def processes(self) -> int:
        """On each node."""
        if self.devices == "auto":
            return torch.cuda.device_count() if self.on_gpu else 2
        return len(self.devices) if isinstance(self.devices, list) else self.devices

    def get_lightning_arguments(self) -> dict[str, Any]:
        arguments = dict(self.model_extra or {})
        for name in arguments:
            if name in REPLACED_ARGUMENTS:
                raise UserError(f"trainer.{name} is not supported. Use {REPLACED_ARGUMENTS[name]}.")
            if name not in LIGHTNING_ARGUMENTS:
                valid_keys = [*type(self).model_fields, *LIGHTNING_ARGUMENTS]
                raise make_unknown_key_error(f"trainer.{name}", (f"trainer.{key}" for key in valid_keys))
        if arguments.get("limit_val_batches") == 0:
            raise UserError("trainer.limit_val_batches=0 leaves no score to select the weights by. Raise it.")
        return arguments

    def check_devices(self) -> None:
        if self.accelerator == "gpu" and not self.on_gpu:
            raise UserError(
                "trainer=gpu needs a CUDA GPU, and torch finds none. Use trainer=auto or trainer=cpu."
            )
        required_count = max(self.devices) + 1 if isinstance(self.devices, list) else self.processes
        if self.on_gpu and required_count > torch.cuda.device_count():
            raise UserError(
                f"trainer.devices={self.devices}, but there are {torch.cuda.device_count()} GPUs. Lower it."
            )

    def create_trainer(
        self,
        callbacks: Sequence[Callback] = (),
        logger: Logger | None = None,
        run_directory: str | None = None,
        environment: ClusterEnvironment | None = None,
    ) -> Trainer:
        arguments = {
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "use_distributed_sampler": False,
        }
        arguments |= {"enable_autolog_hparams": False} | self.get_lightning_arguments()
        has_lightning_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if not arguments.pop("enable_progress_bar", True) or has_lightning_bar:
            callbacks = [callback for callback in callbacks if not isinstance(callback, EpochProgressBar)]
        if not arguments.pop("enable_checkpointing", True):
            callbacks = [callback for callback in callbacks if not isinstance(callback, LastCheckpoint)]
        try:
            return Trainer(
                accelerator=_CudaAccelerator() if self.on_gpu else "cpu",
                devices=self.devices if self.on_gpu else self.processes,
                num_nodes=self.num_nodes,
                strategy="auto" if environment is None else FlatGradientDDPStrategy(),
                plugins=[environment or LightningEnvironment(), SafeCheckpointIO()],
                callbacks=[*callbacks, StopOnSigterm()],
                # Callbacks that need a logger then accept the ranks that write nothing.
                logger=logger or (False if environment is None else DummyLogger()),
                default_root_dir=run_directory,
                max_epochs=self.max_epochs,
                enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
                enable_progress_bar=has_lightning_bar,
                **arguments,  # type: ignore[arg-type]
            )
        except Exception as error:  # Lightning raises several types for a bad argument
            if not self.model_extra:
                raise
            raise UserError(f"Lightning's Trainer refuses trainer={self.model_extra}: {error}") from error


class _CudaAccelerator(CUDAAccelerator):
    """Lightning's set-up also reads the matmul precision, which raises if the caller set it for one backend."""

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def setup(self, trainer: Trainer) -> None:
        """Keep cuBLAS's workspaces, which Lightning would free while the graphs of a concurrent fit use them."""

    def teardown(self) -> None:
        """As for `setup`."""
