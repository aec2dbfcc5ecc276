"""The HTML report of `encode`."""

from pathlib import Path

import numpy as np

from lfads_suite.analysis.plotting import (
    BLUE,
    FONT_SIZE,
    GREY,
    INK,
    PALETTE,
    add_legend,
    label,
    panels,
    shorten,
)
from lfads_suite.encoding.comparison import Encoding
from lfads_suite.report.page import Section, write_page

MAX_FRAMES = 600
MAX_GROUPS = 30
COLUMNS = {
    "median_r": "median r",
    "mean_r": "mean r",
    "r_sd": "SD over seeds",
    "significant": "p < 0.05",
    "discoveries": "q < 0.05",
}


def write_encoding_report(path: str | Path, title: str, encoding: Encoding, config_yaml: str) -> None:
    sections = [_make_scores_section(encoding)]
    if encoding.scores.r.notna().any():
        sections.append(_make_examples_section(encoding))
        if len(encoding.ablation):
            sections.append(_make_ablation_section(encoding))
    write_page(path, title, [*sections, Section("Configuration", preformatted=config_yaml)])


def _make_scores_section(encoding: Encoding) -> Section:
    by_model = dict(iter(encoding.scores.dropna(subset="r").groupby("model", sort=False)))
    text = (
        f"Pearson's r between each channel and its prediction on {len(encoding.recorded):,} held-out frames "
        f"({encoding.held_out}), after training on {encoding.training_frames:,}. p comes from circular "
        "shifts, so about 5% of unrelated channels pass 0.05; q corrects for the number of channels."
    )
    if encoding.decay_s is not None:
        text += f" The features decay with a time constant of {encoding.decay_s:.3g} s."
    text = "\n\n".join([text, *encoding.warnings])
    table = encoding.summary().rename(columns=COLUMNS).to_dict("records")
    if not by_model:
        return Section("Scores", text + "\n\nNo channel varies in the held-out frames.", table=table)

    names = list(by_model)
    figure, axes = panels(2 + (len(names) > 1), columns=3, height=2.9, legend=True)
    add_legend(figure, names, PALETTE[: len(names)])
    for scores, colour in zip(by_model.values(), PALETTE, strict=False):
        axes[0].ecdf(scores.r, color=colour)
        axes[1].ecdf(scores.p, color=colour)
    axes[1].plot([0, 1], [0, 1], color=GREY, lw=0.8, linestyle=":")
    label(axes[0], "Held-out correlation", "r", "share of channels below")
    label(axes[1], "Significance (dotted: chance)", "p", "share of channels below")
    if len(names) > 1:
        axes[2].plot(by_model[names[0]].r, by_model[names[-1]].r, ".", color=BLUE, alpha=0.6, mew=0)
        axes[2].axline((0, 0), slope=1, color=GREY, lw=0.8)
        label(axes[2], "Each channel", f"r of {names[0]}", f"r of {names[-1]}")
    return Section("Scores", text, [figure], table)


def _make_examples_section(encoding: Encoding) -> Section:
    model = encoding.summary().set_index("model").median_r.idxmax()
    scores = encoding.scores[encoding.scores.model == model].reset_index().dropna(subset="r")
    ranked = scores.r.sort_values(ascending=False).index
    channels = list(dict.fromkeys(ranked[[0, len(ranked) // 4, len(ranked) // 2]]))
    figure, axes_list = panels(len(channels), columns=1, height=1.9, legend=True)
    colour = PALETTE[list(encoding.predicted).index(model)]
    add_legend(figure, ["recorded", model], [GREY, colour])
    time = np.arange(min(len(encoding.recorded), MAX_FRAMES)) * encoding.bin_s
    for axes, channel in zip(axes_list, channels, strict=True):
        axes.plot(time, encoding.recorded[:MAX_FRAMES, channel], color=GREY, lw=0.8)
        axes.plot(time, encoding.predicted[model][:MAX_FRAMES, channel], color=colour, lw=1.3)
        label(
            axes,
            f"Channel {shorten(scores.channel[channel])}, r = {scores.r[channel]:.2f}",
            "time (s)",
            "z-score",
        )
    text = "The best, upper-quartile and median channels of the best model, on held-out frames end to end."
    return Section("Examples", text, [figure])


def _make_ablation_section(encoding: Encoding) -> Section:
    drops = encoding.ablation.groupby(["group", "model"], sort=False)["drop"].mean().unstack()
    drops = drops.loc[drops.max(axis=1).sort_values(ascending=False).index[:MAX_GROUPS]]
    models = list(encoding.predicted)
    # The first panel's place is left to the groups' names.
    figure, axes_list = panels(len(models) + 1, columns=5, height=1.1 + 0.2 * len(drops))
    axes_list[0].remove()
    low, high = min(drops.min(axis=None), 0), max(drops.max(axis=None), 0.01)
    for axes, model, colour in zip(axes_list[1:], models, PALETTE, strict=False):
        axes.barh(np.arange(len(drops)), drops[model], color=colour)
        axes.axvline(0, color=GREY, lw=0.8)
        axes.set(xlim=(1.05 * low, 1.05 * high), ylim=(len(drops) - 0.4, -0.6), yticks=[])
        label(axes, model, "mean drop in r")
    axes_list[1].set_yticks(range(len(drops)), map(shorten, drops.index), fontsize=FONT_SIZE, color=INK)
    text = (
        "How far r falls when a model is trained again without a group of features. A drop shows that the "
        "group helped the prediction, not that it caused the activity; features that can stand in for each "
        f"other show none. ablation.csv has every channel and group; up to {MAX_GROUPS} groups are drawn."
    )
    return Section("Ablation", text, [figure])
