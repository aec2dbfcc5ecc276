"""Finding the channels that record the same source in several sessions.

Equal ids are not enough: sorted units are often numbered from one on each day. Two sessions are related only if
their matching channels also have similar correlations with each other.
"""

from itertools import combinations

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from lfads_suite.data.matching import find_indices
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.nn.sessions import Normalizer

POOLED_S = 0.1  # activity is averaged over about this long before it is correlated
MAX_VALUES = 2**22  # read from each session
MAX_COMPARED_CHANNELS = 512
MIN_Z_SCORE, MIN_SIMILARITY = 4.0, 0.2  # of two sessions' correlation matrices
MAX_NORM_RATIO = 3.0  # to the median bin's norm, so that a few artefacts do not set the correlations


def find_channel_groups(data: RecordingDataModule, normalizer: Normalizer) -> tuple[Tensor, np.ndarray]:
    """Return each channel's group index [session, channel], and each session's set of related sessions [session].

    A group is the non-constant channels with one id in related sessions. Any other channel is its own group.
    """
    ids = [session.channel_id for session in data.layout.sessions]
    is_nonconstant = (normalizer.inverse_scale > 0).numpy()
    correlations = [_correlate_channels(data, normalizer, session) for session in range(len(ids))]
    related = np.eye(len(ids), dtype=bool)
    for first, second in combinations(range(len(ids)), 2):
        in_first = find_indices(ids[first], ids[second])
        matched = (in_first >= 0) & is_nonconstant[first, in_first] & is_nonconstant[second, : len(in_first)]
        in_second = np.flatnonzero(matched)[:MAX_COMPARED_CHANNELS]
        related[first, second] = _test_similarity(
            correlations[first][np.ix_(in_first[in_second], in_first[in_second])],
            correlations[second][np.ix_(in_second, in_second)],
        )
    component = connected_components(related, directed=False)[1]
    group = np.arange(is_nonconstant.size).reshape(is_nonconstant.shape)
    first_member: dict[tuple[int, str], int] = {}
    for session, channel in np.argwhere(is_nonconstant):
        key = component[session], str(ids[session][channel])
        group[session, channel] = first_member.setdefault(key, group[session, channel])
    return torch.from_numpy(group), component


def _correlate_channels(data: RecordingDataModule, normalizer: Normalizer, session: int) -> np.ndarray:
    """Return the correlations [channel, channel] in evenly spaced training trials of `session`."""
    store = data.store
    trials = data.train_trials[store.session[data.train_trials] == session]
    batch = store.batch(trials[:: 1 + len(trials) * store.n_bins * store.widths["neural"] // MAX_VALUES])
    pooled_bins = max(1, round(POOLED_S / data.layout.bin_s))
    activity = (normalizer.standardize(batch) * batch.observed).mT
    rows = torch.nn.functional.avg_pool1d(activity, pooled_bins, ceil_mode=True).mT.flatten(0, 1)
    norms = rows.norm(dim=1, keepdim=True)
    rows = rows * (MAX_NORM_RATIO * norms[norms > 0].median() / norms).clamp(max=1).nan_to_num(0.0)
    columns = torch.nn.functional.normalize(rows - rows.mean(0), dim=0)
    return (columns.T @ columns).numpy()


def _test_similarity(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two correlation matrices agree better than under a permutation of the channels (Mantel)."""
    count = len(first)
    if count < 4:
        return False
    pairs = np.triu_indices(count, 1)
    residuals = []
    for matrix in (first, second):
        # Removing each channel's mean correlation leaves what identifies the pairs.
        totals = matrix.sum(0) - matrix.diagonal()
        residual = matrix - (totals + totals[:, None] - totals.sum() / (count - 1)) / (count - 2)
        residuals.append(residual[pairs] / max(np.linalg.norm(residual[pairs]), 1e-12))
    similarity = float(residuals[0] @ residuals[1])
    return similarity > max(MIN_SIMILARITY, MIN_Z_SCORE / (count * (count - 3) / 2) ** 0.5)
