"""What commands print: results on standard output, everything else on standard error."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from lfads_suite.process import share_between_threads

if TYPE_CHECKING:  # it imports torch, which `encode` may do without
    from lfads_suite.evaluation.scores import Scores

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Printer(logging.Handler):
    """Through the console, so that a line appears above the progress bar and not inside it."""

    def emit(self, record: logging.LogRecord) -> None:
        messages.print(self.format(record))


@share_between_threads
@contextmanager
def show_logs() -> Iterator[None]:
    """Print what the package logs, such as a wait for the compiler, unless the caller has set logging up."""
    log, printer = logging.getLogger("lfads_suite"), _Printer()
    level = log.level
    if not log.hasHandlers():
        log.addHandler(printer)
        log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]], caption: str) -> None:
    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    results.print(table)
    messages.print(caption)


def print_scores(scores: "Scores", title: str) -> None:
    """One row a score and one column a split, with 95% intervals."""
    keys = [key.partition("/")[::2] for key in scores.values]
    splits = list(dict.fromkeys(split for split, _ in keys))
    table = Table("score", *splits, title=title, box=None, pad_edge=False)  # three splits fit in 80 columns
    # Last, and marked, come those that a model could win by copying its input.
    names = list(dict.fromkeys(name for _, name in keys))
    ranks = {name: index for index, name in enumerate(names)}
    # A causal score follows the smoothed score of the same name.
    names.sort(
        key=lambda name: (_is_on_shown_values(name), ranks.get(name.removeprefix("causal_"), ranks[name]))
    )
    for name in names:
        cells = (_format_cell(scores, f"{split}/{name}") for split in splits)
        table.add_row(name + " *" * _is_on_shown_values(name), *cells)
    results.print(table)
    if any(map(_is_on_shown_values, names)):
        results.print("* Computed on values that the model was shown, so do not rank models by it.")


def print_diagnostics(diagnostics: Iterable[tuple[str, str, str]]) -> None:
    """Each of `diagnostics` is a name, its evidence and its hint."""
    lines = [f"Diagnostic {name}: {evidence} {hint}" for name, evidence, hint in diagnostics]
    messages.print("\n".join(lines) or "Diagnostics: no fault was found.", style="yellow" if lines else None)


def _is_on_shown_values(name: str) -> bool:
    return name.partition("/")[0] in ("bits_per_spike", "r2")


def _format_cell(scores: "Scores", key: str) -> str:
    if key not in scores.values:
        return ""
    if key not in scores.intervals:
        return f"{scores.values[key]:.3f}"
    low, high = scores.intervals[key]
    return f"{scores.values[key]:.3f} ({low:.2f}, {high:.2f})"
