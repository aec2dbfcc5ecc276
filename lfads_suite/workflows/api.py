"""The commands as Python functions, which take recordings in memory and settings as keywords."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING

import numpy as np
import torch
from lightning import Callback
from omegaconf import OmegaConf

from lfads_suite.config import Config, assign, check_option, compose, flatten, options
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording, list_recordings
from lfads_suite.errors import UserError
from lfads_suite.evaluation.evaluator import Evaluation, ModelEvaluator
from lfads_suite.inference.provenance import warn_if_untrusted
from lfads_suite.inference.results import Mode
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import load, supply_model_class
from lfads_suite.ops.torch_state import float32_by_default
from lfads_suite.settings import make_unknown_key_error
from lfads_suite.workflows import components, fitting, sweep, train
from lfads_suite.workflows.loading import IN_MEMORY, Batching, write_copies
from lfads_suite.workflows.resume import merge_stored_config
from lfads_suite.workflows.terminal import show_logs
from lfads_suite.workflows.trainer import LIGHTNING_ARGUMENTS

if TYPE_CHECKING:
    import pandas as pd

type ModelChoice = str | type[LatentModel]
type ComparedModel = ModelChoice | os.PathLike | LatentModel

GROUPS = ("sweep", "model", "trainer", "data", "logger")  # in which a keyword is looked for, in this order
# A keyword chooses one of their options.
OPTION_GROUPS = ("trainer", "logger", "optimizer", "scheduler", "sweep")
# Their keys are checked by the code that takes them.
OPEN_GROUPS = ("trainer.", "callbacks.", "optimizer.", "settings.", "sweep.space.")
# What `build_modules` applies. The other keys of `train` belong to the Trainer.
MODULE_KEYS = (
    *("model.", "data.", "optimizer.", "seed", "split_seed", "valid_fold", "patience", "trainer.precision"),
    *("trainer.cuda_graph", "trainer.accumulate_grad_batches", "trainer.gradient_clip_val"),
)


def build_modules(
    model: ModelChoice, recording: Recording | Sequence[Recording], **settings: object
) -> tuple[LatentModel, RecordingDataModule]:
    """Build an untrained model and its data module, for your own `lightning.Trainer`.

    Args:
        model: The model's name, such as "lfads", or its class.
        recording: One recording, or a list of sessions.
        **settings: The keywords of `fit` that concern the model and the data, and `seed`, `patience`,
            `precision`, `cuda_graph`, `optimizer` and `scheduler`. The others belong to the Trainer.
            `scheduler="cosine"` also requires the Trainer's `max_epochs`.

    Returns:
        The LightningModule and the LightningDataModule. `Trainer.fit` leaves the model with its best weights
        and a decoder.
    """
    with _supply_class(model), show_logs(), float32_by_default():
        config, keys = _make_config("train", model, dict(settings))
        defaults = dict(flatten(train_config("pca")))
        if settings.get("scheduler") == "cosine" and "optimizer.scheduler.T_max" not in keys:
            if "trainer.max_epochs" not in keys:
                raise UserError(
                    'scheduler="cosine" requires max_epochs, with the value that the Trainer gets.'
                )
            defaults["trainer.max_epochs"] = config["trainer"]["max_epochs"]
        for key, value in flatten(config):
            if not key.startswith(MODULE_KEYS) and value not in (defaults.get(key), "disabled"):
                raise UserError(
                    f"build_modules does not use {key}. Give the equivalent to lightning.Trainer, or call fit."
                )
        data = fitting.make_data(config, list_recordings(recording))
        return fitting.make_model(config, data), data


def _supply_class(model: ModelChoice) -> AbstractContextManager[None]:
    if not isinstance(model, str | type):
        raise UserError(f'model={model!r} must be a name, such as "lfads", or a model class.')
    return supply_model_class(None if isinstance(model, str) else model)


def fit(
    model: ModelChoice,
    recording: Recording | Sequence[Recording],
    *,
    callbacks: Sequence[Callback] = (),
    **settings: object,
) -> LatentModel:
    """Train a model and write its run directory, as `lfads-suite train` does.

    Args:
        model: The model's name, such as "lfads", or its class.
        recording: One recording, or a list of sessions.
        callbacks: Lightning callbacks to add to the Trainer.
        **settings: The command line's settings without their group: `factor_dim=16`, `max_epochs=50`,
            `batch_size=64`, `seed=1`, `run_dir="runs/a"`, `trainer="cpu"`, `logger="none"`. Dotted keys work too.

    Returns:
        The trained model, on the CPU. Its run directory is `model.run_dir`.
    """
    recordings = list_recordings(recording)
    if not isinstance(callbacks, Sequence) or not all(isinstance(item, Callback) for item in callbacks):
        raise UserError(f"callbacks={callbacks!r} must be a list of Lightning callback objects.")
    with _supply_class(model), show_logs():
        run_directory = train.run(train_config(model, **settings), recordings, callbacks)
        if run_directory is None:
            raise SystemExit(0)  # in a cluster job, the rest of the script belongs to the first process
        return _load_best_model(run_directory)


def _load_best_model(run_directory: Path) -> LatentModel:
    model = load(run_directory / "best.ckpt")
    model.run_dir = run_directory
    return model


def evaluate_model(
    model: LatentModel | str | os.PathLike,
    recording: Recording | Sequence[Recording],
    *,
    mode: Mode = "smooth",
    horizon: int = 1,
    session: str | None = None,
    check_units: bool = True,
) -> Evaluation:
    """Score a trained model, as `lfads-suite evaluate` does. No file is written.

    Args:
        model: A trained model, or the path of its checkpoint.
        recording: One recording, or a list, whose scores are averaged and also given for each.
        mode: "smooth", "filter" or "predict", as for `infer`.
        horizon: The number of bins to look ahead, for `mode="predict"` only.
        session: The training session that `recording` belongs to, if the model has several.
        check_units: Whether to raise a `UserError` for data in other units than the training data.

    Returns:
        A dict of scores by `split/name`, such as "test/behavior_r2", with the attributes `intervals` and `caveats`.
        Data that the model was trained on is scored under `train` and `valid`, never under `test`.
    """
    recordings = list_recordings(recording)
    if not isinstance(model, LatentModel | str | os.PathLike):
        raise UserError(f"model={model!r} must be a trained model or the path of a checkpoint.")
    with show_logs(), float32_by_default(), fitting.explain_gpu_memory_errors():
        model = model if isinstance(model, LatentModel) else load(model)
        warn_if_untrusted(model)
        evaluator = ModelEvaluator(model, mode, horizon, session, check_units)
        for index, each in enumerate(recordings):
            evaluator.add_recording(each, str(index))
        return evaluator.summarize()


def compare_models(
    models: Sequence[ComparedModel] | Mapping[str, ComparedModel],
    recording: Recording | Sequence[Recording],
    **keywords: object,
) -> "pd.DataFrame":
    """Fit and score several models on one split and write a run directory, as `lfads-suite compare` does.

    Args:
        models: Names or classes of models to fit, and trained models or checkpoint paths to score as they are.
            A dict gives each its label.
        recording: One recording, or a list of sessions.
        **keywords: The command line's settings without their group, such as `seeds=1` or `max_epochs=50`.
            `settings={"lfads": {"causal": True}}` gives each model its own, by label.

    Returns:
        The table of comparison.csv, with one row a model. `attrs["run_dir"]` is the run directory, which also
        holds differences.csv and report.html.
    """
    from lfads_suite.workflows.compare import command

    recordings, labelled = list_recordings(recording), _label_models(models)
    config: Config = _make_config("compare", None, keywords)[0] | {"models": list(labelled)}
    with ExitStack() as stack, show_logs(), float32_by_default():
        trained: dict[str, LatentModel | Path] = {}
        for label, model in labelled.items():
            if isinstance(model, type):
                stack.enter_context(supply_model_class(model))
                identity = {"_target_": components.get_import_path(model)}
            elif isinstance(model, LatentModel | Path):
                trained[label] = model
                continue
            else:
                identity = {} if model == label else {"name": model}
            if identity:
                config["settings"][label] = identity | config["settings"].get(label, {})
        return command.compare_models(config, recordings, trained)


def _label_models(models: object) -> dict[str, ModelChoice | Path | LatentModel]:
    """Return `models` by label, with checkpoints as `Path`. Trained models with one name are numbered."""
    if isinstance(models, Mapping):
        pairs = [(str(label), model) for label, model in models.items()]
    else:
        items = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        pairs = [("", model) for model in items]
    labelled: dict[str, ModelChoice | Path | LatentModel] = {}
    for label, model in pairs:
        if isinstance(model, os.PathLike) or (isinstance(model, str) and model.endswith(".ckpt")):
            model = Path(model)
        if isinstance(model, LatentModel):
            label = label or f"trained {model.name}"
            label += f" {len(labelled) + 1}" * (label in labelled)
        elif not isinstance(model, str | Path | type):
            raise UserError(f"models holds {model!r}, expected a name, a class, a trained model or a path.")
        label = label or (getattr(model, "name", model.__name__) if isinstance(model, type) else str(model))
        if label in labelled:
            raise UserError(f"models lists {label} twice. Give a dict, with a label for each.")
        labelled[label] = model
    return labelled


def run_sweep(
    model: ModelChoice,
    recording: Recording | Sequence[Recording],
    *,
    space: Mapping[str, object] | None = None,
    **settings: object,
) -> LatentModel:
    """Tune a model's settings and write a run directory, as `lfads-suite sweep` does.

    Args:
        model: The model's name, such as "lfads", or a class that the worker processes can import.
        recording: One recording, or a list of sessions. The workers read a temporary copy beside the run directory.
        space: Additions to the model's search space, by setting: a list of choices, a dict of `low`, `high` and
            `log`, or None to leave the setting out.
        **settings: The keywords of `fit`, and the sweep's own: `trials=24`, `minutes=30`, `sweep="pbt"`.
            A setting that is given a value is not searched.

    Returns:
        The best model, on the CPU. `model.run_dir` also holds trials.csv, ensemble.ckpt and report.html.
    """
    recordings = list_recordings(recording)
    with _supply_class(model), show_logs(), float32_by_default():
        if not isinstance(model, str) and (
            model.__module__ == "__main__" or "<locals>" in model.__qualname__
        ):
            raise UserError(f"The workers of a sweep cannot import {model.__name__}. Define it in a module.")
        if not isinstance(space, Mapping | None):
            raise UserError(f"space={space!r} must be a dict, such as {{'factor_dim': [8, 16]}}.")
        config, keys = _make_config("sweep", model, settings)
        values = dict(flatten(config))
        config["overrides"] = [f"{key}={values[key]}" for key in keys if key in values]
        for name, entry in (space or {}).items():
            keys.append(f"sweep.space.{_qualify_key(name, config, ())}")
            assign(config, keys[-1], _convert_to_plain_value(entry, name), is_new_allowed=True)
        config = merge_stored_config(config, keys) if config["resume"] else config
        # The nodes of a cluster share the file system of the run directory.
        parent = Path(config["run_dir"] or "runs/sweep").expanduser().absolute().parent
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".recordings-", dir=parent) as directory:
            config["data"] = write_copies(config["data"], recordings, Path(directory))
            return _load_best_model(sweep.run(config))


def train_config(model: ModelChoice, **settings: object) -> Config:
    """Return the config of `train` for recordings that are in memory, from `fit`'s keywords."""
    config, keys = _make_config("train", model, settings)
    return merge_stored_config(config, keys) if config["resume"] else config


