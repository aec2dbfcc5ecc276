"""The state from which a sweep resumes. A trial trains in segments, each stored as `leg-N.json` and `leg-N.ckpt`."""

import bisect
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, JsonValue, ValidationError

from lfads_suite.errors import UserError
from lfads_suite.files import write_text

Status = Literal["running", "paused", "finished", "stopped", "diverged", "failed", "killed"]
FAILURES: tuple[Status, ...] = ("diverged", "failed", "killed")
Values = dict[str, JsonValue]  # one trial's value for each dotted key


class SegmentResult(BaseModel, ser_json_inf_nan="constants"):
    """What a worker returns. `best_score` and the epochs cover the segment and all its ancestors."""

    status: Status = "running"
    error: str = ""
    rows: list[dict[str, int | float]] = []  # of metrics.csv, for this segment alone
    epoch: int = 0
    best_score: float | None = None
    best_epoch: int = 0
    last_gain_epoch: int = 0
    train_s: float = 0.0
    threads: int = 0
    worker: str = ""  # node/process


class TrialSegment(SegmentResult):
    """Training with fixed `values`, from the checkpoint of segment `parent` at epoch `start` to epoch `until`."""

    number: int
    trial: int
    parent: int | None
    values: Values
    start: int
    until: int
    lost_workers: int = 0
    ended_s: float = 0.0  # the sweep's elapsed time, summed over resumes


class TrainedRun(NamedTuple):
    """The weights in `checkpoint`, from the best epoch of `segment`, and the training that led to and followed it."""

    checkpoint: Path
    segment: TrialSegment
    lineage: list[TrialSegment]  # latest first, from the last segment that did not improve on `segment`

    @property
    def last_segment(self) -> TrialSegment:
        return self.lineage[0]

    @property
    def score(self) -> float:
        assert self.segment.best_score is not None
        return self.segment.best_score


class SweepState:
    """The segments under `run_directory`, indexed so that recording one does not scan the others.

    `noun` names a trial in paths and messages.
    """

    def __init__(self, run_directory: Path, noun: str = "trial"):
        self.directory, self.noun = run_directory / f"{noun}s", noun
        self.segments: dict[int, TrialSegment] = {}  # by number
        self.trials: dict[int, list[TrialSegment]] = {}
        self.ranking: list[TrialSegment] = []  # each trial's segment with its best weights; best first
        self._best_segments: dict[int, TrialSegment] = {}  # the same, by trial
        self._trials_by_status: dict[Status, set[int]] = defaultdict(set)  # of the trial's last segment
        self._checkpoints = set(self.directory.glob("*/leg-*.ckpt"))
        segments = map(_read_segment, self.directory.glob("*/leg-*.json"))
        for segment in sorted(segments, key=lambda segment: segment.number):
            self._index_segment(segment)
        for temporary_path in self.directory.glob("*/.partial-*"):
            temporary_path.unlink()

    def get_trial_directory(self, trial: int) -> Path:
        return self.directory / f"{self.noun}-{trial:03d}"

    def get_checkpoint_path(self, segment: TrialSegment) -> Path:
        return self.get_trial_directory(segment.trial) / f"leg-{segment.number}.ckpt"

    def get_parent(self, segment: TrialSegment) -> TrialSegment | None:
        return None if segment.parent is None else self.segments[segment.parent]

    def get_lineage(self, segment: TrialSegment) -> list[TrialSegment]:
        """Return `segment` and its ancestors, latest first."""
        lineage = [segment]
        while parent := self.get_parent(lineage[-1]):
            lineage.append(parent)
        return lineage

    def get_run(self, best: TrialSegment) -> TrainedRun:
        """Return the run of `best`, which is a segment of `ranking`."""
        lineages = (
            self.get_lineage(other) for other in self.segments.values() if other.best_score == best.best_score
        )
        longest = max((lineage for lineage in lineages if best in lineage), key=lambda each: each[0].epoch)
        return TrainedRun(self.get_checkpoint_path(best), best, longest)

    def get_elapsed_s(self) -> float:
        """Return the sweep's elapsed time at the end of the latest segment."""
        return max((segment.ended_s for segment in self.segments.values()), default=0.0)

    def get_latest_segments(self, *statuses: Status) -> list[TrialSegment]:
        """Return each trial's last segment if its status is in `statuses`, in order of trial."""
        trials = sorted(trial for status in statuses for trial in self._trials_by_status[status])
        return [self.trials[trial][-1] for trial in trials]

    def add_segment(
        self, trial: int, values: Values, end_epoch: int, parent: TrialSegment | None = None
    ) -> TrialSegment:
        """Store and return a running segment that trains `trial` from `parent` up to `end_epoch`."""
        segment = TrialSegment(
            number=next(reversed(self.segments), -1) + 1,
            trial=trial,
            parent=None if parent is None else parent.number,
            values=values,
            start=0 if parent is None else parent.epoch,
            until=end_epoch,
        )
        self.get_trial_directory(trial).mkdir(parents=True, exist_ok=True)
        self._checkpoints.add(self.get_checkpoint_path(segment))
        self.update_segment(segment)
        return segment

    def update_segment(self, segment: TrialSegment, **changes: object) -> None:
        """Set the fields in `changes`, and write the segment's JSON file."""
        for name, value in changes.items():
            setattr(segment, name, value)
        self._index_segment(segment)
        write_text(self.get_checkpoint_path(segment).with_suffix(".json"), segment.model_dump_json())

    def prune_checkpoints(self, best_count: int) -> None:
        """Delete all checkpoints but those of the best `best_count` trials and those that training may resume."""
        running = self.get_latest_segments("running")
        required = [*self.ranking[:best_count], *self.get_latest_segments("paused"), *running]
        required += filter(None, map(self.get_parent, running))
        for path in self._checkpoints - set(map(self.get_checkpoint_path, required)):
            path.unlink(missing_ok=True)
            self._checkpoints.remove(path)

    def _index_segment(self, segment: TrialSegment) -> None:
        trial = segment.trial
        if segment.number not in self.segments:
            self.segments[segment.number] = segment
            self.trials.setdefault(trial, []).append(segment)
        for trials in self._trials_by_status.values():
            trials.discard(trial)
        self._trials_by_status[self.trials[trial][-1].status].add(trial)
        best = self._best_segments.get(trial)
        if segment.best_epoch > segment.start and (best is None or _get_rank(segment) < _get_rank(best)):
            if best is not None:
                del self.ranking[bisect.bisect_left(self.ranking, _get_rank(best), key=_get_rank)]
            bisect.insort(self.ranking, segment, key=_get_rank)
            self._best_segments[trial] = segment


def _get_rank(segment: TrialSegment) -> tuple[float, int]:
    assert segment.best_score is not None
    return -segment.best_score, segment.number


def _read_segment(path: Path) -> TrialSegment:
    try:
        return TrialSegment.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(
            f"{path} is damaged, so the sweep cannot be resumed. Restore it, or set a new run_dir."
        ) from None
