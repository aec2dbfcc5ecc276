"""The look shared by every figure. Nothing here touches pyplot or matplotlib's global settings."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

INK, GREY, BLUE, ORANGE = "#1f2933", "#8a94a0", "#2563a8", "#d9622b"
PALETTE = [BLUE, ORANGE, "#2f9670", "#9456a8", "#c9a227", "#3fa7c4", "#c2436b", "#6b7280"]
FIGURE_WIDTH = 11.0
FONT_SIZE = 8.5
LONGEST_LABEL = 28


def panels(
    count: int, columns: int, height: float = 2.3, legend: bool = False, margin: float = 0.0
) -> tuple[Figure, list[Axes]]:
    """A page-wide grid, `height` inches a row, with `margin` inches free on its right.

    Fixed margins draw twice as fast as a layout engine.
    """
    rows = -(-count // columns)
    header = 0.35 * legend
    total = rows * height + header
    left, right, top, bottom = 0.68, 0.12, 0.32, 0.48
    width = (FIGURE_WIDTH - margin) / columns
    figure = Figure(figsize=(FIGURE_WIDTH, total))
    for index in range(count):
        row, column = divmod(index, columns)
        axes = figure.add_axes(
            (
                (column * width + left) / FIGURE_WIDTH,
                ((rows - 1 - row) * height + bottom) / total,
                (width - left - right) / FIGURE_WIDTH,
                (height - top - bottom) / total,
            )
        )
        style(axes)
    return figure, figure.axes


def style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=FONT_SIZE - 0.5, color=GREY, labelcolor=INK, length=2.5)
    axes.locator_params(nbins=4)
    axes.yaxis.get_offset_text().set_fontsize(FONT_SIZE - 1.5)


def label(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    # Giving every position spares matplotlib from measuring the ticks to find them.
    _, _, width, height = np.array(axes.bbox.bounds) / axes.figure.dpi
    axes.set_title(title, fontsize=FONT_SIZE + 1, color=INK, y=1.0, pad=7, parse_math=False)
    axes.set_xlabel(x, fontsize=FONT_SIZE, color=INK, parse_math=False)
    axes.set_ylabel(y, fontsize=FONT_SIZE, color=INK, parse_math=False)
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords(-0.5 / width, 0.5)


def shorten(name: object) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"


def add_legend(figure: Figure, names: Sequence[object], colours: Sequence | np.ndarray) -> None:
    """One row of keys above the panels of a figure made with `legend=True`."""
    handles = [Line2D([], [], color=colour, linewidth=2.2) for colour in colours]
    labels = [shorten(name) for name in names]
    # Two rows of six fit the longest labels.
    columns = len(labels) if sum(len(text) + 7 for text in labels) < 160 else 6
    legend = figure.legend(
        handles, labels, loc="upper center", ncols=columns, frameon=False, fontsize=FONT_SIZE,
        handlelength=1.2, columnspacing=1.2, labelspacing=0.1, borderpad=0, borderaxespad=0.3,
    )  # fmt: skip
    for text in legend.get_texts():
        text.set_parse_math(False)


def distinct_colours(count: int) -> np.ndarray:
    """[count, 4]"""
    if count <= len(PALETTE):
        return to_rgba_array(PALETTE)[:count]
    return colormaps["turbo"](np.linspace(0.04, 0.96, count))


def angle_colours(points: np.ndarray) -> np.ndarray:
    """Colours [point, 4] from the direction of `points` [point, 2], so that neighbours look alike."""
    colours = colormaps["hsv"](np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) % 1)
    colours[:, :3] = 0.15 + 0.65 * colours[:, :3]
    return colours


def add_lines(
    axes: Axes, x: np.ndarray, y: np.ndarray, colours: str | np.ndarray, width: float, alpha: float = 1.0
) -> None:
    """Many lines as one artist. `y` is [line, time] and `x` broadcasts to it; NaN leaves a gap."""
    points = np.stack(np.broadcast_arrays(x, y), axis=-1)
    if points.shape[1] == 1:
        axes.scatter(points[:, 0, 0], points[:, 0, 1], color=colours, s=10 * width, alpha=alpha)
        return
    axes.add_collection(LineCollection(list(points), colors=colours, linewidths=width, alpha=alpha))
    axes.autoscale_view()


def keep_text_plain(figure: Figure) -> Figure:
    """Stop matplotlib from reading names such as `$x^` as formulas."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # its own labels are formulas
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(LogFormatter())
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure
