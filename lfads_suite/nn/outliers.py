"""Limits that keep an outlying bin from being amplified by a read-out with a log link."""

import torch
from torch import Tensor, nn

from lfads_suite.data.batch import Batch
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.nn.sessions import Normalizer, gather_rows

RANGE_MARGIN = 1.5  # times the largest training value
ROBUST_QUANTILE, ROBUST_MARGIN = 0.98, 2.5  # the robust limit is this margin times this quantile
MIN_RMS_LIMIT = 3.0  # normalised channels have an RMS of about 1


class OutlierLimits(nn.Module):
    """Each session's limits, from its training trials. They are infinite, and have no effect, until `fit`.

    The RMS of a bin is taken over its normalised held-in channels.
    """

    max_rms: Tensor  # [session, 1]: above every training bin
    robust_rms: Tensor  # [session, 1]: above all but the outliers among them
    max_rate: Tensor  # [session, channel]

    def __init__(self, session_count: int, channel_count: int):
        super().__init__()
        for name, width in (("max_rms", 1), ("robust_rms", 1), ("max_rate", channel_count)):
            self.register_buffer(name, torch.full((session_count, width), torch.inf))

    def fit(self, data: RecordingDataModule, normalizer: Normalizer) -> None:
        """Set the limits from the training trials of `data`. `normalizer` must be fitted."""
        largest, rms, sessions = torch.zeros_like(self.max_rate), [], []
        for batch in data.store.batches("train"):
            maxima = batch.neural.amax(1)
            largest.scatter_reduce_(0, batch.session[:, None].expand_as(maxima), maxima, "amax")
            values = _compute_bin_rms(batch, normalizer)[..., 0]
            rms.append(values[values > 0])
            sessions.append(batch.session[:, None].expand_as(values)[values > 0])
        all_rms, all_sessions = torch.cat(rms), torch.cat(sessions)
        for session in all_sessions.unique():
            values = all_rms[all_sessions == session]
            quantile = values.kthvalue(max(1, round(ROBUST_QUANTILE * len(values)))).values
            self.max_rms[session] = (RANGE_MARGIN * values.max()).clamp(min=MIN_RMS_LIMIT)
            self.robust_rms[session] = (ROBUST_MARGIN * quantile).clamp(min=MIN_RMS_LIMIT)
        limit = RANGE_MARGIN * largest.where(largest > 0, largest.amax(1, keepdim=True))
        self.max_rate.copy_(limit.where(limit > 0, torch.inf))

    def clip_activity(self, batch: Batch, normalizer: Normalizer, robust: bool = False) -> Batch:
        """Return `batch` with each bin shrunk towards the channel means until its RMS is within the limit."""
        limit = gather_rows(self.robust_rms if robust else self.max_rms, batch.session)
        scale = (limit / _compute_bin_rms(batch, normalizer)).clamp(max=1)
        mean = gather_rows(normalizer.mean, batch.session)
        return batch._replace(neural=batch.neural + (1 - scale) * (mean - batch.neural) * batch.observed)

    def clip_rates(self, rates: Tensor, session: Tensor) -> Tensor:
        """Return `rates` [trial, time, channel], each at most its channel's `max_rate`."""
        return torch.minimum(rates, gather_rows(self.max_rate, session))


def _compute_bin_rms(batch: Batch, normalizer: Normalizer) -> Tensor:
    """Return [trial, time, 1]. An entry that is not shown counts as zero."""
    norm = (normalizer.standardize(batch) * batch.shown).norm(dim=-1, keepdim=True)
    return norm / gather_rows(normalizer.n_held_in, batch.session).sqrt()
