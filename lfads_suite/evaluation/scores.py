"""Scoring a model's outputs against a recording, a chunk at a time, with confidence intervals."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from lfads_suite import metrics
from lfads_suite.data.checks import find_duplicate_groups
from lfads_suite.data.chunks import Chunk
from lfads_suite.data.dependence import get_time_order
from lfads_suite.data.recording import SPLITS, Recording
from lfads_suite.evaluation.resampling import (
    MAX_UNITS,
    Estimates,
    estimate_bits_per_spike,
    estimate_r_squared,
)
from lfads_suite.inference.chunks import check_horizon, iterate_output_chunks
from lfads_suite.inference.results import Mode
from lfads_suite.models.base import LatentModel

MIN_UNIT_S = 0.5  # the shortest unit of a continuous recording
LATENT_VALUES = (
    8_000_000  # of factors and true latents; a larger simulation is scored on a sample of its bins
)
LISTED_LATENTS = 5  # up to so many get a score each


class Scores(NamedTuple):
    """Keys are `split/name`; the split is `all` when the recording has none."""

    values: dict[str, float]
    intervals: dict[str, list[float]]  # 95%

    def merge(self, other: "Scores") -> "Scores":
        """Return these scores updated by `other`, with the splits in their usual order."""
        items = (self.values | other.values).items()
        ordered = sorted(items, key=lambda item: (*SPLITS, "all").index(item[0].partition("/")[0]))
        return Scores(dict(ordered), self.intervals | other.intervals)


class Scorer:
    """Keeps additive sums for each unit of resampling, so memory does not grow with the recording.

    It scores whichever of `rates`, `behavior` and `factors` the chunks hold. Counts are scored in bits per
    spike and other data in R². Co-smoothing scores are on the held-out channels that duplicate no shown one.
    """

    def __init__(self, recording: Recording, counts: bool, split: np.ndarray | None = None):
        """`split` labels each trial, or each bin of a continuous recording, in place of `recording.split`."""
        self.recording, self.counts = recording, counts
        rows = len(recording.neural)
        if split is None:
            split = np.full(rows, "all") if recording.split is None else recording.split
        shortest = max(1, MIN_UNIT_S / recording.bin_s) if recording.continuous else 1
        order = np.arange(rows) if recording.continuous else get_time_order(recording)
        self.unit = np.zeros(rows, np.int64)
        self.units: dict[str, np.ndarray] = {}
        self.n_units = 0
        for name in ("train", "valid", "test", "all"):
            if members := np.count_nonzero(split == name):
                count = int(np.clip(members / shortest, 1, MAX_UNITS))
                self.unit[order[split[order] == name]] = self.n_units + np.arange(members) * count // members
                self.units[name] = self.n_units + np.arange(count)
                self.n_units += count
        # Each [unit, sum, column]. The activity's are "shown" and "forward", after their bins.
        self.sums: dict[str, np.ndarray] = {}
        self._latents = _Latents(recording.n_trials * recording.n_bins)
        self._done = 0

    def include_total(self) -> None:
        """Also score all splits together, as the split `all`."""
        self.units["all"] = np.arange(self.n_units)

    def add_all(self, chunks: Iterable[Chunk]) -> Self:
        for chunk in chunks:
            self.add(chunk)
        return self

    def add(self, chunk: Chunk) -> None:
        count, recording = len(next(iter(chunk.values()))), self.recording
        rows = slice(self._done, self._done + count)
        self._done += count
        if recording.continuous:
            is_recorded = shown = np.ones(count, bool)
        else:
            remaining = recording.lengths[rows, None] - np.arange(recording.n_bins)
            is_recorded, shown = remaining > 0, remaining > recording.forward_bins

        gather = metrics.compute_poisson_sums if self.counts else metrics.compute_error_sums
        pairs = {}  # how to sum, the output, the truth, and on which bins
        if "rates" in chunk:
            neural = recording.neural[rows]
            pairs["shown"] = gather, chunk["rates"], neural, shown
            if recording.forward_bins:
                pairs["forward"] = gather, chunk["rates"], neural, is_recorded & ~shown
        for output, name in (("behavior", "behavior"), ("rates", "true_rates")):
            truth = getattr(recording, name)
            if output in chunk and truth is not None and truth.shape[-1] == chunk[output].shape[-1]:
                pairs[name] = metrics.compute_error_sums, chunk[output], truth[rows], is_recorded
        has_latents = "factors" in chunk and recording.true_latents is not None
        latents = recording.true_latents[rows] if has_latents else None

        starts = np.flatnonzero(np.diff(self.unit[rows], prepend=-1))
        for unit, part in zip(self.unit[rows][starts], map(slice, starts, [*starts[1:], count]), strict=True):
            for name, (total, predicted, true, bins) in pairs.items():
                sums = total(predicted[part][bins[part]], true[part][bins[part]], 0)
                if name not in self.sums:
                    self.sums[name] = np.zeros((self.n_units, *sums.shape))
                self.sums[name][unit] += sums
            if latents is not None:
                is_training = "train" not in self.units or unit in self.units["train"]
                keep_mask = is_recorded[part]
                self._latents.add(
                    unit, chunk["factors"][part][keep_mask], latents[part][keep_mask], is_training
                )

    def compute_estimates(self, split: str) -> Estimates:
        sums = {name: values[self.units[split]] for name, values in self.sums.items()}
        suffix, score = ("bps", estimate_bits_per_spike) if self.counts else ("r2", estimate_r_squared)
        estimates = {}
        if "shown" in sums:
            estimates["bits_per_spike" if self.counts else "r2"] = score(
                sums["shown"] + sums.get("forward", 0)
            )
            is_scored, representative = self.recording.heldout, self.recording.twin_of
            if representative is not None:
                is_scored = is_scored & ~np.isin(representative, representative[~is_scored])
            if is_scored.any():
                estimates[f"co_{suffix}"] = score(sums["shown"][..., is_scored])
        if "forward" in sums:
            estimates[f"forward_{suffix}"] = score(sums["forward"])
        estimates |= {
            f"{name}_r2": estimate_r_squared(sums[name])
            for name in ("behavior", "true_rates")
            if name in sums
        }
        return estimates | self._latents.compute_estimates(self.units[split])

    def values(self, split: str) -> dict[str, float]:
        return {name: estimate.value for name, estimate in self.compute_estimates(split).items()}

    def scores(self) -> Scores:
        scores = Scores({}, {})
        for split in self.units:
            for name, estimate in self.compute_estimates(split).items():
                value, low, high = estimate.compute_interval()
                if np.isfinite(value):
                    scores.values[f"{split}/{name}"] = value
                    if np.isfinite(low):
                        scores.intervals[f"{split}/{name}"] = [low, high]
        return scores


class _Latents:
    """True latents against a linear map of the factors. The map is known only at the end, so bins are kept."""

    def __init__(self, n_bins: int):
        self._n_bins, self._rng = n_bins, np.random.default_rng(0)
        self._gram: np.ndarray | float = 0.0
        self._products: np.ndarray | float = 0.0
        self._kept: list[tuple[int, np.ndarray, np.ndarray]] = []  # unit, design, latents

    def add(self, unit: int, factors: np.ndarray, latents: np.ndarray, is_training: bool) -> None:
        """Both are [bin, column]. The map is fitted to training bins."""
        is_observed = ~np.isnan(factors.sum(1) + latents.sum(1))
        design = np.column_stack([np.ones(is_observed.sum()), factors[is_observed]])
        latents = latents[is_observed]
        if is_training:
            self._gram += design.T @ design
            self._products += design.T @ latents
        fraction = LATENT_VALUES / (self._n_bins * (design.shape[1] + latents.shape[1]))
        sample = self._rng.random(len(design)) < fraction
        self._kept.append((unit, design[sample].astype(np.float32), latents[sample]))

    def compute_estimates(self, units: np.ndarray) -> Estimates:
        if not self._kept:
            return {}
        weights = np.linalg.lstsq(self._gram, self._products, rcond=1e-11)[0]
        count = weights.shape[1]
        sums = np.zeros((len(units), 4, count))
        for unit, design, latents in self._kept:
            if units[0] <= unit <= units[-1]:
                sums[unit - units[0]] += metrics.compute_error_sums(design @ weights, latents, 0)
        listed = range(count if count <= LISTED_LATENTS else 0)
        return {"latent_r2": estimate_r_squared(sums)} | {
            f"latent_{i + 1}_r2": estimate_r_squared(sums[..., [i]]) for i in listed
        }


def score(
    model: LatentModel,
    recording: Recording,
    mode: Mode = "smooth",
    horizon: int = 1,
    session: str | None = None,
    check_units: bool = True,
    split: np.ndarray | None = None,
) -> Scorer:
    """Return a `Scorer` that holds the model's outputs on `recording`. `split` is as for `Scorer`."""
    check_horizon(mode, horizon)
    matched = model.layout.match(recording, session, check_units)
    scored = matched.in_output_order
    if scored.heldout.any() and scored.twin_of is None:
        scored = replace(scored, twin_of=find_duplicate_groups(replace(scored, split=None)))
    scorer = Scorer(scored, model.likelihood.for_counts, split)
    return scorer.add_all(iterate_output_chunks(model, matched, mode, horizon))


def average_scores(sessions: dict[str, Scores]) -> Scores:
    """Return each score's mean over `sessions` and, if there are several, each one's as `split/name/session`."""
    if len(sessions) == 1:
        return next(iter(sessions.values()))
    names = dict.fromkeys(name for scores in sessions.values() for name in scores.values)
    values = {
        name: float(np.mean([s.values[name] for s in sessions.values() if name in s.values]))
        for name in names
    }
    intervals: dict[str, list[float]] = {}
    for session, scores in sessions.items():
        values |= {f"{name}/{session}": value for name, value in scores.values.items()}
        intervals |= {f"{name}/{session}": value for name, value in scores.intervals.items()}
    return Scores(values, intervals)
