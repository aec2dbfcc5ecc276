"""The earlier sessions of a fine-tuned model. Each keeps the whole model that it had, so its outputs cannot change."""

from typing import Any

import numpy as np

from lfads_suite.data.layout import Layout, Session
from lfads_suite.data.matching import match_channels
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import deserialize_model, load


def keep_source_sessions(model: LatentModel, source_path: str) -> None:
    """Store the models of the source's sessions in `model`, latest first, except one that `model` replaces."""
    checkpoint = load(source_path).serialize()
    checkpoints = [checkpoint, *checkpoint["stored"].pop("earlier_models", [])]

    def identify_sessions(layout: Layout) -> list[tuple[str, list[int | float | str]]]:
        return [(session.name, session.channel_id) for session in layout.sessions]

    model.stored["earlier_models"] = [
        each
        for each in checkpoints
        if identify_sessions(_get_layout(each)) != identify_sessions(model.layout)
    ]


def select_session_model(model: LatentModel, session: str | None, data: object) -> LatentModel:
    """Implement `LatentModel.select_session`."""
    if not (checkpoints := model.stored.get("earlier_models")):
        return model
    layouts = [model.layout, *map(_get_layout, checkpoints)]
    candidates = [(index, each) for index, layout in enumerate(layouts) for each in layout.sessions]
    names = dict.fromkeys(each.name for _, each in candidates)
    if session is not None and session not in names:
        raise UserError(f"The model has no session '{session}'. Set `session` to one of: {', '.join(names)}.")
    name = session or getattr(data, "session", None)
    index, _ = max(
        (each for each in candidates if session in (None, each[1].name)),
        key=lambda each: (_has_channels(each[1], data), each[1].name == name),
    )
    return deserialize_model(checkpoints[index - 1]).to(model.device) if index else model


def _get_layout(checkpoint: dict[str, Any]) -> Layout:
    return Layout.model_validate(checkpoint["hyper_parameters"]["layout"])


def _has_channels(session: Session, data: Any) -> bool:
    """Return whether `data`, a recording or an array, can be from `session`."""
    if isinstance(data, Recording):
        try:
            match_channels(session, data, "exact")
        except UserError:
            return False
        return True
    shape = np.shape(data[0] if isinstance(data, list | tuple) and data else data)  # of one trial of a list
    return not shape or shape[-1] in (len(session.heldout), session.heldout.count(False))
