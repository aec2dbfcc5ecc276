"""Composing configs with Hydra, for the command line and for Python alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from lfads_suite.errors import UserError
from lfads_suite.metadata import MODEL_ENTRY_POINTS
from lfads_suite.process import PROCESS_LOCK

_PACKAGED = Path(__file__).resolve().parent / "conf"
CONF = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[1] / "conf"  # a wheel, or a checkout

SHARED_PART = "loading"  # every file in conf/data/ includes it; it is no choice of its own

Config = dict[str, Any]

_search_path: ContextVar[tuple[str, ...]] = ContextVar("search_path", default=())


@contextmanager
def add_search_path(directories: Sequence[str]) -> Iterator[None]:
    """Within the block, `compose` and `options` also look in the user's config `directories`."""
    token = _search_path.set(tuple(directories))
    try:
        yield
    finally:
        _search_path.reset(token)


def get_shipped_options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml") if path.stem != SHARED_PART)


def options(group: str = "") -> list[str]:
    """Return the choices in a config group, the user's and those of installed plugins included, or the commands."""
    paths = [
        path for directory in _search_path.get() if group for path in Path(directory, group).glob("*.yaml")
    ]
    plugins = entry_points(group=MODEL_ENTRY_POINTS).names if group == "model" else set()
    return sorted({*get_shipped_options(group), *(path.stem for path in paths), *plugins})


def find_config_file(name: str) -> Path | None:
    """Return the shipped file `name`, such as "space/lfads.yaml", or else the user's."""
    paths = (Path(directory, name) for directory in (str(CONF), *_search_path.get()))
    return next(filter(Path.exists, paths), None)


def register_plugin_models() -> None:
    """Make each model entry point a choice of `model=`. Its settings are filled in once its class is imported."""
    from hydra.core.config_store import ConfigStore

    for name in entry_points(group=MODEL_ENTRY_POINTS).names:
        ConfigStore.instance().store(name, {"name": name}, group="model")


def is_group(key: str) -> bool:
    return key in {path.name for path in CONF.iterdir() if path.is_dir()}


def check_option(group: str, option: str) -> None:
    if option not in options(group):
        raise UserError(f"There is no {group} '{option}'. Choose one of: {', '.join(options(group))}.")


def register_resolvers() -> None:
    """Define the interpolations with which conf/launcher/slurm.yaml derives its request from `trainer`."""
    from omegaconf import OmegaConf

    OmegaConf.register_resolver("lfads_suite.task_count", _count_tasks, replace=True)
    OmegaConf.register_resolver("lfads_suite.gpu_count", _count_gpus, replace=True)


def _count_tasks(devices: object) -> int:
    if not isinstance(devices, int):
        raise UserError(
            f"launcher=slurm needs the number of devices on each node, and trainer.devices is {devices}. "
            "Set a count, such as trainer.devices=4."
        )
    return devices


def _count_gpus(devices: object, accelerator: str) -> int | None:
    return None if accelerator == "cpu" else _count_tasks(devices)


def compose(command: str, overrides: Sequence[str] = ()) -> Config:
    """Return a command's config as plain values, with required ones left as "???"."""
    directories = _search_path.get()
    paths = [path for directory in (str(CONF), *directories) for path in Path(directory).glob("*/*.yaml")]
    edits = frozenset((path, path.stat().st_mtime_ns) for path in [*paths, *CONF.glob("*.yaml")])
    if directories:
        overrides = [*overrides, f"hydra.searchpath={[f'file://{directory}' for directory in directories]}"]
    with PROCESS_LOCK:
        return deepcopy(_compose_cached(command, tuple(overrides), edits))


@lru_cache(maxsize=128)
def _compose_cached(command: str, overrides: tuple[str, ...], edits: frozenset) -> Config:
    """Cache Hydra's composition, which takes a tenth of a second. `edits` invalidates it when a file changes."""
    import hydra
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    register_plugin_models()
    state = GlobalHydra.instance()
    outer = state.hydra  # the caller may be a Hydra application too
    state.clear()
    try:
        with hydra.initialize_config_dir(str(CONF)):
            return OmegaConf.to_container(hydra.compose(command, list(overrides)))  # type: ignore[return-value]
    finally:
        GlobalHydra.instance().hydra = outer


def flatten(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assign(config: Config, key: str, value: Any, is_new_allowed: bool = False) -> None:
    """Set a dotted key, which must already exist unless `is_new_allowed`."""
    from lfads_suite.settings import make_unknown_key_error

    *parents, last = key.split(".")
    node: Any = config
    for parent in parents:
        if is_new_allowed and not isinstance(node.get(parent), dict):
            node[parent] = {}
        node = node.get(parent) if isinstance(node, dict) else None
    if not isinstance(node, dict) or not (is_new_allowed or last in node):
        raise make_unknown_key_error(key, dict(flatten(config)))
    node[last] = value
