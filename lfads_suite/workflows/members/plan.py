"""How many members a run has, and each one's seed, validation fold and untrained model."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from lightning import Callback

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.splits import count_folds, has_own_validation
from lfads_suite.errors import UserError
from lfads_suite.models.gradient import GradientModel
from lfads_suite.workflows import fitting
from lfads_suite.workflows.members.fit import MemberFit
from lfads_suite.workflows.resume import RECORD_KEYS


def count_members(config: Config) -> int:
    """Return the size of the run's ensemble, or 1 for a single model. Raise a `UserError` if it cannot be trained."""
    run, (model_class, settings) = fitting.TrainSettings.parse(config), fitting.parse_model_settings(config)
    factory_count = len(model_class.make_member_factories(settings))
    member_count = factory_count if factory_count > 1 else run.ensemble_size
    if run.ensemble_size not in (1, member_count):
        raise UserError(
            f"ensemble_size={run.ensemble_size}, but the settings of {model_class.name} give {member_count} "
            "members. Leave ensemble_size out."
        )
    if member_count > 1 and not issubclass(model_class, GradientModel):
        raise UserError(
            f"ensemble_size={member_count} requires a model that is trained by gradient steps. {model_class.name} "
            "is not, so its members would hardly differ. Leave ensemble_size out."
        )
    if member_count > 1 and run.trainer.processes * run.trainer.num_nodes > 1:
        raise UserError(
            f"The members of an ensemble share one device, but trainer.devices={run.trainer.devices} and "
            f"trainer.num_nodes={run.trainer.num_nodes}. Set trainer=auto, cpu or gpu."
        )
    return member_count


def plan_members(
    config: Config, data: RecordingDataModule, member_count: int, callbacks: Sequence[Callback]
) -> list[MemberFit]:
    """Return the members' fits, without `run_dir`. The first is the model that `config` would train alone."""
    folds = prepare_folds(config, data, member_count)
    # Consecutive seeds would give the ensembles of seed=0 and seed=1 all but one member in common.
    seeds = [
        config["seed"],
        *np.random.SeedSequence(config["seed"]).generate_state(member_count - 1).tolist(),
    ]
    modules = [folds[index % len(folds)].copy_with_seed(seed) for index, seed in enumerate(seeds)]
    shared = {key: value for key, value in config.items() if key not in RECORD_KEYS}
    shared |= {"split_seed": data.layout.split_seed, "ensemble_size": 1, "run_dir": None, "resume": False}
    fits = [
        MemberFit(
            shared | {"seed": each.seed, "valid_fold": each.layout.valid_fold}, model, each, list(callbacks)
        )
        for model, each in zip(fitting.make_members(config, modules), modules, strict=True)
    ]
    fits[0].copy_untrained()  # reports callbacks that cannot be copied before the run directory exists
    return fits


def prepare_folds(config: Config, data: RecordingDataModule, max_count: int) -> list[RecordingDataModule]:
    """Return `data` and up to `max_count - 1` further folds. A fold that cannot be validated on is skipped."""
    folds, fold_count = [data], count_folds(data.layout.valid_fraction)
    if config["model"].get("source") or all(map(has_own_validation, data.recordings)):
        return folds
    for offset in range(1, fold_count):
        if len(folds) == max_count:
            break
        with suppress(UserError):
            fold = data.copy_with_fold((data.layout.valid_fold + offset) % fold_count)
            is_new = all(fold.checksum != other.checksum for other in folds)
            if is_new and _describe_input(fold) == _describe_input(data):
                folds.append(fold)
    return folds


def _describe_input(data: RecordingDataModule) -> tuple[object, ...]:
    """Return what the members must agree on, since they receive one batch and are selected by one kind of score."""
    has_behavior = [len(data.store.get_labelled_trials(split)) > 0 for split in ("train", "valid")]
    return data.store.count_units.tolist(), data.layout.support, has_behavior
