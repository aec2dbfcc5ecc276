"""One HTML file with its figures inside. It loads nothing and runs no script."""

import base64
import html
import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator
from PIL import Image

from lfads_suite.analysis.plotting import keep_text_plain
from lfads_suite.files import write_text

DOTS_PER_INCH = 120


@dataclass(frozen=True)
class Section:
    """Shown in this order. Blank lines part `text` into paragraphs; `table` has one mapping a row."""

    heading: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: Sequence[Mapping[str, object]] = ()
    preformatted: str = ""
    warnings: Sequence[tuple[str, str, str]] = ()  # each a name, its evidence and its hint


def write_page(path: str | Path, title: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(png=_encode_png, cell=_format_cell, columns=_list_columns)
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    write_text(Path(path), template.render(title=title, sections=sections))


def read_figures(path: Path) -> dict[str, Image.Image]:
    """Return the figures of a page that `write_page` wrote, by the heading of their section."""
    figures: dict[str, Image.Image] = {}
    for heading, data in re.findall(
        r'<img alt="Figure: (.*?)" src=".*?,(.*?)"', path.read_text(encoding="utf-8")
    ):
        title = html.unescape(heading)
        title += f" {len(figures) + 1}" * (title in figures)
        figures[title] = Image.open(io.BytesIO(base64.b64decode(data)))
    return figures


def _encode_png(figure: Figure) -> str:
    buffer = io.BytesIO()
    _drop_hidden_ticks(figure)
    with warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes, which is no cause for alarm.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        keep_text_plain(figure).savefig(
            buffer,
            format="png",
            dpi=DOTS_PER_INCH,
            metadata={"Software": None},
            pil_kwargs={"compress_level": 1},
        )
    return base64.b64encode(buffer.getvalue()).decode("ascii")


def _drop_hidden_ticks(figure: Figure) -> None:
    """Creating ticks is most of a figure's cost, and Matplotlib also creates those beyond the axis limits."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(locator := axis.get_major_locator(), MaxNLocator):
            low, high = sorted(axis.get_view_interval())
            margin = 1e-9 * (high - low)
            axis.set_major_locator(FixedLocator([x for x in locator() if low - margin <= x <= high + margin]))


def _list_columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _format_cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        value = float(value)
        if math.isnan(value):
            return "–"
        if value and not 1e-3 <= abs(value) < 1e9:
            return f"{value:.3g}"
        return f"{value:,.0f}" if abs(value) >= 1e3 else f"{value:.3f}"
    return "–" if value is None else str(value)
