"""The elements that several figures share: lines by condition, heatmaps and colour bars."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lfads_suite.analysis.plotting import FONT_SIZE, GREY, INK, add_legend, add_lines
from lfads_suite.figures.selection import Selection

MISSING_COLOUR = "#b8c4b0"
COLOUR_BAR_INCHES = 0.85  # the margin that a bar and its label take


def add_condition_legend(figure: Figure, selection: Selection) -> None:
    if selection.names:
        add_legend(figure, ["condition:", *selection.names], ["none", *selection.colours])


def draw_condition_lines(
    axes: Axes, selection: Selection, trials: np.ndarray, singles: np.ndarray, means: np.ndarray
) -> None:
    """Draw `singles` [trial, time], which belong to `trials`, thinly and `means` [condition, time] thickly."""
    add_lines(axes, selection.centres_s, singles, selection.colours[selection.group[trials]], 0.6, 0.3)
    add_lines(axes, selection.centres_s, means, selection.colours, 1.8)
    mark_event(axes, selection)


def draw_heatmap(
    axes: Axes,
    selection: Selection,
    values: np.ndarray,
    colormap: str,
    limits: tuple[float, float],
) -> None:
    """Draw `values` [row, time], with the first row at the top."""
    start_s, (row_count, bin_count) = selection.times_s[0], values.shape
    axes.imshow(
        values,
        cmap=colormaps[colormap].with_extremes(bad=MISSING_COLOUR),
        vmin=limits[0],
        vmax=limits[1],
        aspect="auto",
        interpolation="nearest",
        interpolation_stage="rgba",
        extent=(start_s, start_s + bin_count * selection.recording.bin_s, row_count - 0.5, -0.5),
    )
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
    mark_event(axes, selection)


def mark_event(axes: Axes, selection: Selection) -> None:
    """Draw a line at time zero, if the trials are aligned to an event that lies within the selected bins."""
    if selection.is_aligned and selection.times_s[0] < 0 < selection.times_s[-1]:
        axes.axvline(0, color=GREY, lw=0.8, linestyle=":")


def add_colour_bar(
    figure: Figure, axes: Axes, values: np.ndarray, text: str, is_integer: bool = False
) -> None:
    """Add the bar of the heatmap in `axes` to its right, in a figure with a margin of `COLOUR_BAR_INCHES`.

    An end of the bar is pointed if any of `values` lies beyond it.
    """
    low, high = axes.images[0].get_clim()
    extend = ("neither", "min", "max", "both")[(values < low).any() + 2 * (values > high).any()]
    box, inch = axes.get_position(), 1 / figure.get_figwidth()
    bar_axes = figure.add_axes((box.x1 + 0.1 * inch, box.y0, 0.11 * inch, box.height))
    bar = figure.colorbar(
        axes.images[0], cax=bar_axes, extend=extend, ticks=MaxNLocator(4, integer=is_integer)
    )
    bar_axes.spines["outline"].set_visible(False)
    bar.set_label(text, fontsize=FONT_SIZE, color=INK)
    bar_axes.tick_params(labelsize=FONT_SIZE - 0.5, labelcolor=INK, length=2.5)
    bar_axes.yaxis.set_label_coords(6.0, 0.5)


def compute_colour_limit(values: np.ndarray) -> float:
    """Return a positive bound on most magnitudes of `values`, so that a few outliers do not flatten a heatmap."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.percentile(magnitudes, 99)) if magnitudes.size else 1.0
