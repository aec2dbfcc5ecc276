"""How well day 0's decoder does on later days: after NoMAD, after simpler corrections, and beside a retrained one."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from lfads_suite.data.batch import Moments
from lfads_suite.data.chunks import Chunk
from lfads_suite.data.cleaning import Cleaning, mask_bins
from lfads_suite.data.dependence import get_time_order
from lfads_suite.data.layout import Session
from lfads_suite.data.lazy import take, take_columns
from lfads_suite.data.matching import match_channels
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import as_continuous, keep_trials
from lfads_suite.evaluation.procrustes import ProcrustesDecoder
from lfads_suite.evaluation.scores import Scorer, score
from lfads_suite.inference.provenance import get_output_metadata
from lfads_suite.inference.results import Mode
from lfads_suite.inference.seen_rows import find_seen_rows
from lfads_suite.models.adaptation.source import reindex_channels
from lfads_suite.models.base import LatentModel
from lfads_suite.nn.sessions import Normalizer

METHODS = {
    "no_adaptation": "No adaptation",
    "renormalisation": "Renormalisation",
    "procrustes": "Procrustes FA",
    "gru": "Renormalised GRU",
    "online": "Online adaptation",
    "retrained": "Retrained GRU",
    "nomad": "NoMAD",
}
FITTED_FRACTION = 0.8
Row = dict[str, Any]


class Baseline(NamedTuple):
    """A `gru` model, and the data of one day that it was trained on."""

    model: LatentModel
    data: RecordingDataModule


def split_day(recording: Recording) -> tuple[Recording, Recording]:
    """Return the part of `recording` to fit on, and the part to score: its test trials, or its last fifth."""
    recording = replace(recording, true_rates=None, true_latents=None)
    if recording.n_trials == 1:
        recording = as_continuous(replace(recording, split=None))
        parts = np.split(np.arange(recording.n_bins), [int(FITTED_FRACTION * recording.n_bins)])
        series = recording.series().items()
        fitted, scored = (replace(recording, **{name: take(x, rows) for name, x in series}) for rows in parts)
        return fitted, scored
    order = get_time_order(recording)
    is_scored = np.arange(len(order)) >= int(FITTED_FRACTION * len(order))
    if recording.split is not None and (recording.split == "test").any():
        is_scored = recording.split[order] == "test"
    else:
        recording = replace(recording, split=None)  # its validation trials may all be in the scored part
    return keep_trials(recording, order[~is_scored]), replace(
        keep_trials(recording, order[is_scored]), split=None
    )


class Stability:
    """Scores later days one at a time, in `mode`. With `chain`, Procrustes aligns each day to the one before it.

    `source` is day 0's model, and its last session is used unless `session` names another. The GRU and Procrustes
    controls come from `reference`.
    """

    def __init__(
        self, source: LatentModel, session: str | None, reference: Baseline, mode: Mode, chain: bool
    ):
        self.source, self.reference, self.mode = source, reference, mode
        self._session = source.layout.find_session(session or source.layout.sessions[-1].name)
        self.channels = source.layout.sessions[self._session]
        self._start = source.get_members()[0].stored["day_zero"][self._session]["day"] or 0
        self._procrustes = ProcrustesDecoder(reference.data, mode == "filter", chain)
        self.day_zero_r2: dict[str, float] = {}  # by method; empty unless `score_day_zero` is called
        self.rows: list[Row] = []  # session, day, method, r2, its 95% interval, and NoMAD's verdict

    def score_day_zero(self) -> None:
        """Score the reference recording, which must be day 0's, without the rows that each method was fitted on."""
        (gru, data), recording = self.reference, replace(self.reference.data.recordings[0], split=None)
        split = _label_unseen(gru, recording, None)
        as_source = _reorder_channels(recording, self.channels)[0]
        source_split = _label_unseen(self.source, as_source, self.channels.name)
        masked = mask_bins(recording, data.layout.sessions[0].cleaning.find_artifacts(recording))
        source_r2, gru_r2, procrustes_r2 = (
            _summarize(scorer)["r2"]
            for scorer in (
                score(self.source, as_source, self.mode, 1, self.channels.name, False, source_split),
                score(gru, recording, self.mode, check_units=False, split=split),
                Scorer(recording, False, split).add_all(self._procrustes.decode(masked)),
            )
        )
        controls = {"procrustes": procrustes_r2, "gru": gru_r2, "retrained": gru_r2}
        self.day_zero_r2 = dict.fromkeys(METHODS, source_r2) | controls

    def add(self, scored: Recording, nomad: LatentModel, retrained: Baseline) -> None:
        """Score a day. `nomad` and `retrained` were fitted on its other part. Rows that the source saw are left out."""
        data, name = retrained.data, self.channels.name
        cleaning = data.layout.sessions[0].cleaning
        masked = mask_bins(scored, cleaning.find_artifacts(scored))
        split = _label_unseen(self.source, _reorder_channels(scored, self.channels)[0], name)
        self._procrustes.align(data)

        def score_earlier_model(model: LatentModel, index: int, renormalizes: bool) -> Scorer:
            model = copy.deepcopy(model)
            channels = model.layout.sessions[index]
            recording, columns = _reorder_channels(masked, channels)
            are_units_known = data.clean and channels.cleaning.detects_padding
            if renormalizes or are_units_known:
                channels.cleaning = Cleaning(count_unit=cleaning.count_unit)
            columns = np.pad(columns, (0, model.layout.n_channels - len(columns)), constant_values=-1)
            moments = [reindex_channels(part, columns) for part in data.channel_moments]
            for module in model.modules() if renormalizes else ():
                if isinstance(module, Normalizer):
                    module.fit(Moments(*(part.to(module.mean).expand_as(module.mean) for part in moments)))
            return score(model, recording, self.mode, 1, channels.name, False, split)

        scorers = {
            "no_adaptation": score_earlier_model(self.source, self._session, False),
            "renormalisation": score_earlier_model(self.source, self._session, True),
            "procrustes": Scorer(scored, False, split).add_all(self._procrustes.decode(masked)),
            "gru": score_earlier_model(self.reference.model, 0, True),
            "online": Scorer(scored, False, split).add_all(self._stream_day(data, scored)),
            "retrained": score(retrained.model, scored, self.mode, check_units=False, split=split),
            "nomad": score(nomad, scored, self.mode, check_units=False, split=split),
        }
        trusted = get_output_metadata(nomad, self.mode)["trusted"]
        for method, scorer in scorers.items():
            if method != "online" or scorer.sums:
                row = {"session": scored.session, "day": scored.day, "method": method} | _summarize(scorer)
                self.rows.append(row | {"trusted": trusted if method == "nomad" else None})

    def _stream_day(self, data: RecordingDataModule, scored: Recording) -> Iterator[Chunk]:
        """Yield the behaviour of an adaptive stream that has seen the fitted part. Yield nothing if it is slow."""
        stream = self.source.stream(self.channels.name, False, adapt=True) if self.mode == "filter" else None
        if stream is None or not stream.is_traced:
            return
        scale, cleaning = 1.0, self.channels.cleaning
        if data.clean and cleaning.detects_padding:
            scale = cleaning.count_unit / data.layout.sessions[0].cleaning.count_unit
        for part in (data.recordings[0], scored):
            recording = self.source.layout.match_inputs(_reorder_channels(part, self.channels)[0])
            for row in [slice(None)] if part.continuous else range(part.n_trials):
                length = part.n_bins if part.continuous else part.lengths[row]
                neural = scale * recording.neural[row][:length]
                neural[length - part.forward_bins :] = np.nan
                inputs = recording.inputs[row] if self.source.layout.n_inputs else [None] * length
                stream.reset()
                behavior = np.full((part.n_bins, self.source.layout.n_behavior), np.nan, np.float32)
                for index, values in enumerate(neural):
                    behavior[index] = stream.step(values, inputs[index]).behavior
                if part is scored:
                    yield {"behavior": behavior if part.continuous else behavior[None]}

    def iterate_curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield each method, the days since day 0, and the R² on each. Recordings without a `day` are left out."""
        for method in dict.fromkeys(row["method"] for row in self.rows):
            rows = [row for row in self.rows if row["method"] == method and row["day"] is not None]
            days = np.abs([0, *(row["day"] - self._start for row in rows)])
            yield (
                method,
                days,
                np.array([self.day_zero_r2.get(method, math.nan), *(row["r2"] for row in rows)]),
            )

    def fit_half_lives(self) -> Mapping[str, float]:
        """Return each method's half-life in days; empty unless there are scores on two days."""
        lives = {method: fit_half_life(days, r2) for method, days, r2 in self.iterate_curves()}
        return {method: life for method, life in lives.items() if not math.isnan(life)}


