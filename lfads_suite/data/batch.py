"""What a model is given: a few trials as tensors."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """Over the observed entries of the training trials; zero for a column with none."""

    mean: Tensor
    variance: Tensor


class Batch(NamedTuple):
    """Masks are float32 and only broadcast to [trial, time, channel], so complete data pays little for them.

    Sessions with fewer channels are padded with unobserved ones.
    """

    neural: Tensor  # [trial, time, channel]; zero where unobserved. Holds held-out values: mask with `shown`
    observed: Tensor  # 1 where a value was measured
    shown: Tensor  # 1 where the model may see it: observed, not held out, not a forward bin
    lengths: Tensor  # [trial] int64
    shown_lengths: Tensor  # [trial] int64: the lengths without the forward bins
    session: Tensor  # [trial] int64: position among the model's sessions
    log_factorial: Tensor  # [trial]: sum of log(count!) over observed entries; zero outside training
    inputs: Tensor | None  # [trial, time, m]; the training mean where missing
    behavior: Tensor | None  # [trial, time, k]; NaN where missing
    # [trial, 1, channel] int64: each channel's lead among those it cross-talks with.
    twin_of: Tensor | None = None
    needs_variances: Literal[True] | None = None  # inference only: see `inference.posterior`

    @classmethod
    def unscored(
        cls, neural: Tensor, shown: Tensor, session: Tensor, inputs: Tensor | None = None
    ) -> "Batch":
        """Return a batch for inference alone, of trials without padding."""
        lengths = torch.full_like(session, neural.shape[1])
        log_factorial = neural.new_zeros(len(neural))
        return cls(neural, shown, shown, lengths, lengths, session, log_factorial, inputs, None)

    def drop_last_bins(self, bin_count: int) -> "Batch":
        """Return the batch without its last `bin_count` bins. At least one bin remains."""
        if not bin_count:
            return self
        stop = max(1, self.neural.shape[1] - bin_count)
        series = {name: getattr(self, name) for name in ("neural", "observed", "shown", "inputs", "behavior")}
        return self._replace(
            **{name: values[:, :stop] for name, values in series.items() if values is not None},
            lengths=self.lengths.clamp(max=stop),
            shown_lengths=self.shown_lengths.clamp(max=stop),
        )

    def tie_duplicate_channels(self, values: Tensor) -> Tensor:
        """Give duplicate channels their representative's value, so that none is scored while another is shown."""
        if self.twin_of is None:
            return values
        return values.expand_as(self.neural).gather(-1, self.twin_of.expand_as(self.neural))

    def tie_duplicate_weights(self, weights: Tensor) -> Tensor:
        return weights if self.twin_of is None else self.tie_duplicate_channels(weights) * self.observed

    def make_length_mask(self, lengths: Tensor) -> Tensor:
        """[trial, time, 1] float32: 1 for the bins before each trial's entry of `lengths`."""
        bins = torch.arange(self.neural.shape[1], device=lengths.device)
        return (bins < lengths[:, None])[..., None].float()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Upload without making the host wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
