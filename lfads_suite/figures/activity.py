"""Figures of the recorded activity beside the inferred rates."""

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from lfads_suite.analysis.plotting import add_lines, label, panels, shorten
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.figures import drawing
from lfads_suite.figures.selection import (
    Labels,
    Selection,
    TimeRange,
    compute_nanmean,
    compute_nanstd,
    find_labels,
    subsample_indices,
)
from lfads_suite.inference.results import Inference

PSTH_CHANNELS, MAX_COLUMNS = 3, 4
RANKING_TRIALS = 128  # from which the most modulated channels are found
MAX_HEATMAP_CHANNELS = 200


def plot_psths(
    recording: Recording,
    output: Inference,
    *,
    channels: Labels = None,
    conditions: Labels = None,
    smoothing_s: float = 0.02,
    trial_count: int = 24,
    time_range_s: TimeRange = None,
) -> Figure:
    """Plot each condition's recorded PSTH above its inferred rates, with one column a channel.

    Args:
        recording: Trials with their conditions. Without conditions, all trials are averaged together.
        output: The result of `model.infer(recording)`.
        channels: Channel ids. The default is the three whose inferred rates differ most between conditions.
        conditions: The labels to show. The default is the eight commonest.
        smoothing_s: The standard deviation of the Gaussian kernel on the recorded activity.
        trial_count: The number of single trials of inferred rates to draw.
        time_range_s: The start and the stop of the time axis.

    Returns:
        The figure. The two panels of a channel share their scale.
    """
    selection = Selection(recording, output, conditions, time_range_s)
    if recording.continuous:
        raise UserError("A PSTH needs trials, and recording is continuous. Read it with trials= and align=.")
    if not smoothing_s >= 0:
        raise UserError(f"smoothing_s={smoothing_s!r} must be zero or more.")
    ids, recorded_columns = _match_channels(recording, output)
    sample = selection.sample_trials(RANKING_TRIALS)
    recorded = selection.take(recording.neural, sample, recorded_columns)
    scale, unit = _get_rate_unit(recorded, recording.bin_s)
    if channels is None:
        columns = _rank_channels(selection.group[sample], selection.take(output.rates, sample), recorded)
    else:
        columns = find_labels("channels", channels, ids)
    recorded = scale * selection.take(recording.neural, selection.trials, recorded_columns[columns])
    recorded = _smooth(recorded, smoothing_s / recording.bin_s)
    inferred = scale * selection.take(output.rates, selection.trials, columns)
    psths, means = selection.average_conditions(recorded), selection.average_conditions(inferred)
    errors = np.stack(
        [_compute_standard_error(recorded[selection.group[selection.trials] == i]) for i in range(len(psths))]
    )
    trials = selection.sample_trials(trial_count)
    singles = inferred[np.searchsorted(selection.trials, trials)]

    width = min(len(columns), MAX_COLUMNS)
    figure, axes = panels(2 * width * -(-len(columns) // width), width, 2.2, legend=bool(selection.names))
    drawing.add_condition_legend(figure, selection)
    unused = list(axes)
    for index, column in enumerate(columns):
        top, bottom = (axes[index + width * (index // width + row)] for row in (0, 1))
        unused = [each for each in unused if each not in (top, bottom)]
        bottom.sharey(top)
        bands = [
            _make_band(selection.centres_s, *pair)
            for pair in zip(psths[..., index], errors[..., index], strict=True)
        ]
        top.add_collection(PolyCollection(bands, facecolors=selection.colours, alpha=0.15, linewidths=0))
        add_lines(top, selection.centres_s, psths[..., index], selection.colours, 1.4)
        drawing.draw_condition_lines(bottom, selection, trials, singles[..., index], means[..., index])
        drawing.mark_event(top, selection)
        top.set_xticks([])
        y_label = "" if index % width else unit
        label(top, f"Channel {shorten(ids[column])}: PSTH ± s.e.m.", y=y_label)
        label(bottom, "Inferred: means and trials", selection.time_label, y_label)
    for each in unused:
        each.remove()
    return figure


def plot_rates(
    recording: Recording,
    output: Inference,
    *,
    trial_count: int = 3,
    conditions: Labels = None,
    time_range_s: TimeRange = None,
) -> Figure:
    """Plot heatmaps of the recorded activity above the inferred rates, with one column a trial.

    Args:
        recording: Trials, or a continuous recording.
        output: The result of `model.infer(recording)`.
        trial_count: The number of trials to show.
        conditions: The labels to draw trials from. The default is the eight commonest.
        time_range_s: The start and the stop of the time axis. Continuous data shows its first 500 bins by default.

    Returns:
        The figure. It shows at most 200 evenly spaced channels.
    """
    selection = Selection(recording, output, conditions, time_range_s)
    trials, (ids, recorded_columns) = selection.sample_trials(trial_count), _match_channels(recording, output)
    columns = subsample_indices(len(ids), MAX_HEATMAP_CHANNELS)
    recorded = selection.take(recording.neural, trials, recorded_columns[columns])
    inferred = selection.take(output.rates, trials, columns)
    scale, unit = _get_rate_unit(recorded, recording.bin_s)
    # Differences between the channels' means would hide the modulation of each.
    mean = compute_nanmean(inferred, (0, 1))
    if unit == "spikes/s":
        counts, change = recorded * scale * recording.bin_s, (inferred - mean) * scale
        limit = drawing.compute_colour_limit(change)
        rows = [
            ("Spikes", counts, "Greys", (0, drawing.compute_colour_limit(counts)), "spikes per bin"),
            ("Inferred rates", change, "RdBu_r", (-limit, limit), "rate − mean (spikes/s)"),
        ]
    else:
        std = np.fmax(np.fmax(compute_nanstd(recorded, (0, 1)), compute_nanstd(inferred, (0, 1))), 1e-12)
        rows = [
            (name, (values - mean) / std, "RdBu_r", (-3, 3), "s.d. from the mean")
            for name, values in (("Recorded", recorded), ("Inferred", inferred))
        ]
    figure, axes = panels(2 * len(trials), len(trials), 2.3, margin=drawing.COLOUR_BAR_INCHES)
    padding = np.isfinite(inferred).any(-1)[:, ::-1].argmax(1)
    for row, (name, values, colormap, limits, text) in enumerate(rows):
        for index, trial in enumerate(trials):
            panel = axes[row * len(trials) + index]
            shown = values[index, : len(selection.times_s) - padding[index]]
            drawing.draw_heatmap(panel, selection, shown.T, colormap, limits)
            panel.yaxis.set_major_formatter(
                lambda y, _: shorten(ids[columns[int(np.clip(y, 0, len(columns) - 1))]])
            )
            if index:
                panel.set_yticks([])
            if not row:
                panel.set_xticks([])
            title = name if row else f"{name}: {selection.format_trial_name(trial)}"
            label(panel, title, selection.time_label * row, "" if index else "channel")
        drawing.add_colour_bar(figure, panel, values, text, is_integer=name == "Spikes")
    return figure


def _match_channels(recording: Recording, output: Inference) -> tuple[np.ndarray, np.ndarray]:
    """Return the id of each channel of `output`, and its column in `recording`."""
    if output.rates.shape[-1] != recording.n_channels:
        raise UserError(
            f"output has {output.rates.shape[-1]} channels and recording has {recording.n_channels}. "
            "Give a recording with all of the model's channels."
        )
    if output.channel_id is None or not recording.has_channel_ids:
        return recording.channel_id if output.channel_id is None else output.channel_id, np.arange(
            recording.n_channels
        )
    return output.channel_id, find_labels("output.channel_id", output.channel_id, recording.channel_id)


def _get_rate_unit(recorded: np.ndarray, bin_s: float) -> tuple[float, str]:
    """Return the factor that converts `recorded` to the unit in which it is plotted, and that unit."""
    values = recorded[np.isfinite(recorded)]
    for count_per_value in (
        (bin_s, 1.0) if values.any() and values.min() >= 0 else ()
    ):  # rates in Hz, or counts
        counts = values * count_per_value
        if np.allclose(counts, counts.round(), atol=1e-3) and counts.max() > 0.5:
            return count_per_value / bin_s, "spikes/s"
    return 1.0, "activity (input units)"


def _rank_channels(groups: np.ndarray, inferred: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Return the columns whose mean `inferred` rates vary most between `groups`, relative to `recorded`.

    With one group, the variation is over time.
    """
    means = np.stack([compute_nanmean(inferred[groups == group], 0) for group in np.unique(groups)])
    if len(means) > 1:
        means -= compute_nanmean(means, 0)
    noise = compute_nanstd(recorded, (0, 1))
    ratio = np.nan_to_num(compute_nanstd(means, (0, 1)) / np.where(noise > 0, noise, np.inf))
    return np.argsort(-ratio, kind="stable")[:PSTH_CHANNELS]


def _smooth(values: np.ndarray, std_bins: float) -> np.ndarray:
    """Smooth [trial, time, channel] in time. Missing entries have no weight, and stay missing."""
    is_observed = np.isfinite(values)
    total, weight = gaussian_filter1d(
        np.stack([np.nan_to_num(values), is_observed]), max(std_bins, 1e-3), axis=2, mode="constant"
    )
    return np.divide(total, weight, out=np.full_like(total, np.nan), where=is_observed)


def _compute_standard_error(values: np.ndarray) -> np.ndarray:
    return compute_nanstd(values, 0) / np.sqrt(np.maximum(np.isfinite(values).sum(0) - 1, 1))


def _make_band(times_s: np.ndarray, mean: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the vertices [vertex, 2] of the polygon between `mean - error` and `mean + error`."""
    vertices = np.c_[np.r_[times_s, times_s[::-1]], np.r_[mean + error, (mean - error)[::-1]]]
    return vertices[np.isfinite(vertices[:, 1])]