def _reorder_channels(recording: Recording, channels: Session) -> tuple[Recording, np.ndarray]:
    """Return `recording` with the `channels` of an earlier session, and the column of each; -1 if it is missing."""
    origin, columns = match_channels(channels, recording, "align"), np.full(len(channels.heldout), -1)
    columns[origin[origin >= 0]] = np.flatnonzero(origin >= 0)
    neural = take_columns(recording.neural, np.where(recording.heldout[columns], -1, columns))
    return replace(recording, neural=neural, heldout=None, channel_id=None, twin_of=None), columns


def _label_unseen(model: LatentModel, recording: Recording, session: str | None) -> np.ndarray:
    return np.where(find_seen_rows(model, recording, session)[0], "train", "all")


def _summarize(scorer: Scorer) -> Row:
    values, intervals = scorer.scores()
    low, high = intervals.get("all/behavior_r2", (math.nan, math.nan))
    return {"r2": values.get("all/behavior_r2", math.nan), "r2_low": low, "r2_high": high}


def fit_half_life(days: Sequence[float] | np.ndarray, r2: Sequence[float] | np.ndarray) -> float:
    """Return the half-life of the exponential that best fits `r2`, clipped at zero; infinite if it does not fall."""
    is_finite = np.isfinite(r2)
    days, r2 = np.asarray(days, float)[is_finite], np.asarray(r2, float)[is_finite].clip(min=0)
    if len(np.unique(days)) < 2 or not r2.any():
        return math.nan
    span = days.max()
    fit = least_squares(lambda p: p[0] * 2 ** (-p[1] * days / span) - r2, [r2.max(), 1], bounds=(0, np.inf))
    return float(span / fit.x[1]) if fit.x[1] > 1e-3 else math.inf
