"""HDF5, NPZ and NPY files as catalogues of named arrays that are not read until they are indexed.

An entry has `shape`, `dtype` and NumPy's indexing by slices, or is a list of ndarrays: a MATLAB cell array.
"""

import math
import re
import shutil
import struct
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from lfads_suite.data import convert
from lfads_suite.data.lazy import BLOCK_VALUES, check_declared_size, check_fits_in_memory
from lfads_suite.errors import UserError

Catalog = dict[str, Any]
Opener = Callable[[], tuple[IO[bytes], int]]  # returns a file and the offset of an array's content in it

COPY_BYTES = 1 << 16  # inflating holds several buffers of this size at once
_LOCK_ERROR = re.compile("unable to lock|locking flag", re.IGNORECASE)


class Unreadable:
    """An entry that raises its error only when it is used."""

    shape, dtype = (), np.dtype(object)

    def __init__(self, message: str):
        self.message = message

    def __getitem__(self, index: Any) -> np.ndarray:
        raise UserError(self.message)


def isolate_errors(name: str, open_entry: Callable[..., Any], *arguments: Any) -> Any:
    """Return `open_entry(*arguments)`, or Unreadable if that fails, so that an unused entry blocks nothing."""
    try:
        return open_entry(*arguments)
    except UserError as error:
        return Unreadable(str(error))
    except Exception as error:  # each library has its own errors for a damaged entry
        return Unreadable(f"{name} is truncated or damaged ({type(error).__name__}: {str(error)[:300]}).")


def open_hdf5_file(path: Path, open_files: ExitStack) -> h5py.File:
    """Open `path` for reading until `open_files` is closed.

    HDF5 refuses a file that this process has open with other locking, so locks are disabled only if they fail.
    """
    try:
        return open_files.enter_context(h5py.File(path, "r"))
    except OSError as error:
        if isinstance(error, BlockingIOError) or not _LOCK_ERROR.search(str(error)):
            raise
    return open_files.enter_context(h5py.File(path, "r", locking=False))


