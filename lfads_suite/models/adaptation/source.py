"""The trained model that is adapted, and the correspondence of its channels to a later recording's."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.layout import Layout, Session
from lfads_suite.data.matching import match_channels
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.inference.protocol import AnyDecoder
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import load

log = logging.getLogger(__name__)

LENGTH_RATIO = 1.5  # trials that differ in length by more than this have other statistics


class Source(NamedTuple):
    model: Any  # an `AdaptableModel`
    sessions: list[int]  # the indices of the sessions whose weights are averaged

    @property
    def session(self) -> int:
        return self.sessions[-1]

    @property
    def summary(self) -> dict[str, Any]:
        """Of an LFADS source; see `day_zero.summarize`."""
        return self.model.stored["day_zero"][self.session]

    @property
    def channels(self) -> Session:
        return self.model.layout.sessions[self.session]

    def get_decoders(self) -> dict[str, AnyDecoder]:
        """Return the decoder of each mode: the session's own, or the pooled one for several sessions."""
        decoders = {
            mode: self.model.decoders.get(mode)
            if self.sessions[1:]
            else self.model.get_decoder(mode, self.session)
            for mode in ("smooth", "filter")
        }
        return {mode: decoder for mode, decoder in decoders.items() if decoder is not None}


class ChannelMap(NamedTuple):
    """For each session of a source, the index there of each channel of a later recording, or -1."""

    origins: dict[int, np.ndarray]

    @classmethod
    def match(cls, source: Source, channels: Session, is_overlap_required: bool) -> "ChannelMap":
        """Sessions that share no channel are left out. With `is_overlap_required`, one must remain."""
        sessions = source.model.layout.sessions
        origins = {index: match_channels(sessions[index], channels, "partial") for index in source.sessions}
        origins = {index: origin for index, origin in origins.items() if (origin >= 0).any()}
        if is_overlap_required and not origins:
            origins = {source.session: match_channels(source.channels, channels, "align")}
        return cls(origins)

    @property
    def is_matched(self) -> Tensor:
        return torch.from_numpy(np.stack(list(self.origins.values())).max(0) >= 0)

    def average(
        self, get_values: Callable[[int], Tensor], scale: Callable[[int], Tensor] | None = None
    ) -> Tensor:
        """Return the mean over sessions of `get_values(session)` [..., source channel], as [..., later channel].

        `scale(session)` [later channel] multiplies each term. A channel that no session has gets zero.
        """
        terms = [
            reindex_channels(get_values(session), origin) * (scale(session) if scale else 1)
            for session, origin in self.origins.items()
        ]
        counts = sum(torch.from_numpy(origin >= 0).float() for origin in self.origins.values())
        return torch.stack(terms).sum(0) / torch.as_tensor(counts).clamp(min=1)


def reindex_channels(values: Tensor, origin: np.ndarray) -> Tensor:
    """Return `values` [..., source channel] in the later recording's order, with zero for new channels."""
    index = torch.from_numpy(origin)
    return values[..., index] * (index >= 0)


def open_sources(path: str, session: str | None, model_class: type[LatentModel]) -> list[Source]:
    """Open the checkpoint at `path`, which must hold a `model_class` or an ensemble of them: one source a member.

    Without `session`, a source has all the sessions, whose factors must then be comparable.
    """
    model = load(path).select_session(session)
    members = model.get_members()
    if not isinstance(members[0], model_class):
        raise UserError(
            f"{path} holds a {members[0].name} model, which cannot be the source of this one. "
            f"Train the source with model={model_class.name}."
        )
    if ("day_zero" if model_class.name == "lfads" else "seen") not in members[0].stored:
        raise UserError(f"{path} is from an unfinished run, with no summary of its data. Use the best.ckpt.")
    if members[0].decoders and members[0].settings.decoder_features == "rates":
        raise UserError(
            f"The decoder of {path} reads rates, whose channels change from day to day. "
            "Train the source with model.decoder_features=factors."
        )
    labels = members[0].stored.get("latent_space", [0] * len(model.layout.sessions))
    if session is None and len(set(labels)) > 1:
        names = ", ".join(each.name for each in model.layout.sessions)
        raise UserError(
            f"The sessions of {path} have unrelated factors. Set source_session to one of {names}."
        )
    sessions = list(range(len(labels))) if session is None else [model.layout.find_session(session)]
    if "verdict" in model.stored:  # an ensemble's verdict overrides those of its members
        for member in members:
            member.stored["verdict"] = model.stored["verdict"]
    return [Source(member.requires_grad_(False), sessions) for member in members]


def match_recording(source: Source, data: RecordingDataModule) -> Layout:
    """Give `data` the source's columns and windows, and return the adapted model's layout.

    Raises a `UserError` for a recording that the source cannot be adapted to.
    """
    trained: Layout = source.model.layout
    if len(data.recordings) > 1:
        raise UserError(
            f"A source is adapted to one recording at a time, not {len(data.recordings)}. Run each alone."
        )
    trained.check_bin_width(data.layout.bin_s)
    data.match_columns(trained)
    data.match_window(trained)
    layout = data.layout.model_copy()
    if trained.n_inputs and layout.n_inputs != trained.n_inputs:
        raise UserError(
            f"The source was trained with {trained.n_inputs} known inputs and this data has {layout.n_inputs}. "
            "Give the same `inputs` as the source had."
        )
    if not trained.n_inputs:
        layout.n_inputs, layout.input_names, layout.input_mean = 0, None, []
    if source.model.decoders:
        if layout.n_behavior not in (0, trained.n_behavior):
            raise UserError(
                f"The source decodes {trained.n_behavior} behaviour columns and this data has {layout.n_behavior}. "
                "Give the same ones, or none (data.fields.behavior=false)."
            )
        if warning := trained.get_lag_warning(data.recordings[0]):
            log.warning(warning)
        for name in ("n_behavior", "behavior_names", "behavior_lag_s", "behavior_range"):
            setattr(layout, name, getattr(trained, name))
    ratio = (layout.bins - layout.forward_bins) / (trained.bins - trained.forward_bins)
    if not 1 / LENGTH_RATIO <= ratio <= LENGTH_RATIO:
        log.warning(
            "Trials have up to %d bins here and had %d in the source. Adaptation works best if they are cut alike "
            "(data.window_s for continuous data).", layout.bins, trained.bins,
        )  # fmt: skip
    return layout
