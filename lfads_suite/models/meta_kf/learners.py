"""Causal networks. Each maps [trial, time, in] and its memory to [trial, time, width] and the next memory.

A memory of None is the start of a trial. `make_memory` gives the same for one trial, as tensors of fixed shape.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

HEADS = 4
LAYERS = 2
BLOCK_BINS = 256  # longer trials are attended to in blocks, so that time and memory stay linear

Memory = tuple[Tensor, ...]


class Lstm(nn.Module):
    def __init__(self, input_width: int, width: int):
        super().__init__()
        self.cell = nn.LSTM(input_width, width, batch_first=True)

    def make_memory(self) -> Memory:
        return next(self.parameters()).new_zeros(2, 1, 1, self.cell.hidden_size).unbind()

    def forward(self, x: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory | None]:
        if not x.is_cuda:
            return self.cell(x, memory)
        # cuDNN refuses a backward pass in evaluation mode and sequences of more than 65,535 bins.
        self.cell.train()
        outputs = []
        for block in x.split(BLOCK_BINS * BLOCK_BINS // 2, 1):
            output, memory = self.cell(block.contiguous(), memory)
            outputs.append(output)
        return torch.cat(outputs, 1), memory


class AttentionLayer(nn.Module):
    """Positions enter as a learned bias for each lag, so the length of a stream is unlimited."""

    def __init__(self, width: int, context: int):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.transform = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.lag_bias = nn.Parameter(-torch.arange(context) / 4.0 ** torch.arange(HEADS)[:, None])
        # A constant key lets the layer detect the start of a trial.
        self.start = nn.Parameter(torch.randn(2, HEADS, 1, width // HEADS) * 0.3)

    def forward(self, x: Tensor, past: Tensor, past_count: Tensor) -> tuple[Tensor, Tensor]:
        """`past` holds the keys and values of earlier bins, [2, trial, head, time, width / head].

        Only its last `past_count` bins are attended to.
        """
        projected = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        keys_and_values = torch.cat([past.to(projected.dtype), projected[1:]], 3)
        context, times = self.lag_bias.shape[1], torch.arange(keys_and_values.shape[3], device=x.device)
        lags = times[-x.shape[1] :, None] - times
        is_masked = (lags < 0) | (lags >= context) | (times < len(times) - x.shape[1] - past_count)
        bias = self.lag_bias[:, lags.clamp(0, context - 1)].masked_fill(is_masked, -torch.inf)
        keys, values = torch.cat(
            [self.start[:, None].expand(-1, len(x), -1, -1, -1).to(keys_and_values), keys_and_values], 3
        )
        mask = nn.functional.pad(bias, (1, 0)).to(keys_and_values)
        x = x + self.merge(
            scaled_dot_product_attention(projected[0], keys, values, mask).transpose(1, 2).flatten(2)
        )
        return x + self.transform(x), keys_and_values[:, :, :, -context:]


class Transformer(nn.Module):
    def __init__(self, input_width: int, width: int, context: int):
        super().__init__()
        self.context = context
        self.embed = nn.Linear(input_width, width)
        self.layers = nn.ModuleList(AttentionLayer(width, context) for _ in range(LAYERS))

    def make_memory(self) -> Memory:
        """Return the number of bins so far, up to the context, and each layer's keys and values."""
        weight = self.embed.weight
        pasts = weight.new_zeros(LAYERS, 2, 1, HEADS, self.context, len(weight) // HEADS)
        return weight.new_zeros((), dtype=torch.int64), *pasts

    def forward(self, x: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        past_count = memory[0] if memory else x.new_zeros((), dtype=torch.int64)
        pasts = (
            list(memory[1:])
            if memory
            else [x.new_zeros(2, len(x), HEADS, 0, self.embed.out_features // HEADS)] * LAYERS
        )
        outputs = []
        for block in self.embed(x).split(BLOCK_BINS, 1):
            for index, layer in enumerate(self.layers):
                block, pasts[index] = layer(block, pasts[index], past_count)
            past_count = (past_count + block.shape[1]).clamp(max=self.context)
            outputs.append(block)
        return torch.cat(outputs, 1), (past_count, *pasts)
