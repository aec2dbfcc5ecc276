"""A running mean of the weights, which validation, checkpoints and the finished model use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def unflatten_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `flat` with the shapes of `tensors`."""
    chunks = flat.split([tensor.numel() for tensor in tensors])
    return [chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True)]


class WeightAverage:
    """The parameters hold either the optimiser's weights or their mean. Both are swapped in place.

    Args:
        parameters: The trained parameters.
        mean: [parameter] from a checkpoint. By default the mean starts at the parameters' values.
        training_weights: [parameter] from a checkpoint whose `state_dict` holds the mean.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        mean: Tensor | None = None,
        training_weights: Tensor | None = None,
    ):
        self._parameters = [parameter.detach() for parameter in parameters]
        device = parameters[0].device
        self.mean = flatten_tensors(parameters) if mean is None else mean.to(device)
        # None while the parameters hold them.
        self.training_weights = None if training_weights is None else training_weights.to(device)

    def update(self, rate: Tensor) -> None:
        self.mean.lerp_(flatten_tensors(self._parameters), rate)

    def load_mean(self) -> bool:
        """Put the mean in the parameters. Return False if they already held it."""
        if self.training_weights is not None:
            return False
        self.training_weights = flatten_tensors(self._parameters)
        torch._foreach_copy_(self._parameters, unflatten_like(self.mean, self._parameters))
        return True

    def load_training_weights(self) -> None:
        if self.training_weights is not None:
            torch._foreach_copy_(self._parameters, unflatten_like(self.training_weights, self._parameters))
            self.training_weights = None
