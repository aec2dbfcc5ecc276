"""The trials of one or more sessions, served as batches on any device."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lfads_suite.data.batch import Batch, Moments, to_device
from lfads_suite.data.cleaning import convert_to_counts
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError

log = logging.getLogger(__name__)

CHUNK_BINS = 4096  # bins in one chunk of a pass without gradients on the CPU
CHUNK_VALUES = 2**21  # and neural values in it
DEVICE_CHUNK_BYTES = 2**32  # a GPU takes one more chunk at once for this much of its memory
DEVICE_MEMORY_FRACTION = 0.4  # of free device memory that resident data may take
SERIES = ("neural", "inputs", "behavior")


class TrialStore:
    """Trials are numbered through the sessions in order. The recordings' arrays are not copied on the CPU."""

    channel_moments: Moments  # [session, channel]; set by the data module

    def __init__(
        self,
        recordings: Sequence[Recording],
        sessions: Sequence[int] | None = None,
        n_channels: int = 0,
        count_units: Sequence[float] | None = None,
    ):
        """`sessions` and `n_channels` place the recordings within a model that knows more sessions.

        Batches hold each recording's `neural` divided by its entry of `count_units`.
        """
        self.count_units = np.ones(len(recordings)) if count_units is None else np.array(count_units)
        self.recordings = list(recordings)
        counts = [recording.n_trials for recording in recordings]
        self.source = np.repeat(np.arange(len(counts)), counts)  # [trial]: which recording
        self.row = np.concatenate([np.arange(count) for count in counts])  # [trial]: where in it
        self.session = self.source if sessions is None else np.asarray(sessions)[self.source]
        self.lengths = np.concatenate([recording.lengths for recording in recordings])
        self.shown_lengths = np.concatenate([r.lengths - r.forward_bins for r in recordings])
        self.split = np.concatenate(
            [np.full(r.n_trials, "") if r.split is None else r.split for r in recordings]
        )
        self.n_bins = int(self.lengths.max())
        self.widths = {name: _get_shared_width(recordings, name) for name in SERIES}
        self.widths["neural"] = max(self.widths["neural"], n_channels)
        self.held_in = np.zeros((len(counts), self.widths["neural"]), np.float32)
        self.twin_of = np.tile(np.arange(self.widths["neural"]), (len(counts), 1))
        for index, recording in enumerate(recordings):
            self.held_in[index, : recording.n_channels] = ~recording.heldout
            if recording.twin_of is not None:
                self.twin_of[index, : recording.n_channels] = recording.twin_of
        self.log_factorial = np.zeros(len(self.row), np.float32)
        self.complete = np.zeros(len(self.row), bool)  # [trial]: known to have no gap, so none is looked for
        self.labelled = np.full(len(self.row), self.widths["behavior"] > 0)  # [trial]: may have behaviour
        self.input_mean = torch.zeros(())  # [m]: stands in for missing inputs
        self.device = torch.device("cpu")
        self._resident: dict[str, Tensor] | None = None

    def trials(self, split: str | None = None) -> np.ndarray:
        return np.arange(len(self.row)) if split is None else np.flatnonzero(self.split == split)

    def get_labelled_trials(self, split: str) -> np.ndarray:
        return np.flatnonzero((self.split == split) & self.labelled)

    def move_to(self, device: torch.device, resident: bool = True) -> None:
        """Keep the data on a GPU if it fits; otherwise each batch goes through pinned memory."""
        self.device, self._resident, self.input_mean = device, None, self.input_mean.to(device)
        if device.type != "cuda" or not resident:
            return
        n_bytes = 4 * len(self.row) * self.n_bins * sum(self.widths.values())
        if n_bytes > DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            log.info("The data (%.1f GB) is streamed to the GPU from pinned memory.", n_bytes / 1e9)
            return
        tensors: dict[str, Tensor] = {}
        for trials in self.chunks(self.trials()):
            for name, values in self._gather(trials, self.n_bins).items():
                if name not in tensors:
                    tensors[name] = values.new_empty((len(self.row), *values.shape[1:]), device=device)
                tensors[name][trials[0] : trials[-1] + 1] = values
        self._resident = tensors

    def chunks(self, trials: np.ndarray) -> list[np.ndarray]:
        """Split the indices `trials` into chunks of a size that suits passes without gradients."""
        bins = min(CHUNK_BINS, CHUNK_VALUES // self.widths["neural"])
        if self.device.type == "cuda":
            at_once = max(1, torch.cuda.mem_get_info(self.device)[1] // DEVICE_CHUNK_BYTES)
            limit = max(1, bins * at_once // self.n_bins)
        else:
            limit = max(1, bins // self.lengths[trials].max(initial=1))
        return np.array_split(trials, -(-len(trials) // limit)) if len(trials) else []

    def batches(self, split: str | None = None) -> Iterator[Batch]:
        return map(self.batch, self.chunks(self.trials(split)))

    def batch(self, trials: np.ndarray) -> Batch:
        """Return the batch of the indices `trials`. On the CPU it ends with its longest trial; on a GPU at `n_bins`."""
        if self._resident is not None:
            index = to_device(torch.from_numpy(trials), self.device)
            fields = {name: values.index_select(0, index) for name, values in self._resident.items()}
        else:
            bins = int(self.lengths[trials].max()) if self.device.type == "cpu" else self.n_bins
            gathered = self._gather(trials, bins)
            fields = {name: to_device(values, self.device) for name, values in gathered.items()}
        neural, shown, inputs = fields["neural"], fields["held_in"][:, None], fields.get("inputs")
        if len(self.recordings) == 1:
            shown = shown[:1]
        if self.complete[trials].all():
            observed = neural.new_ones(1, 1, 1)
        else:
            observed, neural = (neural == neural).float(), neural.nan_to_num_(0.0)
            shown = shown * observed
        batch = Batch(
            neural,
            observed,
            shown,
            fields["lengths"],
            fields["shown_lengths"],
            fields["session"],
            fields["log_factorial"],
            None if inputs is None else torch.where(inputs.isnan(), self.input_mean, inputs),
            fields.get("behavior"),
            fields.get("twin_of"),
        )
        if any(recording.forward_bins for recording in self.recordings):
            return batch._replace(shown=shown * batch.make_length_mask(batch.shown_lengths))
        return batch

    def _gather(self, trials: np.ndarray, bins: int) -> dict[str, Tensor]:
        fields = {name: self._read_series(name, trials, bins) for name, width in self.widths.items() if width}
        for source in np.flatnonzero(self.count_units != 1):
            rows, count_unit = self.source[trials] == source, float(self.count_units[source])
            fields["neural"][rows] = convert_to_counts(fields["neural"][rows], count_unit)
        for name in ("lengths", "shown_lengths", "session", "log_factorial"):
            fields[name] = getattr(self, name)[trials]
        fields["held_in"] = self.held_in[self.source[trials]]
        if any(recording.twin_of is not None for recording in self.recordings):
            fields["twin_of"] = self.twin_of[self.source[trials], None]
        return {name: torch.from_numpy(values) for name, values in fields.items()}

    def _read_series(self, name: str, trials: np.ndarray, bins: int) -> np.ndarray:
        """Return a new [trial, time, width] array of the field `name`, with NaN in all padding."""
        shape, sources = (len(trials), bins, self.widths[name]), self.source[trials]
        first = getattr(self.recordings[0], name)
        if len(self.recordings) == 1 and first.shape[-1] == shape[-1]:
            values = np.ascontiguousarray(first[trials][:, :bins])
        else:
            values = np.full(shape, np.nan, np.float32)
            for source in np.unique(sources):
                if (array := getattr(self.recordings[source], name)) is not None:
                    part = array[self.row[trials[sources == source]]][:, :bins]
                    values[sources == source, : part.shape[1], : part.shape[2]] = part
        if self.lengths[trials].min() < bins:
            values[np.arange(bins) >= self.lengths[trials, None]] = np.nan
        return values


def _get_shared_width(recordings: Sequence[Recording], name: str) -> int:
    widths = {r.session: 0 if getattr(r, name) is None else getattr(r, name).shape[-1] for r in recordings}
    if name == "inputs" and len({tuple(r.input_names) for r in recordings if r.input_names is not None}) > 1:
        raise UserError(
            "The sessions' known inputs have different names. Give them the same input_names, in one order."
        )
    # A session may lack behaviour, but not the inputs that drive the model.
    distinct = set(widths.values()) - ({0} if name == "behavior" else set())
    if name != "neural" and len(distinct) > 1:
        raise UserError(
            f"The sessions have different numbers of `{name}` columns: {widths}. Give them the same."
        )
    return max(widths.values())
