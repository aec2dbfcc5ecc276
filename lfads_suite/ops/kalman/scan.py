"""The filter and the smoother as associative scans (Särkkä and García-Fernández 2021).

Depth is logarithmic in the bins and work is linear. Shapes are fixed and nothing is read back, so a CUDA
graph can replay it. Matrices are [pattern, time, state, state] and vectors [pattern, time, state, column]:
trials that share their covariances are the columns of one pattern, and otherwise each is a pattern.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lfads_suite.ops.backends import Backend
from lfads_suite.ops.kalman import system
from lfads_suite.ops.kalman.inverse import invert
from lfads_suite.ops.kalman.system import Dynamics, Evidence, Filtered, Smoothed, symmetric

# A span of bins says where it ends given the state x before it: N(transition @ x + mean, covariance).
# Its parts are (mean, covariance, transition) and, for the filter, the (information, precision) about x.
Span = Sequence[Tensor]


def _prefixes(spans: Span, join: Callable[[Span, Span], Span]) -> Span:
    """(mean, covariance) at the end of every span. `join` stops at those two when its first span does."""
    bins = spans[0].shape[1]
    if bins == 1:
        return spans[:2]
    pairs = [part[:, : bins // 2 * 2].unflatten(1, (-1, 2)).unbind(2) for part in spans]
    odd = _prefixes(join(*zip(*pairs, strict=True)), join)
    even = [part[:, :1] for part in spans[:2]]
    if bins > 2:
        later = join([part[:, : (bins - 1) // 2] for part in odd], [part[:, 2::2] for part in spans])
        even = [torch.cat(parts, 1) for parts in zip(even, later, strict=True)]
    return [_interleave(*parts) for parts in zip(even, odd, strict=True)]


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    if even.shape == odd.shape:
        return torch.stack([even, odd], 2).flatten(1, 2)
    return torch.cat([_interleave(even[:, :-1], odd), even[:, -1:]], 1)


def _chain(first: Span, second: Span) -> Span:
    mean, covariance, transition = second[:3]
    moments = transition @ first[0] + mean, transition @ first[1] @ transition.mT + covariance
    return (*moments, transition @ first[2]) if len(first) > 2 else moments


def _as_columns(vectors: Tensor, patterns: int) -> Tensor:
    return vectors.permute(1, 2, 0)[None] if patterns == 1 else vectors[..., None]


def _as_trials(columns: Tensor) -> Tensor:
    return columns.movedim(3, 1).flatten(0, 1)


@dataclass(frozen=True)
class Scan:
    """Has the functions of `reference`; `backend` chooses how matrices are inverted."""

    backend: Backend = "auto"

    def filter_means(self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Tensor:
        return self._filter(dynamics, evidence, offsets)[0]

    def filter_moments(
        self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor, bins: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        means, covariances = self._filter(dynamics, evidence, offsets)
        pattern = torch.arange(len(means), device=means.device) % len(covariances)
        return means, symmetric(covariances[:, bins]), pattern

    def both_means(self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> tuple[Tensor, Tensor]:
        means, covariances = self._filter(dynamics, evidence, offsets)
        return means, self._smooth(dynamics, offsets, means, covariances)[0]

    def filter(self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Filtered:
        means, covariances, pattern = self.filter_moments(dynamics, evidence, offsets, slice(None))
        predicted = system.advance_covariances(dynamics, covariances)
        shrinkage = invert(predicted, self.backend)[1] - invert(covariances, self.backend)[1]
        total = system.log_likelihood(dynamics, evidence, offsets, means, shrinkage.sum(1))
        return Filtered(means, covariances, pattern, total)

    def smooth(self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> Smoothed:
        filtered = self.filter(dynamics, evidence, offsets)
        means, covariances, gains = self._smooth(dynamics, offsets, filtered.means, filtered.covariances)
        lags = covariances[:, 1:] @ gains.mT
        return Smoothed(means, symmetric(covariances), lags, filtered.pattern, filtered.log_likelihood)

    def _join(self, first: Span, second: Span) -> Span:
        """Conditions the end of the first span on the second's evidence, then chains the two."""
        information, precision = second[3:]
        prior_precision = invert(first[1], self.backend)[0]
        covariance = invert(prior_precision + precision, self.backend)[0]
        innovation = information - precision @ first[0]
        mean = first[0] + covariance @ innovation
        if len(first) == 2:
            return _chain((mean, covariance), second)
        transition = covariance @ (prior_precision @ first[2])
        return (
            *_chain((mean, covariance, transition), second),
            transition.mT @ innovation + first[3],
            symmetric(first[2].mT @ precision @ transition) + first[4],
        )

    def _filter(self, dynamics: Dynamics, evidence: Evidence, offsets: Tensor) -> tuple[Tensor, Tensor]:
        precision = evidence.precisions()
        patterns, bins = precision.shape[:2]
        priors = invert(torch.stack([dynamics.initial_covariance, dynamics.covariance]), self.backend)[0]
        prior_precision = torch.cat([priors[:1], priors[1:].expand(bins - 1, -1, -1)])
        covariance = invert(prior_precision + precision, self.backend)[0]
        transition = covariance @ (prior_precision @ dynamics.transition)
        mean = _as_columns(offsets, patterns)
        innovation = _as_columns(evidence.information, patterns) - precision @ mean
        spans = (
            mean + covariance @ innovation,
            covariance,
            transition,
            transition.mT @ innovation,
            symmetric(dynamics.transition.T @ precision @ transition),
        )
        means, covariances = _prefixes(spans, self._join)
        return _as_trials(means), covariances

    def _smooth(
        self, dynamics: Dynamics, offsets: Tensor, means: Tensor, covariances: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        patterns = len(covariances)
        cross = dynamics.transition @ covariances[:, :-1]
        gains = cross.mT @ invert(cross @ dynamics.transition.T + dynamics.covariance, self.backend)[0]
        predicted = _as_columns(system.advance_means(dynamics, means, offsets)[:, 1:], patterns)
        # Backwards in time each state depends on the next through its gain; the last depends on nothing.
        shift, shrink, transition = (
            torch.nn.functional.pad(part, (0, 0, 0, 0, 0, 1))
            for part in (gains @ predicted, gains @ cross, gains)
        )
        spans = _as_columns(means, patterns) - shift, covariances - shrink, transition
        means, covariances = (part.flip(1) for part in _prefixes([part.flip(1) for part in spans], _chain))
        return _as_trials(means), covariances, gains
