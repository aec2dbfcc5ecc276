"""The linear control for NoMAD: a ridge decoder on factor analysis, whose loadings are rotated onto day 0's."""

from collections.abc import Iterator

import numpy as np
import torch

from lfads_suite.data.batch import Batch
from lfads_suite.data.chunks import Chunk
from lfads_suite.data.matching import match_channels
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.store import TrialStore
from lfads_suite.data.windows import slice_time_range
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.models.adaptation.source import reindex_channels
from lfads_suite.nn import stabilizer
from lfads_suite.nn.decoder import FOLDS, RidgeFit
from lfads_suite.nn.sessions import Normalizer

SAMPLE_BINS, SAMPLE_VALUES = 20_000, 2_000_000


class ProcrustesDecoder:
    """Fitted to the labelled training trials of `data`. With `chain`, each day is aligned to the one before it."""

    def __init__(self, data: RecordingDataModule, is_causal: bool, chain: bool):
        self._is_causal, self._chain = is_causal, chain
        batch = self._sample_day(data, data.store.get_labelled_trials("train"))
        assert batch.behavior is not None
        self._factors, fit = stabilizer.fit_factors(*self._prepare(batch)), RidgeFit()
        self._reference = self._channels, self._factors.loadings
        folds = np.arange(len(batch.neural)) * FOLDS // len(batch.neural)
        fit.add(
            self._factors.compute_features(*self._prepare(batch), is_causal), batch.behavior.numpy(), folds
        )
        self._decoder = fit.solve()

    def align(self, data: RecordingDataModule) -> None:
        """Switch to the day of `data`, without its behaviour."""
        (channels, loadings), batch = self._reference, self._sample_day(data, data.train_trials)
        origin = match_channels(channels, self._channels, "align")
        reference = reindex_channels(torch.from_numpy(loadings), origin).numpy()
        factors = stabilizer.fit_factors(*self._prepare(batch), len(reference))
        self._factors = stabilizer.align_factors(factors, reference)
        if self._chain:
            self._reference = self._channels, self._factors.loadings

    def decode(self, recording: Recording) -> Iterator[Chunk]:
        """Yield the behaviour for `recording`, which has the channels of the present day."""
        trials = slice_time_range(recording, 0, recording.n_bins) if recording.continuous else recording
        store = TrialStore([trials], count_units=[self._channels.cleaning.count_unit])
        for batch in store.batches() if self._decoder else ():
            assert self._decoder
            decoded = self._decoder(self._factors.compute_features(*self._prepare(batch), self._is_causal))
            decoded = np.pad(decoded, ((0, 0), (0, trials.n_bins - decoded.shape[1]), (0, 0)))
            yield {"behavior": decoded[0] if recording.continuous else decoded}

    def _sample_day(self, data: RecordingDataModule, trials: np.ndarray) -> Batch:
        """Adopt the channels and the normalisation of `data`, and return a bounded sample of `trials`."""
        self._channels, self._bin_s = data.layout.sessions[0], data.layout.bin_s
        self._normalizer = Normalizer(data.layout)
        self._normalizer.fit(data.channel_moments)
        bin_count = min(SAMPLE_BINS, SAMPLE_VALUES // data.layout.n_channels)
        return data.store.batch(subsample_trials(trials, max(1, bin_count // data.store.n_bins)))

    def _prepare(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the normalised activity, the mask of recorded bins and the bin width."""
        is_recorded = batch.make_length_mask(batch.lengths) * batch.observed.amax(-1, keepdim=True)
        return (self._normalizer.standardize(batch) * batch.shown).numpy(), is_recorded.numpy(), self._bin_s
