"""Figures of what a model infers beyond the rates: factor trajectories and inputs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from lfads_suite.analysis.plotting import FIGURE_WIDTH, INK, add_lines, angle_colours, label, panels
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.figures import drawing
from lfads_suite.figures.selection import (
    Labels,
    Selection,
    TimeRange,
    compute_nanmean,
    find_labels,
)
from lfads_suite.inference.collapse import PosteriorUsage
from lfads_suite.inference.results import Inference

MAX_COMPONENTS, MAX_INPUTS = 3, 3
INPUT_LINES = 24  # single trials behind the means


def plot_trajectories(
    recording: Recording,
    output: Inference,
    *,
    conditions: Labels = None,
    trial_count: int = 48,
    time_range_s: TimeRange = None,
) -> Figure:
    """Plot single trials in the leading principal components of the factors, with each condition's mean.

    Args:
        recording: Trials, or a continuous recording. Without conditions, colour shows a trial's mean position.
        output: The result of `model.infer(recording)`.
        conditions: The labels to show. The default is the eight commonest.
        trial_count: The number of single trials to draw.
        time_range_s: The start and the stop of the time axis. Continuous data shows its first 500 bins by default.

    Returns:
        The figure: the plane of the first two components, and the first three against time.
    """
    selection = Selection(recording, output, conditions, time_range_s)
    factors = selection.take(output.factors, selection.trials)
    points = factors[np.isfinite(factors).all(axis=-1)].astype(float)
    if not points.size:
        raise UserError("output.factors is NaN in every selected bin. Choose another time_range_s.")
    centre = points.mean(axis=0)
    variances, directions = np.linalg.eigh((points - centre).T @ (points - centre))
    fractions = variances[::-1] / max(variances.sum(), np.finfo(float).tiny)
    paths = (factors - centre) @ directions[:, ::-1][:, :MAX_COMPONENTS]  # [trial, time, component]
    trials, component_count = selection.sample_trials(trial_count), paths.shape[-1]
    singles, has_plane = paths[np.searchsorted(selection.trials, trials)], component_count > 1
    colours = selection.colours[selection.group[trials]]
    if not selection.names and len(trials) > 1:
        colours = angle_colours(np.nan_to_num(compute_nanmean(singles, 1))[:, [0, int(has_plane)]])
    layers = [(singles, colours, 0.7, 0.35 if selection.names else 0.7)]
    if selection.names:
        layers.append((selection.average_conditions(paths), selection.colours, 1.9, 1.0))

    figure, axes = panels(
        component_count + has_plane, component_count + has_plane, 2.8, bool(selection.names)
    )
    drawing.add_condition_legend(figure, selection)
    for lines, *style in layers:
        if has_plane:
            add_lines(axes[0], lines[..., 0], lines[..., 1], *style)  # type: ignore[arg-type]
        for index in range(component_count):
            add_lines(axes[has_plane + index], selection.centres_s, lines[..., index], *style)  # type: ignore[arg-type]
    if has_plane:
        axes[0].scatter(singles[:, 0, 0], singles[:, 0, 1], color=colours, s=7, zorder=3)
        title = "Trajectory (dot: start)" if recording.continuous else "Single trials (dots: start)"
        label(axes[0], title, "PC 1 (a.u.)", "PC 2 (a.u.)")
    for index in range(component_count):
        drawing.mark_event(axes[has_plane + index], selection)
        title = f"{fractions[index]:.0%} of the factors' variance"
        label(axes[has_plane + index], title, selection.time_label, f"PC {index + 1} (a.u.)")
    return figure


def measure_input_usage(output: Inference) -> PosteriorUsage:
    return PosteriorUsage.measure(output.extras["inferred_inputs"], output.input_prior_std, output.input_kl)


def describe_collapsed_inputs(usage: PosteriorUsage) -> str:
    return f"The inferred inputs have collapsed, and are not drawn: {usage.format_evidence()}."


def plot_inferred_inputs(
    recording: Recording,
    output: Inference,
    *,
    dimensions: Sequence[int] | None = None,
    conditions: Labels = None,
    trial_count: int = 64,
    time_range_s: TimeRange = None,
) -> Figure:
    """Plot LFADS's inferred inputs: each condition's mean, above a heatmap of single trials grouped by condition.

    Args:
        recording: Trials, or a continuous recording.
        output: The result of `model.infer(recording)`, for an LFADS or NoMAD model with a controller.
        dimensions: Indices of inputs, which are then drawn even if they have collapsed. The default is up to three
            that have not, those that vary most first.
        conditions: The labels to show. The default is the eight commonest.
        trial_count: The number of rows of each heatmap.
        time_range_s: The start and the stop of the time axis. Continuous data shows its first 500 bins by default.

    Returns:
        The figure, with one column an input. If every input has collapsed, it holds only a sentence that says so.
    """
    selection = Selection(recording, output, conditions, time_range_s)
    if (inputs := output.extras.get("inferred_inputs")) is None:
        raise UserError(
            "output has no inferred inputs. They come from one LFADS model with inferred_input_dim > 0."
        )
    usage = measure_input_usage(output)
    active = usage.find_active()
    columns = (
        active[:MAX_INPUTS]
        if dimensions is None
        else find_labels("dimensions", dimensions, range(inputs.shape[-1]))
    )
    if not len(columns):
        figure = Figure(figsize=(FIGURE_WIDTH, 0.6))
        figure.text(0.5, 0.5, describe_collapsed_inputs(usage), ha="center", va="center", color=INK)
        return figure
    values, trials = selection.take(inputs, selection.trials, columns), selection.sample_trials(trial_count)
    singles = values[np.searchsorted(selection.trials, trials)]
    order, limit = np.argsort(selection.group[trials], kind="stable"), drawing.compute_colour_limit(singles)
    if output.input_prior_std is not None:  # so that weak inputs are pale
        limit = max(limit, *np.take(output.input_prior_std, columns))
    groups, first_rows, sizes = np.unique(
        selection.group[trials[order]], return_index=True, return_counts=True
    )
    has_means, has_heatmap = bool(selection.names) or recording.continuous, not recording.continuous

    margin = drawing.COLOUR_BAR_INCHES * has_heatmap
    figure, axes = panels(
        (has_means + has_heatmap) * len(columns),
        len(columns) if has_heatmap else 1,
        2.3 if has_heatmap else 1.9,
        bool(selection.names),
        margin,
    )
    drawing.add_condition_legend(figure, selection)
    means = selection.average_conditions(values)
    for index, column in enumerate(columns):
        title = f"Input {column}"
        if output.input_kl is not None:
            title += f": KL {output.input_kl[column]:.3g} nats per trial"
        title += ", collapsed" * (column not in active)
        if has_means:
            lines = trials[:INPUT_LINES], singles[:INPUT_LINES, :, index], means[..., index]
            drawing.draw_condition_lines(axes[index], selection, *lines)
            if index:
                axes[index].sharey(axes[0])
            axes[index].update_datalim([(selection.times_s[0], -limit), (selection.times_s[0], limit)])
            axes[index].autoscale_view()
            label(axes[index], title, selection.time_label * recording.continuous, "inferred input (a.u.)")
        if has_heatmap:
            panel = axes[has_means * len(columns) + index]
            drawing.draw_heatmap(panel, selection, singles[order, :, index], "RdBu_r", (-limit, limit))
            if selection.names:
                axes[index].set(xlim=panel.get_xlim(), xticks=[])
                panel.hlines(first_rows[1:] - 0.5, *panel.get_xlim(), color=INK, linewidth=0.5)
                names = [] if index else [selection.names[group] for group in groups]
                panel.set_yticks((first_rows + (sizes - 1) / 2)[: len(names)], names, parse_math=False)
            label(
                panel,
                "Single trials" if has_means else title,
                selection.time_label,
                "" if has_means else "trial",
            )
    if has_heatmap:
        drawing.add_colour_bar(figure, panel, singles, "inferred input (a.u.)")
    return figure
