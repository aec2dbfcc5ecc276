"""Turning what users pass into the arrays that a Recording holds, or saying why that cannot be done."""

from typing import Any

import numpy as np

from lfads_suite.data.lazy import Array, LazyArray, check_fits_in_memory, iterate_row_blocks
from lfads_suite.errors import UserError


def to_numpy(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor, without importing torch
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    elif hasattr(value, "toarray"):
        value = value.toarray()
    elif np.ma.isMaskedArray(value) and value.dtype.kind in "biuf":
        value = np.ma.filled(value.astype(np.float32), np.nan)
    try:
        return np.asarray(value)
    except ValueError:
        raise UserError(f"{name} has rows of unequal length. Give an array, or a list of trials.") from None


def to_series(name: str, value: Any) -> Array:
    """A C-order float32 array with no infinities. Lazy arrays, and arrays already so, are not copied."""
    in_memory = any(hasattr(value, method) for method in ("__array__", "toarray"))
    if isinstance(value, LazyArray) or (hasattr(value, "shape") and not in_memory):
        return value
    array = to_real(name, to_numpy(name, value))
    if array.dtype != np.float32 or not array.flags.c_contiguous:
        check_fits_in_memory(name, 4 * array.size, "Save it as HDF5 and read that with memory_gb set.")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    check_no_infinities(name, array)
    return array


def check_no_infinities(name: str, array: Array) -> None:
    if any(np.isinf(array[rows]).any() for rows in iterate_row_blocks(array)):
        raise UserError(f"{name} holds infinite values, or values beyond float32. Mark missing ones as NaN.")


def unpack_tables(name: str, value: Any) -> tuple[Any, list[str] | None]:
    """Return `value` and its column names, if it is a DataFrame or a list of them with named columns.

    The columns of every DataFrame in a list are put in the order of the first.
    """
    tables = value if isinstance(value, list | tuple) else [value]
    if not tables or not all(hasattr(table, "columns") and hasattr(table, "iloc") for table in tables):
        return value, None
    names = list(tables[0].columns)
    # Integers are unit ids, unless they are the default labels.
    are_ids = name == "neural" and tables[0].columns.dtype.kind in "iu" and names != list(range(len(names)))
    if not (are_ids or all(isinstance(column, str) for column in names)) or len(set(names)) < len(names):
        return value, None
    for index, table in enumerate(tables):
        if different := set(table.columns) ^ set(names):
            raise UserError(
                f"{name}: trials 0 and {index} differ in the columns {sorted(map(str, different))}."
            )
    return ([table[names] for table in tables] if tables is value else value), names


def is_trial_list(value: Any, *trial_ndims: int) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)
    return is_list and len(value) > 0 and to_numpy("A trial", value[0]).ndim in trial_ndims


def pad_trials(name: str, trials: Any, n_bins: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """[time, k] or [time] trials to a NaN-padded [trial, time, k] array and the lengths."""
    arrays = [to_real(name, to_numpy(name, trial)) for trial in trials]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    for index, array in enumerate(arrays):
        if array.ndim != 2 or array.shape[1] != arrays[0].shape[1]:
            raise UserError(
                f"Trial {index} of {name} has shape {array.shape} and trial 0 has {arrays[0].shape}. "
                "Each trial must be [time, channel], with the same channels."
            )
    lengths = np.array([len(array) for array in arrays], np.int64)
    shape = (len(arrays), max(n_bins, int(lengths.max())), arrays[0].shape[1])
    check_fits_in_memory(name, 4 * np.prod(shape, dtype=float), "Drop or split the longest trials.")
    padded = np.full(shape, np.nan, np.float32)
    with np.errstate(over="ignore"):
        for row, array in zip(padded, arrays, strict=True):
            row[: len(array)] = array
    return padded, lengths


def to_labels(name: str, value: object, size: int) -> np.ndarray:
    """[size] numbers or strings, from a row, a column or a scalar."""
    array = to_numpy(name, value)
    if array.size != size or array.squeeze().ndim > 1:
        expected = "one value" if size == 1 else f"a list of {size} values"
        raise UserError(f"{name} has shape {array.shape}. It must be {expected}.")
    array = array.reshape(size)
    if array.dtype.kind in "OST":
        array = np.array([x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.tolist()])
    if array.dtype.kind not in "biuf":
        return array.astype(str)
    if array.dtype.kind == "f" and np.all(np.abs(array) < 2**53) and np.all(array == np.rint(array)):
        return array.astype(np.int64)  # MATLAB saves ids as doubles
    return array.astype(array.dtype.newbyteorder("="))


def to_numbers(name: str, value: object, size: int) -> np.ndarray:
    array = to_real(name, to_labels(name, value, size))
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds NaN or infinite values. Give finite numbers.")
    return array.astype(np.float64)


def to_number(name: str, value: object) -> float:
    array = to_labels(name, value, 1)
    if array.dtype == np.float32 and np.isfinite(array[0]):
        return float(str(array[0]))  # through its shortest decimal form, 0.02 is not 0.0199999995
    return float(to_numbers(name, array, 1)[0])


def to_text(name: str, value: object) -> str:
    return str(to_labels(name, value, 1)[0])


def to_integers(name: str, value: object, size: int) -> np.ndarray:
    array = to_numbers(name, value, size)
    if np.any(array != np.rint(array)):
        raise UserError(f"{name} holds fractions. Give it in whole bins.")
    return array.astype(np.int64)


def to_mask(name: str, value: object, size: int) -> np.ndarray:
    array = to_numpy(name, value)
    if array.size != size or not np.isin(array, (0, 1)).all():
        raise UserError(
            f"{name} must be true or false for each of the {size} channels, not a list of indices."
        )
    return array.reshape(size).astype(bool)


def to_real(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O":
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError):
            pass
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} holds values of type {array.dtype}. It must hold real numbers.")
    return array
