"""Checks of whether a fit worked. docs/diagnostics.md gives the reasons for each threshold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lfads_suite.data.store import TrialStore
from lfads_suite.inference.collapse import COLLAPSED_KL, PosteriorUsage
from lfads_suite.inference.decoding import subsample_trials
from lfads_suite.training.state import TrainingState
from lfads_suite.training.validation import HIDDEN_FRACTION, ValidationScorer

NAMES = ("chance_level", "overfitting", "posterior_collapse", "not_converged")

SAMPLE_BINS, SAMPLE_VALUES = 10_000, 1_000_000  # limits of the sample from each split
MAX_DEVIATION = 5.0  # standard deviations at which a value is clipped, so that an artefact decides nothing
CHANCE_ERRORS = 3.0  # standard errors above zero at which a correlation is not chance
CHANCE_R2 = 0.1  # a lower behaviour R² is chance, unless its interval excludes zero
GENERALIZED_FRACTION = 0.5  # of the variance explained in training, which validation must reach
RETAINED_FRACTION = 0.5  # of the best gain over a constant prediction, which the last epochs must keep
FINAL_FRACTION = 0.25  # of the epochs, in which convergence is judged
CONVERGED_RISE = 0.02  # of the gain over a constant prediction
POSTERIOR_TRIALS = 64
POSTERIOR_PARTS = {"kl_input": "The inferred inputs are", "kl_ic": "The initial condition is"}
REGULARIZERS = ("dropout", "coordinated_dropout", "weight_decay")
SIZES = ("factor_dim", "hidden_dim")


class Diagnostic(NamedTuple):
    name: str  # one of NAMES
    evidence: str
    hint: str


class Correlation(NamedTuple):
    value: float
    error: float  # the standard error, if the hidden entries were independent noise


@torch.no_grad()
def diagnose_fit(model: Any, store: TrialStore) -> list[dict[str, str]]:
    """Return the faults of `model`, just after its fit to `store`, as plain values for its checkpoint."""
    state = model.training_state
    if not state.history:
        return []
    gain = state.best_score  # over a constant prediction, whose R² is zero
    if not model.supervised:
        scorer = ValidationScorer(model, store)
        gain -= scorer.compute_null_score()
        scorer.close()
    found = [] if model.supervised else list(_check_activity(model, store, gain))
    is_above_chance = (
        gain > CHANCE_R2 if model.supervised else all(each.name != "chance_level" for each in found)
    )
    collapses = list(_check_posterior(model, store))
    if is_above_chance and gain > 0 and not collapses:
        found += _check_decline(model, gain)
    found += [*_check_convergence(model, gain), *collapses]
    return [diagnostic._asdict() for diagnostic in found]


def collect_diagnostics(
    model: Any, scores: Mapping[str, float], intervals: Mapping[str, Sequence[float]]
) -> list[Diagnostic]:
    """Return the faults that `diagnose_fit` stored in `model`, and those that its behaviour `scores` show.

    An ensemble has the faults of at least half its members.
    """
    members, found = getattr(model, "members", [model]), []
    for name in NAMES:
        affected = {
            index: matches
            for index, member in enumerate(members)
            if (matches := [each for each in member.stored.get("diagnostics", []) if each["name"] == name])
        }
        if 2 * len(affected) >= len(members):
            first = min(affected)
            prefix = f"This affects {len(affected)} of {len(members)} members, such as member {first}. "
            for each in affected[first]:
                found.append(Diagnostic(name, prefix * (len(members) > 1) + each["evidence"], each["hint"]))
    found += _check_behavior(members[0], scores, intervals)
    return sorted(found, key=lambda diagnostic: NAMES.index(diagnostic.name))


def summarize_diagnostics(diagnostics: Sequence[Diagnostic]) -> dict[str, list]:
    """Return the entries of summary.json."""
    return {
        "diagnostics": list(dict.fromkeys(each.name for each in diagnostics)),
        "diagnostic_details": [each._asdict() for each in diagnostics],
    }


@torch.no_grad()
def measure_correlation(model: Any, store: TrialStore, split: str) -> Correlation:
    """Return the correlation of the model's rates with entries of `split` that are hidden from it.

    Unlike a likelihood, it does not penalise rates that are informative but badly scaled, as smoothed spikes are.
    """
    shape = store.n_bins, model.layout.n_channels
    trial_count = max(1, min(SAMPLE_BINS, SAMPLE_VALUES // shape[1]) // int(store.lengths.mean()))
    # Another mask than the selection score's, on which the best epoch was chosen.
    keep_mask = torch.tensor(np.random.default_rng(1).random(shape) >= HIDDEN_FRACTION, device=model.device)
    parts = []
    for chunk in store.chunks(subsample_trials(store.trials(split), trial_count)):
        batch = store.batch(chunk)
        batch = batch._replace(
            shown=batch.shown * batch.tie_duplicate_channels(keep_mask[: batch.neural.shape[1]])
        )
        unseen = batch.tie_duplicate_weights(batch.observed - batch.shown).expand_as(batch.neural)
        indices = (unseen > 0).cpu().nonzero(as_tuple=True)
        columns = batch.session.cpu()[indices[0]] * shape[1] + indices[2]
        rates = model.predict_for_validation(batch).rates
        parts.append(np.stack([columns, rates.cpu()[indices], batch.neural.cpu()[indices]], dtype=float))
    entries = np.concatenate(parts, axis=1)
    columns, values = entries[0].astype(int), entries[1:]
    mean, variance = (moment.cpu().numpy().ravel()[columns] for moment in store.channel_moments)
    values = np.nan_to_num((values - mean) / np.sqrt(np.where(variance > 0, variance, np.inf)))
    predicted, observed = (
        row - np.bincount(columns, row)[columns] / np.bincount(columns)[columns]
        for row in values.clip(-MAX_DEVIATION, MAX_DEVIATION)
    )
    products, scale = predicted * observed, np.linalg.norm(predicted) * np.linalg.norm(observed)
    if scale < 1e-9 * max(len(columns), 1):  # constant rates, to within rounding
        return Correlation(0.0, 0.0)
    return Correlation(float(products.sum() / scale), float(np.linalg.norm(products) / scale))


def _check_activity(model: Any, store: TrialStore, gain: float) -> Iterator[Diagnostic]:
    train, valid = (measure_correlation(model, store, split) for split in ("train", "valid"))
    hint = (
        "Check with `lfads-suite inspect` that the right signal and axes were read, and that channels share a "
        "clock. Then try wider bins (data.rebin_s) or more data."
    )
    if valid.value <= CHANCE_ERRORS * valid.error:
        evidence = (
            f"The rates have a correlation of {valid.value:.3f} with validation activity that was hidden from "
            f"the model. Independent noise can give up to {CHANCE_ERRORS * valid.error:.3f}."
        )
        yield Diagnostic("chance_level", evidence, hint)
    elif gain <= 0 and hasattr(model.settings, "learning_rate"):
        evidence = (
            f"The selection score is {-gain:.2g} nats an entry below that of predicting each channel's mean, "
            "although the rates correlate with the activity."
        )
        hint = f"Train for longer (trainer.max_epochs), or change {_list_settings(model, ['learning_rate'])}."
        yield Diagnostic("chance_level", evidence, hint)
    # Both correlations are moved towards each other by their errors.
    low, high = train.value - CHANCE_ERRORS * train.error, max(valid.value, 0) + CHANCE_ERRORS * valid.error
    if low > 0 and high**2 < GENERALIZED_FRACTION * low**2:
        evidence = (
            f"The rates explain {train.value**2:.1%} of the variance of hidden activity in training trials, and "
            f"{max(valid.value, 0) ** 2:.1%} in validation trials."
        )
        yield Diagnostic("overfitting", evidence, _suggest_regularization(model))


def _split_scores(state: TrainingState) -> list[np.ndarray]:
    """Return the selection scores before the last `FINAL_FRACTION` of the validations, and those within it."""
    scores = np.array([row["valid/score"] for row in state.history])
    return np.split(scores, [len(scores) - math.ceil(FINAL_FRACTION * len(scores))])


def _check_decline(model: Any, gain: float) -> Iterator[Diagnostic]:
    state = model.training_state
    fall = state.best_score - np.median(_split_scores(state)[1])
    # If the fit to the training trials fell too, the cause is another, such as an unstable optimiser.
    best, last = state.get_best_row(), state.history[-1]
    term, sign = ("train/reconstruction", 1) if "train/reconstruction" in last else ("train/loss", -1)
    if fall > (1 - RETAINED_FRACTION) * gain and sign * (last.get(term, 0) - best.get(term, 0)) >= 0:
        evidence = (
            f"After epoch {state.best_epoch}, whose weights were kept, the selection score fell by {fall:.2g}. "
            f"Its whole gain over a constant prediction was {gain:.2g}."
        )
        yield Diagnostic("overfitting", evidence, _suggest_regularization(model))


def _check_convergence(model: Any, gain: float) -> Iterator[Diagnostic]:
    if model.should_stop_early or getattr(model, "closed_form", False):
        return
    earlier, final = _split_scores(state := model.training_state)
    rise = final.max() - earlier.max(initial=-np.inf)
    if rise > CONVERGED_RISE * max(gain, 0):
        evidence = f"Training ended at epoch {state.epoch}, " + (
            "after a single validation."
            if not len(earlier)
            else f"and its last quarter still raised the selection score by {rise:.2g}"
            + (
                f", which is {rise / gain:.0%} of its gain over a constant prediction."
                if rise < gain
                else "."
            )
        )
        yield Diagnostic(
            "not_converged", evidence, "Raise trainer.max_epochs, and continue with resume=true."
        )


@torch.no_grad()
def measure_posterior_usage(model: Any, store: TrialStore) -> dict[str, PosteriorUsage]:
    """Return the usage of each part of an LFADS model's posterior, by its KL term. Other models have none."""
    if not hasattr(model.settings, "ic_prior_variance"):
        return {}
    trial_count = int(np.clip(SAMPLE_BINS // store.n_bins, 2, POSTERIOR_TRIALS))
    batch = store.batch(subsample_trials(np.flatnonzero(store.split != "test"), trial_count))
    prediction, parts = model.predict_for_validation(batch), {}
    if "inferred_inputs" in prediction.extras:
        is_shown = batch.make_length_mask(batch.shown_lengths) > 0
        means = prediction.extras["inferred_inputs"].where(is_shown, torch.nan)
        parts["kl_input"] = means, model.get_input_statistics()["input_prior_std"]
    if not model.settings.causal:  # its initial condition never depends on the trial
        parts["kl_ic"] = prediction.trial_extras["initial_condition"], model.settings.ic_prior_variance**0.5
    return {
        term: PosteriorUsage.measure(means.cpu().numpy(), prior_std, model.training_state.get_best_kl(term))
        for term, (means, prior_std) in parts.items()
    }


def _check_posterior(model: Any, store: TrialStore) -> Iterator[Diagnostic]:
    """One unused part of the posterior is a fault only if its KL weight is above the ELBO's, which is 1."""
    usages, last = measure_posterior_usage(model, store), model.training_state.history[-1]
    is_all_unused, evidence = not any(len(usage.find_active()) for usage in usages.values()), {}
    for term, usage in usages.items():
        if not is_all_unused and getattr(model.settings, f"{term}_weight") <= 1:
            continue
        if not len(usage.find_active()):
            evidence[f"{term}_weight"] = f"{POSTERIOR_PARTS[term]} unused: {usage.format_evidence()}."
        elif (kl := last.get(f"valid/{term}", math.inf)) < COLLAPSED_KL:
            evidence[f"{term}_weight"] = (
                f"{POSTERIOR_PARTS[term]} unused by the last epoch, with a KL of {kl:.2g} nats a trial. "
                "The weights that were kept are from before the collapse."
            )
    if evidence:
        hint = f"Lower {_list_settings(model, list(evidence))}."
        yield Diagnostic("posterior_collapse", " ".join(evidence.values()), hint)


def _check_behavior(
    model: Any, scores: Mapping[str, float], intervals: Mapping[str, Sequence[float]]
) -> Iterator[Diagnostic]:
    train, valid = (scores.get(f"{split}/behavior_r2", math.nan) for split in ("train", "valid"))
    low, high = intervals.get("valid/behavior_r2", (-math.inf, valid))
    if valid < CHANCE_R2 and low <= 0:
        evidence = (
            f"Behaviour is decoded with an R² of {valid:.3f} on validation trials, and its mean would give 0."
        )
        hint = (
            "Check that behaviour and activity share a clock (data.behavior_lag_s), and data.fields.behavior."
        )
        if getattr(model.settings, "source", None):
            hint = f"Check that behaviour has the source's column order, signs and units. {hint}"
        yield Diagnostic("chance_level", evidence, hint)
    if model.supervised and train > CHANCE_R2 and max(high, 0) < GENERALIZED_FRACTION * train:
        evidence = f"Behaviour R² is {train:.3f} on training trials, and {valid:.3f} on validation trials."
        yield Diagnostic("overfitting", evidence, _suggest_regularization(model))


def _suggest_regularization(model: Any) -> str:
    changes = {"Raise": _list_settings(model, REGULARIZERS), "Lower": _list_settings(model, SIZES)}
    return " ".join(
        [*(f"{verb} {names}." for verb, names in changes.items() if names), "More trials also help."]
    )


def _list_settings(model: Any, names: Sequence[str]) -> str:
    """Return those of `names` that the model has, with their values."""
    values = model.settings.model_dump()
    return " or ".join(f"model.{name} (now {values[name]})" for name in names if name in values)
