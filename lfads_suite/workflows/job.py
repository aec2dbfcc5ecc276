"""From the config that Hydra composed for one job to the call of its command."""

import importlib
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from lfads_suite.config import CONF, Config, add_search_path, compose, flatten
from lfads_suite.errors import UserError
from lfads_suite.settings import make_unknown_key_error
from lfads_suite.workflows import resume
from lfads_suite.workflows.multirun import Multirun
from lfads_suite.workflows.terminal import show_logs


def run_job(
    composed: DictConfig,
    command: str,
    arguments: Sequence[str],
    multirun: Multirun,
    prepare: Callable[[str], None],
) -> None:
    """Run `command`. `arguments` are those of the whole command line, and `prepare` precedes its imports."""
    logging.getLogger("lfads_suite").setLevel(logging.INFO)
    hydra = HydraConfig.get()
    config: Config = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    directories = [s.path for s in hydra.runtime.config_sources if s.schema == "file" and s.path != str(CONF)]
    has_config_files = bool(directories or hydra.runtime.choices.get("experiment"))
    given_keys, class_path = resume.get_override_keys(hydra.overrides.task), config.pop("model_class", None)
    prepare(command)
    with ExitStack() as stack:
        stack.enter_context(add_search_path(directories))
        stack.enter_context(show_logs())
        if "resume" in config:  # train and sweep
            config["model"] = _import_components().complete_model_config(config["model"])
            config["overrides"] = list(hydra.overrides.task)
        elif command in ("infer", "evaluate"):
            config = _drop_training_settings(config, command)
        if hydra.mode is not None and hydra.mode.name == "MULTIRUN":
            config = _configure_multirun_job(config, arguments, multirun, has_config_files)
            multirun.job_directory = Path(config.get("run_dir") or "").expanduser()
        elif hydra.run.dir != ".":
            config = _use_hydra_directory(config, "hydra.run.dir", hydra.runtime.output_dir)
        if config.get("resume"):
            config = resume.merge_stored_config(config, given_keys, has_config_files)
        for key in (key for key, value in flatten(config) if value == "???"):
            raise UserError(f"{key} is required: its model has no default for it.")
        for target in filter(None, [class_path, config.get("model", {}).get("_target_")]):
            from lfads_suite.models.checkpoint import supply_model_class

            stack.enter_context(supply_model_class(_import_components().import_model_class(target)))
        importlib.import_module(f"lfads_suite.workflows.{command}").run(config)


def _import_components():  # type: ignore[no-untyped-def]
    """Import `components` on first use, because `inspect` and `encode` run without torch."""
    return importlib.import_module("lfads_suite.workflows.components")


def _drop_training_settings(config: Config, command: str) -> Config:
    """An experiment file that also describes training supplies only the command's own settings."""
    own_keys = compose(command).keys()
    for key in config.keys() - own_keys - compose("train").keys():
        raise make_unknown_key_error(key, own_keys)
    return {key: value for key, value in config.items() if key in own_keys}


def _use_hydra_directory(config: Config, key: str, directory: str) -> Config:
    if "run_dir" not in config:
        raise UserError(f"This command has no run directory, so {key} would be ignored. Set output.")
    if config["run_dir"] is not None:
        raise UserError(f"Both run_dir and {key} are set. Keep one of them.")
    return config | {"run_dir": directory}


def _configure_multirun_job(
    config: Config, arguments: Sequence[str], multirun: Multirun, has_config_files: bool
) -> Config:
    hydra = HydraConfig.get()
    if hydra.run.dir != ".":
        raise UserError("hydra.run.dir does not apply to a multirun. Set run_dir.")
    if "run_dir" not in config:
        return config
    if multirun.directory is None:  # the user has set hydra.sweep.dir
        multirun.directory = Path(hydra.sweep.dir).absolute()
        config = _use_hydra_directory(config, "hydra.sweep.dir", str(multirun.directory))
    if hydra.sweep.subdir != ".":
        config |= {"run_dir": hydra.runtime.output_dir}
    parsed = OverridesParser.create().parse_overrides(
        [a for a in arguments if "=" in a and not a.startswith("-")]
    )
    swept_keys = [override.key_or_group for override in parsed if override.is_sweep_override()]
    swept_keys += resume.get_override_keys(list(hydra.sweeper.get("params") or {}))
    overrides = list(hydra.overrides.task)
    given_keys = resume.get_override_keys(overrides)
    if "resume" in config:
        swept = [o.lstrip("+") for o, key in zip(overrides, given_keys, strict=True) if key in swept_keys]
        config["job"] = {"name": ",".join(swept) or str(hydra.job.num), "group": multirun.directory.name}
    return multirun.configure_job(config, hydra.job.num, given_keys, swept_keys, has_config_files)
