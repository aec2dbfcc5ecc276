"""Whether an alignment is to be trusted, judged without labels."""

import logging
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

log = logging.getLogger(__name__)

MAX_CHANNELS = 2000  # that `compute_anchoring` compares, each with each


class Check(NamedTuple):
    title: str
    limit: float
    at_most: bool
    problem: str

    @property
    def needed(self) -> str:
        return f"at {'most' if self.at_most else 'least'} {self.limit:g}"

    def passes(self, value: float) -> bool:
        return value <= self.limit if self.at_most else value >= self.limit


CHECKS = {
    "held_out_gain": Check(
        "Held-out likelihood gain, as a share of day 0's",
        0.25,
        False,
        "day 0's dynamics predict little of this day's hidden activity",
    ),
    "divergence": Check(
        "Remaining divergence, in nats a dimension",
        0.14,
        True,
        "the latent states are distributed unlike day 0's",
    ),
    "anchoring": Check(
        "Channels that kept their tuning, in standard deviations above chance",
        4.0,
        False,
        "too few channels kept their tuning to say which way round the factors lie",
    ),
    "untrusted_sources": Check(
        "Earlier alignments in the chain that were not trusted",
        0,
        True,
        "it builds on one that was not trusted",
    ),
}


def compute_anchoring(now: Tensor, before: Tensor) -> float:
    """How much better the channels' loadings [factor, channel] match their own earlier ones than each other's.

    A rotated or mirrored solution can fit the activity and day 0's distribution as well as the right one does.
    Only channels that stayed tell the two apart, so close matches count for most.
    """
    shared = (now.any(0) & before.any(0)).nonzero()[:MAX_CHANNELS, 0]
    count = len(shared)
    if count < 3:
        return 0.0
    match = (normalize(now[:, shared], dim=0).T @ normalize(before[:, shared], dim=0)).clamp(min=0) ** 3
    match = match - match.mean(0) - match.mean(1, keepdim=True) + match.mean()
    # Over all pairings of the channels, the trace has mean zero and this variance.
    return float(match.trace() / torch.sqrt(match.square().sum() / (count - 1)).clamp(min=1e-12))


def evaluate_alignment(**values: float) -> dict[str, Any]:
    """`trusted`, the names of the checks that `failed`, and each check's value."""
    failed = [name for name, check in CHECKS.items() if not check.passes(values[name])]
    plain = {name: value if math.isfinite(value) else None for name, value in values.items()}
    return {"trusted": not failed, "failed": failed} | plain


def format_verdict(verdict: Mapping[str, Any]) -> str:
    if verdict["trusted"]:
        return "The alignment can be trusted: it passes every check."
    problems = "; ".join(CHECKS[name].problem for name in verdict["failed"])
    return (
        f"Do not trust this alignment: {problems}. Check that the data is from the source's array and task, "
        "give more of it, or align through a day in between."
    )


def log_verdict(verdict: Mapping[str, Any], prefix: str = "") -> None:
    log.log(logging.INFO if verdict["trusted"] else logging.WARNING, prefix + format_verdict(verdict))


def combine_verdicts(verdicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the verdict on the means of the checks' values."""
    means = {
        name: fmean(math.nan if each[name] is None else each[name] for each in verdicts) for name in CHECKS
    }
    return evaluate_alignment(**means)
