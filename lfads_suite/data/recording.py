"""The one container for neural data that every reader makes and every model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import Array, ensure_column_axis, iterate_row_blocks
from lfads_suite.errors import UserError

SPLITS = ("train", "valid", "test")
UNNAMED = "session"
SERIES_FIELDS = ("neural", "behavior", "inputs", "true_rates", "true_latents")
TRIAL_FIELDS = ("lengths", "split", "start_s", "condition", "trial_id")
COLUMN_FIELDS = ("heldout", "channel_id", "input_names", "behavior_names")
SCALAR_FIELDS = ("bin_s", "forward_bins", "session", "session_start", "day", "alignment_offset_s")

# Firing rates beyond these point to a wrong unit of time.
LOW_MEAN_HZ, HIGH_HZ = 0.05, 2000.0

SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "holdout"), "test"),
}
NAME_FIELDS = {"neural": "channel_id", "behavior": "behavior_names", "inputs": "input_names"}


@dataclass(eq=False, repr=False)
class Recording:
    """Binned activity, in trials [trial, time, channel] or continuous [time, channel]. NaN means missing.

    Fields take arrays, tensors or lists, and the series also a list of unequal [time, ...] trials. After
    construction the series are float32 arrays, or lazy arrays indexed along their first axis; `heldout` and
    `channel_id` are filled, and for trial data so are `lengths` and `trial_id`. Values past a trial's length
    are padding, whatever they hold. A DataFrame's column names become `channel_id`, `behavior_names` or
    `input_names`. The caller's arrays are never changed.

    Attributes:
        neural: The activity, [trial, time, channel] or [time, channel].
        bin_s: The bin width in seconds. It is required.
        behavior: The variables to decode, [trial, time, column].
        inputs: Known stimuli or task features, [trial, time, column].
        lengths: The number of bins in each trial. By default, trailing bins that are all NaN are padding.
        split: "train", "valid" or "test" for each trial.
        forward_bins: The number of final bins of each trial's own length that the model is never shown.
        start_s: When each trial's first bin begins; a scalar for a continuous recording.
        session: The session's name.
        day: The day of the recording, as a number.
        heldout: For each channel, whether it is predicted but never shown to the model.
        condition: A label for each trial, or for each bin of a continuous recording.
        trial_id: A number or a name for each trial.
        channel_id: A unique number or name for each channel.
        true_rates: A simulation's rates per bin, with the shape of `neural`.
        true_latents: A simulation's latent state, [trial, time, latent].
        input_names: The name of each column of `inputs`.
        session_start: The ISO date and time of zero on the clock of `start_s`.
        behavior_names: The name of each column of `behavior`.
        alignment_offset_s: The start of each trial's first bin relative to its alignment event, such as -2 for
            `trial_window_s=[-2, 4]`.
        read_settings: The settings with which `read` made the recording, as plain values.
        twin_of: For each channel, the index of the channel that it duplicates. Training sets it.
        has_channel_ids: Whether `channel_id` was given, and not filled with positions.
    """

    neural: Array
    bin_s: float = None  # type: ignore[assignment]
    behavior: Array = None
    inputs: Array = None
    lengths: Any = None
    split: Any = None
    forward_bins: int = 0
    start_s: Any = None
    session: str = UNNAMED
    day: float | None = None
    heldout: Any = None
    condition: Any = None
    trial_id: Any = None
    channel_id: Any = None
    true_rates: Array = None
    true_latents: Array = None
    input_names: Any = None
    session_start: str | None = None
    behavior_names: Any = field(default=None, kw_only=True)
    alignment_offset_s: float | None = field(default=None, kw_only=True)
    read_settings: dict[str, Any] = field(default_factory=dict, kw_only=True)
    twin_of: Any = field(default=None, kw_only=True)
    has_channel_ids: bool = field(default=None, kw_only=True)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self._set_scalars()
        self._set_series()
        self._set_channel_fields()
        if self.continuous:
            self._set_continuous_fields()
        else:
            self._set_trial_fields()

    @property
    def continuous(self) -> bool:
        """Whether the recording has no trial axis."""
        return len(self.neural.shape) == 2

    @property
    def n_trials(self) -> int:
        """A continuous recording counts as one trial."""
        return 1 if self.continuous else self.neural.shape[0]

    @property
    def n_bins(self) -> int:
        """The length of the time axis, with any padding."""
        return self.neural.shape[-2]

    @property
    def n_channels(self) -> int:
        """The number of channels, held-out ones included."""
        return self.neural.shape[-1]

    @property
    def on_one_clock(self) -> bool:
        """Whether `start_s` places the trials in the session. If most share a start, each has its own clock."""
        return self.start_s is not None and is_one_clock(self.start_s, self.n_trials)

    def series(self) -> dict[str, Array]:
        """The fields with a time axis that are present, by name."""
        return {name: getattr(self, name) for name in SERIES_FIELDS if getattr(self, name) is not None}

    def select(self, indices: Any) -> "Recording":
        """Return the trials that `indices` selects, in memory. It is a slice, a mask or a list of positions."""
        if self.continuous:
            raise UserError("A continuous recording has no trials to select.")
        rows = indices if isinstance(indices, slice) else np.atleast_1d(np.arange(self.n_trials)[indices])
        values = {name: getattr(self, name) for name in SERIES_FIELDS + TRIAL_FIELDS}
        return replace(self, **{name: value[rows] for name, value in values.items() if value is not None})

    def __repr__(self) -> str:
        trials = "continuous" if self.continuous else f"{self.n_trials} trials"
        return (
            f"Recording({self.session!r}: {trials}, {self.n_bins} bins of {self.bin_s:g} s, "
            f"{self.n_channels} channels; {', '.join(self.series())})"
        )

    def _convert_field(self, name: str, converter: Callable[..., Any], *size: int) -> None:
        """Replace the field `name` by `converter(name, value, *size)`, unless it is None."""
        if (value := getattr(self, name)) is not None:
            setattr(self, name, converter(name, value, *size))

    def _set_scalars(self) -> None:
        if self.bin_s is None:
            raise UserError("The bin width is not known. Give it in seconds, for example bin_s=0.02.")
        self.bin_s = convert.to_number("bin_s", self.bin_s)
        if self.bin_s <= 0:
            raise UserError(f"bin_s is {self.bin_s:g}. Give the bin width in seconds, above zero.")
        self.forward_bins = int(convert.to_integers("forward_bins", self.forward_bins or 0, 1)[0])
        self.session = UNNAMED if self.session is None else convert.to_text("session", self.session)
        self._convert_field("session_start", convert.to_text)
        self._convert_field("day", convert.to_number)
        self._convert_field("alignment_offset_s", convert.to_number)

    def _set_series(self) -> None:
        for name, names_field in NAME_FIELDS.items():
            values, column_names = convert.unpack_tables(name, getattr(self, name))
            setattr(self, name, values)
            if getattr(self, names_field) is None:
                setattr(self, names_field, column_names)
        if convert.is_trial_list(self.neural, 2):
            self.neural, own_lengths = convert.pad_trials("neural", self.neural)
            self.lengths = own_lengths if self.lengths is None else self.lengths
        self.neural = convert.to_series("neural", self.neural)
        shape = tuple(self.neural.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            raise UserError(
                f"neural has shape {shape}. It must be [trial, time, channel] or [time, channel], and not "
                "empty."
            )
        for name, value in list(self.series().items())[1:]:
            if not self.continuous and convert.is_trial_list(value, 1, 2):
                value = self._pad_like_neural(name, value)
            value = convert.to_series(name, value)
            if tuple(value.shape) == shape[:-1]:
                value = ensure_column_axis(value, len(shape))
            shared = slice(None) if name == "true_rates" else slice(-1)
            if tuple(value.shape[shared]) != shape[shared] or 0 in value.shape:
                raise UserError(
                    f"{name} has shape {tuple(value.shape)} but neural has {shape}. Give it the same "
                    f"{'bins' if self.continuous else 'trials and bins'}, with its columns on the last axis."
                )
            setattr(self, name, value)
        for name, series in (("input_names", self.inputs), ("behavior_names", self.behavior)):
            if series is None:
                setattr(self, name, None)
            else:
                self._convert_field(name, convert.to_labels, series.shape[-1])

    def _pad_like_neural(self, name: str, trials: Any) -> np.ndarray:
        padded, lengths = convert.pad_trials(name, trials, self.n_bins)
        if len(lengths) == self.n_trials:
            expected = self._validate_lengths()
            for trial in np.flatnonzero((lengths != expected) & (lengths != self.n_bins))[:1]:
                raise UserError(
                    f"Trial {trial} has {lengths[trial]} bins of {name} and {expected[trial]} of neural "
                    f"data. Resample {name} to the neural bins, with NaN where it is missing."
                )
        return padded

    def _set_channel_fields(self) -> None:
        n = self.n_channels
        self._convert_field("heldout", convert.to_mask, n)
        self.heldout = np.zeros(n, bool) if self.heldout is None else self.heldout
        if self.heldout.all():
            raise UserError(
                "Every channel is held out, so a model has no input. Set some of `heldout` to False."
            )
        if self.channel_id is None:
            self.channel_id, self.has_channel_ids = np.arange(n), False
            return
        self.channel_id = convert.to_labels("channel_id", self.channel_id, n)
        ids, counts = np.unique(self.channel_id, return_counts=True)
        if counts.max() > 1:
            raise UserError(f"channel_id repeats {ids[counts.argmax()]}. Give each channel its own id.")
        # `dataclasses.replace` hands back the filled-in positions together with the flag.
        self.has_channel_ids = self.has_channel_ids is not False or self.channel_id.tolist() != list(range(n))

    def _set_continuous_fields(self) -> None:
        for name in ("lengths", "split", "trial_id"):
            if getattr(self, name) is not None:
                raise UserError(
                    f"{name} describes trials, but neural has shape {tuple(self.neural.shape)}, which is one "
                    f"continuous [time, channel] recording. Give it a trial axis, or leave {name} out."
                )
        self._convert_field("start_s", convert.to_number)
        self._convert_field("condition", convert.to_labels, self.n_bins)

    def _set_trial_fields(self) -> None:
        n = self.n_trials
        self.lengths = self._validate_lengths()
        if not 0 <= self.forward_bins < self.lengths.min():
            raise UserError(
                f"forward_bins is {self.forward_bins} and the shortest trial has {self.lengths.min()} bins. "
                "It must be zero or more, and leave bins for the model to see."
            )
        self.trial_id = np.arange(n) if self.trial_id is None else self.trial_id
        self._convert_field("trial_id", convert.to_labels, n)
        self._convert_field("condition", convert.to_labels, n)
        self._convert_field("start_s", convert.to_numbers, n)
        if self.split is not None:
            self.split = normalize_splits(convert.to_labels("split", self.split, n))
            for name in np.setdiff1d(self.split, SPLITS)[:1]:
                raise UserError(f"split holds '{name}'. Label each trial train, valid or test.")

    def _validate_lengths(self) -> np.ndarray:
        if self.lengths is None:
            # A trial with no data at all gets the full length: it is missing, not empty.
            padding = find_observed_bins(self.neural)[:, ::-1].argmax(axis=1).astype(np.int64)
            future_withheld = np.isin(padding, (0, self.forward_bins)).all()  # that is not padding
            return self.n_bins - padding * (not future_withheld)
        lengths = convert.to_integers("lengths", self.lengths, self.n_trials)
        for trial in np.flatnonzero((lengths < 1) | (lengths > self.n_bins))[:1]:
            raise UserError(
                f"Trial {trial} has length {lengths[trial]}. Lengths must lie between 1 and {self.n_bins} "
                "bins: correct it or drop the trial."
            )
        return lengths


def is_one_clock(start_s: Any, trial_count: int) -> bool:
    """Whether `start_s` has enough distinct values to be times in the session, not within each trial."""
    return len(np.unique(start_s)) >= min(trial_count, max(2, trial_count / 2))


def find_observed_bins(neural: Array) -> np.ndarray:
    """[..., time] bool: whether any channel has a value."""
    return np.concatenate([~np.isnan(neural[rows]).all(axis=-1) for rows in iterate_row_blocks(neural)])


def normalize_splits(labels: np.ndarray) -> np.ndarray:
    """The labels with other common spellings of the three splits replaced."""
    names = np.char.lower(np.char.strip(labels.astype(str))).tolist()
    return np.array([SPLIT_SPELLINGS.get(name, name) for name in names])


def list_recordings(recording: Recording | Sequence[Recording]) -> list[Recording]:
    """Return the `recording` argument of a public function as a list. Raise a `UserError` for another type."""
    recordings = list(recording) if isinstance(recording, Sequence) else [recording]
    if not recordings or not all(isinstance(item, Recording) for item in recordings):
        raise UserError(
            "recording needs a Recording: lfads_suite.Recording(neural=spikes, bin_s=...) or lfads_suite.read(path)."
        )
    return recordings
