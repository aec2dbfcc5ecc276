"""Opening the Lightning logger that a config names, and sending it a run's results."""

import inspect
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import hydra.utils
from lightning.pytorch.loggers import Logger, WandbLogger

from lfads_suite.config import Config
from lfads_suite.errors import UserError
from lfads_suite.files import write_text
from lfads_suite.process import restore_environment, share_between_threads
from lfads_suite.report.page import read_figures
from lfads_suite.settings import Settings
from lfads_suite.workflows.components import instantiate

RUN_ID_FILE = ".wandb_run_id"
ENVIRONMENT_VARIABLES = {"name": "WANDB_NAME", "group": "WANDB_RUN_GROUP", "project": "WANDB_PROJECT"}


class WandbSettings(Settings):
    """conf/logger/wandb.yaml explains each."""

    mode: Literal["offline", "online", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: list[str] | str | None = None
    log_model: bool = False
    group: str | None = None


def check_logger(logger: Config) -> None:
    if "_target_" not in logger:
        WandbSettings.parse(logger, "logger.")


@contextmanager
def open_logger(config: Config, run_directory: Path) -> Iterator[Logger | None]:
    """Yield the logger of `config["logger"]`, or None if it is disabled, and close it whatever happens.

    `config["job"]`, if present, has the default `name` and `group` of one of several related runs.
    """
    node = config["logger"]
    if "_target_" in node:
        arguments = {}
        if node.get("save_dir") is None and "save_dir" in _get_parameter_names(node["_target_"]):
            arguments["save_dir"] = str(run_directory)
        logger, status = instantiate("logger", node, Logger, **arguments), "failed"  # type: ignore[type-abstract]
        # The Trainer would close the logger before the final scores. A TensorBoard writer that reopens within
        # one second of its creation overwrites its own file.
        finalize, logger.finalize = logger.finalize, lambda status: logger.save()  # type: ignore[method-assign]
        try:
            logger.log_hyperparams(config)
            yield logger
            status = "success"
        finally:
            finalize(status)
        return
    settings = WandbSettings.parse(node, "logger.")
    mode = settings.mode or os.environ.get("WANDB_MODE") or "offline"
    with ExitStack() as stack:
        if mode != "disabled":
            stack.enter_context(_start_wandb_service())
        yield (
            None
            if mode == "disabled"
            else stack.enter_context(_open_wandb(settings, mode, config, run_directory))
        )


def _get_parameter_names(target: str) -> list[str]:
    try:
        return list(inspect.signature(hydra.utils.get_object(target)).parameters)
    except ImportError:  # `instantiate` reports it
        return []


@share_between_threads
@contextmanager
def _start_wandb_service() -> Iterator[None]:
    """wandb's service process ends with the block, unless the caller had already started it."""
    is_started = "WANDB_SERVICE" in os.environ
    with restore_environment():
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        try:
            yield
        finally:
            if not is_started:
                wandb.teardown()


@contextmanager
def _open_wandb(
    settings: WandbSettings, mode: str, config: Config, run_directory: Path
) -> Iterator[WandbLogger]:
    import wandb

    defaults = {"project": "lfads_suite", "name": run_directory.name, "group": None} | config.get("job", {})
    labels: Config = {
        key: getattr(settings, key) or os.environ.get(variable) or defaults[key]
        for key, variable in ENVIRONMENT_VARIABLES.items()
    }
    if not (id_path := run_directory / RUN_ID_FILE).exists():  # a resumed run keeps its id
        requested_id = (
            None if "job" in config else os.environ.get("WANDB_RUN_ID")
        )  # related runs must not share one
        write_text(id_path, requested_id or secrets.token_hex(4))
    try:
        run = wandb.init(
            **labels,
            mode=mode,  # type: ignore[arg-type]
            entity=settings.entity,
            tags=[settings.tags] if isinstance(settings.tags, str) else settings.tags,
            id=id_path.read_text(encoding="utf-8"),
            resume="allow" if mode == "online" else None,
            dir=os.environ.get("WANDB_DIR", run_directory),
            config=config,
            reinit="create_new",
            settings=wandb.Settings(
                silent=mode != "online",
                console="off",
                save_code=False,
                x_stats_coreweave_metadata_base_url="http://127.0.0.1:0",  # the default is a cloud metadata address
            ),
        )
    except (wandb.Error, ValueError) as error:
        raise UserError(f"wandb could not start: {error} Use logger=none to train without it.") from error
    exit_code = 1
    try:
        run.define_metric("*", step_metric="epoch")
        yield _WandbRunLogger(experiment=run)
        exit_code = 0
    finally:
        run.finish(exit_code)


class _WandbRunLogger(WandbLogger):
    @property
    def save_dir(self) -> None:
        """None, so that callbacks write to the Trainer's `default_root_dir`, which is the run directory."""


def log_results(
    logger: Logger | None, config: Config, values: Mapping[str, object], run_directory: Path
) -> None:
    """Log the final `values`. For wandb they are the summary, and the report's figures and best.ckpt follow."""
    if not isinstance(logger, WandbLogger):
        if logger is not None:  # the per-epoch names already have their curves
            finals = {
                name: value
                for name, value in values.items()
                if name.startswith(("final/", "ensemble/", "best_"))
            }
            logger.log_metrics({name: v for name, v in finals.items() if isinstance(v, int | float)}, 0)
        return
    import wandb

    run = logger.experiment
    if (report := run_directory / "report.html").exists():
        run.log({f"report/{title}": wandb.Image(image) for title, image in read_figures(report).items()})
        if config["logger"].get("log_model"):
            artifact = wandb.Artifact(f"model-{run.id}", "model")
            artifact.add_file(str(run_directory / "best.ckpt"))
            run.log_artifact(artifact)
    run.summary.update(values)
