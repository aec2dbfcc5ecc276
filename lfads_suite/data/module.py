"""The Lightning data module: it validates and summarises the recordings once, then yields batches."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Self

import lightning
import numpy as np
import torch

from lfads_suite.data.batch import Batch, Moments
from lfads_suite.data.checks import validate_recording
from lfads_suite.data.cleaning import Cleaning, clean_training_trials
from lfads_suite.data.layout import Layout, Session, measure_range
from lfads_suite.data.matching import select_columns, unite_column_names
from lfads_suite.data.recording import Recording
from lfads_suite.data.splits import describe_leak, has_own_validation
from lfads_suite.data.store import TrialStore
from lfads_suite.data.units import Support, infer_support, unite_supports
from lfads_suite.data.windows import MAX_BASE_WINDOW_BINS, WindowSeconds, as_trials
from lfads_suite.errors import UserError
from lfads_suite.process import set_log_level, share_between_threads

CHECKSUM_LABELS = ["lengths", "forward_bins", "condition", "trial_id", "start_s", "day"]
CHECKSUM_LABELS += ["channel_id", "input_names", "behavior_names"]


class TrainingBatch(NamedTuple):
    batch: Batch
    fraction: float  # of the step's trials that this process holds


class _Batches:
    """Sized, so that Lightning does not read ahead, and lazy, so that it sees the epoch's number."""

    def __init__(self, count: int, make: Callable[[], Iterator[Any]]):
        self.count, self.make = count, make

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        yield from self.make()


def _get_column_names(layout: Layout) -> dict[str, list[str] | None]:
    return {"behavior": layout.behavior_names, "inputs": layout.input_names}


def _compute_label_checksums(recordings: Sequence[Recording]) -> dict[str, int]:
    """Return a checksum for each label that training reads, and the initial value for each series."""
    checksums = dict.fromkeys(("missing values", "behavior", "inputs"), 0)
    for name in CHECKSUM_LABELS:
        values = [np.asarray(getattr(recording, name)).tolist() for recording in recordings]
        checksums[name] = zlib.crc32(str(values).encode())
    return checksums


@share_between_threads
def _silence_data_logs() -> AbstractContextManager[None]:
    return set_log_level("lfads_suite.data", logging.ERROR)


