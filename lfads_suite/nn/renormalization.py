"""The scale that maps a channel's deviations from its present mean to those of an earlier recording."""

from torch import Tensor

from lfads_suite.data.batch import Moments

RATE_EXPONENT = 0.75
RATE_FLOOR_HZ = 1.0  # added to both rates, so that a nearly silent channel is not amplified
MAX_SCALE = 10.0


def compute_channel_scales(reference: Moments, current: Moments, are_counts: bool, bin_s: float) -> Tensor:
    """Return s [channel] such that `reference.mean + s * (x - current.mean)` resembles the reference recording.

    For a continuous signal s is the ratio of the standard deviations. For counts it is a power of the ratio of the
    means. An exponent of 0.5 would equalise Poisson noise, and 1 would undo a pure change of gain. A higher rate
    often comes from units that the reference did not record, so the channel should then count for less.
    """
    if are_counts:
        floor = RATE_FLOOR_HZ * bin_s
        scales = ((reference.mean + floor) / (current.mean + floor)) ** RATE_EXPONENT
    else:
        scales = (reference.variance / current.variance.clamp(min=1e-30)).sqrt()
    return scales.clamp(max=MAX_SCALE)
