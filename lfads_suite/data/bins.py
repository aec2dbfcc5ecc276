"""The check of a stream's input against a model's input specification, one bin at a time."""

from collections import deque
from typing import Any

import numpy as np

from lfads_suite.data.layout import Layout
from lfads_suite.data.matching import match_channels
from lfads_suite.data.recording import Recording
from lfads_suite.data.units import MIN_BINS
from lfads_suite.errors import UserError

# A larger value among counts is a fault, and no evidence about units: a spike in a 1 ms bin is only 1,000 Hz.
MAX_CONVERTED_COUNT = 5000.0
DRIFT_TOLERANCE = (
    2.0  # an adaptive stream accepts changes from bin to bin that are this much further from training
)


class BinChecker:
    """Applies the rules of `Layout.match` to single bins of the session with index `session`.

    A pandas Series is matched by its index, and anything else by position. With `check_units`, the units are
    checked as soon as enough bins have arrived. Once they have passed, no later bin can fail that check.
    """

    def __init__(self, layout: Layout, session: int, check_units: bool, adapt: bool = False):
        if adapt:
            layout = layout.model_copy(deep=True)
            if statistics := layout.sessions[session].statistics:
                low, high = statistics.step_range
                statistics.step_range = [low / DRIFT_TOLERANCE, high * DRIFT_TOLERANCE]
        self._layout, self._session = layout, session
        self._held_in = ~np.array(layout.sessions[session].heldout)
        self._heldout_indices = np.flatnonzero(~self._held_in)
        self._indices_by_count = {
            len(indices): indices
            for indices in (np.flatnonzero(self._held_in), np.arange(len(self._held_in)))
        }
        cleaning = layout.sessions[session].cleaning
        self._max_value = max(MAX_CONVERTED_COUNT, (cleaning.max_count or np.inf) * cleaning.count_unit)
        self._labels: Any = None  # the index of the latest Series
        self._label_indices = np.empty(0, int)
        self._recent: deque[np.ndarray] | None = deque(maxlen=MIN_BINS + 1) if check_units else None

    def check_neural(self, neural: Any) -> np.ndarray:
        """Return `neural` [channel] as float32, in the model's order, with NaN where it is missing or held out."""
        full = np.full(len(self._held_in), np.nan, np.float32)
        if neural is None:
            return full
        values = np.asarray(neural, np.float32)
        if hasattr(neural, "iloc") and values.ndim == 1:
            full[self._match_labels(neural.index)] = values
        elif values.ndim == 1 and len(values) in self._indices_by_count:
            full[self._indices_by_count[len(values)]] = values
        else:
            raise UserError(
                f"A bin must have shape ({len(self._held_in)},), one value a channel, not {values.shape}."
            )
        full[self._heldout_indices] = np.nan
        if np.isinf(full).any():
            raise UserError("The bin holds an infinite value. Use NaN for a missing channel.")
        if self._recent is not None:
            self._check_units(self._recent, np.where(full > self._max_value, np.nan, full))
        return full

    def check_inputs(self, inputs: Any) -> np.ndarray:
        """Return the known `inputs` as float32 [layout.n_inputs]. NaN is a missing value."""
        count = self._layout.n_inputs
        if not count:
            return np.empty(0, np.float32)
        if hasattr(inputs, "iloc") and inputs.ndim == 1:
            table = inputs.to_frame().T
            recording = Recording(np.zeros((1, 1)), self._layout.bin_s, inputs=table)
            inputs = self._layout.match_inputs(recording).inputs[0]
        values = np.array(() if inputs is None else inputs, np.float32)
        if values.shape != (count,) or np.isinf(values).any():
            raise UserError(
                f"The model was trained with known inputs: give `inputs` {count} finite values a bin."
            )
        return values

    def _match_labels(self, labels: Any) -> np.ndarray:
        if self._labels is None or not labels.equals(self._labels):
            import pandas as pd

            channels = Recording(pd.DataFrame(0, index=[0], columns=labels), self._layout.bin_s)
            self._label_indices = match_channels(self._layout.sessions[self._session], channels, "exact")
            self._labels = labels
        return self._label_indices

    def _check_units(self, recent: deque[np.ndarray], values: np.ndarray) -> None:
        if recent and not (np.abs(values - recent[-1]) > 0).any():
            if np.isnan(recent[-1] - values).all():  # no channel in common, as after a dropped bin
                recent[-1] = np.where(np.isnan(values), recent[-1], values)
            return  # only changes are evidence
        recent.append(values)
        if len(recent) == recent.maxlen:
            self._layout.check_units(self._session, np.array(recent))
            self._recent = None
