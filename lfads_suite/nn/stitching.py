"""Initialising several sessions in one latent space, from shared channels, conditions or behaviour."""

import logging
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from lfads_suite.data.batch import Batch
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.nn.channel_groups import find_channel_groups
from lfads_suite.nn.likelihoods import Likelihood
from lfads_suite.nn.sessions import ChannelSharing, Normalizer, SessionLinear

log = logging.getLogger(__name__)

POOLED_S = 0.05  # bins are averaged over about this long, since a few trials' average is noisy
MAX_VALUES = 10_000_000  # in the table of averages; past it, the rarest conditions are left out
RANDOM_FRACTION = 0.1  # of the random initial weights is kept, for whatever the averages do not show
MAX_CLUSTERS, MIN_BINS_PER_CLUSTER = 64, 30  # of behaviour, in the median session
BEHAVIOR_CONTEXT_S = 0.1  # a bin's cluster also depends on the behaviour this long before and after it

# Maps a batch and its trial indices to each bin's row in a table of averages [trial, time], or -1 for none.
RowIndexer = Callable[[Batch, np.ndarray], Tensor]


def compute_signal_slopes(normalizer: Normalizer, likelihood: Likelihood) -> Tensor:
    """[session, channel]: the change in a read-out's signal that moves a normalised channel by one."""
    mean, inverse_scale, step = normalizer.mean[:, None], normalizer.inverse_scale[:, None], 0.01
    sessions = torch.arange(len(mean))
    slopes = (likelihood.link(mean + step / inverse_scale, sessions) - likelihood.link(mean, sessions)) / step
    return slopes.where(inverse_scale > 0, 0)[:, 0]


def align_sessions(
    data: RecordingDataModule,
    normalizer: Normalizer,
    likelihood: Likelihood,
    read_in: SessionLinear | None,
    read_out: SessionLinear,
    factor_dim: int | None = None,
) -> list[int]:
    """Initialise `read_in` and `read_out` so that the factors have one meaning in all sessions of `data`.

    Matching channels share their weights. Sessions with common conditions are regressed on the principal
    components of their condition averages. If that leaves a session unconnected, clusters of behaviour serve as
    further conditions. Call this without gradients, once `normalizer` and `likelihood` are fitted. The first
    `factor_dim` inputs of `read_out`, or all of them, are the factors.

    Returns a label for each session. The factors of sessions with different labels are not comparable.
    """
    if read_in is None or len(data.recordings) < 2:
        return [0] * len(data.recordings)
    group, session_component = find_channel_groups(data, normalizer)
    same_channels = session_component[:, None] == session_component

    def label_components(present: Tensor) -> np.ndarray:
        return connected_components(same_channels | (present.float() @ present.float().T > 0).numpy())[1]

    averages, present = _average_activity(data, normalizer, *_index_conditions(data))
    if label_components(present).any() and len(data.store.get_labelled_trials("train")):
        by_behavior = _average_activity(data, normalizer, *_index_behavior_clusters(data))
        averages, present = torch.cat([averages, by_behavior[0]], 1), torch.cat([present, by_behavior[1]], 1)
    labels = label_components(present)
    if labels.any():
        log.warning(
            "No shared channels, per-trial `condition` or `behavior` connect %s to session %s, so their factors "
            "are not comparable and no decoder transfers between them. Give the sessions one of those.",
            ", ".join(data.recordings[index].session for index in np.flatnonzero(labels)),
            data.recordings[0].session,
        )  # fmt: skip
    slopes, shown = compute_signal_slopes(normalizer, likelihood), torch.from_numpy(data.store.held_in)
    if present.any():
        _regress_on_components(averages, present, slopes, shown, read_in, read_out.weight[:, :factor_dim])
    if same_channels.sum() > len(same_channels):
        _share_channels(group, session_component, shown, present.any(1), read_in, read_out)
    return labels.tolist()