def walk_hdf5(file: h5py.File, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the node of every group and dataset outside the `skipped` paths.

    Unlike `visititems`, this follows links to arrays and to other files.
    """
    visited, pending = {file["/"]}, [("", file["/"])]
    while pending:
        prefix, group = pending.pop(0)
        for key in group:
            node = None if prefix + key in skipped else isolate_errors(key, group.get, key)
            if isinstance(node, h5py.Group):
                # The target of a soft link is found under its own name.
                if node in visited or isinstance(group.get(key, getlink=True), h5py.SoftLink):
                    continue
                visited.add(node)
                pending.append((f"{prefix}{key}.", node))
            if node is not None:
                yield prefix + key, node


def open_hdf5(path: Path, open_files: ExitStack) -> Catalog:
    file = open_hdf5_file(path, open_files)
    catalog = {name: isolate_errors(name, _read_attribute, file, name) for name in file.attrs}
    entries: dict[h5py.Dataset, Any] = {}  # so that all links to one array give one entry
    for name, node in walk_hdf5(file):
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            catalog[name] = entries.setdefault(node, isolate_errors(name, _open_dataset, name, node))
    return catalog


def _read_attribute(file: h5py.File, name: str) -> np.ndarray:
    return np.asarray(file.attrs[name])


def _open_dataset(name: str, dataset: h5py.Dataset) -> Any:
    check_declared_size(name, dataset.shape)
    is_ragged = h5py.check_vlen_dtype(dataset.dtype) not in (None, str, bytes)
    return list(load_entry(name, dataset).ravel()) if is_ragged else dataset


def open_npy(path: Path) -> "DiskArray":
    with path.open("rb") as file:
        return _open_npy_stream(path.name, file, path.stat().st_size, lambda: (path.open("rb"), 0))


def open_npz(path: Path) -> Catalog:
    catalog: Catalog = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                name = member.filename.removesuffix(".npy").replace("/", ".")
                opener = partial(_open_member, path, member)
                with archive.open(member) as file:
                    catalog[name] = isolate_errors(
                        name, _open_npy_stream, name, file, member.file_size, opener
                    )
    return catalog


def _open_npy_stream(name: str, file: IO[bytes], byte_count: int, opener: Opener) -> "DiskArray":
    """Return the array whose NPY header `file` begins with, and which `opener` opens again when it is read."""
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # about headers written by Python 2
        shape, fortran, dtype = read_header(file)
    check_declared_size(name, shape)
    if not dtype.hasobject and file.tell() + math.prod(shape) * dtype.itemsize > byte_count:
        raise UserError(f"{name} declares shape {list(shape)} but is truncated. Copy or save the file again.")
    return DiskArray(name, shape, dtype, opener, file.tell(), "F" if fortran else "C")


def load_entry(name: str, entry: Any) -> Any:
    """A whole entry, in its own type."""
    if isinstance(entry, list | np.ndarray):
        return entry
    check_fits_in_memory(name, math.prod(entry.shape) * entry.dtype.itemsize, "The file may be damaged.")
    return np.asarray(entry[()])


def load_number(name: str, catalog: Catalog) -> float:
    return convert.to_number(name, load_entry(name, catalog[name]))


def load_labels(name: str, entry: Any) -> np.ndarray:
    """Return an entry that labels trials or channels. A cell that holds several values gives them as text."""
    if isinstance(entry, list):
        if all(cell.size <= 1 for cell in entry):
            return np.array([cell.item() if cell.size else np.nan for cell in entry])
        return np.array([" ".join(map(str, cell.ravel())) for cell in entry])  # a target's position, say
    values = load_entry(name, entry)
    if values.dtype.kind in "OS":
        values = convert.to_labels(name, values.ravel(), values.size).reshape(values.shape)
    return np.char.rstrip(values) if values.dtype.kind == "U" else values  # MATLAB pads rows of text


def unpack_dataset(dataset: h5py.Dataset) -> "DiskArray":
    """A temporary contiguous copy. Windows read from compressed chunks would each inflate megabytes."""

    def copy() -> tuple[IO[bytes], int]:
        file = _create_temporary_file(dataset.nbytes)
        step = count_rows_per_read(dataset, 0)
        for start in range(0, len(dataset), step):
            file.write(dataset[start : start + step].data)
        file.flush()
        return file, 0

    return DiskArray(dataset.name, dataset.shape, dataset.dtype, copy)


def count_rows_per_read(entry: Any, axis: int) -> int:
    """Whole chunks along `axis`, so that none is inflated twice, unless that takes much memory."""
    chunks = getattr(entry, "chunks", None)
    row = max(1, math.prod(entry.shape) // max(1, entry.shape[axis]))
    return max(1, min(chunks[axis], 8 * BLOCK_VALUES // row)) if chunks else 1


@dataclass(eq=False)
class DiskArray:
    """Raw values in a file. Each read maps and unmaps it, so that pages read earlier are not held."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    opener: Opener
    header_size: int = 0
    order: Any = "C"

    @cached_property
    def _location(self) -> tuple[IO[bytes], int]:
        file, start = self.opener()
        weakref.finalize(self, file.close)
        return file, start + self.header_size

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.dtype.hasobject:
            raise UserError(
                f"{self.name} holds pickled Python objects, which are never loaded because they can run "
                "code. Save plain arrays: text with astype(str), and unequal trials padded with NaN."
            )
        if 0 in self.shape or not self.dtype.itemsize:
            return np.zeros(self.shape, self.dtype)[index]
        file, offset = self._location
        mapped = np.memmap(file, self.dtype, "r", offset, self.shape or (1,), self.order)
        return np.array(mapped.reshape(self.shape)[index])


def _open_member(path: Path, member: zipfile.ZipInfo) -> tuple[IO[bytes], int]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as source:
        if member.compress_type != zipfile.ZIP_STORED:
            copy = _create_temporary_file(member.file_size)
            shutil.copyfileobj(source, copy, COPY_BYTES)
            copy.flush()
            return copy, 0
        while source.read(BLOCK_VALUES):  # reading to the end verifies the checksum
            pass
    file = path.open("rb")
    file.seek(member.header_offset + 26)  # the lengths of the name and extra field end the 30-byte header
    return file, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _create_temporary_file(byte_count: int) -> IO[bytes]:
    directory = tempfile.gettempdir()
    if byte_count > shutil.disk_usage(directory).free:
        raise UserError(
            f"Unpacking it needs {byte_count / 1e9:.1f} GB, more than is free in {directory}. "
            "Set TMPDIR to a larger disk, or save it uncompressed."
        )
    return tempfile.TemporaryFile()
