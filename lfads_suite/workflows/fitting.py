"""A train config turned into data, a model and a Lightning fit. Every command that trains comes through here."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from lightning import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from pydantic import Field, NonNegativeInt, PositiveInt

from lfads_suite.config import Config, compose
from lfads_suite.data.lazy import check_fits_in_memory
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.models.base import LatentModel, ModelFactory
from lfads_suite.models.checkpoint import load
from lfads_suite.models.checkpoint_file import read_checkpoint
from lfads_suite.models.gradient import GradientModel
from lfads_suite.ops.memory import limit_malloc_caching, maximize_malloc_caching
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.process import restore_environment, set_log_level, share_between_threads
from lfads_suite.settings import Settings
from lfads_suite.workflows import components
from lfads_suite.workflows.callbacks import LastCheckpoint
from lfads_suite.workflows.loading import Batching, load_data
from lfads_suite.workflows.pool.threads import get_scheduling_callbacks
from lfads_suite.workflows.trainer import TrainerSettings

# A recurrent filter drifts when it runs far beyond the length that it was trained on.
CAUSAL_WINDOW_FACTOR = 4
DATA_MODEL_KEYS = ("causal", "source", "source_session")  # the model settings that `make_data` reads
MAX_MEMBERS = 1000
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class TrainSettings(Settings):
    model: dict[str, Any]
    data: dict[str, Any]
    trainer: TrainerSettings
    optimizer: dict[str, Any]
    callbacks: dict[str, Any]
    logger: dict[str, Any]
    seed: Seed
    split_seed: Seed | None = None
    valid_fold: NonNegativeInt = 0
    ensemble_size: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 1
    concurrent_members: PositiveInt | Literal["auto"] = "auto"
    patience: PositiveInt | Literal["auto"] | None
    run_dir: str | None
    resume: bool
    overrides: list[str] = []  # the command line that started the run
    job: dict[str, str] = {}  # the `name` and `group` of a run among those of a multirun or a sweep


def parse_model_settings(config: Config) -> tuple[type[LatentModel], Config]:
    """Return the model's class and its checked settings."""
    model_class = components.get_configured_class(config["model"])
    settings = {key: value for key, value in config["model"].items() if key not in ("name", "_target_")}
    if (clip := config.get("trainer", {}).get("gradient_clip_val")) and issubclass(
        model_class, GradientModel
    ):
        settings["gradient_clip"] = clip
    model_class.settings_class.parse(settings, "model.")
    if settings.get("source") and not model_class.settings_class.model_fields["source"].is_required():
        defaults = components.complete_model_config({"_target_": components.get_import_path(model_class)})
        # A setting at its default is inherited from the source.
        settings = {key: value for key, value in settings.items() if value != defaults[key]}
    return model_class, settings


def _configure_optimization(model: LatentModel, run: TrainSettings) -> None:
    """Give `model` the settings of the gradient step, or raise a UserError if it would ignore one."""
    trainer, is_default = run.trainer, run.optimizer == compose("train")["optimizer"]
    model.cuda_graph = trainer.cuda_graph
    model.mixed_precision = trainer.precision in ("bfloat16", "bf16-mixed")
    if not isinstance(model, GradientModel):
        if not is_default or trainer.accumulate_grad_batches > 1 or trainer.gradient_clip_val:
            raise UserError(
                f"{model.name} is not trained by gradient steps. Leave out optimizer, scheduler, "
                "trainer.accumulate_grad_batches and trainer.gradient_clip_val."
            )
        return
    model.accumulate_grad_batches = trainer.accumulate_grad_batches
    if not is_default:
        if type(model).configure_optimizers is not GradientModel.configure_optimizers:
            raise UserError(
                f"{model.name} has its own configure_optimizers. Leave out optimizer and scheduler."
            )
        model.optimizer_factory = components.create_optimizer_factory(run.optimizer)
        model.configure_optimizers()  # so that a bad argument is reported before the run directory exists


def get_window_factor(model: Config) -> int:
    """Return how many times longer than usual the automatic windows are for the `model` group of a config."""
    return CAUSAL_WINDOW_FACTOR if model.get("causal") is True else 1


def make_data(config: Config, recordings: Sequence[Recording] | None = None) -> RecordingDataModule:
    """With `model.source`, the data is read and cut as the source's was."""
    batching = Batching.of(config["data"])
    model = config.get("model", {})
    with limit_malloc_caching():
        session = model.get("source_session")
        source = load(model["source"]).select_session(session).layout if model.get("source") else None
        data = RecordingDataModule(
            recordings or load_data(config["data"], source.get_read_settings(session) if source else None),
            **batching.model_dump(),
            seed=config["seed"],
            window_factor=get_window_factor(model),
            split_seed=config.get("split_seed"),
            valid_fold=config.get("valid_fold", 0),
        )
        if source:  # once for all the members of an ensemble, which share copies of `data`
            data.match_columns(source)
            data.match_window(source)
        return data


