"""One logger for each trial, kept by the coordinating process so that it spans the trial's segments."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from lightning.pytorch.loggers import Logger

from lfads_suite.config import Config
from lfads_suite.workflows.loggers import log_results, open_logger
from lfads_suite.workflows.sweep.space import apply_values
from lfads_suite.workflows.sweep.state import SweepState, TrialSegment


class TrialRuns:
    """Calls the loggers on a background thread, because workers would be idle while a run opens or closes."""

    def __init__(self, config: Config, state: SweepState):
        self.config, self.state = config, state
        self._runs: dict[int, tuple[ExitStack, Logger | None]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._futures: deque[Future[None]] = deque()

    def log_segment(self, segment: TrialSegment) -> None:
        self._submit(lambda: self._log_rows(segment))

    def end_trial(self, trial: int) -> None:
        self._submit(lambda: self._finish_run(trial))

    def close(self) -> None:
        self._thread.shutdown()
        for trial in list(self._runs):
            self._finish_run(trial)
        self._raise_errors()

    def _submit(self, function: Callable[[], None]) -> None:
        self._raise_errors()
        self._futures.append(self._thread.submit(function))

    def _raise_errors(self) -> None:
        while self._futures and self._futures[0].done():
            self._futures.popleft().result()

    def _log_rows(self, segment: TrialSegment) -> None:
        if segment.trial not in self._runs:
            stack, config = ExitStack(), apply_values(self.config, segment.values)
            values = ",".join(
                f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in segment.values.items()
            )
            config["job"] = {"name": f"{segment.trial}: {values}", "group": self.state.directory.parent.name}
            directory = self.state.get_trial_directory(segment.trial)
            self._runs[segment.trial] = stack, stack.enter_context(open_logger(config, directory))
        numeric_values = {
            key: value for key, value in segment.values.items() if isinstance(value, int | float)
        }
        if (logger := self._runs[segment.trial][1]) is not None:
            for row in segment.rows:
                logger.log_metrics(row | numeric_values, int(row["step"]))

    def _finish_run(self, trial: int) -> None:
        if trial in self._runs:
            (stack, logger), segments = self._runs.pop(trial), self.state.trials[trial]
            rows = [row for segment in segments for row in segment.rows]
            results = {"status": segments[-1].status, "best_score": segments[-1].best_score}
            with stack:
                best_row = max(rows, key=lambda row: row["valid/score"], default={})
                log_results(logger, self.config, best_row | results, self.state.get_trial_directory(trial))
