"""Search spaces: which config keys vary from trial to trial, and over what."""

import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from omegaconf import OmegaConf
from pydantic import JsonValue, StrictFloat, StrictInt

from lfads_suite.config import Config, assign, compose, find_config_file, flatten
from lfads_suite.errors import UserError
from lfads_suite.settings import Settings, make_unknown_key_error
from lfads_suite.workflows import fitting
from lfads_suite.workflows.loading import Batching
from lfads_suite.workflows.sweep.state import Values

# Any other key outside `model` changes the validation data, or nothing that is learned.
SEARCHABLE_KEYS = ("seed", "patience", "data.batch_size", "data.overlap", "trainer.precision")
POST_TRAINING_KEYS = ("model.decoder", "model.decoder_reads_activity")
MUTATION_STD = 0.15  # as a fraction of the range
RESAMPLED_FRACTION = 0.25  # of the mutations of a choice


class Range(Settings):
    low: StrictInt | StrictFloat
    high: StrictInt | StrictFloat
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def extreme_values(self) -> list[JsonValue]:
        return [self.low, self.high]

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{' (log)' * self.log}"

    def clip(self, value: float) -> float:
        return min(max(round(value) if self.is_integer else float(value), self.low), self.high)

    def mutate(self, value: JsonValue, rng: np.random.Generator) -> float:
        assert isinstance(value, int | float)
        step = MUTATION_STD * rng.normal()
        if self.log:
            return self.clip(value * math.exp(step * math.log(self.high / self.low)))
        return self.clip(value + step * (self.high - self.low))


@dataclass
class Choices:
    choices: list[JsonValue]

    @property
    def extreme_values(self) -> list[JsonValue]:
        return self.choices

    def __str__(self) -> str:
        return ", ".join(map(str, self.choices))

    def mutate(self, value: JsonValue, rng: np.random.Generator) -> JsonValue:
        return self.choices[rng.integers(len(self.choices))] if rng.random() < RESAMPLED_FRACTION else value


Space = dict[str, Range | Choices]


def apply_values(config: Config, values: Values) -> Config:
    """Return a copy of `config` in which the dotted keys of `values` are set."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        assign(config, key, value, is_new_allowed=key == "valid_fold")  # which only `train` has
    return config


def make_space(
    config: Config,
    user_entries: Config,
    use_default: bool,
    overridden_keys: Collection[str] = (),
    channel_count: float = math.inf,
) -> Space:
    """Return the model's default space updated with `user_entries`, validated against `config`.

    A default entry is dropped when its key is in `overridden_keys`, or its value in `config` is not the default.
    The default space offers at most `channel_count` factors.
    """
    current, name = dict(flatten(config)), config["model"]["name"]
    entries: Values = {}
    # The default spaces of LFADS and DFINE vary sizes and regularisation, which a source fixes.
    is_fine_tuning = name != "nomad" and config["model"].get("source")
    if use_default and not is_fine_tuning and (path := find_config_file(f"space/{name}.yaml")):
        defaults = dict(flatten(compose("train", [f"model={name}"])))
        entries = {
            key: entry
            for key, entry in _iterate_entries(
                cast(Config, OmegaConf.to_container(OmegaConf.load(path))), current
            )
            if key not in overridden_keys and current[key] == defaults.get(key, current[key])
        }
        if isinstance(sizes := entries.get(key := "model.factor_dim"), list):
            entries[key] = [
                size for size in sizes if size == current[key] or cast(int, size) <= channel_count
            ]
    for key, entry in _iterate_entries(user_entries, current):
        default = entries.get(key)
        if isinstance(default, dict) and isinstance(entry, dict) and not {"low", "high"} <= set(entry):
            entry = default | entry
        entries[key] = entry
    space = {key: _parse_dimension(key, entry, config) for key, entry in entries.items() if entry is not None}
    if not space:
        raise UserError(
            "There is nothing to search. Add a key, such as '+sweep.space.model.factor_dim=[8,16]'."
        )
    return space


def serialize_space(space: Space) -> Config:
    """Return `space` as the nested `user_entries` that `make_space` reads."""
    nested = OmegaConf.create()
    for key, dimension in space.items():
        OmegaConf.update(
            nested, key, dimension.model_dump() if isinstance(dimension, Range) else dimension.choices
        )
    return cast(Config, OmegaConf.to_container(nested))


def _iterate_entries(
    node: Config, valid_keys: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, JsonValue]]:
    for name, entry in node.items():
        key = f"{prefix}{name}"
        if key in valid_keys:
            yield key, entry
        elif isinstance(entry, dict) and any(other.startswith(f"{key}.") for other in valid_keys):
            yield from _iterate_entries(entry, valid_keys, f"{key}.")
        else:
            raise UserError(f"In sweep.space: {make_unknown_key_error(key, valid_keys)}")


def _parse_dimension(key: str, entry: JsonValue, config: Config) -> Range | Choices:
    if key == "model.name":
        raise UserError("A sweep tunes one model. Use `lfads-suite compare` to choose among models.")
    if key in POST_TRAINING_KEYS:
        raise UserError(
            f"{key} cannot be searched, because the decoder is fitted after the trials are ranked. "
            "model.decoder=auto chooses it on validation data, and refit_decoder replaces it."
        )
    if not key.startswith("model.") and key not in SEARCHABLE_KEYS:
        raise UserError(
            f"{key} cannot be searched, because every trial must be scored alike on the same validation data. "
            f"Search the model's settings or {', '.join(SEARCHABLE_KEYS)}; or use `lfads-suite train -m`."
        )
    dimension: Range | Choices
    if isinstance(entry, dict):
        dimension = Range.parse(entry, f"sweep.space.{key}.")
        if dimension.low >= dimension.high or (dimension.log and dimension.low <= 0):
            raise UserError(f"sweep.space.{key} needs low below high, and above zero on a log scale.")
        if _accepts_float(config, key, dimension.low):
            dimension = Range(low=float(dimension.low), high=float(dimension.high), log=dimension.log)
        elif not dimension.is_integer and dimension.low % 1 == dimension.high % 1 == 0:  # written as 1e2
            dimension = Range(low=int(dimension.low), high=int(dimension.high), log=dimension.log)
    elif isinstance(entry, list) and entry:
        dimension = Choices(entry)
    else:
        raise UserError(
            f"sweep.space.{key}={entry!r} is not allowed. Give [choices], {{low: 0.1, high: 0.5}} or null."
        )
    for value in dimension.extreme_values:
        try:
            _validate_config(apply_values(config, {key: value}))
        except UserError as error:
            raise UserError(f"In sweep.space: {error}") from None
    return dimension


def _accepts_float(config: Config, key: str, low: float) -> bool:
    try:
        _validate_config(apply_values(config, {key: low + 1e-6}))
    except UserError:
        return False
    return True


def _validate_config(config: Config) -> None:
    fitting.TrainSettings.parse(config)
    fitting.parse_model_settings(config)
    Batching.of(config["data"])
