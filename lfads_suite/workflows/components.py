"""The objects that a config names by `_target_`: the model's class, the optimiser, callbacks and loggers."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from lightning import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lfads_suite.config import Config, compose, flatten, get_shipped_options
from lfads_suite.errors import UserError
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import get_model_class, get_supplied_classes
from lfads_suite.models.gradient import OptimizerFactory

MODEL_SETTINGS_OF_OPTIMIZER = {"lr": "model.learning_rate", "weight_decay": "model.weight_decay"}


def instantiate[T](key: str, node: object, expected_type: type[T], *args: object, **kwargs: Any) -> T:
    """Build the object that `node`, the config's value at `key`, describes. A failure is a UserError."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise UserError(f"{key} has no _target_. Set {key}._target_ to the import path of a class.")
    targets = [value for name, value in flatten(node) if name.endswith("_target_")]
    try:
        instance = hydra.utils.instantiate(
            node, *args, _execution_whitelist_=targets, _convert_="all", **kwargs
        )
    except InstantiationException as error:
        raise UserError(f"{key}: cannot create {node['_target_']}: {error.__cause__ or error}") from error
    if not isinstance(instance, expected_type):
        raise UserError(f"{key}._target_={node['_target_']} is not a {expected_type.__name__}.")
    return instance


def get_import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_model_class(target: str) -> type[LatentModel]:
    """Return the class at the import path `target`, which the user's own config or command line gave."""
    for cls in get_supplied_classes():  # one from a function or a notebook cannot be imported
        if get_import_path(cls) == target:
            return cls
    try:
        cls = hydra.utils.get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise UserError(
            f"Cannot import {target}: {cause}. Install its package, or add it to PYTHONPATH."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, LatentModel)):
        raise UserError(f"{target} is not a model class. Subclass GradientModel or EmModel.")
    return cls


def get_configured_class(model: Config) -> type[LatentModel]:
    """Return the class that the `model` group of a config names."""
    if not {"_target_", "name"} & set(model):
        raise UserError("The model's config has neither _target_ nor name. Set _target_ to its class.")
    return import_model_class(model["_target_"]) if "_target_" in model else get_model_class(model["name"])


def complete_model_config(model: Config) -> Config:
    """Return the `model` group of an outside model with its name and every setting. A required one is "???".

    Defaults come from the class's settings, and then from the YAML of a shipped model that it subclasses.
    """
    shipped = get_shipped_options("model")
    if "_target_" not in model and model.get("name") in shipped:
        return model
    cls = get_configured_class(model)
    parents = [name for base in cls.__mro__ if (name := getattr(base, "name", "")) in shipped]
    inherited = compose("train", [f"model={parents[0]}"])["model"] if parents else {}
    parent_fields = get_model_class(parents[0]).settings_class.model_fields if parents else {}
    defaults = {}
    for name, field in cls.settings_class.model_fields.items():
        is_inherited = name in parent_fields and parent_fields[name].default == field.default
        own_default = "???" if field.is_required() else field.get_default(call_default_factory=True)
        defaults[name] = inherited.get(name, own_default) if is_inherited else own_default
    return {"name": cls.name} | defaults | model | {"name": cls.name}


def create_callbacks(callbacks: Config) -> list[Callback]:
    """Return the callbacks of the `callbacks` group. An entry that is null is turned off."""
    return [
        instantiate(f"callbacks.{name}", node, Callback)
        for name, node in callbacks.items()
        if node is not None
    ]


def create_optimizer_factory(optimizer: Config) -> OptimizerFactory:
    """Return what `GradientModel.configure_optimizers` calls, for the `optimizer` group."""
    for name in MODEL_SETTINGS_OF_OPTIMIZER.keys() & optimizer.keys():
        raise UserError(f"There is no setting 'optimizer.{name}'. Set {MODEL_SETTINGS_OF_OPTIMIZER[name]}.")
    return partial(_create_optimizer, optimizer)


def _create_optimizer(
    node: Config, parameters: Iterable[nn.Parameter], learning_rate: float
) -> OptimizerLRScheduler:
    node = dict(node)
    scheduler_node, scale = node.pop("scheduler", None), node.pop("learning_rate_scale", 1.0)
    create = instantiate("optimizer", node, partial, _partial_=True)
    accepted = inspect.signature(create.func).parameters
    for name, value in compose("train")["optimizer"].items():  # another _target_ inherits adamw.yaml's keys
        if name not in accepted and name in create.keywords and create.keywords[name] == value:
            del create.keywords[name]
    try:
        optimizer = create(parameters, lr=learning_rate * scale)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer: cannot create {node['_target_']}: {error}") from error
    for group in optimizer.param_groups:
        group["weight_decay"] = 0.0  # the step applies the model's
    if scheduler_node is None:
        return optimizer
    scheduler_node = dict(scheduler_node)
    interval, monitor = scheduler_node.pop("interval", "epoch"), scheduler_node.pop("monitor", None)
    if interval not in ("epoch", "step"):
        raise UserError(f"optimizer.scheduler.interval={interval!r} is not allowed. Use epoch or step.")
    scheduler = instantiate("optimizer.scheduler", scheduler_node, LRScheduler, optimizer, _partial_=False)
    if monitor and not isinstance(scheduler, ReduceLROnPlateau):
        raise UserError("optimizer.scheduler.monitor applies only to ReduceLROnPlateau. Leave it out.")
    scheduler_config: Any = {"scheduler": scheduler, "interval": interval}
    return {
        "optimizer": optimizer,
        "lr_scheduler": scheduler_config | ({"monitor": monitor} if monitor else {}),
    }
