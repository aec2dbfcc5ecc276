"""Episodes: a few support trials to calibrate on and query trials to decode, under one simulated drift."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lfads_suite.models.decoding.trials import Trials
from lfads_suite.models.meta_kf.read_in import Reference

# At the greatest severity. Sizes are in each channel's standard deviations.
MOVED, LOST, RETUNED = 0.8, 0.2, 0.3  # fractions of channels, and of a channel's activity
LOG_GAIN, OFFSET, NOISE = 0.3, 0.7, 0.5
NO_ID_FRACTION = 0.15  # of episodes in which no channel keeps its id


class Drift(NamedTuple):
    """Each is [episode, 1, 1, channel]."""

    source: Tensor  # the channel whose activity arrives here
    donor: Tensor  # another, which is mixed in
    mixed: Tensor
    gain: Tensor
    offset: Tensor
    noise: Tensor

    @classmethod
    def draw(cls, usable: np.ndarray, severity: float, rng: np.random.Generator) -> "Drift":
        """Only the `usable` [episode, channel] channels are permuted. Each episode has its own severity."""
        shape = usable.shape
        strength = severity * rng.random((len(usable), 1))
        source, donor = np.indices(shape)[1], np.indices(shape)[1]
        for row, is_permuted in enumerate(usable & (rng.random(shape) < MOVED * strength)):
            source[row, is_permuted] = rng.permutation(source[row, is_permuted])
            donor[row, usable[row]] = rng.permutation(donor[row, usable[row]])
        # Each kind of change has its own fraction of that severity, so that they also occur apart.
        retuned, gain, lost, offset, noise = strength * rng.random((5, len(usable), 1))
        parts = (
            source,
            donor,
            -np.expm1(-RETUNED * retuned * rng.exponential(size=shape)),
            np.exp(LOG_GAIN * gain * rng.normal(size=shape)) * (rng.random(shape) >= LOST * lost),
            OFFSET * offset * rng.normal(size=shape),
            NOISE * noise * np.abs(rng.normal(size=shape)),
        )
        return cls(*(torch.from_numpy(part)[:, None, None] for part in parts))

    def apply(self, trials: Trials, std: Tensor, generator: torch.Generator) -> Trials:
        """`trials` has a leading axis of episodes, and `std` is [episode, channel]."""
        values, std = trials.values, std[:, None, None].float()
        source, donor = (part.to(values.device) for part in self[:2])
        mixed, gain, offset, noise = (part.to(values) for part in self[2:])
        donor_values = _gather_channels(values, donor).mul_(std / _gather_channels(std, donor))
        values = values.lerp(donor_values.where(_gather_channels(trials.shown, donor), values), mixed)
        added = torch.randn(values.shape, generator=generator, device=values.device)
        values.addcmul_(added, noise * std).add_(offset * std).mul_(gain)
        return trials._replace(
            values=_gather_channels(values, source), shown=_gather_channels(trials.shown, source)
        )


def _gather_channels(values: Tensor, columns: Tensor) -> Tensor:
    return values.gather(-1, columns.expand_as(values))


def hide_channel_identities(
    reference: Reference, reference_indices: np.ndarray, severity: float, rng: np.random.Generator
) -> tuple[Reference, np.ndarray]:
    """Remove the ids of some episodes, and the counterparts of some channels, which become new units."""
    has_no_ids = rng.random((len(reference_indices), 1)) < NO_ID_FRACTION * severity
    keep_mask = rng.random(reference_indices.shape) >= severity * rng.random(
        (len(reference_indices), 1)
    ) ** np.where(has_no_ids, 0.3, 3)
    is_nonconstant = reference.is_nonconstant & torch.from_numpy(keep_mask).to(reference.is_nonconstant)
    return reference._replace(is_nonconstant=is_nonconstant), np.where(has_no_ids, -1, reference_indices)


def draw_trials(
    pools: list[np.ndarray], max_support_trials: int, query_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return trials [episode, trial] from each episode's pool, and how many at the start of a row are the support.

    That number is log-uniform from a fifth of the maximum. A small pool repeats trials, but not across the two.
    """
    size = round(max_support_trials * math.exp(-math.log(5) * rng.random()))
    size, rows = max(1, min(size, max(map(len, pools)) * 2 // 3)), []
    for pool in map(rng.permutation, pools):
        cut = max(1, min(size, len(pool) * 2 // 3))
        rest = pool[cut:] if len(pool) > 1 else pool
        rows.append(np.append(np.resize(pool[:cut], size), np.resize(rest, query_count)))
    return np.stack(rows), size


def concatenate_trials(*groups: Trials) -> Trials:
    """Return groups of [episode, trial, time, ...] concatenated, padded to the longest."""
    bins = max(group.labelled.shape[2] for group in groups)

    def pad_time(part: Tensor) -> Tensor:
        return pad(part, (0, 0) * (part.ndim - 3) + (0, bins - part.shape[2]))

    return Trials(*(torch.cat([pad_time(part) for part in parts], 1) for parts in zip(*groups, strict=True)))