def _share_channels(
    group: Tensor,
    session_component: np.ndarray,
    shown: Tensor,
    is_regressed: Tensor,
    read_in: SessionLinear,
    read_out: SessionLinear,
) -> None:
    """Give each `group` of channels equal initial weights, and make the layers share its gradient."""
    # A held-out channel has no read-in to share.
    unshared_index = torch.arange(group.numel()).view_as(group)
    held_in_group = torch.where(shown > 0, group, unshared_index + group.numel())
    for layer, groups, axis in ((read_in, held_in_group, 1), (read_out, group, 2)):
        layer.sharing = ChannelSharing(groups.unique(return_inverse=True)[1], axis)
        mean = layer.sharing.average_groups(layer.weight)
        # Averaging shrinks independent random weights, so each channel's mean square is restored.
        squares = layer.sharing.average_groups(layer.weight.square()).sum(3 - axis, keepdim=True)
        layer.weight.copy_(torch.nn.functional.normalize(mean, dim=3 - axis) * squares.sqrt())
    # The input is centred, so a bias for each session could only offset that session's factors.
    read_in.bias_sharing = ChannelSharing(torch.from_numpy(session_component)[:, None].long(), 1, 0.0)
    # Random weights on a channel that only one of the related sessions has would set that session apart.
    is_alone = read_in.sharing.group_size.view_as(group) == 1  # type: ignore[union-attr]
    is_random = torch.from_numpy(np.bincount(session_component)[session_component] > 1) & ~is_regressed
    read_in.weight[is_alone & is_random[:, None]] *= RANDOM_FRACTION


def _regress_on_components(
    averages: Tensor,
    present: Tensor,
    slopes: Tensor,
    shown: Tensor,
    read_in: SessionLinear,
    read_out_weight: Tensor,
) -> None:
    """Set the weights of each session that has rows in `averages` from the principal components of all."""
    linked = present.any(1)
    width, n_factors = read_in.weight.shape[-1], read_out_weight.shape[1]
    components, strength = _compute_principal_components(averages, max(width, n_factors))
    weights = torch.zeros_like(read_in.weight)
    for session in linked.nonzero()[:, 0]:
        activity, targets = averages[session, present[session]], components[present[session]]
        weights[session] = _solve_ridge(activity * shown[session], targets[:, :width])
        patterns = _solve_ridge(targets[:, :n_factors], activity) * strength[:n_factors, None]
        read_out_weight[session].mul_(RANDOM_FRACTION).add_(patterns * slopes[session])
    # One scale for all sessions, or the same component would reach the encoders at different sizes.
    sizes = weights[linked].square().sum(1).mean(0).sqrt().clamp(min=1e-12)
    read_in.weight[linked] = (RANDOM_FRACTION * read_in.weight + weights / sizes * strength[:width])[linked]


def _average_activity(
    data: RecordingDataModule, normalizer: Normalizer, row_count: int, index_rows: RowIndexer
) -> tuple[Tensor, Tensor]:
    """Return the normalised training activity's means [session, row, channel], and the mask [session, row] of
    the rows that a session has in common with another."""
    store, shape = data.store, (len(data.recordings), row_count, data.layout.n_channels)
    sums = torch.zeros(2, shape[0] * row_count, shape[2])
    for trials in store.chunks(data.train_trials) if row_count else ():
        batch = store.batch(trials)
        rows, weight = index_rows(batch, trials), batch.observed.expand_as(batch.neural)
        terms = torch.stack([weight, weight * normalizer.standardize(batch)])
        sums.index_add_(1, (batch.session[:, None] * row_count + rows)[rows >= 0], terms[:, rows >= 0])
    counts, totals = sums.view(2, *shape)
    averages = totals / counts.clamp(min=1)
    present = averages.any(-1)
    present &= present.sum(0) > 1
    return averages * present[..., None], present


