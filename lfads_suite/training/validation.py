"""The per-epoch validation scores, computed alike for every model and every setting."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lfads_suite import metrics
from lfads_suite.data.batch import Batch
from lfads_suite.data.store import TrialStore
from lfads_suite.inference.collapse import ACTIVE_KL
from lfads_suite.inference.decoding import assign_folds, fit_ridge, subsample_trials
from lfads_suite.nn.likelihoods import masked_sum
from lfads_suite.ops.memory import iterate_releasing_memory
from lfads_suite.robust import compute_robust_r_squared, sum_winsorized
from lfads_suite.training.protocols import Scorable

HIDDEN_FRACTION = 0.2
MAX_ENTRY_LOSS = 10.0  # nats by which one entry can score below the constant prediction
BEHAVIOR_BINS = 100_000  # kept for the logged R², so that memory does not grow with the data
DECODER_TRIALS = (32, 256)  # the logged decoder uses as many training trials as validate, within these limits


class ValidationScorer:
    """The selection score is the mean log-likelihood of the entries that the model was not shown:
    a fixed fifth of the inputs, the held-out channels and the forward bins. Copying cannot raise it.

    It is computed as the log-likelihood of a constant prediction plus the model's gain over that. The gain is
    bounded below for each entry and winsorized over trials, so that an outlier cannot decide the selection.
    """

    def __init__(self, model: Scorable, store: TrialStore):
        self.model, self.store = model, store
        shape = (store.n_bins, model.layout.n_channels)
        order = np.random.default_rng(0).permutation(shape[0] * shape[1]).reshape(shape)
        self.keep_mask = torch.tensor(
            order >= HIDDEN_FRACTION * order.size, dtype=torch.float32, device=model.device
        )
        # A held-out channel that duplicates another channel can be copied, so co_bps excludes it.
        is_scored = (store.held_in == 0) & (store.twin_of == np.arange(store.twin_of.shape[1]))
        heldout = torch.tensor(is_scored, dtype=torch.float32, device=model.device)
        self.heldout = heldout if any(True in session.heldout for session in model.layout.sessions) else None
        count = int(np.clip(len(store.trials("valid")), *DECODER_TRIALS))
        self.decoder_trials = subsample_trials(store.get_labelled_trials("train"), count)
        self._shapes: dict[str, torch.Size] = {}
        self._score_batch = model.wrap_in_cuda_graph(self._compute_sums)
        self._compute_features = model.wrap_in_cuda_graph(
            lambda batch: model.get_decoder_input(model.predict_for_validation(batch))
        )
        moments = store.channel_moments
        self._null_likelihood = type(model.likelihood)((len(moments.mean), moments.mean.shape[1]))
        with torch.no_grad():
            self._null_signal = self._null_likelihood.fit(moments).to(model.device)
        self._null_likelihood.to(model.device)
        self._null_scores: list[Tensor] = []  # for each batch, of its unseen entries; the same in every epoch
        self._sums: list[Tensor] = []
        self._trial_sums: list[Tensor] = []  # for each batch, [gain or entry count, trial]
        self._behavior: list[tuple[Tensor, Tensor]] = []

    def add_batch(self, batch: Batch) -> None:
        if len(self._sums) == len(self._null_scores):
            self._null_scores.append(self._sum_null_score(batch)[0])
        packed = self._score_batch(batch)
        size = sum(shape.numel() for shape in self._shapes.values())
        sums, trial_sums, features = packed.tensor_split([size, size + 2 * len(batch.neural)])
        self._sums.append(sums.double())
        self._trial_sums.append(trial_sums.double().view(2, -1))
        if batch.behavior is not None and sum(b[..., 0].numel() for _, b in self._behavior) < BEHAVIOR_BINS:
            self._behavior.append((features.view(*batch.behavior.shape[:2], -1), batch.behavior))

    def compute_scores(self) -> dict[str, float]:
        """Return the scores of the batches added since the last call."""
        chunks = (
            torch.stack(self._sums).sum(0).cpu().split([shape.numel() for shape in self._shapes.values()])
        )
        sums = {
            name: piece.view(shape).numpy()
            for (name, shape), piece in zip(self._shapes.items(), chunks, strict=True)
        }
        gains, entry_counts = torch.cat(self._trial_sums, dim=1).cpu().numpy()
        log_likelihood = float(sum(self._null_scores)) + sum_winsorized(gains, entry_counts)
        scores = {"score": log_likelihood / max(entry_counts.sum(), 1)}
        for name, total in sums.items():
            if total.ndim > 1:
                scores[name] = metrics.reduce_poisson_sums(total)
                continue
            scores[name] = (mean := total / len(gains)).sum()
            if total.ndim == 1:  # a KL term, with one value for each latent dimension
                scores[f"{name}_active"] = np.count_nonzero(mean > ACTIVE_KL)
                scores |= {f"{name}/dim_{index:02d}": value for index, value in enumerate(mean)}
        if self._behavior:
            scores |= self._score_behavior()
        self._sums, self._trial_sums, self._behavior = [], [], []
        return {name: float(value) for name, value in scores.items()}

    @torch.no_grad()
    def compute_null_score(self) -> float:
        """Return the selection score of the constant prediction, for a model that is not supervised."""
        total, entry_count = sum(
            torch.stack(self._sum_null_score(batch)) for batch in self.store.batches("valid")
        )  # type: ignore[misc]
        return float(total / entry_count.clamp(min=1))

    def _sum_null_score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the constant prediction's log-likelihood of the unseen entries, and their number."""
        unseen = batch.tie_duplicate_weights(batch.observed - self._hide_entries(batch).shown).double()
        log_prob = self._null_likelihood.log_prob(*self._get_null_arguments(batch))
        return masked_sum(log_prob.double(), unseen), unseen.expand_as(log_prob).sum()

    def close(self) -> None:
        """Free the CUDA graphs, which refer back to this object."""
        del self._score_batch, self._compute_features

    def _hide_entries(self, batch: Batch) -> Batch:
        if self.model.supervised:
            return batch
        return batch._replace(
            shown=batch.shown * batch.tie_duplicate_channels(self.keep_mask[: batch.neural.shape[1]])
        )

    def _get_null_arguments(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the signal, values and session that score the constant prediction of `batch`."""
        return self._null_signal[batch.session, None], batch.neural, batch.session

    def _compute_sums(self, batch: Batch) -> Tensor:
        """Return the batch's sums, each trial's sums and the features as one vector, for graph replay."""
        model, batch = self.model, self._hide_entries(batch)
        prediction, terms = model.compute_validation_outputs(batch)
        signal = model.likelihood.link(prediction.rates, batch.session)
        log_kernel = model.likelihood.log_kernel(signal, batch.neural, batch.session)
        unseen = batch.tie_duplicate_weights(batch.observed - batch.shown)
        sums = {name: value * len(batch.neural) for name, value in terms.items()}
        gain = log_kernel - self._null_likelihood.log_kernel(*self._get_null_arguments(batch))
        gain = gain.clamp_(min=-MAX_ENTRY_LOSS).mul_(unseen)
        trial_sums = gain.sum((1, 2)), unseen.expand_as(gain).sum((1, 2))
        if model.likelihood.for_counts:
            poisson = (
                log_kernel if model.likelihood.name == "poisson" else batch.neural * signal - prediction.rates
            )
            sums["bits_per_spike"] = self._compute_poisson_sums(batch, poisson, batch.observed)
            if self.heldout is not None:
                scored = (
                    batch.observed
                    * self.heldout[batch.session, None]
                    * batch.make_length_mask(batch.shown_lengths)
                )
                sums["co_bps"] = self._compute_poisson_sums(batch, poisson, scored)
        self._shapes = {name: value.shape for name, value in sums.items()}
        features = [] if batch.behavior is None else [model.get_decoder_input(prediction)]
        return torch.cat([part.flatten() for part in (*sums.values(), *trial_sums, *features)])

    def _compute_poisson_sums(self, batch: Batch, log_kernel: Tensor, mask: Tensor) -> Tensor:
        """[3, session, channel], as `metrics.compute_poisson_sums` defines them."""
        terms = [mask.expand_as(log_kernel), batch.neural, log_kernel]
        if mask.numel() > 1:
            terms[1:] = [term * mask for term in terms[1:]]
        total = log_kernel.new_zeros(3, *self.store.held_in.shape)
        return total.index_add_(1, batch.session, torch.stack([term.sum(1) for term in terms]))

    def _iterate_decoder_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for chunk in iterate_releasing_memory(self.store.chunks(self.decoder_trials)):
            batch = self.store.batch(chunk)
            assert batch.behavior is not None
            features = self._compute_features(self._hide_entries(batch)).cpu().numpy()
            folds = assign_folds(batch, chunk, self.decoder_trials, self.model.layout.windowed)
            yield features, batch.behavior.cpu().numpy(), folds

    def _score_behavior(self) -> dict[str, float]:
        """Return `behavior_r2`, and for a supervised model also `score`, which is its robust version."""
        decoder = self.model.get_fixed_decoder()
        if decoder is None and not self.model.predicts_behavior:
            lags = self.model.settings.decoder_lags
            decoder = fit_ridge(self._iterate_decoder_chunks(), [0] if lags == "auto" else lags)
            if decoder is None:
                return dict.fromkeys(["behavior_r2", *(["score"] if self.model.supervised else [])], np.nan)
        predicted, true = [], []
        for features, behavior in self._behavior:
            decoded = features.cpu().numpy()
            predicted += list(decoder(decoded) if decoder else decoded)
            true += list(behavior.cpu().numpy())
        scores = {"behavior_r2": metrics.r_squared(np.concatenate(predicted), np.concatenate(true))}
        if self.model.supervised:
            scores["score"] = compute_robust_r_squared(predicted, true)
        return scores
