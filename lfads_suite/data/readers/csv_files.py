"""CSV files as people save them: titles, rows of units, totals, notes, and other separators."""

import csv
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lfads_suite.data.lazy import check_fits_in_memory
from lfads_suite.data.readers import names
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

HEAD_LINES, HEAD_CHARACTERS = 30, 8000  # these lines and this many further characters decide the layout
STATUSES = {"accepted", "rejected", "undecided"}
_KNOWN_STEMS = {"condition", "split", "spiketime", "event", *names.TRIAL_STEMS, *names.UNIT_STEMS}
_KNOWN_STEMS |= {*names.TIME_COLUMN_STEMS, *names.START_STEMS, *names.STOP_STEMS}
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|inf)|nan|#?n/?a", re.IGNORECASE)
_UNIT_CELL = re.compile(
    r"[-–—%°#]|[(\[].*[)\]]|.*/.*|[mµμuck]?([mvng]|hz|s|secs?)|(milli|micro)?seconds?|min|deg(rees)?|rad(ians)?"
    r"|px|pixels?|a\.?u\.?|counts?|spikes|frames?|samples?|units?|id|text|dff",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"(.*\s)?(sub-?)?totals?(\W.*)?", re.IGNORECASE)
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|count|std|sd|sem|min|max)\W*", re.IGNORECASE)


@dataclass
class _Layout:
    separator: str | None  # None for white space
    decimal: str
    header: list[str] | None
    first_row: int  # the index of the first line of data
    annotations: list[list[str]]  # rows of units or statuses below the header


