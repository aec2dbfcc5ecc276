"""The three regressions, which differ only in their design matrices."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lfads_suite.encoding.frames import Frames
from lfads_suite.encoding.ridge import Design, select_design

# Time constants to choose from, as fractions of the frames that a window has up to its target.
DECAY_FRACTIONS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


def make_linear_design(frames: Frames) -> Design:
    return frames.timeline[frames.row].__getitem__


def make_decay_design(frames: Frames, decay_frames: float) -> Design:
    """Each feature convolved with an exponential, which is cut off where the window begins."""
    past = frames.window.past
    kernel = np.exp(-np.arange(past, -1, -1) / decay_frames).astype(np.float32)
    traces = sliding_window_view(frames.timeline, past + 1, axis=0) @ (kernel / kernel.sum())
    return traces[frames.row - past].__getitem__


def make_polynomial_design(frames: Frames, decay_frames: float) -> Design:
    """The decaying traces, their squares and their pairwise products."""
    traces = make_decay_design(frames, decay_frames)
    first, second = np.triu_indices(frames.timeline.shape[1])

    def design(indices: np.ndarray) -> np.ndarray:
        part = traces(indices)
        return np.hstack([part, part[:, first] * part[:, second]])

    return design


def select_decay(frames: Frames) -> float:
    """The one time constant, in frames, that cross-validates best over all channels in the training folds."""
    candidates = [(frames.window.past + 1) * fraction for fraction in DECAY_FRACTIONS]
    return candidates[select_design([make_decay_design(frames, decay) for decay in candidates], frames)]
