"""The figure of decoded against true behaviour."""

import numpy as np
from matplotlib.figure import Figure

from lfads_suite import metrics
from lfads_suite.analysis.plotting import FONT_SIZE, INK, ORANGE, add_legend, label, panels, shorten, style
from lfads_suite.data.matching import select_columns
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.figures.selection import (
    Labels,
    Selection,
    TimeRange,
    compute_nanmean,
    find_labels,
    subsample_indices,
)
from lfads_suite.inference.results import Inference

MAX_COLUMNS = 4
TRACE_BINS = 1000  # the trace ends with the trial that reaches this
SCATTER_POINTS = 1000


def plot_behavior(
    recording: Recording,
    output: Inference,
    *,
    columns: Labels = None,
    units: str = "input units",
    conditions: Labels = None,
    trial_count: int = 8,
    time_range_s: TimeRange = None,
) -> Figure:
    """Plot decoded and true behaviour over time, and against each other, with one row a column of behaviour.

    Args:
        recording: Data with behaviour. If it has a split, only its validation and test trials are used.
        output: The result of `model.infer(recording)`, for a model with a decoder.
        columns: Names of behaviour columns, or indices if they have none. The default is the first four.
        units: The behaviour's unit, such as "cm/s", for the axis labels.
        conditions: The labels to show. The default is the eight commonest.
        trial_count: The greatest number of trials that are laid end to end.
        time_range_s: The start and the stop of the time axis. Continuous data shows its first 500 bins by default.

    Returns:
        The figure. Each R² is that of the selected bins of all usable trials, not only of those in the trace.
    """
    selection = Selection(recording, output, conditions, time_range_s)
    if recording.behavior is None or output.behavior is None:
        raise UserError(
            "plot_behavior needs recording.behavior, and a model that was trained with behaviour."
        )
    behavior, column_count = (
        select_columns(recording, "behavior", output.behavior_names).behavior,
        output.behavior.shape[-1],
    )
    if behavior.shape[-1] != column_count:
        raise UserError(
            f"recording.behavior has {behavior.shape[-1]} columns, and the model decodes {column_count}."
        )
    names = output.behavior_names or recording.behavior_names
    labels = range(column_count) if names is None else names
    indices = (
        np.arange(min(column_count, MAX_COLUMNS))
        if columns is None
        else find_labels("columns", columns, labels)
    )
    true, decoded = (
        selection.take(values, selection.trials, indices) for values in (behavior, output.behavior)
    )
    is_used, split_name = np.isfinite(true + decoded).any(axis=(1, 2)), ""
    if not is_used.any():
        raise UserError("The behaviour is NaN in every selected bin.")
    if recording.split is not None:
        is_heldout = is_used & (recording.split[selection.trials] != "train")
        is_used, split_name = (is_heldout, "held-out ") if is_heldout.any() else (is_used, "training ")
    true, decoded, usable = true[is_used], decoded[is_used], selection.trials[is_used]

    rows = np.searchsorted(usable, selection.sample_trials(trial_count, usable))
    lengths = true.shape[1] - np.isfinite(decoded[rows]).any(-1)[:, ::-1].argmax(1)
    rows = rows[: 1 + np.searchsorted(np.cumsum(lengths), TRACE_BINS)]
    order = np.argsort(selection.group[usable[rows]], kind="stable")
    rows, lengths = rows[order], lengths[order]
    first_s = selection.times_s[0] * recording.continuous
    edges_s, gap = (
        first_s + recording.bin_s * np.cumsum(np.r_[0, lengths + 1]),
        np.full((1, len(indices)), np.nan),
    )

    figure, axes_list = panels(len(indices), 1, 1.9, legend=True)
    add_legend(figure, ["true", "decoded"], [INK, ORANGE])
    for values, colour in ((true, INK), (decoded, ORANGE)):
        trace = np.concatenate(
            [part for row, length in zip(rows, lengths, strict=True) for part in (values[row, :length], gap)]
        )
        for axes, line in zip(axes_list, trace.T, strict=True):
            times_s = first_s + np.arange(len(line)) * recording.bin_s
            axes.plot(times_s, line, color=colour, lw=1.2, marker="o" * int(lengths.min() == 1), ms=3)
    for index, axes in enumerate(axes_list):
        left, bottom, width, height = axes.get_position().bounds
        axes.set_position((left + 0.02 * width, bottom, 0.75 * width, height))
        axes.vlines(
            edges_s[1:-1] - recording.bin_s, 0, 1, "#dde2e8", transform=axes.get_xaxis_transform(), lw=0.8
        )
        name = shorten(labels[indices[index]]) if names is not None else f"Behaviour {indices[index]}"
        is_last, trials_text = (
            index == len(indices) - 1,
            f", {split_name}trials end to end" * (not recording.continuous),
        )
        label(axes, x=f"time (s){trials_text}" * is_last, y=f"{name}\n({units})")
        axes.yaxis.set_label_coords(-0.52 / (0.75 * width * figure.get_figwidth()), 0.5)
        scatter = figure.add_axes((left + 0.86 * width, bottom, 0.14 * width, height))
        style(scatter)
        scatter.locator_params(axis="x", nbins=2)  # the panel is too narrow for more labels
        pairs = np.stack([true[..., index].ravel(), decoded[..., index].ravel()])
        scatter.plot(
            *pairs[:, subsample_indices(pairs.shape[1], SCATTER_POINTS)],
            ".",
            color=ORANGE,
            ms=2.5,
            alpha=0.4,
            mew=0,
        )
        middle = float(np.nan_to_num(compute_nanmean(pairs[0], 0)))
        scatter.axline((middle, middle), slope=1, color=INK, lw=0.7)
        label(
            scatter,
            f"R² = {metrics.r_squared(decoded[..., [index]], true[..., [index]]):.2f}",
            "true",
            "decoded",
        )
    for row, start_s, stop_s in zip(rows if selection.names else (), edges_s, edges_s[1:], strict=False):
        axes_list[0].text(
            (start_s + stop_s) / 2 - recording.bin_s,
            1.04,
            selection.names[selection.group[usable[row]]][: 120 // len(rows)],
            transform=axes_list[0].get_xaxis_transform(),
            ha="center",
            color=INK,
            fontsize=FONT_SIZE,
            parse_math=False,
        )
    return figure
