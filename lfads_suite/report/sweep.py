"""The HTML report of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import LogLocator

from lfads_suite.analysis.plotting import BLUE, GREY, ORANGE, add_legend, label, panels, shorten
from lfads_suite.report.curves import make_diagnostics_section
from lfads_suite.report.page import Section, write_page

LISTED_TRIALS = 50
COLUMNS = 4
Row = Mapping[str, Any]  # of trials.csv or summary.json; the type depends on the key


class SegmentCurve(NamedTuple):
    """The learning curve of one segment."""

    values: Row
    rows: Sequence[Mapping[str, float]]  # of metrics.csv
    is_best_lineage: bool  # the segment is an ancestor of the best model


def write_sweep_report(
    path: Path,
    summary: Row,
    trials: Sequence[Row],
    log_scale: Mapping[str, bool],
    curves: Sequence[SegmentCurve],
    best_yaml: str,
) -> None:
    """`trials` holds the rows of trials.csv, best first, and `log_scale` has an entry for each searched key."""
    scored = [trial for trial in trials if trial["score"] is not None]
    columns = ("trial", "status", "score", *log_scale, "epochs")
    failures = [
        {name: trial[name] for name in ("trial", "status", "error")} for trial in trials if trial["error"]
    ]
    sections = [
        make_diagnostics_section([tuple(each.values()) for each in summary["diagnostic_details"]]),
        _make_scores_section(summary),
        *([_make_finalists_section(summary["finalists"])] if summary["finalists"] else []),
        _make_settings_section(scored, log_scale),
        _make_history_section(curves, scored, log_scale if summary["method"] == "pbt" else {}),
        Section(
            "Trials",
            f"The best {min(len(trials), LISTED_TRIALS)} of {len(trials)}. trials.csv has them all.",
            table=[
                {_strip_prefix(name): _format_cell(name, t[name]) for name in columns}
                for t in trials[:LISTED_TRIALS]
            ],
        ),
        *([Section("Failures", table=failures[:LISTED_TRIALS])] if failures else []),
        Section("Best configuration", preformatted=best_yaml),
    ]
    write_page(path, f"Sweep of {summary['model']} ({summary['method']})", sections)


def _strip_prefix(key: str) -> str:
    return key.removeprefix("model.")


def _format_cell(name: str, value: object) -> object:
    is_score = name in ("score", "mean_score") or name.startswith("fold_")
    return f"{value:.5f}" if is_score and value is not None else value  # trials differ in the last digits


def _make_scores_section(summary: Row) -> Section:
    ensemble = summary["ensemble"]
    members = [
        f"{trial} (fold {fold})" if summary["finalists"] else str(trial)
        for trial, fold in zip(ensemble["trials"], ensemble["folds"], strict=True)
    ]
    text = (
        f"{summary['trials']} trials in {summary['elapsed_s'] / 60:.1f} minutes. The best is trial "
        f"{summary['best_trial']}, and the ensemble holds trials {', '.join(members)}. "
        "Both were chosen on the validation trials, so their validation scores are a little optimistic."
    )
    table = [
        {"score": name, "best model": value, "ensemble": ensemble["scores"].get(name)}
        for name, value in summary["scores"].items()
    ]
    return Section("Scores", text, table=table)


def _make_finalists_section(finalists: Sequence[Row]) -> Section:
    text = (
        "The selection scores of the best trials and of the defaults, best first. The mean covers the folds that "
        "all have finished. The sections below show fold 0."
    )
    table = [{name: _format_cell(name, value) for name, value in row.items()} for row in finalists]
    return Section("Cross-validation", text, table=table)


def _make_settings_section(trials: Sequence[Row], log_scale: Mapping[str, bool]) -> Section:
    figure, panel = panels(len(log_scale), COLUMNS, legend=True)
    scores = np.array([trial["score"] for trial in trials])
    floor = _get_score_floor(scores)
    colours = [ORANGE, *(GREY if trial["status"] == "stopped" else BLUE for trial in trials[1:])]
    for axes, (key, log) in zip(panel, log_scale.items(), strict=True):
        x = _configure_axis(axes, "x", [trial[key] for trial in trials], log)
        axes.scatter(x[::-1], np.maximum(scores, floor)[::-1], c=colours[::-1], s=16, linewidths=0)
        label(axes, _strip_prefix(key))
    add_legend(figure, ["best", "stopped early", "others"], [ORANGE, GREY, BLUE])
    text = "Each point is a trial's best validation score."
    if (scores < floor).any():
        text += f" Scores below {floor:.5g} are drawn there."
    return Section("Score against each setting", text, [figure])


def _make_history_section(
    curves: Sequence[SegmentCurve], trials: Sequence[Row], log_scale: Mapping[str, bool]
) -> Section:
    curves = sorted(curves, key=lambda curve: curve.is_best_lineage)
    figure, (axes,) = panels(1, 1, height=3.2, legend=True)
    _draw_lines(
        axes, curves, [[(row["epoch"], row["valid/score"]) for row in curve.rows] for curve in curves]
    )
    final_scores = np.array([curve.rows[-1]["valid/score"] for curve in curves])
    best_score = max(trial["score"] for trial in trials)
    if (score_range := best_score - _get_score_floor(final_scores)) > 0:
        axes.set_ylim(best_score - 1.5 * score_range, best_score + 0.1 * score_range)
    label(axes, "validation score", x="epoch")
    add_legend(figure, ["led to the best model", "others"], [ORANGE, GREY])
    if not log_scale:
        return Section("Learning curves", figures=[figure])
    schedules, panel = panels(len(log_scale), COLUMNS)
    for axes, (key, log) in zip(panel, log_scale.items(), strict=True):
        heights = _configure_axis(axes, "y", [curve.values[key] for curve in curves], log)
        lines = [
            [(curve.rows[0]["epoch"] - 1, y), (curve.rows[-1]["epoch"], y)]
            for curve, y in zip(curves, heights, strict=True)
        ]
        _draw_lines(axes, curves, lines)
        label(axes, _strip_prefix(key), x="epoch")
    text = "Each line is one member's round. The orange ones are the schedule that trained the best model."
    return Section("The population's history", text, [figure, schedules])


def _draw_lines(axes: Axes, curves: Sequence[SegmentCurve], lines: list[list[tuple[float, float]]]) -> None:
    colours = [ORANGE if curve.is_best_lineage else GREY for curve in curves]
    widths = [1.8 if curve.is_best_lineage else 0.6 for curve in curves]
    axes.add_collection(LineCollection(lines, colors=colours, linewidths=widths))
    axes.autoscale_view()


def _configure_axis(axes: Axes, axis: str, values: list[Any], log: bool) -> np.ndarray:
    """Set the ticks of `axis` and return the coordinates of `values`. Non-numeric choices are enumerated."""
    if all(type(value) in (int, float) for value in values):
        if log:
            axes.set(**{f"{axis}scale": "log"})
            steps = (1, 2, 5) if max(values) < 30 * min(values) else (1,)
            getattr(axes, f"{axis}axis").set_major_locator(LogLocator(subs=steps, numticks=6))
            axes.minorticks_off()
        return np.array(values, float)
    ordered = sorted(values, key=lambda value: (value if type(value) in (int, float) else np.inf, str(value)))
    names = list(dict.fromkeys(map(str, ordered)))
    getattr(axes, f"set_{axis}ticks")(range(len(names)), map(shorten, names))
    return np.array([names.index(str(value)) for value in values], float)


def _get_score_floor(scores: np.ndarray) -> float:
    """Return the lowest score to plot, so that one outlier does not compress the axis."""
    return float(max(scores.min(), scores.max() - 4 * (scores.max() - np.percentile(scores, 25))))
