"""The columns of a table: found by the names that people give them, and read as numbers, times or labels."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lfads_suite.data import convert
from lfads_suite.data.readers.names import TIME_COLUMN_STEMS, parse_name
from lfads_suite.data.readers.settings import Settings, to_list
from lfads_suite.data.readers.time_units import Clock, TimeFormat
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

# Columns within whose values trials may be numbered anew.
BLOCK_STEMS = ("session", "run", "block", "condition", "stimulus")


def find_column(table: pd.DataFrame, stems: Sequence[str]) -> str | None:
    """Return the first column with one of `stems`, in their order of preference."""
    by_stem = {parse_name(name)[0]: name for name in reversed(table.columns.tolist())}
    return next((by_stem[stem] for stem in stems if stem in by_stem), None)


def find_time_column(table: pd.DataFrame) -> str | None:
    return find_column(table, TIME_COLUMN_STEMS)


def match_column(table: pd.DataFrame, name: str, required: bool = True) -> str | None:
    """Return the column that a setting calls `name`. Case, spacing and units are ignored."""
    column = name if name in table else find_column(table, [parse_name(name)[0]])
    if column is None and required:
        raise UserError(f"There is no column '{name}'. The columns are: {format_columns(table)}.")
    return column


def find_field(table: pd.DataFrame, field: str, settings: Settings, stems: Sequence[str] = ()) -> list[str]:
    """Return the columns that `settings.fields` names for `field`, or else the first with one of `stems`."""
    key = f"fields.{field}"
    columns = settings.apply(key, lambda names: [match_column(table, name) for name in to_list(names)])
    return to_list(find_column(table, stems) if columns is None else columns)


def format_columns(table: pd.DataFrame) -> str:
    return ", ".join(table.columns[:40])


def has_header(table: pd.DataFrame) -> bool:
    """Return whether the columns have other names than their indices."""
    return list(table) != [str(index) for index in range(table.shape[1])]


def is_text(column: pd.Series) -> bool:
    """Whether most cells are not numbers. A column of numbers with a few bad cells is not text."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    cells = column.dropna().head(200).astype(str)
    return not cells.str.fullmatch(r"\W?\d[\d.,' ]*(e[-+]?\d+)?\W?", case=False).mean() >= 0.5


def get_numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    if table[column].dtype.kind in "biuf":
        return table[column].to_numpy(np.float64, na_value=np.nan)
    try:
        values = pd.to_numeric(table[column].astype(object), errors="coerce")
    except (TypeError, ValueError):
        raise UserError(f"Column '{column}' does not hold one number a row. Choose another.") from None
    for line in table.index[values.isna() & table[column].notna()][:1]:
        raise UserError(
            f"Line {line} has '{table[column][line]}' in column '{column}', where a number is needed. "
            "Write plain numbers with no units or thousands separators, or leave the cell empty."
        )
    return values.to_numpy(np.float64, na_value=np.nan)


def get_matrix(table: pd.DataFrame, columns: list[str]) -> np.ndarray:
    selected = table[columns]
    with np.errstate(over="ignore"):
        if all(dtype.kind in "biuf" for dtype in selected.dtypes):
            return selected.to_numpy(np.float32, na_value=np.nan)
        return np.array([get_numbers(table, column) for column in columns], np.float32).T


def get_time_format(table: pd.DataFrame) -> TimeFormat:
    return table.attrs.get("time_format", TimeFormat())


def get_ticks(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column of times in its own unit, with NaN for infinite ones."""
    return np.nan_to_num(get_numbers(table, column), nan=np.nan, posinf=np.nan, neginf=np.nan)


def get_seconds(table: pd.DataFrame, column: str, clock: Clock) -> np.ndarray:
    return clock.to_seconds(column, get_ticks(table, column), get_time_format(table))


def check_filled(table: pd.DataFrame, column: str) -> None:
    for line in table.index[table[column].isna()][:1]:
        raise UserError(f"Line {line} has nothing in column '{column}'. Fill it in or remove the line.")


def _fold_label(text: str) -> str:
    """A form that spellings of one word share. Single letters keep their case, which often has a meaning."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")
    return folded if len(text) > 1 else text


def encode_labels(table: pd.DataFrame, *columns: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and the index among them of each row's. Empty text is ''.

    The labels of several columns are joined with '-'. Words that differ only in case are one label.
    """
    codes, labels = pd.factorize(table[columns[0]], use_na_sentinel=False)
    if pd.api.types.is_numeric_dtype(labels := pd.Index(np.asarray(labels))):
        labels = convert.to_labels(columns[0], labels.to_numpy(), len(labels))
    else:
        cells = [cell.decode() if isinstance(cell, bytes) else cell for cell in labels]
        texts = ["" if pd.isna(cell) else str(cell) for cell in cells]
        spellings: dict[str, str] = {}
        for index in np.argsort(-np.bincount(codes), kind="stable"):
            text = texts[index]
            texts[index] = spellings.setdefault(_fold_label(text), text)
            if texts[index] != text:
                logger.warning("Column '%s': reading '%s' as '%s'.", columns[0], text, texts[index])
        labels = np.array(texts, str)
    if len(columns) > 1:
        other_labels, other_codes = encode_labels(table, *columns[1:])
        codes, pairs = pd.factorize(codes * len(other_labels) + other_codes)
        first, second = np.divmod(pairs, len(other_labels))
        labels = np.array([f"{a}-{b}" for a, b in zip(labels[first], other_labels[second], strict=True)])
    labels, indices = np.unique(labels, return_inverse=True)
    return labels, indices[codes]


def get_labels(table: pd.DataFrame, *columns: str) -> np.ndarray:
    labels, codes = encode_labels(table, *columns)
    return labels[codes]


def find_grouping_columns(table: pd.DataFrame, column: str, stems: Sequence[str]) -> list[str]:
    """Return the columns with one of `stems` that take several values for one value of `column`."""
    candidates = [name for stem in stems if (name := find_column(table, [stem])) and name != column]
    return [
        name
        for name in candidates
        if pd.Series(encode_labels(table, name)[1]).groupby(table[column].to_numpy()).nunique().max() > 1
    ]


def qualify_trials(table: pd.DataFrame, columns: list[str], are_rows_samples: bool = False) -> list[str]:
    """Return `columns` of trial numbers, after the blocks or conditions within which they are numbered.

    If `are_rows_samples`, a column that changes from one row of a trial to the next is a signal instead.
    """
    if len(columns) != 1:
        return columns
    qualifiers = find_grouping_columns(table, columns[0], BLOCK_STEMS)
    if are_rows_samples:
        is_same_trial = np.diff(encode_labels(table, *columns)[1]) == 0
        qualifiers = [
            name for name in qualifiers if not np.diff(encode_labels(table, name)[1])[is_same_trial].any()
        ]
    return [*qualifiers, *columns]
