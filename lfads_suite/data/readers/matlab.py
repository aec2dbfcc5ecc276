"""MATLAB files as catalogues. Struct fields are joined with dots; a cell or struct array gives lists."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from lfads_suite.data.lazy import check_declared_size, check_fits_in_memory
from lfads_suite.data.readers.containers import (
    Catalog,
    Unreadable,
    isolate_errors,
    load_entry,
    open_hdf5_file,
)
from lfads_suite.errors import UserError

MAX_DEPTH = 16
SMALL_VALUES = 1 << 16
# MATLAB stores numbers in place of an object that only MATLAB can follow.
_OBJECT = Unreadable(
    "is a MATLAB string, table or other object, which only MATLAB can read. "
    "Save it as a plain array, with cellstr, char or table2array."
)


def open_matlab(path: Path, open_files: ExitStack) -> Catalog:
    if h5py.is_hdf5(path):
        file = open_hdf5_file(path, open_files)
        return _flatten(_read_members(file, "", 0))
    tree: dict[str, Any] = {}
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # SciPy's are about objects
        listed = []
        with suppress(TypeError):  # it cannot list a file that holds one
            listed = scipy.io.whosmat(stream)
        for name, shape, matlab_class in listed:
            if error := isolate_errors(name, _check_size, name, shape, matlab_class):
                tree[name] = error
        names = [name for name, *_ in listed if name not in tree] if tree else None
        variables = scipy.io.loadmat(stream, variable_names=names)
    for name, value in variables.items():
        if name == "None" and isinstance(value, scipy.io.matlab.MatlabOpaque):
            name = value["s0"][0].decode()
        if not name.startswith("__"):
            tree[name] = isolate_errors(name, _convert_v5, value)
    return _flatten(tree)


def _check_size(name: str, shape: tuple[int, ...], matlab_class: str) -> None:
    check_declared_size(name, shape)
    if matlab_class != "sparse":
        byte_count = math.prod(shape) * (1 if matlab_class.endswith(("int8", "logical")) else 8)
        check_fits_in_memory(name, byte_count, "Save it with -v7.3 and set data.memory_gb.")


def _read_members(group: h5py.Group, variable: str, depth: int) -> dict[str, Any]:
    return {
        key: isolate_errors(key, _convert_v73, variable or key, node, depth)
        for key, node in group.items()
        if key[0] != "#"
    }


class _Sparse:
    """A sparse matrix that is made dense a slice at a time."""

    def __init__(self, matrix: Any):
        matrix.check_format(full_check=True)
        self.shape, self.dtype = matrix.shape, matrix.dtype
        self._matrix = matrix

    def __getitem__(self, index: Any) -> np.ndarray:
        if index and index[0] != slice(None):
            self._matrix = self._matrix.tocsr()
        return (self._matrix[index] if index else self._matrix).toarray()


class _Reversed:
    """v7.3 files store each array with its axes in reverse order."""

    def __init__(self, dataset: h5py.Dataset):
        self.shape, self.dtype = dataset.shape[::-1], dataset.dtype
        self.chunks = dataset.chunks and dataset.chunks[::-1]
        self.dataset = dataset

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self.dataset[(*index, *[slice(None)] * (len(self.shape) - len(index)))[::-1]].T


def _convert_v5(value: Any) -> Any:
    """Structs become dicts and cell arrays lists; a struct array is a dict of lists."""
    if type(value) is np.ndarray and value.dtype.kind in "biufU":
        return value
    if scipy.sparse.issparse(value):
        return _Sparse(value.tocsc())
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        return _OBJECT
    if not isinstance(value, np.ndarray):
        return np.empty(0)
    if value.dtype.names:
        cells = {name: _convert_cells(value[name], _convert_v5) for name in value.dtype.names}
        return {name: values[0] for name, values in cells.items()} if value.size == 1 else cells
    return _convert_cells(value, _convert_v5) if value.dtype == object else value


def _convert_v73(name: str, node: Any, depth: int) -> Any:
    """`name` is the variable's. Asking a cell for its own would search the whole file each time."""
    if depth > MAX_DEPTH:
        raise UserError(
            f"Its cells or structs are nested more than {MAX_DEPTH} deep. Save the arrays on their own."
        )
    if isinstance(node, h5py.Group):
        if "MATLAB_sparse" not in node.attrs:
            return _read_members(node, name, depth + 1)
        data, rows, starts = [load_entry(key, node.get(key, np.empty(0))) for key in ("data", "ir", "jc")]
        shape = (int(node.attrs["MATLAB_sparse"]), len(starts) - 1)
        check_declared_size(name, shape)
        return _Sparse(scipy.sparse.csc_array((data, np.asarray(rows, int), np.asarray(starts, int)), shape))
    check_declared_size(name, node.shape)
    if h5py.check_ref_dtype(node.dtype):
        file, references = node.file, load_entry(name, node).T
        return _convert_cells(references, lambda reference: _convert_v73(name, file[reference], depth + 1))
    if node.dtype.kind == "u":  # what is not a number is stored as unsigned integers
        attributes = node.attrs
        if "MATLAB_object_decode" in attributes:
            return _OBJECT
        if "MATLAB_empty" in attributes and attributes["MATLAB_empty"]:
            return np.empty(0)
        if node.dtype.itemsize > 1 and attributes.get("MATLAB_class") in (b"char", "char"):
            # Text runs along the second axis.
            codes = np.moveaxis(np.atleast_2d(load_entry(name, node).T), 1, -1)
            return np.array(["".join(map(chr, row)) for row in codes.reshape(-1, codes.shape[-1])])
    # Cells are read at once, since each open dataset takes more memory than most of them hold.
    return load_entry(name, node).T if depth and node.size < SMALL_VALUES else _Reversed(node)


def _convert_cells(cells: np.ndarray, convert: Callable[[Any], Any]) -> list:
    """A vector of cells is a list, and a matrix a list of its rows."""
    if cells.squeeze().ndim > 1:
        return [_convert_cells(row, convert) for row in cells.squeeze()]
    return [convert(cell) for cell in cells.ravel()]


def _flatten(tree: dict[str, Any], prefix: str = "") -> Catalog:
    catalog: Catalog = {}
    for key, value in tree.items():
        name = prefix + key
        if isinstance(value, list) and all(type(cell) is np.ndarray for cell in value):
            catalog[name] = value
        elif isinstance(value := _to_struct(value), dict):
            catalog |= _flatten(value, f"{name}.")
        elif error := _find_unreadable(value):
            catalog[name] = Unreadable(f"{name} {error.message}") if error is _OBJECT else error
        else:
            catalog[name] = [_to_array(name, cell) for cell in value] if isinstance(value, list) else value
    return catalog


def _to_struct(value: Any) -> Any:
    """Cells that hold structs, at any depth, become one struct that holds cells."""
    if not isinstance(value, list):
        return value
    structs = [cell if isinstance(cell, dict) else {} for cell in map(_to_struct, value)]
    members = dict.fromkeys(member for struct in structs for member in struct)
    return {member: [struct.get(member, np.empty(0)) for struct in structs] for member in members} or value


def _find_unreadable(value: Any) -> Unreadable | None:
    if isinstance(value, list):
        return next(filter(None, map(_find_unreadable, value)), None)
    return value if isinstance(value, Unreadable) else None


def _to_array(name: str, cell: Any) -> np.ndarray:
    """A cell that holds further cells, such as one trial's spike trains, becomes an object array."""
    if isinstance(cell, dict):
        return np.empty(0)
    if not isinstance(cell, list):
        return load_entry(name, cell)
    return np.fromiter((_to_array(name, item) for item in cell), object, len(cell))
