"""The page on stability across days."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lfads_suite.analysis.plotting import BLUE, GREY, ORANGE, PALETTE, add_legend, label, panels, shorten
from lfads_suite.evaluation.stability import METHODS, Stability
from lfads_suite.report.page import Section, write_page

COLOURS = dict(zip(METHODS, (GREY, PALETTE[4], PALETTE[2], ORANGE, PALETTE[3], "black", BLUE), strict=True))
MAX_TICKS = 8


def make_stability_tables(stability: Stability) -> dict[str, list[dict[str, str]]]:
    """By title: R² with one row a recording, then the half-lives if there are any."""
    days: dict[str, dict[str, str]] = {}
    for row in stability.rows:
        day = "" if row["day"] is None else f"{row['day']:g}"
        cells = days.setdefault(row["session"], {"recording": row["session"], "day": day})
        cells[METHODS[row["method"]]] = f"{row['r2']:.3f}"
        if row["trusted"] is not None:
            cells["trusted"] = "yes" if row["trusted"] else "no"
    tables = {_format_score_name(stability): list(days.values())}
    if half_lives := stability.fit_half_lives():
        last = max(days.max() for _, days, _ in stability.iterate_curves())
        tables["Half-life of R²"] = [
            {"method": METHODS[method], "days": _format_half_life(half_life, last)}
            for method, half_life in half_lives.items()
        ]
    return tables


def _format_score_name(stability: Stability) -> str:
    return f"{'Causal' if stability.mode == 'filter' else 'Smoothed'} behaviour R²"


def _format_half_life(half_life: float, last: float) -> str:
    if math.isinf(half_life):
        return "no decline"
    return f"{half_life:.1f}" if half_life <= last else f"{half_life:.0f} (extrapolated)"


def _plot_stability(stability: Stability) -> Figure:
    figure, (axes,) = panels(1, columns=1, height=3.6, legend=True)
    methods = list(dict.fromkeys(row["method"] for row in stability.rows))
    add_legend(figure, [METHODS[method] for method in methods], [COLOURS[method] for method in methods])
    dated = all(row["day"] is not None for row in stability.rows)
    for method in methods:
        colour = COLOURS[method]
        rows = [row for row in stability.rows if row["method"] == method]
        x = np.array([row["day"] for row in rows]) if dated else np.arange(len(rows))
        r2, low, high = (
            np.array([row[name] for row in rows]).clip(min=0) for name in ("r2", "r2_low", "r2_high")
        )
        axes.plot(x, r2, color=colour, lw=1.5, marker="o", ms=4)
        axes.vlines(x, low, high, color=colour, lw=1)
    if not dated:
        stride = -(-len(rows) // MAX_TICKS)
        axes.set_xticks(x[::stride], [shorten(row["session"]) for row in rows[::stride]])
    axes.set_ylim(-0.02, 1)
    label(axes, x="day" if dated else "", y=_format_score_name(stability))
    return figure


def write_stability_report(path: Path, stability: Stability, config_yaml: str) -> None:
    text = (
        "Each method is fitted on the first part of a day and scored on the rest. Only the retrained GRU uses that "
        "day's behaviour. The renormalised GRU and Procrustes FA were fitted with the behaviour of "
        f"'{stability.reference.data.recordings[0].session}'. Bars are 95% intervals, and scores below zero are "
        "drawn at zero."
    )
    sections = [Section("Across days", text, [_plot_stability(stability)])]
    sections += [Section(title, table=rows) for title, rows in make_stability_tables(stability).items()]
    sections.append(Section("Configuration", preformatted=config_yaml))
    write_page(path, f"Stability of the decoder of {stability.channels.name}", sections)