def _make_config(command: str, model: ModelChoice | None, settings: Config) -> tuple[Config, list[str]]:
    """Return the config of `command` with the keywords `settings` applied, and the keys that they set."""
    groups = (
        ["trainer"] if command == "compare" else [g for g in OPTION_GROUPS if g != "sweep" or g == command]
    )
    choices = {"model": model} if isinstance(model, str) else {}
    choices |= {group: settings.pop(group) for group in groups if isinstance(settings.get(group), str)}
    for group, option in choices.items():
        check_option(group, option)
    config = compose(command, [f"{group}={option}" for group, option in choices.items()])
    if isinstance(model, type):
        config["model"] = {"_target_": components.get_import_path(model)}
    if model is not None:
        config["model"] = components.complete_model_config(config["model"])
    config["data"] = {"source": IN_MEMORY} | {name: config["data"][name] for name in Batching.model_fields}
    keys = [*choices, "model", "data"]
    for name, value in flatten(settings):
        keys.append(_qualify_key(name, config, groups))
        assign(
            config,
            keys[-1],
            _convert_to_plain_value(value, name),
            is_new_allowed=keys[-1].startswith(OPEN_GROUPS),
        )
    if config.get("optimizer", {}).get("scheduler"):  # it may refer to trainer.max_epochs
        nodes = OmegaConf.create({group: config[group] for group in ("optimizer", "trainer")})
        config["optimizer"] = OmegaConf.to_container(nodes.optimizer, resolve=True)
    for key, value in flatten(config):
        if value == "???":
            raise UserError(f"{config['model']['name']} needs {key.rpartition('.')[2]}=...")
    return config, keys


