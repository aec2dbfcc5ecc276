"""The HTML report of `compare`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lfads_suite.analysis.plotting import BLUE, FONT_SIZE, GREY, INK, ORANGE, label, panels, shorten
from lfads_suite.evaluation.comparison import LOWER_IS_BETTER, SCORES, ComparisonRow, list_scores
from lfads_suite.evaluation.measures import SessionEvaluator
from lfads_suite.report.page import Section, write_page

PANELS_PER_ROW = 4

Intervals = dict[str, dict[str, tuple[float, float, float]]]  # by score, then by model


def format_model_label(entry: ComparisonRow) -> str:
    return entry.label + " *" * entry.supervised


def write_comparison_report(
    path: str | Path,
    entries: Sequence[ComparisonRow],
    evaluators: Sequence[SessionEvaluator],
    heldout_sessions: Sequence[str],
    config_yaml: str,
) -> None:
    sections = [_make_scores_section(entries)]
    scored = [entry for entry in entries if entry.fits]
    if len(scored) > 1:
        sections.append(_make_differences_section(scored))
    if tuned_entries := [entry for entry in entries if entry.validation]:
        sizes = sorted({size for entry in tuned_entries for size in entry.validation})
        rows = [
            {"model": format_model_label(entry), "chosen": entry.factor_dim}
            | {
                str(size): f"{entry.validation[size]:.4f}" if size in entry.validation else None
                for size in sizes
            }
            for entry in tuned_entries
        ]
        text = "The validation score at each latent dimension; higher is better. Test trials took no part."
        sections.append(Section("Latent dimension", text, table=rows))
    sections += [
        _make_protocol_section(evaluators, heldout_sessions),
        Section("Configuration", preformatted=config_yaml),
    ]
    write_page(
        path,
        f"Comparison on {', '.join(heldout_sessions or [evaluator.test.session for evaluator in evaluators])}",
        sections,
    )


def _make_scores_section(entries: Sequence[ComparisonRow]) -> Section:
    intervals = {
        score: {
            entry.label: estimate.compute_interval()
            for entry in entries
            if (estimate := entry.get_estimate(score))
        }
        for score in list_scores(entries)
    }
    rows = _make_rows(entries, intervals, "{:.3f}")
    for row, entry in zip(rows, entries, strict=True):
        row |= {"latents": entry.factor_dim, "seeds": len(entry.fits)}
        row["fit (s)"] = f"{np.median(entry.fit_s):.1f}" if entry.fit_s else None
    paragraphs = [
        "Means over seeds, with 95% intervals over trials and seeds. A dash is a score that the "
        "model or the data cannot give. Variance explained is computed on channels that the model was "
        "shown, so do not rank models by it."
    ]
    if any(entry.supervised for entry in entries):
        paragraphs.append("* Supervised (orange): fitted to behaviour, and decoding it by itself.")
    for entry in entries:
        notes = [entry.error and f"Failed. {entry.error}", *entry.notes]
        paragraphs += [f"{entry.label}: {note}" for note in dict.fromkeys(notes) if note]
    scored = [entry for entry in entries if entry.fits]
    return Section("Scores", "\n\n".join(paragraphs), _plot_intervals(scored, intervals), rows)


def _make_differences_section(entries: Sequence[ComparisonRow]) -> Section:
    intervals: Intervals = {}
    for score in (score for score in list_scores(entries) if score != "variance_explained"):
        estimates = {entry.label: estimate for entry in entries if (estimate := entry.get_estimate(score))}
        best = (min if score in LOWER_IS_BETTER else max)(
            estimates.values(), key=lambda estimate: estimate.value
        )
        intervals[score] = {
            name: (estimate - best).compute_interval() for name, estimate in estimates.items()
        }
    text = (
        "Each model minus the best one, paired by trial. An interval that leaves out "
        "zero is a difference that these trials support, with no correction for the number of comparisons. "
        "differences.csv has every pair."
    )
    return Section(
        "Paired differences",
        text,
        _plot_intervals(entries, intervals, zero=True),
        _make_rows(entries, intervals, "{:+.3f}"),
    )


def _make_rows(
    entries: Sequence[ComparisonRow], intervals: Intervals, template: str
) -> list[dict[str, object]]:
    def format_cell(value: float, low: float, high: float) -> str:
        interval = f" ({template.format(low)}, {template.format(high)})" if low < high else ""
        return template.format(value) + interval

    return [
        {"model": format_model_label(entry)}
        | {
            SCORES[score]: format_cell(*by_model[entry.label]) if entry.label in by_model else None
            for score, by_model in intervals.items()
        }
        for entry in entries
    ]


def _plot_intervals(
    entries: Sequence[ComparisonRow], intervals: Intervals, zero: bool = False
) -> list[Figure]:
    """Return one figure for each row of panels. The first panel's position holds the model names."""
    figures, scores = [], list(intervals)
    for first in range(0, len(scores), PANELS_PER_ROW):
        row = scores[first : first + PANELS_PER_ROW]
        figure, (blank, *axes_list) = panels(
            len(row) + 1, PANELS_PER_ROW + 1, height=1.0 + 0.24 * len(entries)
        )
        blank.remove()
        for axes, score in zip(axes_list, row, strict=True):
            for position, entry in enumerate(entries):
                if entry.label in intervals[score]:
                    (value, low, high), colour = (
                        intervals[score][entry.label],
                        ORANGE if entry.supervised else BLUE,
                    )
                    axes.plot([low, high], [position, position], color=colour, lw=1.4)
                    axes.plot(value, position, "o", color=colour, markersize=4.5)
            if zero:
                axes.axvline(0, color=GREY, lw=0.8)
            axes.set(ylim=(len(entries) - 0.4, -0.6), yticks=[])
            axes.locator_params(axis="x", nbins=3)
            label(axes, SCORES[score], "lower is better" if score in LOWER_IS_BETTER else "")
        names = [
            shorten(format_model_label(entry)[::-1])[::-1] for entry in entries
        ]  # the end of a path tells most
        axes_list[0].set_yticks(range(len(entries)), names, fontsize=FONT_SIZE, color=INK)
        figures.append(figure)
    return figures