def _index_conditions(data: RecordingDataModule) -> tuple[int, RowIndexer]:
    """Return the row count and the indexer of a table with one row for each shared condition and time."""
    store = data.store
    label = np.concatenate(
        [
            np.full(r.n_trials, "") if r.condition is None else _format_conditions(r.condition)
            for r in store.recordings
        ]
    )
    train = data.train_trials[label[data.train_trials] != ""]
    sharing = Counter(name for _, name in sorted(set(zip(store.session[train], label[train], strict=True))))
    pooled_bins = max(1, round(POOLED_S / data.layout.bin_s))
    time_count = -(-store.n_bins // pooled_bins)
    max_conditions = max(1, MAX_VALUES // (len(data.recordings) * time_count * data.layout.n_channels))
    names = [name for name, session_count in sharing.most_common(max_conditions) if session_count > 1]
    index = {name: position for position, name in enumerate(names)}

    def index_rows(batch: Batch, trials: np.ndarray) -> Tensor:
        condition = torch.tensor([index.get(name, -1) for name in label[trials]])[:, None]
        rows = condition * time_count + torch.arange(batch.neural.shape[1]) // pooled_bins
        return rows.where(condition >= 0, -1)

    return len(index) * time_count, index_rows


def _index_behavior_clusters(data: RecordingDataModule) -> tuple[int, RowIndexer]:
    """Return the row count and the indexer of a table with one row for each cluster of training behaviour."""
    store, lag = data.store, max(1, round(BEHAVIOR_CONTEXT_S / data.layout.bin_s))

    def stack_context(batch: Batch) -> Tensor:
        """[trial, time, 3 * column]. A missing neighbour is replaced by the bin itself."""
        assert batch.behavior is not None
        time = torch.arange(batch.behavior.shape[1])
        context = torch.stack([batch.behavior[:, (time + k).clamp(0, len(time) - 1)] for k in (-lag, 0, lag)])
        return torch.cat(list(context.where(~context.isnan(), batch.behavior)), dim=-1)

    labelled = store.get_labelled_trials("train")
    sampled = labelled[torch.randperm(len(labelled)).numpy()[: max(1, MAX_VALUES // 100 // store.n_bins)]]
    sample = torch.cat([stack_context(store.batch(chunk)).flatten(0, 1) for chunk in store.chunks(sampled)])
    sample = sample[~sample.isnan().all(1)]
    mean = sample.nanmean(0)
    scale = (sample - mean).square().nanmean(0).sqrt().clamp(min=1e-12)
    bin_counts = np.bincount(store.session[labelled], store.lengths[labelled])
    count = np.clip(np.median(bin_counts[bin_counts > 0]) // MIN_BINS_PER_CLUSTER, 2, MAX_CLUSTERS)
    centres = ((sample[torch.randperm(len(sample))[: int(count)]] - mean) / scale).nan_to_num(0.0)

    def index_rows(batch: Batch, trials: np.ndarray) -> Tensor:
        features = (stack_context(batch) - mean) / scale
        nearest = torch.cdist(features.nan_to_num(0.0), centres[None]).argmin(-1)
        return nearest.where(~features.isnan().all(-1), -1)

    return len(centres), index_rows


def _format_conditions(conditions: np.ndarray) -> np.ndarray:
    """Return `conditions` as strings, in which 1 equals 1.0 and NaN is empty."""
    if conditions.dtype.kind not in "iuf":
        return conditions.astype(str)
    return np.where(np.isnan(conditions), "", conditions.astype(float).astype(str))


def _compute_principal_components(averages: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return unit-variance scores [row, count] and their strengths, at most 1. Both are 0 past the rank."""
    table = averages.transpose(0, 1).flatten(1)
    scores, singular, _ = torch.svd_lowrank(table, min(count, *table.shape), niter=4)
    padding = (0, count - len(singular))
    strength = torch.nn.functional.pad((singular / singular[0]).sqrt(), padding)
    return torch.nn.functional.pad(scores * len(table) ** 0.5, padding), strength


def _solve_ridge(x: Tensor, y: Tensor) -> Tensor:
    """Regress `y` on `x` with a penalty of the columns' mean square: single trials are noisier than averages."""
    gram = x.T @ x
    return torch.linalg.solve(gram + gram.diagonal().mean().clamp(min=1e-12) * torch.eye(len(gram)), x.T @ y)
