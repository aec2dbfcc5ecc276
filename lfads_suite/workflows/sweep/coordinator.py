"""Issuing segments and recording their results, independently of where they are trained."""

import logging
import time

from lfads_suite.config import Config
from lfads_suite.workflows.pool.dispatch import MAX_RETRIES
from lfads_suite.workflows.sweep.folds import FoldScheduler
from lfads_suite.workflows.sweep.schedulers import SweepScheduler
from lfads_suite.workflows.sweep.settings import SweepSettings
from lfads_suite.workflows.sweep.space import apply_values
from lfads_suite.workflows.sweep.state import FAILURES, SegmentResult, TrialSegment
from lfads_suite.workflows.sweep.training import Job
from lfads_suite.workflows.sweep.trial_runs import TrialRuns

log = logging.getLogger(__name__)

MAX_INITIAL_FAILURES = 24  # before any success
MAX_RESERVED_FRACTION = 0.5  # of sweep.minutes, for the runs that follow the search
RESERVE_MARGIN = 1.5  # over their estimated duration


class Coordinator:
    """Applies the time budget and the retry policy to the segments of a scheduler.

    `elapsed_s` of the budget are already spent. Time is reserved for `later_run_count` complete runs.
    """

    def __init__(
        self,
        config: Config,
        settings: SweepSettings,
        scheduler: SweepScheduler | FoldScheduler,
        elapsed_s: float,
        later_run_count: int = 0,
    ):
        self.config, self.settings, self.scheduler, self.state = config, settings, scheduler, scheduler.state
        self._queue = self.state.get_latest_segments("running")  # those that an earlier run left unfinished
        self._start_time, self._later_run_count = time.time() - elapsed_s, later_run_count
        self._name = self.state.noun.capitalize()
        self._runs = TrialRuns(config, self.state)
        self._active_trials = {
            segment.trial for segment in self.state.get_latest_segments("running", "paused")
        }

    def close(self) -> None:
        """Close the trials' wandb runs."""
        self._runs.close()

    def has_work(self) -> bool:
        """Return whether `get_next_segment` would return a segment."""
        if (segment := self.get_next_segment()) is not None:
            self._queue.insert(0, segment)
        return segment is not None

    def get_next_segment(self) -> TrialSegment | None:
        """Return a segment to train; None if the budget is spent or a running segment must end first."""
        if self._queue:
            return self._queue.pop(0)
        if self.state.ranking:
            if (deadline := self._compute_deadline()) is not None and time.time() > deadline:
                return None
        elif sum(other.status in FAILURES for other in self.state.segments.values()) >= MAX_INITIAL_FAILURES:
            return None
        if (segment := self.scheduler.get_next_segment()) is not None:
            self._active_trials.add(segment.trial)
        self._report_ended_trials()
        return segment

    def create_job(self, segment: TrialSegment, threads: int) -> Job:
        """Return the job that trains `segment` with `threads` threads."""
        config = apply_values(self.config, segment.values | {"trainer.max_epochs": segment.until})
        if self.settings.method == "pbt":
            config["patience"] = None
        parent = self.state.get_parent(segment)
        return Job(
            config=config,
            split_seed=self.config["seed"],
            start_epoch=segment.start,
            parent_checkpoint=None if parent is None else self.state.get_checkpoint_path(parent),
            checkpoint=self.state.get_checkpoint_path(segment),
            deadline=self._compute_deadline(),
            threads=threads,
        )

    def record_result(self, segment: TrialSegment, result: SegmentResult) -> None:
        """Store `result` in `segment`, or queue the segment again if its worker died and retries remain."""
        trial = segment.trial
        if result.status == "killed":
            self.state.update_segment(segment, lost_workers=segment.lost_workers + 1)
            if segment.lost_workers <= MAX_RETRIES:
                cause = result.error.strip().rpartition("\n")[2]
                log.warning(
                    "%s %d lost its worker, and resumes from its checkpoint. %s", self._name, trial, cause
                )
                self._queue.append(segment)
                return
        if result.epoch >= self.scheduler.max_epochs:
            result.status = "finished"
        self.state.update_segment(segment, **dict(result), ended_s=time.time() - self._start_time)
        self.state.prune_checkpoints(self.settings.ensemble)
        if segment.status in FAILURES:
            log.warning("%s %d %s: %s", self._name, trial, segment.status, segment.error.partition("\n")[0])
        elif isinstance(self.scheduler, SweepScheduler) and segment is self.state.ranking[0]:
            message = "Trial %d has the best score so far: %.5f at epoch %d."
            log.info(message, trial, segment.best_score, segment.best_epoch)
        self._runs.log_segment(segment)
        self._report_ended_trials()

    def _compute_deadline(self) -> float | None:
        """Return the Unix time at which training stops. Each later run is assumed to be as long as the longest."""
        if self.settings.minutes is None:
            return None
        budget_s = 60 * self.settings.minutes
        reserved_s = MAX_RESERVED_FRACTION * budget_s if self._later_run_count else 0.0
        # Trials are stopped early, so only a finished one shows how long a complete run is.
        if reserved_s and (finished := self.state.get_latest_segments("finished")):
            run_s = max(sum(each.train_s for each in self.state.get_lineage(last)) for last in finished)
            train_s = sum(segment.train_s for segment in self.state.segments.values())
            # The second factor covers concurrency and overheads.
            estimate_s = self._later_run_count * run_s * (self.state.get_elapsed_s() / max(train_s, 1e-9))
            reserved_s = min(reserved_s, RESERVE_MARGIN * max(estimate_s, run_s))
        return self._start_time + budget_s - reserved_s

    def _report_ended_trials(self) -> None:
        # A failed member of a population is replaced, so it has not ended.
        final_statuses = ("finished", "stopped", *(() if self.settings.method == "pbt" else FAILURES))
        for trial in sorted(self._active_trials):
            if (last := self.state.trials[trial][-1]).status not in final_statuses:
                continue
            self._active_trials.remove(trial)
            if last.rows:
                message = "%s %d %s at epoch %d with score %.5f."
                log.info(message, self._name, trial, last.status, last.epoch, last.best_score)
            self._runs.end_trial(trial)
