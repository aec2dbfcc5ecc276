"""Combining a run's stored config with the command that resumes it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from lfads_suite.config import Config, assign, compose, flatten
from lfads_suite.errors import UserError
from lfads_suite.models.migrations import ADDED_SETTINGS
from lfads_suite.workflows.run_directory import make_paths_absolute

# The other settings decide what is learned, so they cannot change during a run.
CHANGEABLE_KEYS = (
    *("trainer.", "logger.", "callbacks", "patience", "resume", "run_dir", "model.backend", "data.memory_gb"),
    *("sweep.trials", "sweep.minutes", "sweep.address", "sweep.cores", "sweep.threads"),
    *("sweep.trials_per_gpu", "sweep.folds", "concurrent_members"),
)
# Choosing one of these groups again restates these keys, not the defaults of the values that were overridden.
GROUP_KEYS = {
    "model": ["model.name"],
    "data": ["data.source"],
    "optimizer": ["optimizer._target_"],
    "scheduler": ["optimizer.scheduler._target_"],
    "sweep": ["sweep.method"],
    "trainer": ["trainer.accelerator", "trainer.devices"],
}
# Runs of earlier releases lack these keys, and behave as their defaults do.
ADDED_KEYS = ("optimizer", "callbacks", "split_seed", "valid_fold", "ensemble_size", "concurrent_members")
RECORD_KEYS = ("overrides", "job")  # these describe how the run was started


def get_override_keys(overrides: Sequence[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+~") for override in overrides]


def read_stored_config(run_directory: Path) -> Config:
    """Return the run's config.yaml, with the settings that were added since it was written."""
    path = run_directory / "config.yaml"
    try:
        stored = yaml.safe_load(path.read_text(encoding="utf-8"))
        stored["model"] |= ADDED_SETTINGS.get(stored["model"]["name"], {}) | stored["model"]
        if not {"group", "_target_"} & stored["logger"].keys():  # the file is truncated
            raise yaml.YAMLError
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, UnicodeError):
        raise UserError(
            f"{path} is damaged, so the run cannot be resumed. Restore it, or start a new run."
        ) from None
    if missing_keys := [key for key in ADDED_KEYS if key not in stored]:
        defaults = compose("sweep" if "sweep" in stored else "train")
        stored = {key: defaults[key] for key in missing_keys if key in defaults} | stored
    return stored


def find_changes(
    stored: Config, config: Config, given_keys: Sequence[str], has_config_files: bool = False
) -> Iterator[tuple[str, object, object]]:
    """Yield (key, stored value, new value) wherever the resuming command specifies another value.

    Args:
        stored: The run's config.
        config: The config that the resuming command composed.
        given_keys: The keys and groups that the command sets.
        has_config_files: Whether the command reads the user's own config files, which may have been edited.
            They then specify every stored key that the run's first command line did not override.
    """
    stored_values = dict(flatten(stored))
    restated = tuple(f"{key}." for name in given_keys for key in GROUP_KEYS.get(name, [name]))
    earlier_keys = set(get_override_keys(stored.get("overrides", []))) - set(given_keys)
    overridden = tuple(f"{key}." for key in earlier_keys)
    for key, value in flatten(make_paths_absolute(config)):
        # A run from an earlier release lacks the later settings, and has the earlier defaults.
        is_comparable = "overrides" in stored or stored_values.get(key) is not None
        is_from_file = has_config_files and is_comparable and not f"{key}.".startswith(overridden)
        is_specified = (f"{key}.".startswith(restated) or is_from_file) and not key.startswith(RECORD_KEYS)
        if is_specified and value != stored_values.get(key) and key not in ("resume", "run_dir"):
            yield key, stored_values.get(key), value


def apply_changes(
    stored: Config, config: Config, given_keys: Sequence[str], has_config_files: bool
) -> Config:
    """Update `stored` with every change that `find_changes` reports. Another choice of a group replaces it."""
    changes = {key: value for key, _, value in find_changes(stored, config, given_keys, has_config_files)}
    replaced = [group for group in ("model", "data", "optimizer", "sweep") if GROUP_KEYS[group][0] in changes]
    if stored["logger"].get("_target_") != config["logger"].get("_target_") and any(
        key.startswith("logger.") for key in changes
    ):
        replaced.append("logger")
    stored |= {group: config[group] for group in replaced}
    for key, value in changes.items():
        assign(stored, key, value, is_new_allowed=True)
    return stored | {"resume": config["resume"], "run_dir": config["run_dir"]}


def merge_stored_config(config: Config, given_keys: Sequence[str], has_config_files: bool = False) -> Config:
    """Return the config with which the run in `config["run_dir"]` continues. The arguments are `find_changes`'s.

    Raises:
        UserError: If there is no such run, or a specified value differs and cannot change during a run.
    """
    if config["run_dir"] is None:
        raise UserError("resume=true needs run_dir, the directory of the run to continue.")
    run_directory = Path(config["run_dir"]).expanduser()
    if not (run_directory / "config.yaml").exists():
        # A job that is always launched with resume=true names its data, and starts afresh the first time.
        if any(key.split(".")[0] in ("data", "experiment") for key in given_keys):
            return config
        raise UserError(f"There is no run to resume in {run_directory}. Check run_dir, or leave resume out.")
    stored = read_stored_config(run_directory)
    for key, stored_value, value in find_changes(stored, config, given_keys, has_config_files):
        if not key.startswith(CHANGEABLE_KEYS):
            raise UserError(
                f"{key} was {stored_value!r} in this run and cannot change on resume, to {value!r}. "
                "Start a new run, or give only run_dir and resume=true to continue with the stored settings."
            )
    return apply_changes(stored, config, given_keys, has_config_files)
