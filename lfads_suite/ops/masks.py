"""Random masks for dropout."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16
_FEW = 1 << 13  # entries below which seeding NumPy's generator costs more than it saves
_SHIFT = 16  # a cache line


def keep_mask(shape: Sequence[int], rate: Tensor) -> Tensor:
    """Float32 zeros (with probability `rate`, a scalar on the device) and ones, seeded by torch's generator.

    In a large mask on the CPU, each 64-bit random word serves four entries, so the rate is rounded to a
    multiple of 1 / 65536.
    """
    size = math.prod(shape)
    if not rate.is_cpu or size < _FEW:
        return torch.rand(tuple(shape), device=rate.device).ge_(rate)
    words = np.random.SFC64(int(torch.randint(2**63 - 1, (), device="cpu"))).random_raw(size // 4 + 1)
    levels = torch.from_numpy(words.view(np.int16)[:size].reshape(shape))
    mask, threshold = torch.empty_like(levels, dtype=torch.float32), round(float(rate) * _LEVELS)
    return mask.zero_() if threshold >= _LEVELS else torch.ge(levels, threshold - _LEVELS // 2, out=mask)


def dropout_mask(shape: Sequence[int], rate: Tensor) -> Tensor:
    """[trial, ...]: zeros, and 1 / (1 - rate) elsewhere. Read it only: its trials overlap in memory.

    Each trial's mask is a window of one random sequence, a little further along than the last. So a trial's
    entries are independent, and so are the trials at any one entry, for little more than one trial's draws.
    """
    size = math.prod(shape[1:])
    sequence = keep_mask((size + _SHIFT * (shape[0] - 1),), rate).div_(1 - rate)
    return sequence.unfold(0, size, _SHIFT).unflatten(1, shape[1:])