def _qualify_key(name: str, config: Config, option_groups: Collection[str]) -> str:
    if name in option_groups:
        raise UserError(f"{name} must be one of {options(name)}, or a dict of its settings.")
    if name in GROUPS and name in config:
        raise UserError(f"{name} must be a dict of its settings.")
    if "." in name or name in config:
        return name
    for group in GROUPS:
        if name in config.get(group, ()):
            return f"{group}.{name}"
    if name in LIGHTNING_ARGUMENTS and name not in GROUPS:
        return f"trainer.{name}"
    if name == "device":
        raise UserError(
            'There is no setting \'device\'. Use trainer="cpu" or "gpu", and devices=[1] to pick a card.'
        )
    if name in compose("inspect")["data"]:
        raise UserError(f"{name} is decided as the data is read. Give it to lfads_suite.read.")
    if "settings" in config and name in compose("train")["model"]:
        raise UserError(
            f"{name} is a setting of one model. Give it as settings={{LABEL: {{'{name}': ...}}}}."
        )
    raise make_unknown_key_error(name, [*config, *(key.rpartition(".")[2] for key, _ in flatten(config))])


def _convert_to_plain_value(value: object, name: str) -> object:
    """Return `value`, of the setting `name`, in the types that config.yaml and a checkpoint can store."""
    if isinstance(value, LatentModel):  # as NoMAD's `source`
        if value.run_dir is None:
            raise UserError(
                f"{name} is a model without a run_dir. Call its save_checkpoint, and give that path."
            )
        return str(value.run_dir / "best.ckpt")
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _convert_to_plain_value(value.tolist(), name)
    if isinstance(value, Mapping):
        return {key: _convert_to_plain_value(item, name) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_convert_to_plain_value(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) not in (str, int, float, bool, NoneType):
        raise UserError(
            f"{name}={value!r} cannot be stored in the run's config.yaml. Give a number or a string, as on the "
            "command line. For Lightning's own objects, use build_modules and a lightning.Trainer."
        )
    return value
