"""The scores of a comparison, which are computed alike for every model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lfads_suite.data.chunks import Chunk
from lfads_suite.data.lazy import iterate_row_blocks, take_columns
from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import keep_trials
from lfads_suite.evaluation.causal import score_filter_mode
from lfads_suite.evaluation.psth import compute_recorded_psths, estimate_psth_r2
from lfads_suite.evaluation.resampling import Estimate, Estimates, estimate_r_squared, jackknife
from lfads_suite.evaluation.scores import Scorer
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.decoding import WINDOW_BLOCKS, subsample_trials
from lfads_suite.inference.results import Mode
from lfads_suite.models.base import LatentModel
from lfads_suite.nn.decoder import FOLDS, Decoder, RidgeFit, assign_folds_by_content
from lfads_suite.settings import Settings

DECODER_BINS = {"smooth": 500_000, "filter": 20_000}  # more training data no longer helps a ridge fit
PSTH_VALUES = 20_000_000  # of the test trials' rates, which are held together
BEHAVIOR_SCORES: dict[str, Mode] = {"behavior_r2": "smooth", "causal_behavior_r2": "filter"}


class MeasureSettings(Settings):
    decoder_features: Literal["factors", "rates"]
    decoder_lags: list[NonNegativeInt] = Field(min_length=1, max_length=100)
    horizon: PositiveInt
    neuron_groups: NonNegativeInt
    psth_smoothing_s: NonNegativeFloat = Field(le=10)


class SessionEvaluator:
    """One session's test trials, and the scores of a model on them."""

    def __init__(
        self,
        trials: Recording,
        settings: MeasureSettings,
        counts: bool,
        windowed: bool,
        recording: Recording | None = None,
    ):
        """`recording` is the one that `trials` were cut from, if they are windows."""
        self.recording = trials if recording is None else replace(recording, heldout=trials.heldout)
        self.trials, self.settings, self.counts, self.windowed = trials, settings, counts, windowed
        self.test = keep_trials(trials, np.flatnonzero(trials.split == "test"))
        self.psths = compute_recorded_psths(trials, settings.psth_smoothing_s)
        self.representative_index = np.arange(trials.n_channels) if trials.twin_of is None else trials.twin_of
        forward = np.arange(trials.n_bins) >= trials.lengths[:, None] - trials.forward_bins
        self.has_forward_bins = bool(_has_values(trials, "neural", forward)[trials.split == "test"].any())
        labelled = _has_values(trials, "behavior", np.ones_like(forward))
        self.has_test_behavior = bool(labelled[trials.split == "test"].any())
        self.decoded_split = "test" if self.has_test_behavior else "valid"
        self.decoded = labelled & (trials.split == self.decoded_split)
        self.decoder_trials = np.flatnonzero(labelled & ~np.isin(trials.split, [self.decoded_split, "test"]))

    def measure(self, model: LatentModel) -> Estimates:
        estimates = self._score_reconstruction(model) | self._score_left_out_neurons(model)
        if not self.has_forward_bins and "predict" in model.modes:
            ahead = Scorer(replace(self.test, true_rates=None), self.counts)
            forecast = ahead.add_all(self._iterate_rates(model, self.test, "predict")).compute_estimates(
                "test"
            )
            estimates |= (
                {"forward_bps": forecast["bits_per_spike"]} if self.counts else {"forward_r2": forecast["r2"]}
            )
        for name, mode in BEHAVIOR_SCORES.items():
            if mode in model.modes and (decoded := self._score_behavior(model, mode)) is not None:
                estimates[name] = decoded
        if self.has_test_behavior and (
            scorer := score_filter_mode(model, self.recording, self.trials, "test")
        ):
            estimates |= {f"online_{name}": each for name, each in scorer.compute_estimates("test").items()}
        return estimates

    def _iterate_outputs(self, model: LatentModel, trials: Recording, mode: Mode) -> Iterator[Chunk]:
        horizon = self.settings.horizon if mode == "predict" else 1
        return iterate_output_chunks(model, model.layout.match(trials, check_units=False), mode, horizon)

    def _iterate_rates(self, model: LatentModel, trials: Recording, mode: Mode = "smooth") -> Iterator[Chunk]:
        return ({"rates": chunk["rates"]} for chunk in self._iterate_outputs(model, trials, mode))

    def _score_reconstruction(self, model: LatentModel) -> Estimates:
        """Return the scores that one pass over the test trials gives."""
        test = self.test
        scorer = Scorer(test, self.counts)
        squared = Scorer(replace(test, true_rates=None), counts=False)
        max_trial_count = max(1, PSTH_VALUES // (test.n_bins * test.n_channels)) if self.psths else 0
        sampled, rates, done = subsample_trials(np.arange(test.n_trials), max_trial_count), [], 0
        for chunk in self._iterate_rates(model, test):
            scorer.add(chunk)
            squared.add(chunk)
            first, done = done, done + len(chunk["rates"])
            rates.append(chunk["rates"][sampled[(sampled >= first) & (sampled < done)] - first])
        estimates = {
            name: found
            for name, found in scorer.compute_estimates("test").items()
            if name not in ("bits_per_spike", "r2")
        }
        if self.psths:
            estimates["psth_r2"] = estimate_psth_r2(self.psths, np.concatenate(rates), test, sampled)
        shown = squared.sums["shown"][..., ~test.heldout]
        return estimates | {"variance_explained": estimate_r_squared(shown, pooled=True)}

    def _score_left_out_neurons(self, model: LatentModel) -> Estimates:
        """Each group of held-in channels is hidden in turn, and predicted from the rest."""
        test, sums = self.test, []
        representatives = np.unique(self.representative_index[~test.heldout])
        if (count := min(self.settings.neuron_groups, len(representatives))) < 2:
            return {}
        for group in range(count):
            hidden = np.isin(self.representative_index, representatives[group::count]) & ~test.heldout
            neural = take_columns(test.neural, np.flatnonzero(hidden))
            hidden_recording = Recording(
                neural, test.bin_s, lengths=test.lengths, forward_bins=test.forward_bins, start_s=test.start_s
            )
            scorer = Scorer(hidden_recording, counts=False)
            for chunk in self._iterate_rates(model, replace(test, heldout=test.heldout | hidden)):
                scorer.add({"rates": chunk["rates"][..., hidden]})
            sums.append(scorer.sums["shown"].sum(-1))
        return {"leave_neuron_out_error": jackknife(np.sum(sums, 0), _compute_rms_error)}

    def _score_behavior(self, model: LatentModel, mode: Mode) -> Estimate | None:
        if not self.decoded.any():
            return None
        trials = keep_trials(self.trials, np.flatnonzero(self.decoded))
        chunks = self._iterate_outputs(model, trials, mode)
        if model.supervised:
            decoded = (chunk["behavior"] for chunk in chunks)
        elif (decoder := self._fit_decoder(model, mode)) is not None:
            decoded = (decoder(chunk[self.settings.decoder_features]) for chunk in chunks)
        else:
            return None
        if model.supervised:  # its columns are in the order of its training data
            trials = model.layout.match(trials, check_units=False).in_output_order
        scorer = Scorer(trials, self.counts).add_all({"behavior": behavior} for behavior in decoded)
        return scorer.compute_estimates(self.decoded_split).get("behavior_r2")

    def _fit_decoder(self, model: LatentModel, mode: Mode) -> Decoder | None:
        if not len(self.decoder_trials):
            return None
        count = max(8, DECODER_BINS[mode] // self.trials.n_bins)
        train = keep_trials(self.trials, subsample_trials(self.decoder_trials, count))
        fit, done = RidgeFit(self.settings.decoder_lags), 0
        for chunk in self._iterate_outputs(model, train, mode):
            rows = np.arange(done, done := done + len(chunk["rates"]))
            behavior = train.behavior[rows]
            if self.windowed:  # neighbouring windows share bins, so they go to a fold in long runs
                folds = rows * WINDOW_BLOCKS // train.n_trials % FOLDS
            else:
                within = np.arange(train.n_bins) < train.lengths[rows, None]
                folds = assign_folds_by_content(np.where(within, np.nansum(train.neural[rows], -1), 0))
            fit.add(chunk[self.settings.decoder_features], behavior, folds)
        return fit.solve()


def _has_values(trials: Recording, name: str, bins: np.ndarray) -> np.ndarray:
    """Return whether each trial's series `name` has a value in the mask `bins` [trial, time], without padding."""
    series, found = getattr(trials, name), np.zeros(trials.n_trials, bool)
    bins = bins & (np.arange(trials.n_bins) < trials.lengths[:, None])
    for rows in iterate_row_blocks(series) if series is not None and bins.any() else ():
        found[rows] = (bins[rows] & ~np.isnan(series[rows]).all(-1)).any(-1)
    return found


def _compute_rms_error(sums: np.ndarray) -> float:
    entries, _, _, squared_error = sums
    return np.sqrt(squared_error / entries) if entries else np.nan