class RecordingDataModule(lightning.LightningDataModule):
    train_trials: np.ndarray
    batch_size: int

    def __init__(
        self,
        recordings: Sequence[Recording],
        batch_size: int = 32,
        valid_fraction: float = 0.2,
        window_s: WindowSeconds = "auto",
        overlap: float = 0.5,
        seed: int = 0,
        clean: bool = True,
        window_factor: int = 1,
        split_seed: int | None = None,
        valid_fold: int = 0,
    ):
        super().__init__()
        if not all(math.isclose(r.bin_s, recordings[0].bin_s, rel_tol=1e-4) for r in recordings):
            widths = {recording.session: recording.bin_s for recording in recordings}
            raise UserError(f"The sessions have different bin widths: {widths}. Bin them alike.")
        if len({recording.session for recording in recordings}) < len(recordings):
            raise UserError("Two recordings have the same session name. Give each its own `session`.")
        self._max_batch_size, self.seed, self.clean = batch_size, seed, clean
        self._window_factor, self._valid_fold = window_factor, valid_fold
        self._split_seed = seed if split_seed is None else split_seed
        self._has_auto_window = window_s == "auto" and all(each.n_trials == 1 for each in recordings)
        if self._has_auto_window:  # longer windows leave a step with the same number of bins
            self._max_batch_size = max(min(batch_size, 2), batch_size // window_factor)
        self._window_s, self._overlap, self._valid_fraction = window_s, overlap, valid_fraction
        names = {field: unite_column_names(recordings, field) for field in ("behavior", "inputs")}
        self._prepare(recordings, names)

    def copy_with_seed(self, seed: int) -> Self:
        """Return a module for another fit. It shares this one's trials, and orders its batches by `seed`."""
        data = copy(self)
        data.seed = seed
        return data

    def copy_with_fold(self, valid_fold: int) -> Self:
        """Return a module that shares this one's recordings, and validates on the fold `valid_fold`."""
        data = copy(self)
        data._valid_fold = valid_fold
        data._prepare_again()
        return data

    def copy_without_drawn_validation(self) -> Self:
        """Return a module in which the drawn validation trials are training trials."""
        data, store = copy(self), copy(self.store)
        store.recordings = [
            trials
            if has_own_validation(recording)
            else replace(trials, split=np.where(trials.split == "valid", "train", trials.split))
            for recording, trials in zip(self.recordings, store.recordings, strict=True)
        ]
        store.split = np.concatenate([trials.split for trials in store.recordings])
        data.store, data.train_trials = store, store.trials("train")
        data._epoch_trials = data.train_trials
        data.steps_per_epoch = -(-len(data.train_trials) // self.batch_size)
        return data

    def match_columns(self, layout: Layout) -> None:
        """Put the behaviour and the known inputs in the column order of the trained model that has `layout`."""
        names, current = _get_column_names(layout), _get_column_names(self.layout)
        if any(names[field] and current[field] and names[field] != current[field] for field in names):
            self._prepare_again({field: names[field] or current[field] for field in names})

    def match_window(self, layout: Layout) -> None:
        """Replace an automatic window by that of the trained model that has `layout`, if the data is long enough."""
        is_automatic = self._has_auto_window and layout.windowed
        is_long_enough = all(each.n_bins >= 5 * layout.bins for each in self.recordings)
        if is_automatic and is_long_enough and self.layout.bins != layout.bins:
            self._window_s = layout.bins * self.layout.bin_s
            scaled_size = max(2, self.batch_size * self.layout.bins // layout.bins)  # of as many bins
            self._max_batch_size = min(self._max_batch_size, scaled_size)
            self._prepare_again()

    def oversample_labelled_trials(self) -> None:
        """Repeat the training trials that have behaviour until they are about half of an epoch."""
        labelled = self.store.get_labelled_trials("train")
        repeated = np.tile(labelled, max(0, len(self.train_trials) // len(labelled) - 2))
        self._epoch_trials = np.concatenate([self.train_trials, repeated])
        self.steps_per_epoch = -(-len(self._epoch_trials) // self.batch_size)

    def check_unchanged(self, checkpoint: dict[str, Any]) -> None:
        """Raise a `UserError` unless this is the data that the training `checkpoint` was saved with."""
        saved = checkpoint["field_checksums"]
        changed = [name for name, value in saved.items() if value != self.field_checksums.get(name)]
        if checkpoint["data_checksum"] != self.checksum:
            for recording in () if saved else self.recordings:  # saved by 0.2.0
                if leak := describe_leak(recording, self.layout.bins):
                    raise UserError(
                        f"Cannot resume this run of version 0.2.0: its split of session '{recording.session}' leaks "
                        f"into the validation scores, because {leak}. Start a new run with another run_dir."
                    )
            changed.insert(0, "neural, split, heldout, bin_s or session")
        if changed:
            raise UserError(
                f"The data has changed since the checkpoint was saved ({'; '.join(changed)}). "
                "Restore it, or start a new run with another run_dir."
            )

    def _prepare_again(self, names: dict[str, list[str] | None] | None = None) -> None:
        """Apply a changed setting. The findings about the data have already been logged."""
        with _silence_data_logs():
            self._prepare(self.recordings, names or _get_column_names(self.layout))

    def _prepare(self, recordings: Sequence[Recording], names: dict[str, list[str] | None]) -> None:
        for field, expected in names.items():
            recordings = [select_columns(recording, field, expected) for recording in recordings]
        self.recordings = list(recordings)
        settings = self._window_s, self._overlap, self._valid_fraction, self._split_seed, self._window_factor
        sessions = [as_trials(recording, *settings, self._valid_fold) for recording in recordings]
        cleaned = [clean_training_trials(each) if self.clean else (each, Cleaning()) for each in sessions]
        cleanings = [cleaning for _, cleaning in cleaned]
        validated = [validate_recording(trials, cleaning.count_unit) for trials, cleaning in cleaned]
        self.store = TrialStore(validated, count_units=[cleaning.count_unit for cleaning in cleanings])
        self._device_stores: dict[torch.device, TrialStore] = {}  # shared with the copies of this module
        self.train_trials = self._epoch_trials = self.store.trials("train")
        self.batch_size = self._max_batch_size
        if self._has_auto_window:  # a window that was lengthened must not make each step costlier
            scaled_size = self.batch_size * MAX_BASE_WINDOW_BINS * self._window_factor // self.store.n_bins
            self.batch_size = min(self.batch_size, max(2, scaled_size))
        self.steps_per_epoch = -(-len(self.train_trials) // self.batch_size)
        self.input_moments: Moments | None = None  # [m]
        if self.store.widths["inputs"]:
            self.store.input_mean = torch.tensor(torch.nan)  # so that the moments can leave gaps out
            self.input_moments = self._compute_moments("inputs")
            self.store.input_mean = self.input_moments.mean
        # `_scan_trials` adds the series to this checksum and to the next.
        self.field_checksums = _compute_label_checksums(self.store.recordings)
        labelled = [recording for recording in recordings if recording.behavior is not None] or recordings
        self.checksum = zlib.crc32(" ".join(self.store.split).encode())
        self.layout = Layout(
            sessions=list(map(Session.of, recordings, cleanings)),
            bin_s=recordings[0].bin_s,
            bins=self.store.n_bins,
            forward_bins=self.store.recordings[0].forward_bins,
            n_inputs=self.store.widths["inputs"],
            input_names=names["inputs"],
            input_mean=[] if self.input_moments is None else self.input_moments.mean.tolist(),
            n_behavior=self.store.widths["behavior"],
            behavior_names=names["behavior"],
            behavior_lag_s=labelled[0].read_settings.get("behavior_lag_s", 0.0),
            behavior_range=self._measure_behavior_range(),
            n_train_trials=len(self.train_trials),
            valid_fraction=self._valid_fraction,
            split_seed=self._split_seed,
            valid_fold=self._valid_fold,
            support=self._scan_trials(),
            windowed=any(recording.n_trials == 1 for recording in recordings),
        )
        self.channel_moments = self._compute_moments("neural", per_session=True)  # [session, channel]
        self.store.channel_moments = self.channel_moments
        identity: list[object] = [self.layout.bin_s, self.layout.n_inputs]
        identity += [(recording.session, recording.heldout.tolist()) for recording in recordings]
        self.checksum = zlib.crc32(str(identity).encode(), self.checksum)

    def _measure_behavior_range(self) -> list[list[float]] | None:
        if not self.store.widths["behavior"]:
            return None
        return measure_range(np.asarray(batch.behavior) for batch in self.store.batches("train"))

    def _scan_trials(self) -> Support:
        store = self.store
        supports: set[Support] = set()
        seen = {"train": False, "valid": False}
        for trials in store.chunks(store.trials()):
            batch = store.batch(trials)
            store.complete[trials] = batch.observed.sum(1).amin(1).numpy() == store.n_bins
            self._update_checksums(batch)
            if batch.behavior is not None:
                store.labelled[trials] = ~batch.behavior.isnan().flatten(1).all(1).numpy()
            supports.add(infer_support(batch.neural.where(batch.observed > 0, torch.nan).numpy()))
            store.log_factorial[trials] = torch.lgamma(batch.neural.clamp(min=0) + 1).sum((1, 2)).numpy()
            for split in store.split[trials][batch.shown.flatten(1).any(1).numpy()]:
                seen[split] = True
        for split in ("train", "valid"):
            if not seen[split]:
                raise UserError(
                    f"Every value of the {split} trials is missing (NaN). Check the data and its split."
                )
        return unite_supports(supports)

    def _update_checksums(self, batch: Batch) -> None:
        """Add each trial without its padding, so that the result is independent of the chunk size."""
        lengths = batch.lengths.tolist()
        for values, length in zip(batch.neural.numpy(), lengths, strict=True):
            self.checksum = zlib.crc32(values[:length].data, self.checksum)
        series = {"missing values": batch.observed.expand_as(batch.neural) > 0}
        series |= {"behavior": batch.behavior, "inputs": batch.inputs}  # type: ignore[dict-item]
        for name, tensor in series.items():
            for values, length in zip(() if tensor is None else tensor.numpy(), lengths, strict=False):
                content = np.ascontiguousarray(values[:length]).data
                self.field_checksums[name] = zlib.crc32(content, self.field_checksums[name])

    def _compute_moments(self, name: str, per_session: bool = False) -> Moments:
        groups = len(self.recordings) if per_session else 1
        sums = torch.zeros(3, groups, self.store.widths[name], dtype=torch.float64)
        for batch in self.store.batches("train"):
            values = getattr(batch, name)
            weight = batch.observed.expand_as(values) if name == "neural" else ~values.isnan()
            values = values.nan_to_num(0.0).double()
            powers = torch.stack([weight.sum(1).double(), values.sum(1), values.square().sum(1)])
            sums.index_add_(1, batch.session * per_session, powers)
        mean, square = sums[1:] / sums[0].clamp(min=1)
        variance = square - mean.square()
        variance[variance <= 1e-12 * square] = 0  # rounding must not make a constant column appear to vary
        return Moments(*(moment.float() if per_session else moment[0].float() for moment in (mean, variance)))

    def iterate_epoch_batches(
        self, epoch: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[TrainingBatch]:
        """Yield one pass in a seeded order. Batch sizes differ by at most one, so no batch is much smaller."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self._epoch_trials)
        for trials in np.array_split(order, self.steps_per_epoch):
            rank_trials = trials[rank::world_size]
            # A process with no trial still takes part in the step, with no weight.
            batch = self.store.batch(rank_trials if len(rank_trials) else trials[:1])
            yield TrainingBatch(batch, len(rank_trials) / len(trials))

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        if (device := self.trainer.strategy.root_device) != self.store.device:
            # A copy, because concurrent fits share `store` and build their models from it on the CPU.
            self.store = self._device_stores.setdefault(device, copy(self.store))
            if self.store.device != device:
                self.store.move_to(device)

    def train_dataloader(self) -> _Batches:
        trainer: Any = self.trainer
        return _Batches(
            self.steps_per_epoch,
            lambda: self.iterate_epoch_batches(
                trainer.current_epoch, trainer.global_rank, trainer.world_size
            ),
        )

    def val_dataloader(self) -> _Batches:
        return self._load_split("valid")

    def test_dataloader(self) -> _Batches:
        return self._load_split("test")

    def predict_dataloader(self) -> _Batches:
        """Each batch is one whole recording."""
        return _Batches(len(self.recordings), lambda: iter(self.recordings))

    def _load_split(self, split: str) -> _Batches:
        if not (chunks := self.store.chunks(self.store.trials(split))):
            raise UserError(f"The data has no {split} trials. Label some as '{split}' in Recording.split.")
        return _Batches(len(chunks), lambda: map(self.store.batch, chunks))

    def transfer_batch_to_device(self, batch: object, device: torch.device, dataloader_idx: int) -> object:
        return batch
