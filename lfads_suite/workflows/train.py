"""`lfads-suite train`: from a config to a finished run directory."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from lightning import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment

from lfads_suite.config import Config, flatten
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.errors import DivergenceError, UserError
from lfads_suite.models.base import LatentModel
from lfads_suite.models.ensemble import Ensemble
from lfads_suite.models.gradient import GradientModel
from lfads_suite.ops.memory import limit_malloc_caching
from lfads_suite.ops.torch_state import float32_by_default
from lfads_suite.process import PROCESS_LOCK
from lfads_suite.training.diagnostics import collect_diagnostics
from lfads_suite.workflows import components, distributed, fitting, loggers, resume
from lfads_suite.workflows.artifacts import write_run_artifacts
from lfads_suite.workflows.callbacks import EpochProgressBar, MetricsCsvWriter
from lfads_suite.workflows.members.plan import count_members, plan_members
from lfads_suite.workflows.members.results import train_ensemble
from lfads_suite.workflows.members.workers import MemberWorkers
from lfads_suite.workflows.refit import refit_on_validation
from lfads_suite.workflows.run_directory import (
    check_run_directory_unused,
    is_requeued,
    lock_run_directory,
    make_paths_absolute,
)
from lfads_suite.workflows.terminal import messages, print_diagnostics, print_scores


def run(
    config: Config, recordings: Sequence[Recording] | None = None, callbacks: Sequence[Callback] = ()
) -> Path | None:
    """Train, and return the run directory; None in all but the first process of a cluster job."""
    with limit_malloc_caching(bool(config["data"].get("memory_gb"))), float32_by_default():
        return _train(make_paths_absolute(config), recordings, callbacks)


def _train(
    config: Config, recordings: Sequence[Recording] | None, callbacks: Sequence[Callback]
) -> Path | None:
    settings = fitting.TrainSettings.parse(config)
    trainer, (model_class, _) = settings.trainer, fitting.parse_model_settings(config)
    parallel = trainer.devices == "auto" or trainer.processes * trainer.num_nodes > 1
    cluster = distributed.detect_cluster() if parallel else None
    if cluster is not None:
        if trainer.devices == "auto":
            trainer.devices = max(1, cluster.world_size() // trainer.num_nodes)
            config = config | {"trainer": trainer.model_dump()}
        if trainer.processes * trainer.num_nodes != cluster.world_size():
            raise UserError(
                f"The job has {cluster.world_size()} tasks, but trainer.devices={trainer.devices} and "
                f"trainer.num_nodes={trainer.num_nodes}. Start one task a device."
            )
    trainer.check_devices()
    with fitting.silence_lightning():
        trainer.model_copy(update={"devices": 1, "num_nodes": 1}).create_trainer()  # checks its arguments
    loggers.check_logger(settings.logger)
    components.create_callbacks(settings.callbacks)
    parallel = trainer.processes * trainer.num_nodes > 1
    cluster = cluster if parallel else None
    if parallel and not issubclass(model_class, GradientModel):
        raise UserError(
            f"{model_class.name} is not trained by gradient steps, so it runs on one device. Use trainer=auto."
        )
    if parallel and cluster is None and callbacks:
        raise UserError(
            "Callback objects cannot be sent to the other processes of trainer=ddp. Name them in the config "
            'instead: **{"callbacks.mine._target_": "mylab.Mine"}.'
        )
    if trainer.num_nodes > 1 and cluster is None:
        raise UserError(
            "Several nodes need one process a device, started by srun, torchrun or launcher=slurm."
        )
    first = cluster is None or cluster.global_rank() == 0
    if is_requeued(config):
        config = resume.merge_stored_config(config | {"resume": True}, [key for key, _ in flatten(config)])
    member_count = count_members(config)
    if first:
        check_run_directory_unused(config)

    # Everything that can be wrong with the input shows here, before the directory exists.
    data = fitting.make_data(config, recordings)
    fits = plan_members(config, data, member_count, callbacks) if member_count > 1 else []
    model, data = (fits[0].model, fits[0].data) if fits else (fitting.make_model(config, data), data)
    if not first:
        fitting.fit_model(config, model, data, Path(settings.run_dir or "", "last.ckpt"), callbacks, cluster)
        return None

    with ExitStack() as stack:
        stack.enter_context(fitting.explain_gpu_memory_errors())
        workers = stack.enter_context(closing(MemberWorkers(fits))) if fits else None
        directory = stack.enter_context(lock_run_directory(config, model.name))
        config = config | {"run_dir": str(directory)}
        name = f"{member_count} {model.name} members" if fits else model.name
        messages.print(
            f"Training {name} ({model.likelihood.name} likelihood) on the {'GPU' if trainer.on_gpu else 'CPU'}: "
            f"{len(data.train_trials)} {'windows' if data.layout.windowed else 'trials'} of up to {data.layout.bins} "
            f"bins, {data.layout.n_channels} channels."
        )
        logger = stack.enter_context(loggers.open_logger(config, directory))
        valid_scores, member_rows = None, None
        try:
            if workers:
                model, data, valid_scores, member_rows = train_ensemble(fits, workers, directory, logger)
                model_class.finalize_assembly(model, config["model"])
            else:
                _train_single_model(config, model, data, recordings, callbacks, cluster, logger)
                valid_scores = refit_on_validation(model, data)
        except KeyboardInterrupt:
            if any(directory.glob("**/last.ckpt")):
                # An ensemble would include the members that have not started, after one epoch.
                hint = "" if fits else " Add trainer.max_epochs=1 to finish with the best weights so far."
                messages.print(f"Interrupted. To continue, train with run_dir={directory} resume=true.{hint}")
            raise
        with PROCESS_LOCK:  # Matplotlib is not thread-safe
            scores = write_run_artifacts(config, model, data, directory, valid_scores, member_rows)
        progress = model.training_state
        # An ensemble's best_score is in no row of its history.
        summary = progress.get_best_row() or max(progress.history, key=lambda row: row["valid/score"])
        summary = summary | {"best_score": progress.best_score, "best_epoch": progress.best_epoch}
        summary |= {f"final/{name}": value for name, value in scores.values.items()}
        loggers.log_results(logger, config, summary, directory)
    # The score of hidden entries is the one figure of every run that copying cannot raise.
    table = scores._replace(values=scores.values | {"valid/selection_score": progress.best_score})
    title = f"{model.name}, epoch {progress.best_epoch} of {progress.epoch}"
    print_scores(table, f"ensemble of {len(model.members)}" if isinstance(model, Ensemble) else title)
    if valid_scores:
        scorer = (
            "the members that did not train on it" if fits else "the model before it trained on that trial"
        )
        messages.print(f"Each validation trial is scored by {scorer}.")
    print_diagnostics(collect_diagnostics(model, *scores))
    messages.print(f"The run is in {directory}; open report.html there.")
    return directory


def _train_single_model(
    config: Config,
    model: LatentModel,
    data: RecordingDataModule,
    recordings: Sequence[Recording] | None,
    callbacks: Sequence[Callback],
    cluster: ClusterEnvironment | None,
    logger: Logger | None,
) -> None:
    trainer, directory = fitting.TrainSettings.parse(config).trainer, Path(config["run_dir"])
    last = directory / "last.ckpt"
    callbacks = [MetricsCsvWriter(directory / "metrics.csv"), EpochProgressBar(), *callbacks]
    with ExitStack() as workers:
        if trainer.processes > 1 and cluster is None:
            cluster = workers.enter_context(
                distributed.start_local_workers(config, recordings, trainer.processes, trainer.on_gpu)
            )
        try:
            fitting.fit_model(config, model, data, last, callbacks, cluster, finalize=True, logger=logger)
        except DivergenceError as error:
            raise DivergenceError(
                f"{error} The last good state is {last}." if last.exists() else error
            ) from None
    MetricsCsvWriter(directory / "metrics.csv").write_rows(model.training_state.history)