def read_table(source: Any, as_text: bool = False) -> pd.DataFrame:
    """Return a CSV file's table, indexed by line number, or a DataFrame made from a Python object.

    Empty rows are left out. With `as_text`, numbers stay as they are written.
    """
    if not isinstance(source, str | os.PathLike):
        try:
            table = source.as_dataframe() if hasattr(source, "as_dataframe") else pd.DataFrame(source)
        except (TypeError, ValueError):
            raise UserError(
                f"{source!r:.60} is not a table. Give a CSV file's path or a DataFrame."
            ) from None
        index_name = table.index.name
        is_index_a_column = names.get_stem(str(index_name)) in _KNOWN_STEMS and index_name not in table
        return (table.reset_index() if is_index_a_column else table).rename(columns=str)
    path = Path(source).expanduser()
    check_fits_in_memory(path.name, 4 * path.stat().st_size, "Save it as HDF5 instead.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            layout = _find_layout([*islice(file, HEAD_LINES), *file.readlines(HEAD_CHARACTERS)])
        table = pd.read_csv(
            path,
            sep=layout.separator or r"\s+",
            decimal=layout.decimal,
            header=None,
            names=layout.header and range(len(layout.header)),
            skiprows=layout.first_row,
            encoding="utf-8-sig",
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            dtype=str if as_text else None,
        )
    except UnicodeError:
        raise UserError("It is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise UserError(f"It is not a table: {str(error).strip()}. Keep one table in the file.") from None
    if not isinstance(table.index, pd.RangeIndex):
        raise UserError("Its rows have more cells than its header. Check for commas within numbers.")
    table.index += layout.first_row + 1
    table.attrs["first_line"] = table.index.start
    _name_columns(table, layout)
    table = _drop_other_rows(table, layout)
    if as_text:
        return table
    for name in _list_text_columns(table):  # a row that was dropped may have made numbers text
        if table[name].head(200).dropna().astype(str).str.fullmatch(_NUMBER).all():
            with suppress(ValueError):
                table[name] = pd.to_numeric(table[name].str.replace(layout.decimal, ".")).astype(float)
        elif layout.decimal == ",":  # so that an error names the cell that is not a number
            table[name] = table[name].map(
                lambda cell: cell.replace(",", ".") if _NUMBER.fullmatch(cell) else cell, "ignore"
            )
    # A spreadsheet's empty columns, and the row numbers that pandas and R write, have no header.
    unnamed = [name for name in table if name.startswith("Unnamed: ")]
    unused = [name for name in unnamed if table[name].isna().all() or _counts_rows(table[name])]
    table = table.drop(columns=unused)
    if table.empty:
        raise UserError("It has no rows of data.")
    return table


def restore_empty_rows(table: pd.DataFrame, source: Any) -> pd.DataFrame:
    """Put back the rows whose cells are all empty or NaN, though not blank lines."""
    first_line = table.attrs.get("first_line")
    if first_line is None or len(table) == table.index[-1] - first_line + 1:
        return table
    dropped = set(range(first_line, table.index[-1])) - set(table.index) - table.attrs["other_lines"]
    with Path(source).expanduser().open(encoding="utf-8-sig") as file:
        rows = [number for number, line in enumerate(file, 1) if number in dropped and line.strip(" \r\n")]
    return table.reindex(table.index.union(rows))


def _name_columns(table: pd.DataFrame, layout: _Layout) -> None:
    header = list(layout.header or map(str, table.columns))
    statuses = {}
    for row in layout.annotations:
        for index, cell in enumerate(row[: len(header)]):
            if cell.lower() in STATUSES:
                statuses[header[index]] = cell.lower()
            elif (unit := cell.strip("()[] ").lower()) in (*names.TIME_UNITS, "frames", "samples"):
                header[index] += f" ({unit})"
            elif not header[index]:
                header[index] = cell.partition("/")[0]  # Inscopix's 'Time(s)/Cell Status'
    header = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
    if len(set(header)) < len(header):
        header = [
            f"{name}.{n}" if (n := header[:index].count(name)) else name for index, name in enumerate(header)
        ]
    table.columns, table.attrs["statuses"] = header, statuses


def _list_text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]


def _drop_other_rows(table: pd.DataFrame, layout: _Layout) -> pd.DataFrame:
    """Strip the text, and leave out empty rows, closing notes, repeated headers and rows of totals."""
    text_columns = _list_text_columns(table)
    is_header, is_summary = np.full(len(table), len(text_columns) > 1), np.zeros(len(table), bool)
    is_statistic = is_summary.copy()
    for name in text_columns:
        codes, distinct = table[name].factorize()
        distinct = pd.Series(distinct, dtype="string").str.strip().str.normalize("NFC").replace("", None)
        table[name] = pd.Categorical(distinct).take(codes, allow_fill=True)
        title = (layout.header or table.columns)[table.columns.get_loc(name)]
        is_header &= np.append((distinct == title).to_numpy(bool, na_value=False), not title)[codes]
        for flags, pattern in ((is_summary, _TOTAL), (is_statistic, _STATISTIC)):
            for code in np.flatnonzero(distinct.str.fullmatch(pattern).to_numpy(bool, na_value=False)):
                # A label that recurs is data, unless it says otherwise.
                if (codes == code).sum() == 1 or distinct[code].lower().startswith("sub"):
                    flags |= codes == code
    is_filled = table.notna().to_numpy()
    has_data = is_filled.any(axis=1)
    is_note = ~is_filled[:, 1:].any(axis=1) & (table.shape[1] > 1 and table.columns[0] in text_columns)
    if is_note.any():  # a label that other rows have too marks a row with empty cells
        is_note &= ~table.iloc[:, 0].isin(table.iloc[:, 0][~is_note].unique()).to_numpy()
    body_rows = np.flatnonzero(has_data & ~(is_note | is_summary | is_statistic))
    is_footer = np.arange(len(table)) > (body_rows[-1] if len(body_rows) else -1)
    if len(lines := table.index[has_data & (is_summary | is_footer)]):
        logger.warning("Leaving out %d rows of totals or notes, first on line %d.", len(lines), lines[0])
    table.attrs["other_lines"] = set(table.index[has_data & (is_header | is_summary)])
    keep_mask = has_data & ~(is_header | is_summary | is_footer)
    return table if keep_mask.all() else table[keep_mask]


def _counts_rows(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and bool((column.diff().dropna() == 1).all())


def _split_lines(lines: list[str], separator: str | None) -> list[list[str]]:
    if separator is None:
        return [line.split() for line in lines]
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _count_numbers(row: list[str]) -> int:
    return sum(map(bool, map(_NUMBER.fullmatch, row)))


def _count_known_names(row: list[str]) -> int:
    return sum(names.parse_name(cell)[0] in _KNOWN_STEMS for cell in row)


def _score_separator(rows: list[list[str]]) -> tuple[bool, int]:
    """Whether the line above the first numbers has as many cells as that line, and the count of numbers."""
    counts = list(map(_count_numbers, rows))
    first = next((index for index, count in enumerate(counts) if count), 0)
    return first > 0 and len(rows[first - 1]) == len(rows[first]), sum(counts)


def _find_layout(lines: list[str]) -> _Layout:
    filled = [line for line in lines if line.strip()]
    separators = [mark for mark in "\t;|," if 2 * sum(mark in line for line in filled) > len(filled)]
    separator = separators[0] if separators else None
    if len(separators) > 1:
        separator = max(separators, key=lambda mark: _score_separator(_split_lines(filled, mark)))
    rows = _split_lines(lines, separator)
    number_counts = list(map(_count_numbers, rows))
    if not any(number_counts):
        if len(filled) > 1 and _count_known_names(rows[0]):
            return _Layout(separator, ".", rows[0], 1, [])
        raise pd.errors.EmptyDataError("it holds no numbers")
    header_index, first_row = _find_header(rows, number_counts)
    has_commas = any("," in cell and _NUMBER.fullmatch(cell) for row in rows[first_row:] for cell in row)
    decimal = "," if separator != "," and has_commas else "."
    if header_index is None:
        return _Layout(separator, decimal, None, first_row, [])
    header, body = rows[header_index], [row for row in rows[first_row:] if any(row)]
    if all(not any(row[len(header) :]) for row in body):  # a separator ends each row
        header = header + [""] * (max(map(len, body), default=0) - len(header))
    return _Layout(separator, decimal, header, first_row, rows[header_index + 1 : first_row])


def _is_annotation(row: list[str]) -> bool:
    cells = [cell for cell in row if cell]
    if len(cells) > 1 and {cell.lower() for cell in cells[1:]} <= STATUSES:
        return True
    has_unit = any(cell.strip("()[] ").lower() in names.TIME_UNITS for cell in cells)
    unit_count = sum(bool(_UNIT_CELL.fullmatch(cell)) for cell in cells)
    return bool(cells) and not _count_numbers(cells) and (has_unit or unit_count == len(cells))


def _find_header(rows: list[list[str]], number_counts: list[int]) -> tuple[int | None, int]:
    """The indices of the header, if there is one, and of the first row of data.

    Titles are narrower than the table. Of the wide rows of text above the data, the header is the one with
    the most recognised names, or else the last that is not a row of units.
    """
    widths = [sum(map(bool, row)) for row in rows]
    width = np.median([size for size, count in zip(widths, number_counts, strict=True) if count])
    wide = [index for index, size in enumerate(widths) if size >= max(width - 1, min(width, 2))]
    numeric = [index for index in wide if number_counts[index] and widths[index] >= width]
    text = [index for index in wide if not number_counts[index]]
    # Lines such as 'Session,3' may precede the header; a row of only numbers is data.
    is_header_first = text and (
        text[0] < numeric[0] or all(number_counts[i] < widths[i] for i in numeric if i < text[0])
    )
    first = next((index for index in numeric if is_header_first and text[0] < index), numeric[0])
    if text := [index for index in text if index < first]:
        titles = [index for index in text if not (_is_annotation(rows[index]) and index - 1 in text)]
        adjacent = [index for index in titles if all(any(row) for row in rows[index : titles[-1]])]
        header = max(adjacent, key=lambda i: (_count_known_names(rows[i]) * (widths[i] >= width), i))
        first_row = header + 1
        while first_row < first and _is_annotation(rows[first_row]):
            first_row += 1
        return header, first_row
    # Channels may be named by numbers: time,1,2,3, pandas' 0,1,2, or cluster ids in order.
    top, *rest = ([cell for cell in rows[index] if cell] for index in wide)
    first_cells = [cell for cell in rows[first] if cell]
    if number_counts[first] < min((number_counts[index] for index in numeric[1:]), default=0):
        has_ids = len(first_cells) > 3 and _are_rising_ids(first_cells[1:])
        if _count_known_names(first_cells) or has_ids or 2 * number_counts[first] < len(first_cells):
            return first, first + 1
    is_counted = len(top) > 2 and top == [str(index) for index in range(len(top))]
    # Channels with rising baselines would make every row look like ids.
    is_listed = len(top) > 5 and _are_rising_ids(top) and not any(map(_are_rising_ids, rest))
    if is_counted or is_listed:
        return wide[0], wide[0] + 1
    return None, next(index for index, count in enumerate(number_counts) if count)


def _are_rising_ids(row: list[str]) -> bool:
    return all(map(str.isdecimal, row)) and all(int(a) < int(b) for a, b in pairwise(row))