def _make_protocol_section(
    evaluators: Sequence[SessionEvaluator], heldout_sessions: Sequence[str]
) -> Section:
    settings = evaluators[0].settings
    rows = [
        {"session": "all" if heldout_sessions else evaluator.trials.session}
        | {
            split: int(np.count_nonzero(evaluator.trials.split == split))
            for split in ("train", "valid", "test")
        }
        | {"channels": evaluator.trials.n_channels, "held out": int(evaluator.trials.heldout.sum())}
        | {
            "forward prediction": "forward bins"
            if evaluator.has_forward_bins
            else f"{settings.horizon} bin(s) ahead"
        }
        | {"behaviour scored on": evaluator.decoded_split if evaluator.decoded.any() else None}
        for evaluator in evaluators
    ]
    paragraphs = [
        "Every model was fitted to the training trials, selected on the validation trials and scored on the "
        f"test trials. Behaviour is decoded from each model's {settings.decoder_features} at lags "
        f"{settings.decoder_lags} by ridge regression, whose penalty is chosen on whole trials outside those "
        "scored. Online behaviour R² is that of each model's own causal decoder instead, which keeps its state "
        "through a continuous recording."
    ]
    if heldout_sessions:
        paragraphs.append(
            f"The test trials are all of {', '.join(heldout_sessions)}. No model was adapted to them."
        )
    if any(evaluator.decoded.any() and evaluator.decoded_split == "valid" for evaluator in evaluators):
        paragraphs.append(
            "The test trials have no behaviour, so it is scored on the validation trials. That flatters a "
            "supervised model, which was selected on them."
        )
    return Section("Protocol", "\n\n".join(paragraphs), table=rows)
