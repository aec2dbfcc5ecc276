"""A run's scores and learning curves."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lfads_suite.analysis.plotting import BLUE, GREY, ORANGE, add_legend, label, panels
from lfads_suite.report.page import Section

SPLIT_COLOURS = {"train": BLUE, "valid": ORANGE, "": GREY}
COUNTERS = ("epoch", "step", "elapsed_s")
UNPLOTTED = re.compile(r"/dim_\d+$|_weight$|_active$")  # these stay in metrics.csv and wandb
# Known terms come first, in this order; others keep their own names.
TITLES = {
    "score": "Selection score",
    "co_bps": "Co-smoothing bits per spike",
    "bits_per_spike": "Bits per spike",
    "r2": "R² of the activity",
    "forward_bps": "Forecast bits per spike",
    "behavior_r2": "Behaviour R²",
    "causal_behavior_r2": "Behaviour R², causal",
    "true_rates_r2": "R² against the true rates",
    "latent_r2": "R² against the true latents",
    "loss": "Loss",
    "elbo": "ELBO",
    "reconstruction": "Reconstruction",
    "kl_ic": "KL of the initial condition",
    "kl_input": "KL of the inferred input",
    "kl_alignment": "KL between the days",
    "distillation": "Distillation loss",
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm",
}


def _group_by_term(keys: Sequence[str]) -> dict[str, dict[str, str]]:
    """Group keys such as `valid/loss` as {term: {split: key}}."""
    terms: dict[str, dict[str, str]] = {term: {} for term in TITLES}
    for key in keys:
        split, _, term = key.rpartition("/")
        terms.setdefault(term, {})[split] = key
    return {term: splits for term, splits in terms.items() if splits}


def make_diagnostics_section(diagnostics: Sequence[tuple[str, str, str]]) -> Section:
    """Each of `diagnostics` is a name, its evidence and its hint."""
    text = (
        "None of the checks for chance level, overfitting, posterior collapse and convergence found a fault."
    )
    return Section("Diagnostics", "" if diagnostics else text, warnings=diagnostics)


def make_score_section(scores: Mapping[str, float], text: str) -> Section:
    terms = _group_by_term(list(scores))
    present = dict.fromkeys(split for splits in terms.values() for split in splits)
    order = sorted(present, key=lambda split: {"train": 0, "valid": 1, "test": 2}.get(split, 3))
    rows = [
        {"measure": TITLES.get(term, term)}
        | {split or "value": scores.get(keys.get(split, "")) for split in order}
        for term, keys in terms.items()
    ]
    if reconstruction_titles := [TITLES[term] for term in ("bits_per_spike", "r2") if term in terms]:
        text += (
            f"\n\n{reconstruction_titles[0]} is computed on values that the model was shown, so a model that "
            "copied its input would score best. The selection score and co-smoothing use hidden values."
        )
    return Section("Scores", text, table=rows)


def make_learning_section(
    history: Sequence[Mapping[str, float]], kept_epoch: int | None = None
) -> Section | None:
    keys = dict.fromkeys(
        key for row in history for key in row if key not in COUNTERS and not UNPLOTTED.search(key)
    )
    columns = {key: np.array([row.get(key, np.nan) for row in history], dtype=float) for key in keys}
    terms = _group_by_term([key for key, values in columns.items() if np.isfinite(values).any()])
    if not terms or len(history) < 2:
        return None
    epochs = np.array([row.get("epoch", index) for index, row in enumerate(history)], dtype=float)
    best = epochs[np.nanargmax(columns["valid/score"])] if "valid" in terms.get("score", {}) else None

    figure, axes_list = panels(len(terms), columns=4, height=2.0, legend=True)
    add_legend(figure, ["train", "valid"], [BLUE, ORANGE])
    for axes, (term, splits) in zip(axes_list, terms.items(), strict=True):
        for split, key in splits.items():
            is_finite = np.isfinite(columns[key])
            marker = "o" if is_finite.sum() < 15 else ""
            colour = SPLIT_COLOURS.get(split, GREY)
            axes.plot(epochs[is_finite], columns[key][is_finite], color=colour, lw=1.3, marker=marker, ms=3)
        if best is not None:
            axes.axvline(best, color=GREY, lw=0.8, linestyle=":")
        _limit_y_axis(axes, np.stack([columns[key] for key in splits.values()]))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)
        label(axes, TITLES.get(term, term), "epoch" * (axes in axes_list[-4:]))
    text = "Values far from the rest in the first epochs may lie off the scale."
    if "elbo" in terms:
        text += " The ELBO and its terms are in nats per trial."
    if best is not None:
        text = f"The dotted line marks epoch {best:.0f}, which has the best selection score. {text}"
        if kept_epoch not in (None, best):
            text += f" The model has the weights of epoch {kept_epoch}."
    return Section("Learning curves", text, [figure])


def _limit_y_axis(axes: Axes, curves: np.ndarray) -> None:
    """Fit the y limits to the last 90% of `curves` [split, epoch], since early losses are much larger."""
    later = curves[:, curves.shape[1] // 10 :]
    later = later[np.isfinite(later)]
    if not later.any():
        return
    if (span := np.ptp(later)) > 1e-5 * np.abs(later).max():
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, later.min() - 1.5 * span), min(high, later.max() + 1.5 * span))
    else:  # a constant, whose rounding errors would otherwise fill the axis
        axes.set_ylim(*sorted((0, 2 * later[0])))
