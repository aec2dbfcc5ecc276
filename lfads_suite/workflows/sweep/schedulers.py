"""Choosing the next segment. Both schedulers decide from the stored state alone, and never wait for a trial."""

import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from lfads_suite.workflows.sweep.sampling import propose_values
from lfads_suite.workflows.sweep.space import Space
from lfads_suite.workflows.sweep.state import FAILURES, SweepState, TrialSegment, Values

FIRST_RUNG_ROUNDS = 2  # earlier scores mostly measure which trial learns fastest
MIN_PEER_COUNT = 2
REPLACED_FRACTION = 0.25


@dataclass
class SweepScheduler(ABC):
    state: SweepState
    space: Space
    default_values: Values
    trial_count: int
    round_epochs: int
    max_epochs: int
    seed: int

    @abstractmethod
    def get_next_segment(self) -> TrialSegment | None:
        """Add a segment to `state` and return it; None if none can start until a running one ends."""

    @abstractmethod
    def get_comparison_epoch(self, epoch: int) -> int:
        """Return the first epoch after `epoch` at which trials are compared."""

    def start_trial(self) -> TrialSegment | None:
        """Add the first segment of a new trial; None if `trial_count` or the space is exhausted."""
        trial = len(self.state.trials)
        if trial >= self.trial_count:
            return None
        values = propose_values(self.space, self.default_values, list(self.state.trials.values()), self.seed)
        if values is None:
            self.trial_count = trial
            return None
        return self.state.add_segment(trial, values, self.get_comparison_epoch(0))

    def resume_trial(self, last: TrialSegment) -> TrialSegment:
        """Add a segment that continues `last` with the same values."""
        return self.state.add_segment(last.trial, last.values, self.get_comparison_epoch(last.epoch), last)


class SuccessiveHalvingScheduler(SweepScheduler):
    """Asynchronous successive halving: at each doubling of its epochs, a trial below the median stops."""

    def get_comparison_epoch(self, epoch: int) -> int:
        rung_epoch = FIRST_RUNG_ROUNDS * self.round_epochs
        while rung_epoch <= epoch:
            rung_epoch *= 2
        return min(rung_epoch, self.max_epochs)

    def get_next_segment(self) -> TrialSegment | None:
        for segment in self.state.get_latest_segments("paused"):
            if segment.epoch >= self.max_epochs:
                self.state.update_segment(segment, status="finished")
            elif segment.epoch == segment.until and self._is_below_median(segment):
                self.state.update_segment(segment, status="stopped")
            else:
                return self.resume_trial(segment)
        return self.start_trial()

    def _is_below_median(self, segment: TrialSegment) -> bool:
        assert segment.best_score is not None
        peer_scores = [
            other.best_score
            for other in self.state.segments.values()
            if other.best_score is not None
            and other is not segment
            and (other.epoch == segment.epoch or (other.status == "finished" and other.epoch < segment.epoch))
        ]
        return len(peer_scores) >= MIN_PEER_COUNT and segment.best_score < statistics.median(peer_scores)


@dataclass
class PopulationBasedScheduler(SweepScheduler):
    """Population-based training (Jaderberg et al. 2017). After a round, a member in the bottom quarter copies
    the checkpoint and the values of a donor in the top quarter, and mutates the values of `mutable_keys`."""

    mutable_keys: list[str]
    early_stopping_epochs: int | None  # applies to the population, since a stalled member is replaced

    def get_comparison_epoch(self, epoch: int) -> int:
        return min((epoch // self.round_epochs + 1) * self.round_epochs, self.max_epochs)

    def get_next_segment(self) -> TrialSegment | None:
        if (first := self.start_trial()) is not None:
            return first
        state, end_epoch = self.state, self.max_epochs
        if self.early_stopping_epochs is not None and state.ranking:
            end_epoch = min(end_epoch, state.ranking[0].last_gain_epoch + self.early_stopping_epochs)
        for segment in state.get_latest_segments("paused"):
            if segment.epoch >= end_epoch:
                state.update_segment(segment, status="finished")
        idle = state.get_latest_segments("paused", *FAILURES)
        for segment in sorted(idle, key=lambda segment: len(state.trials[segment.trial])):
            rng = np.random.default_rng([self.seed, segment.number])
            if donors := self._find_donors(segment, end_epoch):
                donor = donors[rng.integers(len(donors))]
                mutated = {key: self.space[key].mutate(donor.values[key], rng) for key in self.mutable_keys}
                epoch = self.get_comparison_epoch(donor.epoch)
                return state.add_segment(segment.trial, donor.values | mutated, epoch, donor)
            if segment.status == "paused":
                return self.resume_trial(segment)
        return None

    def _find_donors(self, segment: TrialSegment, end_epoch: int) -> list[TrialSegment]:
        """Return the segments that may replace `segment`; none unless it failed or is in the bottom quarter."""
        resumable = {
            trial: self._get_resumable_segment(segments[-1], end_epoch)
            for trial, segments in self.state.trials.items()
        }
        if segment.status in FAILURES:
            ranked = sorted(filter(None, resumable.values()), key=_get_last_score, reverse=True)
            return ranked[: _count_replaced(len(ranked))]
        # Members are compared at the latest epoch at which half of them have a score.
        for ancestor in self.state.get_lineage(segment):
            if ancestor.trial != segment.trial:
                break  # earlier scores are its donor's
            segments = self.state.segments.values()
            peers = {other.trial: other for other in segments if other.epoch == ancestor.epoch and other.rows}
            peers[segment.trial] = ancestor
            if len(peers) >= max(2, self.trial_count / 2):
                ranked, score = sorted(peers.values(), key=_get_last_score), _get_last_score(ancestor)
                replaced_count = _count_replaced(len(peers))
                if score > _get_last_score(ranked[replaced_count - 1]):
                    return []
                better = [other for other in ranked[-replaced_count:] if _get_last_score(other) > score]
                return [donor for other in better if (donor := resumable[other.trial]) is not None]
        return []

    def _get_resumable_segment(self, segment: TrialSegment, end_epoch: int) -> TrialSegment | None:
        """Return `segment`, or its parent if it is running; None unless that is paused before `end_epoch`."""
        if segment.status == "running":
            segment = self.state.get_parent(segment) or segment
        return segment if segment.status == "paused" and segment.epoch < end_epoch else None


def _count_replaced(member_count: int) -> int:
    return max(1, round(REPLACED_FRACTION * member_count))


def _get_last_score(segment: TrialSegment) -> float:
    return segment.rows[-1]["valid/score"]
