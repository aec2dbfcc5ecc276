"""A model's input specification, and the check of new data against it."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from lfads_suite.data.cleaning import Cleaning, mask_bins, remove_padding
from lfads_suite.data.lazy import take_columns
from lfads_suite.data.matching import get_column_names, match_channels, select_columns
from lfads_suite.data.padding import find_zero_padding
from lfads_suite.data.recording import Recording
from lfads_suite.data.units import ChannelStatistics, Support, sample_bins
from lfads_suite.errors import UserError

log = logging.getLogger(__name__)

# These read settings describe one file or one process. All others describe the signal, and apply to later files.
# The held-out channels are not drawn again, since `Session.heldout` lists them.
FILE_SETTINGS = {"session", "day", "time_range_s", "behavior", "events", "memory_gb"}
FILE_SETTINGS |= {"heldout_fraction", "heldout_seed"}
MAX_ARTIFACT_FRACTION, MAX_ARTIFACT_BINS = 1 / 3, 200  # new data may exceed one of these, but not both


class Session(BaseModel):
    """The channels of one training recording, and how it was read."""

    name: str
    channel_id: list[int | float | str]
    has_channel_ids: bool
    heldout: list[bool]
    read_settings: dict[str, Any] = {}  # those that describe the signal
    statistics: ChannelStatistics | None = None
    cleaning: Cleaning = Cleaning()

    @classmethod
    def of(cls, recording: Recording, cleaning: Cleaning | None = None) -> "Session":
        """Describe `recording`. The statistics come from a bounded sample that excludes its test trials."""
        settings = {
            name: value for name, value in recording.read_settings.items() if name not in FILE_SETTINGS
        }
        if Path(str(settings.get("trials"))).suffix:
            del settings["trials"]  # a file of trials belongs to one recording; an NWB table's name does not
        cleaning = cleaning or Cleaning()
        sample = np.where(recording.heldout, np.nan, sample_bins(recording, for_training=True))
        return cls(
            name=recording.session,
            channel_id=recording.channel_id.tolist(),
            has_channel_ids=recording.has_channel_ids,
            heldout=recording.heldout.tolist(),
            read_settings=settings,
            cleaning=cleaning,
            statistics=ChannelStatistics.measure(
                np.where(np.isnan(cleaning.clean_bins(sample)), np.nan, sample)
            ),
        )


class ChannelMapping(NamedTuple):
    """A recording that has passed `Layout.match`."""

    session: int
    in_model_order: Recording  # every channel of the session, in the model's order
    in_output_order: Recording  # the same channels in the output's order
    order: np.ndarray | slice  # indexes the model's order to give the output's


class Layout(BaseModel):
    """The input specification. It holds plain values only, since checkpoints store it."""

    sessions: list[Session]
    bin_s: float
    bins: int  # of the longest training trial, forward bins included
    forward_bins: int
    n_inputs: int
    input_names: list[str] | None
    input_mean: list[float]
    n_behavior: int
    behavior_names: list[str] | None = None
    behavior_lag_s: float | None = None  # decoded behaviour is this much later than its bin; None if unknown
    behavior_range: list[list[float]] | None = None  # [2, column]: the training minima and maxima
    n_train_trials: int
    valid_fraction: float = 0.2  # with `split_seed` and `valid_fold`, it reproduces the split of training
    split_seed: int = 0
    valid_fold: int = 0
    support: Support
    windowed: bool  # the trials are windows of a continuous recording

    @property
    def n_channels(self) -> int:
        """The channel count of the widest session."""
        return max(len(session.channel_id) for session in self.sessions)

    def find_session(self, name: str | None) -> int:
        """Return the index of the session `name`, which may be None if there is only one."""
        names = [session.name for session in self.sessions]
        if name in names:
            return names.index(name)
        if name is None and len(names) == 1:
            return 0
        problem = "No session was named" if name is None else f"The model has no session '{name}'"
        raise UserError(f"{problem}. Set `session` to one of: {', '.join(names)}.")

    def get_read_settings(self, session: str | None = None) -> dict[str, Any]:
        """Return the read settings of `session`, or those that all sessions share if it is None."""
        sessions = self.sessions if session is None else [self.sessions[self.find_session(session)]]
        return _intersect_settings([each.read_settings for each in sessions])

    def match(
        self, recording: Recording, session: str | None = None, check_units: bool = True, causal: bool = False
    ) -> ChannelMapping:
        """Check `recording` against the specification, and put its channels and columns in the model's order.

        `session` names the training session; by default it is the only one, or `recording.session`.
        Raises a `UserError` for another bin width, other channels or inputs, or (with `check_units`) other units.
        Artefacts become missing values, and so does zero padding unless `causal`: it takes later bins to find.
        """
        if session is None and len(self.sessions) > 1:
            session = recording.session
        index = self.find_session(session)
        trained = self.sessions[index]
        self.check_bin_width(recording.bin_s)
        recording = self._match_behavior(self.match_inputs(recording))
        if trained.cleaning.detects_padding and not causal and not recording.continuous:
            recording = remove_padding(recording, find_zero_padding(recording))
        columns = np.full(len(trained.heldout), -1)  # [model channel]: -1 for an absent held-out channel
        columns[match_channels(trained, recording, "exact")] = np.arange(recording.n_channels)
        complete = bool((columns >= 0).all())
        heldout = np.array(trained.heldout) | (recording.heldout[columns] & (columns >= 0))
        in_order = complete and bool((np.diff(columns) == 1).all())
        in_model_order = replace(
            recording,
            neural=recording.neural if in_order else take_columns(recording.neural, columns),
            heldout=heldout,
            channel_id=np.array(trained.channel_id),
            inputs=recording.inputs if self.n_inputs else None,
            true_rates=None,
            twin_of=None,
        )
        if check_units and trained.statistics:
            self.check_units(index, np.where(heldout, np.nan, sample_bins(in_model_order)))
        artifacts = trained.cleaning.find_artifacts(in_model_order)
        if check_units and artifacts.sum() > max(MAX_ARTIFACT_BINS, MAX_ARTIFACT_FRACTION * artifacts.size):
            raise UserError(
                f"In {artifacts.mean():.0%} of the bins most channels are far from their training means, which is "
                "too often for artefacts. If the activity has changed, train on this data or align the model with "
                "model=nomad. check_units=false treats these bins as missing."
            )
        in_model_order, recording = mask_bins(in_model_order, artifacts), mask_bins(recording, artifacts)
        if not complete:
            return ChannelMapping(index, in_model_order, in_model_order, slice(None))
        order = slice(None) if in_order else np.argsort(columns)
        ids = recording.channel_id if recording.has_channel_ids else in_model_order.channel_id
        return ChannelMapping(
            index, in_model_order, replace(recording, heldout=heldout[order], channel_id=ids), order
        )

    def check_bin_width(self, bin_s: float) -> None:
        """Raise a `UserError` unless `bin_s` is the bin width of training."""
        if not math.isclose(bin_s, self.bin_s, rel_tol=1e-4):
            raise UserError(
                f"The model was trained on {self.bin_s:g} s bins and this data has {bin_s:g} s bins. "
                "Bin the data alike (data.bin_s, data.rebin_s) or train a model on it."
            )

    def check_units(self, session: int, sample: np.ndarray) -> None:
        """Raise a `UserError` if `sample` [bin, channel], in the model's order, is not in the units of training."""
        trained = self.sessions[session]
        if trained.cleaning.are_scaled_counts(sample):
            return
        if trained.statistics and (
            mismatch := next(trained.statistics.find_mismatches(sample, self.bin_s), None)
        ):
            field = trained.read_settings.get("fields", {}).get("neural")
            raise UserError(
                f"This data is not in the units that the model was trained on: {mismatch}. Convert it, or select "
                f"the same signal (data.fields.neural{f'={field}' if field else ''}). If the units are the same, "
                "align the model with model=nomad, or set check_units=false."
            )

    def get_lag_warning(self, recording: Recording) -> str | None:
        """Return a warning if the behaviour of `recording` was read with another lag than the decoded one has."""
        lag_s = recording.read_settings.get("behavior_lag_s") or 0.0
        if not self.n_behavior or recording.behavior is None or self.behavior_lag_s in (None, lag_s):
            return None
        return (
            f"The model decodes behaviour with behavior_lag_s={self.behavior_lag_s:g}, and '{recording.session}' has "
            f"behavior_lag_s={lag_s:g}. Unless its behaviour is already shifted, read it with the model's value."
        )

    def match_inputs(self, recording: Recording) -> Recording:
        """Return `recording` with the model's known inputs in the model's order, or raise a `UserError`."""
        if not self.n_inputs:
            return recording
        recording = select_columns(recording, "inputs", self.input_names)
        input_count = 0 if recording.inputs is None else recording.inputs.shape[-1]
        if input_count != self.n_inputs:
            raise UserError(
                f"The model was trained with {self.n_inputs} known inputs and this data has {input_count}. "
                "Give the same `inputs` as in training."
            )
        return recording

    def _match_behavior(self, recording: Recording) -> Recording:
        """Inference does not read behaviour, so an absent column is left out of the scores and is no error."""
        names, expected = get_column_names(recording, "behavior"), self.behavior_names or []
        absent = [name for name in expected if names and name not in names]
        if absent:
            log.warning(
                "Session '%s' has the behaviour columns %s, so the model's %s cannot be scored. Select or rename "
                "them (data.fields.behavior), or match them by position with data.fields.behavior_names=false.",
                recording.session, names, absent,
            )  # fmt: skip
            if absent == expected:
                return replace(recording, behavior=None)
        return select_columns(recording, "behavior", expected)


def measure_range(batches: Iterable[np.ndarray]) -> list[list[float]]:
    """Return the minima and maxima [2, column] of `batches` [..., column]; infinite for a column of NaN."""
    rows = (values.reshape(-1, values.shape[-1]) for values in batches)
    extremes = np.array([[np.fmin.reduce(values), np.fmax.reduce(values)] for values in rows])
    low, high = np.fmin.reduce(extremes[:, 0]), np.fmax.reduce(extremes[:, 1])
    return [np.where(low == low, low, -np.inf).tolist(), np.where(high == high, high, np.inf).tolist()]


def _intersect_settings(settings: list[dict[str, Any]]) -> dict[str, Any]:
    shared = {}
    for name, value in settings[0].items():
        if isinstance(value, dict):
            shared[name] = _intersect_settings([each.get(name, {}) for each in settings])
        elif all(each.get(name) == value for each in settings):
            shared[name] = value
    return shared
