"""DFINE's linear-Gaussian system, in parameters that keep it stable and its covariances positive definite."""

import math

import torch
from torch import Tensor, nn

from lfads_suite.ops import kalman
from lfads_suite.ops.dense import linear

SHORTEST_BINS, LONGEST_BINS = 3.0, 30.0  # the time constants that training starts from
ROTATION_GAIN = 0.5  # Adam moves every parameter alike; these set how fast each kind learns
LOG_GAIN = 3.0
LOG_LIMIT = 12.0


def _map_to_positive(parameter: Tensor) -> Tensor:
    return (LOG_GAIN * parameter.double()).clamp(-LOG_LIMIT, LOG_LIMIT).exp()


class LinearSystem(nn.Module):
    """The transition is the Cayley transform of rotation minus decay, so it never lengthens a state.

    Any stable system can be written so. Forecasts and long gaps then stay bounded.
    """

    def __init__(self, n_states: int, n_manifold: int, n_inputs: int):
        super().__init__()
        decay = 1 / torch.logspace(math.log10(SHORTEST_BINS), math.log10(LONGEST_BINS), n_states)
        self.rotation = nn.Parameter(torch.zeros(n_states, n_states))
        # Rows: the decay, the process noise over the decay, and the first state's variance.
        self.log_scales = nn.Parameter(torch.stack([decay.log() / LOG_GAIN, *torch.zeros(2, n_states)]))
        self.mixing = nn.Parameter(torch.zeros(2, n_states, n_states))  # of the two covariances
        self.initial_mean = nn.Parameter(torch.zeros(n_states))
        self.emission = nn.Parameter(nn.init.orthogonal_(torch.empty(n_manifold, n_states)))
        self.log_noise = nn.Parameter(torch.zeros(n_manifold))
        self.input_weight = (
            nn.Parameter(torch.zeros(n_inputs, n_states)) if n_inputs else torch.zeros(0, n_states)
        )

    def dynamics(self) -> kalman.Dynamics:
        """Return the parameters of the linear dynamical system, in float64."""
        decay, process, initial = _map_to_positive(self.log_scales)
        identity = torch.eye(len(decay), dtype=decay.dtype, device=decay.device)
        half_step = torch.diag(1 + decay / 2) - ROTATION_GAIN / 2 * (self.rotation - self.rotation.T)
        transition = 2 * half_step.T @ kalman.invert(half_step @ half_step.T)[0] - identity
        roots = torch.stack([decay * process, initial]).sqrt()[..., None] * (identity + self.mixing.tril(-1))
        covariance, initial_covariance = roots @ roots.mT
        return kalman.Dynamics(transition, covariance, self.initial_mean.double(), initial_covariance)

    def noise(self) -> Tensor:
        """The variances [manifold] of the encoder's output about emission @ state."""
        return _map_to_positive(self.log_noise)

    def observe(self, encoded: Tensor, observed: Tensor | None) -> kalman.Evidence:
        return kalman.observe(self.emission, self.noise(), encoded, observed, scaled=False)

    def compute_forecasts(
        self, dynamics: kalman.Dynamics, filtered: Tensor, drive: Tensor | None, steps: int
    ) -> list[Tensor]:
        """The manifold factors of `kalman.predict_means` at each horizon up to `steps`, from one product.

        The first horizon - 1 bins of each are not forecasts, and must be left out.
        """
        dynamics = kalman.Dynamics(*(part.float() for part in dynamics))
        maps = [self.emission.T]
        for _ in range(steps - 1):
            maps.append(dynamics.transition.T @ maps[-1])
        next_states = kalman.predict_means(dynamics, filtered, 1, drive)
        forecasts = list(linear(next_states, torch.cat(maps, 1).float()).chunk(steps, -1))
        if drive is not None:
            pushes = nn.functional.pad(drive, (0, 0, 0, steps))
            pushed = torch.zeros_like(drive)
            for k in range(1, steps):
                pushed = linear(pushed, dynamics.transition.T) + pushes[:, k - 1 : k - 1 - steps]
                forecasts[k] = forecasts[k] + linear(pushed, self.emission.T)
        return [series.roll(k, 1) if k else series for k, series in enumerate(forecasts)]

    def compute_innovation_sums(
        self, encoded: Tensor, observed: Tensor | None, drive: Tensor | None
    ) -> Tensor:
        """The sum of the squared, whitened one-step errors in the manifold factors, and their number.

        The means, and so the loss, ignore a common factor in all covariances; this ratio estimates it.
        """
        dynamics = self.dynamics()
        filtered = kalman.filter_means(dynamics, self.observe(encoded, observed), drive)
        predicted = kalman.predict_means(dynamics, filtered, 1, drive)
        after, before = (encoded - means @ self.emission.double().T for means in (filtered, predicted))
        squares = after * before / self.noise()
        squares = squares if observed is None else squares[observed]
        return torch.stack([squares.sum(), squares.new_tensor(squares.numel())])
