"""The largest temporal jitter that preserves the fast structure in the training data.

Independent Gaussian shifts of the channels, with standard deviation s, multiply a rate's component at frequency f
by exp(-(2 pi f s)^2 / 2). They affect what a channel shares with other channels or with other trials, so that is
what is estimated here, per frequency band. A channel's own autocorrelation, such as refractoriness, is unaffected.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from scipy.special import gammainccinv
from torch import Tensor

from lfads_suite.data.module import RecordingDataModule

FALSE_POSITIVE_RATE = 1e-4  # of each test in each band
MAX_REMOVED_Z_SCORE = 0.5  # the part of a component that jitter removes must be this far below detection
BAND_RATIO = 1.3  # of a band's highest frequency to its lowest
TAPER_FRACTION = 0.15  # of a trial, at each end
MAX_TRIALS, MAX_VALUES = 128, 2**24  # read from each session
MAX_PAIRED_CHANNELS = 512  # pairs are tested within blocks of this many channels
MIN_SEGMENT_COUNT, MIN_SEGMENT_S = 64, 0.3  # fewer trials are split into segments for the test of pairs


def estimate_max_jitter_s(data: RecordingDataModule) -> float:
    """Return the bound on the jitter's standard deviation, in seconds. It is infinite if no band has structure."""
    bound = math.inf
    for session in range(len(data.recordings)):
        batch = data.store.batch(_select_disjoint_trials(data, session))
        values = (batch.neural - data.channel_moments.mean[session]) * batch.observed
        values /= data.channel_moments.variance[session].sqrt().clamp(min=1e-6)
        groups = torch.from_numpy(data.store.twin_of[session])
        for frequency, z_score in find_structured_bands(values, batch.lengths, groups, data.layout.bin_s):
            gain = 1 - math.sqrt(MAX_REMOVED_Z_SCORE / z_score)
            bound = min(bound, math.sqrt(-2 * math.log(gain)) / (2 * math.pi * frequency))
    return bound


def find_structured_bands(
    values: Tensor, lengths: Tensor, groups: Tensor, bin_s: float
) -> Iterator[tuple[float, float]]:
    """Yield (frequency in Hz, z-score) for each significant coherence between trials or between channels.

    `values` [trial, time, channel] is centred, and `lengths` [trial] excludes the padding. Channels with equal
    `groups` [channel] are jittered together, so their coherence is ignored.
    """
    trial_count, bin_count, channel_count = values.shape
    for frequency, band in _iterate_bands(values, lengths, bin_s):
        if z_score := _test_trial_coherence(band):
            yield frequency, z_score
    split_count = max(1, min(MIN_SEGMENT_COUNT // trial_count, int(bin_count * bin_s / MIN_SEGMENT_S)))
    size = max(1, bin_count // split_count)
    segments = values.unfold(1, size, size).mT
    segment_lengths = (lengths[:, None] - size * torch.arange(segments.shape[1])).clamp(1, size)
    for frequency, band in _iterate_bands(segments.flatten(0, 1), segment_lengths.flatten(), bin_s):
        for block in torch.arange(channel_count).split(MAX_PAIRED_CHANNELS):
            if z_score := _test_channel_coherence(band[..., block], groups[block]):
                yield frequency, z_score


def _select_disjoint_trials(data: RecordingDataModule, session: int) -> np.ndarray:
    """Return evenly spaced training trials of `session` that share no bins, since the tests assume independence."""
    store, recording = data.store, data.store.recordings[session]
    trials = data.train_trials[store.session[data.train_trials] == session]
    if recording.on_one_clock:
        starts = np.rint(recording.start_s[store.row[trials]] / recording.bin_s)
        selected, end = [], -math.inf
        for start, trial in sorted(zip(starts, trials, strict=True)):
            if start >= end:
                selected.append(trial)
                end = start + store.lengths[trial]
        trials = np.array(selected)
    max_count = np.clip(MAX_VALUES // (store.n_bins * store.widths["neural"]), 2, MAX_TRIALS)
    return trials[np.linspace(0, len(trials) - 1, min(len(trials), max_count)).astype(int)]


def _iterate_bands(values: Tensor, lengths: Tensor, bin_s: float) -> Iterator[tuple[float, Tensor]]:
    """Yield each band's centre in Hz and its Fourier coefficients [trial, frequency, channel], under a Tukey taper."""
    bin_count = values.shape[1]
    position = (torch.arange(bin_count) + 0.5) / lengths[:, None]
    ramp = (torch.minimum(position, 1 - position) / TAPER_FRACTION).clamp(0, 1)
    spectra = torch.fft.rfft(values * torch.sin(ramp * math.pi / 2).square()[..., None], dim=1)
    edges = [1]
    while edges[-1] < spectra.shape[1]:
        edges.append(min(math.ceil(edges[-1] * BAND_RATIO), spectra.shape[1]))
    for low, high in pairwise(edges):
        yield (low + high - 1) / (2 * bin_count * bin_s), spectra[:, low:high]


def _test_trial_coherence(band: Tensor) -> float:
    """Return the largest significant z-score of trial-locked power, in one channel or in all, or 0."""
    coefficients = torch.view_as_real(band).permute(2, 0, 1, 3).flatten(2)  # [channel, trial, 2 * frequency]
    products = (coefficients @ coefficients.mT).triu_(1)
    z_scores = products.sum((1, 2)) / products.square().sum((1, 2)).sqrt().clamp(min=1e-12)
    term_count = band.shape[1] / 2  # the taper correlates adjacent frequencies
    return max(
        _select_significant(z_scores, term_count),
        _select_significant(z_scores.sum() / len(z_scores) ** 0.5, term_count * len(z_scores)),
    )


def _test_channel_coherence(band: Tensor, groups: Tensor) -> float:
    """Return the largest significant z-score of coherence, of one pair, one channel's pairs or all pairs, or 0."""
    count = len(groups)
    total, squares = band.new_zeros(count, count), torch.zeros(count, count)
    for coefficients in band:
        cross_spectrum = coefficients.mH @ coefficients
        total += cross_spectrum
        squares.addcmul_(cross_spectrum.real, cross_spectrum.real)
        squares.addcmul_(cross_spectrum.imag, cross_spectrum.imag)
    # Normalising by the trials' own terms gives mean 0 and variance at most 1, however sparse the spikes are.
    is_tested = (squares > 1e-12) & (groups[:, None] != groups)
    z_scores = torch.where(is_tested, total.abs().square() / squares - 1, 0)
    pair_count = max(1, int(is_tested.sum()) // 2)
    return max(
        _select_significant(z_scores, 1),
        _select_significant(z_scores.sum(1) / is_tested.sum(1).clamp(min=1).sqrt(), count / 2),
        _select_significant(z_scores.sum() / 2 / pair_count**0.5, min(pair_count, count) / 2),
    )


def _select_significant(z_scores: Tensor, term_count: float) -> float:
    """Return the largest of `z_scores` if it passes a Bonferroni-corrected test, and 0 otherwise.

    Under the null hypothesis each is a standardised sum of `term_count` exponential variables.
    """
    quantile = gammainccinv(term_count, FALSE_POSITIVE_RATE / z_scores.numel())
    largest = float(z_scores.max())
    return largest if largest > (quantile - term_count) / term_count**0.5 else 0.0
