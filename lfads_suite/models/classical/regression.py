"""Rates of held-out channels from factors: Poisson regression for counts, and least squares otherwise."""

import torch
from torch import Tensor, nn

PENALTIES = torch.logspace(-4, 6, 81, dtype=torch.float64)
MAX_ITERATIONS = 50
MIN_GAIN = 1e-4  # of the gain so far
MAX_LOG_STEP = 2.0  # no log rate rises by more in one step, since Newton's step overshoots from below


class Regression(nn.Module):
    """The ridge penalty is the same in every direction, so rotating the factors changes nothing."""

    weight: Tensor  # [factor, channel]
    bias: Tensor  # [channel]
    ceiling: Tensor  # [channel] log counts: factors far outside the training range must not overflow

    def __init__(self, n_factors: int, n_channels: int, counts: bool):
        super().__init__()
        self.counts = counts
        self.register_buffer("weight", torch.zeros(n_factors, n_channels, dtype=torch.float64))
        self.register_buffer("bias", torch.zeros(n_channels, dtype=torch.float64))
        self.register_buffer("ceiling", torch.zeros(n_channels, dtype=torch.float64))

    def forward(self, factors: Tensor) -> Tensor:
        signal = factors @ self.weight + self.bias
        return (signal.minimum(self.ceiling).exp() if self.counts else signal).float()

    def fit(self, factors: Tensor, targets: Tensor, observed: Tensor, flat_rate: Tensor) -> None:
        """factors are [bin, factor]; targets and their 0/1 mask are [bin, channel], zero where unobserved.

        A channel that is constant or never observed keeps `flat_rate` [channel].
        """
        centre = factors.mean(0)
        factors = factors - centre
        eigenvalues, axes = torch.linalg.eigh(factors.T @ factors / len(factors))
        axes = axes / (eigenvalues.mean().sqrt().item() or 1.0)
        eigenvalues = (eigenvalues / (eigenvalues.mean().item() or 1.0)).clamp(min=0)
        design = torch.nn.functional.pad((factors @ axes).float(), (1, 0), value=1.0)

        count = observed.sum(0).double()
        mean = targets.sum(0, dtype=torch.float64) / count.clamp(min=1)
        residual = (targets - mean) * observed
        variance = residual.square().sum(0) / count.clamp(min=1)
        varies = variance > 1e-12 * mean.square()
        # Each channel is solved in units where its noise is about one and its coefficients have no unit.
        scale = (mean if self.counts else variance.sqrt()).where(varies, 1.0)
        residual, observed = (residual / scale * varies).float(), observed * varies
        weight = (scale.square() / variance).where(varies, 0.0)
        curvature = torch.cat([eigenvalues.new_ones(1), eigenvalues])[:, None] * count * weight
        penalty = torch.zeros_like(curvature[:, :1])
        penalty[1:] = _select_penalty((design.T @ residual * weight)[1:], curvature[1:])
        coefficients = self._run_conjugate_gradients(design, residual, observed, weight, curvature, penalty)

        level = mean.where(varies, flat_rate.to(mean))
        if self.counts:
            coefficients[0] += level.log()
            self.ceiling.copy_(targets.amax(0).clamp(min=0).mul(2).log1p().maximum(level.log()))
        else:
            coefficients *= scale
            coefficients[0] += level
        self.weight.copy_(axes @ coefficients[1:])
        self.bias.copy_(coefficients[0] - centre @ self.weight)

    def _run_conjugate_gradients(
        self,
        design: Tensor,
        residual: Tensor,
        observed: Tensor,
        weight: Tensor,
        curvature: Tensor,
        penalty: Tensor,
    ) -> Tensor:
        """Conjugate gradients for all channels at once, preconditioned by the curvature at a flat rate.

        Unlike Newton's method, it costs no more than a few products however many factors there are.
        """
        coefficients, direction, previous = (torch.zeros_like(curvature) for _ in range(3))
        slope, error, total = observed, residual, 0.0  # slope is d prediction / d signal
        inverse, size = 1 / (curvature + penalty).clamp(min=1e-12), torch.ones_like(weight)
        for _ in range(MAX_ITERATIONS):
            gradient = design.T @ error * weight - penalty * coefficients
            scaled = gradient * inverse
            momentum = ((gradient - previous) * scaled).sum(0) / size
            direction = scaled + momentum.clamp(min=0) * direction
            previous, size = gradient, (gradient * scaled).sum(0).clamp(min=1e-30)
            change = design @ direction.float()
            directional_curvature = (slope * change.square()).sum(0) * weight + (
                penalty * direction.square()
            ).sum(0)
            step = (gradient * direction).sum(0) / directional_curvature.clamp(min=1e-30)
            if self.counts:
                step = step / (change.abs().amax(0) * step.abs() / MAX_LOG_STEP).clamp(min=1)
                slope = slope * change.mul_(step.float()).exp_()
                error = residual + observed - slope
            else:
                error = error - change * step.float() * observed
            coefficients += step * direction
            total += (gain := (step.square() * directional_curvature).sum().item())
            if gain <= MIN_GAIN * total:
                break
        return coefficients


def _select_penalty(gradient: Tensor, curvature: Tensor) -> Tensor:
    """The prior precision that best explains the gradients at a flat rate. Both are [axis, channel]."""
    squared_gradient, penalties = gradient.square(), PENALTIES.to(curvature.device)
    evidence = [(squared_gradient / (curvature + p) - (curvature / p).log1p()).sum() for p in penalties]
    return penalties[torch.stack(evidence).argmax()]
