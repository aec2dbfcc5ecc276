"""Validating a sweep's config, running its trials and writing its results."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from lfads_suite.config import Config, flatten
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint_file import read_checkpoint
from lfads_suite.workflows import fitting, loggers, resume
from lfads_suite.workflows.run_directory import (
    check_run_directory_unused,
    lock_run_directory,
    make_paths_absolute,
)
from lfads_suite.workflows.sweep import training
from lfads_suite.workflows.sweep.coordinator import Coordinator
from lfads_suite.workflows.sweep.folds import FoldScheduler, count_finalists, prepare_sweep_folds
from lfads_suite.workflows.sweep.local import run_locally
from lfads_suite.workflows.sweep.results import write_sweep_results
from lfads_suite.workflows.sweep.schedulers import PopulationBasedScheduler, SuccessiveHalvingScheduler
from lfads_suite.workflows.sweep.settings import MAX_TRIALS, SweepSettings
from lfads_suite.workflows.sweep.space import Space, apply_values, make_space, serialize_space
from lfads_suite.workflows.sweep.state import SweepState
from lfads_suite.workflows.terminal import messages

log = logging.getLogger(__name__)


def run_sweep(config: Config, run_segments: Callable[[Coordinator], None] | None = None) -> Path:
    """Run or resume the sweep that `config` describes, and return its run directory.

    `run_segments` trains a coordinator's segments. The default uses child processes, or `sweep.address`.
    """
    if "sweep" not in config:
        raise UserError(f"{config['run_dir']} holds a run that is not a sweep. Set another run_dir.")
    check_run_directory_unused(config)
    config = make_paths_absolute(config)
    settings = SweepSettings.parse(config.pop("sweep"), "sweep.")
    settings.check_budget()
    trainer = fitting.TrainSettings.parse(config).trainer
    fitting.parse_model_settings(config)
    trainer.get_lightning_arguments()
    loggers.check_logger(config["logger"])
    if trainer.devices != 1 or trainer.num_nodes != 1:
        raise UserError(
            f"Each trial of a sweep trains on one device, but trainer.devices={trainer.devices} and "
            f"trainer.num_nodes={trainer.num_nodes}. Set trainer=auto, cpu or gpu; the trials share all devices."
        )
    if settings.address is None:
        trainer.check_devices()
        run_segments = run_segments or run_locally
    elif run_segments is None:
        from lfads_suite.workflows.sweep.cluster import run_on_cluster  # Ray is optional

        run_segments = run_on_cluster

    # Invalid input raises here, before the run directory or any worker exists.
    data = fitting.make_data(config)
    overridden_keys = resume.get_override_keys(config.get("overrides", []))
    channel_count = min(session.heldout.count(False) for session in data.layout.sessions)
    space = make_space(config, settings.space, settings.default_space, overridden_keys, channel_count)
    model = fitting.make_model(config, data)
    _check_scores_comparable(config, space, data)
    folds = prepare_sweep_folds(config, settings, data)
    mutable_keys = _find_mutable_keys(space, model) if settings.method == "pbt" else []
    if settings.round_epochs == "auto":
        settings.round_epochs = training.get_default_round_epochs(model, data)
    settings.space, settings.default_space = serialize_space(space), False  # a resumed sweep reads this space

    with lock_run_directory(
        config | {"sweep": settings.model_dump()}, f"sweep-{model.name}"
    ) as run_directory:
        messages.print(
            f"Tuning {model.name} by {settings.method}, in rounds of {settings.round_epochs} epochs:"
        )
        for key, dimension in space.items():
            messages.print(f"  {key}: {dimension}")
        state, fold_state = SweepState(run_directory), SweepState(run_directory, "fold-run")
        _check_data_unchanged(config, state, data)
        budget = settings.trials or MAX_TRIALS, settings.round_epochs, trainer.max_epochs
        arguments = (
            state,
            space,
            dict(flatten(config | {"model": model.settings.model_dump()})),
            *budget,
            config["seed"],
        )
        scheduler = (
            PopulationBasedScheduler(*arguments, mutable_keys, training.get_early_stopping_epochs(model))
            if mutable_keys
            else SuccessiveHalvingScheduler(*arguments)
        )
        run_count = (count_finalists(settings, len(folds)) + 1) * (len(folds) - 1)

        def get_elapsed_s() -> float:
            return max(state.get_elapsed_s(), fold_state.get_elapsed_s())

        _run_stage(Coordinator(config, settings, scheduler, get_elapsed_s(), run_count), run_segments)
        finalists = []
        if run_count and state.ranking:
            fold_scheduler = FoldScheduler(state, fold_state, list(folds), settings, config)
            if settings.minutes is None or get_elapsed_s() < 60 * settings.minutes:
                messages.print(f"Cross-validating the best trials and the defaults on {len(folds)} folds.")
                # Each run stops by its own score, and keeps its checkpoint.
                changes = {"method": "search", "trials": fold_scheduler.trial_count, "ensemble": MAX_TRIALS}
                fold_settings = settings.model_copy(update=changes)
                _run_stage(Coordinator(config, fold_settings, fold_scheduler, get_elapsed_s()), run_segments)
            if not (finalists := fold_scheduler.rank_finalists()):
                log.warning(
                    "No run on a further fold finished, so the results use fold 0 alone. "
                    "If the time ran out, resume with a larger sweep.minutes."
                )
        with fitting.explain_gpu_memory_errors():
            write_sweep_results(config, settings, space, (state, fold_state), finalists, folds, run_directory)
    return run_directory


def _run_stage(coordinator: Coordinator, run_segments: Callable[[Coordinator], None]) -> None:
    with closing(coordinator):
        if coordinator.has_work():
            run_segments(coordinator)
    coordinator.state.prune_checkpoints(coordinator.settings.ensemble)


def _check_data_unchanged(config: Config, state: SweepState, data: RecordingDataModule) -> None:
    """Trials from before and after a change of the data could not be ranked together."""
    for best in state.ranking[:1]:
        if "data.overlap" in best.values:  # the checksum depends on the windows
            data = fitting.make_data(apply_values(config, {"data.overlap": best.values["data.overlap"]}))
        data.check_unchanged(read_checkpoint(state.get_checkpoint_path(best)))


def _check_scores_comparable(config: Config, space: Space, data: RecordingDataModule) -> None:
    """Named choices can change the validation data, or what the score measures: behaviour, counts or a density."""
    for key, dimension in space.items():
        choices = [value for value in dimension.extreme_values if isinstance(value, str | bool)]
        if key.removeprefix("model.") in fitting.DATA_MODEL_KEYS:
            modules = (fitting.make_data(apply_values(config, {key: value})) for value in choices)
            if any(module.checksum != data.checksum for module in modules):
                raise UserError(
                    f"The choices {choices} for {key} read or cut the data differently, so they cannot be ranked. "
                    "Run one sweep for each, or for model.causal set data.window_s."
                )
        variants = (fitting.make_model(apply_values(config, {key: value}), data) for value in choices)
        if len({(variant.supervised, variant.likelihood.for_counts) for variant in variants}) > 1:
            raise UserError(
                f"The choices {choices} for {key} are scored in different units, so they cannot be ranked. "
                "Run one sweep for each."
            )


def _find_mutable_keys(space: Space, model: LatentModel) -> list[str]:
    keys = [
        key
        for key, dimension in space.items()
        if key.startswith("model.")
        and training.is_mutable_setting(model, key.removeprefix("model."), dimension.extreme_values)
    ]
    if not keys:
        raise UserError(
            f"sweep=pbt changes settings during training, and {model.name} allows that for none of "
            f"{', '.join(space)}. Use sweep=search."
        )
    return keys
