"""The counters and scores of a fit. With the weights and the optimiser, they are all that a resume needs."""

import math
from dataclasses import dataclass, field

import numpy as np

from lfads_suite.errors import DivergenceError

MIN_GAIN = 1e-3  # fraction of the score's rise so far that counts as an improvement for early stopping
MAX_LOSS_GROWTH = 1e3  # over the first loss


@dataclass
class TrainingState:
    """The field names are keys of stored checkpoints."""

    epoch: int = 0  # completed
    step: int = 0
    elapsed_s: float = 0.0
    best_score: float = -math.inf
    best_epoch: int = 0
    last_gain_score: float = -math.inf
    last_gain_epoch: int = 0
    learning_rate_scale: float = 1.0
    first_loss: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)  # one row a validation

    @property
    def epochs_without_gain(self) -> int:
        """Counted up to the last validation, since a later epoch's score is unknown."""
        return int(self.history[-1]["epoch"]) - self.last_gain_epoch if self.history else 0

    @property
    def best_step(self) -> int:
        return next((int(row["step"]) for row in self.history if row["epoch"] == self.best_epoch), self.step)

    def update_best_score(self, is_forced: bool = False) -> bool:
        """Compare the last row of `history` with the earlier ones. Return whether it is the best, or `is_forced`."""
        score = self.history[-1]["valid/score"]
        if score - self.last_gain_score > MIN_GAIN * abs(score - self.history[0]["valid/score"]):
            self.last_gain_score, self.last_gain_epoch = score, self.epoch
        if score <= self.best_score and not is_forced:
            return False
        self.best_score, self.best_epoch = score, self.epoch
        return True

    def get_best_row(self) -> dict[str, float]:
        """Return the row of `history` whose weights were kept; empty before the first validation."""
        return next((row for row in self.history if row["valid/score"] == self.best_score), {})

    def get_best_kl(self, term: str) -> list[float]:
        """Return the validation KL of each dimension of `term`, such as "kl_ic", at the best epoch."""
        return [value for name, value in self.get_best_row().items() if name.startswith(f"{term}/dim_")]

    def check_divergence(self, terms: dict[str, np.ndarray]) -> None:
        """Raise DivergenceError if `terms`, each [step] and ending at `self.step`, are not finite or exploded."""
        names, values = list(terms), np.stack(list(terms.values()), axis=1)  # [step, term]
        first_step = self.step - len(values) + 1
        for step, term in np.argwhere(~np.isfinite(values))[:1]:
            raise _make_error(first_step + step, names[term], values[step, term])
        if "loss" in terms:
            if self.first_loss is None:
                self.first_loss = float(terms["loss"][0])
            is_exploded = terms["loss"] > MAX_LOSS_GROWTH * max(abs(self.first_loss), 1.0)
            if is_exploded.mean() > 0.5:
                step = is_exploded.argmax()
                raise _make_error(first_step + int(step), "loss", terms["loss"][step])


def _make_error(step: int, term: str, value: float) -> DivergenceError:
    return DivergenceError(
        f"Training diverged at step {step}: {term} is {value:.3g}. Lower model.learning_rate."
    )