def make_model(config: Config, data: RecordingDataModule) -> LatentModel:
    run, (model_class, settings) = TrainSettings.parse(config), parse_model_settings(config)
    return _create_model(partial(model_class.create, settings=settings), run, data, run.seed)


def make_members(config: Config, data_modules: Sequence[RecordingDataModule]) -> list[LatentModel]:
    """Return one untrained member of an ensemble for each of `data_modules`, drawn from that module's seed."""
    run, (model_class, settings) = TrainSettings.parse(config), parse_model_settings(config)
    factories = cycle(model_class.make_member_factories(settings))
    return [_create_model(next(factories), run, data, data.seed) for data in data_modules]


def _create_model(
    factory: ModelFactory, run: TrainSettings, data: RecordingDataModule, seed: int
) -> LatentModel:
    """Return the result of `factory`, with the training settings of `run`."""
    try:
        with RandomSequence(seed).activate():
            model = factory(data)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise UserError("The model's weights do not fit in memory. Lower its sizes (model.*_dim).") from None
    configure_training(model, run, data)
    return model


def configure_training(model: LatentModel, run: TrainSettings, data: RecordingDataModule) -> None:
    """Give `model` the early stopping and the optimisation of `run`, which no checkpoint holds."""
    if (
        model.supervised
        and isinstance(model, GradientModel)
        and not len(data.store.get_labelled_trials("valid"))
    ):
        raise UserError(
            f"A supervised {model.name} selects its epoch by behaviour, which is NaN in every validation trial. "
            "Label some trials with behaviour as `valid` in Recording.split, or use another seed."
        )
    model.patience = (
        model.get_default_early_stopping_epochs(data.steps_per_epoch)
        if run.patience == "auto"
        else run.patience
    )
    _configure_optimization(model, run)
    if not run.trainer.on_gpu:
        bins = min(data.batch_size, len(data.train_trials)) * data.layout.bins
        hint = "Lower data.batch_size, or use shorter trials or wider bins."
        check_fits_in_memory("One batch", 4 * bins * model.estimate_floats_per_bin(), hint)


def fit_model(
    config: Config,
    model: LatentModel,
    data: RecordingDataModule,
    last: Path | None = None,
    callbacks: Sequence[Callback] = (),
    environment: ClusterEnvironment | None = None,
    finalize: bool = False,
    logger: Logger | None = None,
) -> None:
    """Train with a Lightning Trainer, and leave the model on its device with the best weights.

    Args:
        config: The config of `train`.
        model: From `make_model`.
        data: From `make_data`.
        last: A checkpoint that is kept up to date, and resumed from if it exists.
        callbacks: Added to those of the config.
        environment: The cluster's, if several processes share each batch.
        finalize: Whether to fit the decoder afterwards.
        logger: Receives each epoch's values.
    """
    settings, completed_epochs = TrainSettings.parse(config).trainer, 0
    is_resumed = last is not None and last.exists()
    if last is not None and is_resumed:
        checkpoint = read_checkpoint(last)
        data.check_unchanged(checkpoint)
        completed_epochs = checkpoint["progress"]["epoch"]
    settings.max_epochs = max(settings.max_epochs, completed_epochs)
    model.is_finalized_after_fit, model.first_logged_epoch = finalize, 1
    callbacks = [*callbacks, *components.create_callbacks(config["callbacks"]), *get_scheduling_callbacks()]
    callbacks += [] if last is None else [LastCheckpoint(last)]
    with silence_lightning(), restore_environment(), torch.enable_grad(), maximize_malloc_caching():
        trainer = settings.create_trainer(
            callbacks, logger, None if last is None else str(last.parent), environment
        )
        try:
            trainer.fit(model, datamodule=data, ckpt_path=last if is_resumed else None)
        except SystemExit as exit:  # Lightning turns Ctrl-C into an exit
            if isinstance(exit.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        state = model.training_state
        if not state.history:  # a Trainer argument ended the fit before any validation
            (scores,) = trainer.validate(model, datamodule=data, verbose=False)
            state.history.append(
                {"epoch": state.epoch, "step": state.step, "elapsed_s": state.elapsed_s, **scores}
            )
            state.update_best_score()
    model.to(trainer.strategy.root_device).eval()


@share_between_threads
@contextmanager
def silence_lightning() -> Iterator[None]:
    """Silence Lightning's notices, but not the output of a profiler or a model summary that the user asked for."""
    with (
        set_log_level("lightning.pytorch", logging.ERROR),
        set_log_level("lightning.fabric", logging.ERROR),
        set_log_level("lightning.pytorch.profilers", logging.INFO),
        set_log_level("lightning.pytorch.callbacks.model_summary", logging.INFO),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        warnings.filterwarnings("ignore", message="This instance was constructed with capturable")
        yield


@contextmanager
def explain_gpu_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Lower data.batch_size or the model's sizes, free the GPU, or use the CPU."
        ) from None
