"""Opening a checkpoint as a model. Nothing that a file names is imported."""

import importlib
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any

import torch

from lfads_suite import models
from lfads_suite.errors import UserError
from lfads_suite.metadata import MODEL_ENTRY_POINTS
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint_file import read_checkpoint

_supplied_classes: ContextVar[tuple[type[LatentModel], ...]] = ContextVar("supplied_classes", default=())


@contextmanager
def supply_model_class(cls: type[LatentModel] | None) -> Iterator[None]:
    """Within the block, a checkpoint that names `cls` opens as that class."""
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, LatentModel)):
        raise UserError(f"{cls!r} is not a model class. Subclass GradientModel or EmModel.")
    if cls is not None and _get_shipped_class(cls.name) not in (None, cls):
        raise UserError(f"{cls.__name__}.name is '{cls.name}', the name of a shipped model. Give it its own.")
    token = _supplied_classes.set((*filter(None, [cls]), *_supplied_classes.get()))
    try:
        yield
    finally:
        _supplied_classes.reset(token)


def get_supplied_classes() -> tuple[type[LatentModel], ...]:
    return _supplied_classes.get()


def _get_shipped_class(name: str) -> type[LatentModel] | None:
    is_module = name in {module.name for module in pkgutil.iter_modules(models.__path__)}
    return getattr(importlib.import_module(f"{models.__name__}.{name}"), "MODEL", None) if is_module else None


def get_model_class(name: str) -> type[LatentModel]:
    """Return the class of the model `name`: one that the caller supplied, a shipped one, or an entry point's."""
    supplied = next((cls for cls in get_supplied_classes() if cls.name == name), None)
    if cls := supplied or _get_shipped_class(name):
        return cls
    for entry_point in entry_points(group=MODEL_ENTRY_POINTS, name=name):
        cls = entry_point.load()
        if cls.name != name:
            raise UserError(
                f"The entry point '{name}' is for a model whose name is '{cls.name}'. Make them equal."
            )
        return cls
    raise UserError(
        f"There is no model '{name}' in this version of lfads_suite. For a model of your own, give its class as "
        f"model_class, or register it under the '{MODEL_ENTRY_POINTS}' entry points."
    )


def deserialize_model(checkpoint: dict[str, Any]) -> LatentModel:
    return get_model_class(checkpoint["model"]).deserialize(checkpoint)


def load(
    path: str | os.PathLike, device: str | torch.device = "cpu", model_class: type[LatentModel] | None = None
) -> LatentModel:
    """Open a checkpoint for inference. It needs no data, config, GPU or network.

    Args:
        path: A checkpoint file, such as a run's best.ckpt.
        device: "cpu", "cuda" or "cuda:N".
        model_class: The class of a model from outside the package, unless an entry point registers it.

    Returns:
        The model, in evaluation mode.
    """
    gpu_count = torch.cuda.device_count() if str(device).startswith("cuda") else None
    if gpu_count == 0:
        raise UserError("No CUDA GPU is available. Use device=cpu.")
    device_names = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpu_count or 0))]
    if str(device) not in device_names:
        raise UserError(f"device={device} is not known. Use one of: {', '.join(device_names)}.")
    checkpoint = read_checkpoint(path)
    with supply_model_class(model_class):
        if model_class is not None and checkpoint["model"] not in (model_class.name, "ensemble"):
            raise UserError(
                f"{path} holds a {checkpoint['model']} model, and model_class is {model_class.name}."
            )
        return deserialize_model(checkpoint).to(device)
