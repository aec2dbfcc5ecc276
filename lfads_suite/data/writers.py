"""Writing model outputs and recordings. Files appear whole or not at all, and are never overwritten."""

import importlib.util
import math
import os
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lfads_suite.data.chunks import Chunk, Chunks, gather, is_series, iterate_row_slices
from lfads_suite.data.lazy import check_fits_in_memory, iterate_row_blocks
from lfads_suite.data.recording import (
    COLUMN_FIELDS,
    SCALAR_FIELDS,
    TRIAL_FIELDS,
    UNNAMED,
    Recording,
    find_observed_bins,
)
from lfads_suite.errors import UserError, make_missing_extra_error
from lfads_suite.files import check_path_absent, check_path_writable, write_atomically

FORMAT_VERSION = 1
MAT_VARIABLE_BYTES = 2**31 - 1024
SPARSE_FRACTION = 0.75  # if fewer of the bins hold data, the file is laid out so that NaN takes no space
HDF5_CHUNK_VALUES = 2**13


def check_output_path(path: str | os.PathLike) -> Path:
    """Return the path of an output file. Raise a `UserError` if it cannot be written."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"Cannot write {path}: end its name with one of {', '.join(_WRITERS)}.")
    if path.suffix.lower() == ".nwb" and not importlib.util.find_spec("pynwb"):
        raise make_missing_extra_error("Writing NWB", "nwb")
    check_path_writable(path)
    return path


def write_output(
    path: str | os.PathLike, recording: Recording, chunks: Chunks, metadata: dict[str, Any] | None = None
) -> None:
    """Write model outputs to a new file at `path`, beside the ids and the clock of `recording`.

    `chunks` are consecutive along the first axis: trials, or time for a continuous recording. `metadata` holds
    further labels, such as the mode; those that are None are left out.
    """
    _write(path, recording, chunks, _get_labels(recording, metadata))


def write_recording(path: str | os.PathLike, recording: Recording) -> None:
    """Store a recording in the native layout, which `read` gives back."""
    if Path(path).suffix.lower() == ".nwb":
        raise UserError(f"The native layout is written as HDF5, NPZ or MAT. Change the suffix of {path}.")
    # The file states the lag that its behaviour already has, so that a checkpoint's lag is not applied twice.
    lag = {"behavior_lag_s": recording.read_settings.get("behavior_lag_s")}
    series, labels = recording.series(), _get_labels(recording, lag)
    if recording.session == UNNAMED:  # so that it takes the file's name
        del labels["session"]
    if not recording.has_channel_ids:
        del labels["channel_id"]
    chunks = (
        {name: values[rows] for name, values in series.items()}
        for rows in iterate_row_blocks(recording.neural)
    )
    _write(path, recording, chunks, labels)


def _get_labels(recording: Recording, metadata: dict[str, Any] | None = None) -> Chunk:
    values = {name: getattr(recording, name) for name in TRIAL_FIELDS + COLUMN_FIELDS + SCALAR_FIELDS}
    values |= (metadata or {}) | {"format_version": FORMAT_VERSION}
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def _is_sparse(recording: Recording) -> bool:
    """Return whether many bins are padding, or (judged on a sample) lie in pauses of a continuous recording."""
    if not recording.continuous:
        return bool(recording.lengths.mean() < SPARSE_FRACTION * recording.n_bins)
    sample = recording.neural[np.linspace(0, recording.n_bins - 1, 32).astype(int)]
    return bool(find_observed_bins(sample).mean() < SPARSE_FRACTION)


def _write(path: str | os.PathLike, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    path = check_output_path(path)
    try:
        with write_atomically(path) as temporary_path:
            _WRITERS[path.suffix.lower()](temporary_path, recording, chunks, labels)
            check_path_absent(path)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error}. Check the free space and permissions.") from error


def create_hdf5(path: Path) -> h5py.File:
    """A new file that does not hold small writes back: on a full disk those would fail unseen, then crash."""
    # No other process knows the file's temporary name, and some file systems have no locks.
    h5py.File(path, "w", track_order=True, locking=False).close()
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 1, 0, 0.75)  # no chunk cache
    access.set_file_locking(False, False)
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, access))


def fill_group(
    group: h5py.Group, recording: Recording, chunks: Chunks, metadata: dict[str, Any] | None = None
) -> None:
    """Write what `write_output` writes, into `group` of an open HDF5 file."""
    _fill_group(group, recording, chunks, _get_labels(recording, metadata))


def _fill_group(group: h5py.Group, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    for name, value in labels.items():
        text = value.dtype.kind == "U"
        group.create_dataset(
            name, data=value.tolist() if text else value, dtype=h5py.string_dtype() if text else None
        )
    row_count, is_sparse = len(recording.neural), _is_sparse(recording)
    for name, rows, values in iterate_row_slices(chunks, row_count):
        shape = (row_count, *values.shape[1:])
        if is_sparse and is_series(values, recording) and values.dtype.kind == "f" and values.size:
            if name not in group:
                chunk_shape = _get_chunk_shape(recording, shape)
                group.create_dataset(name, shape, values.dtype, chunks=chunk_shape, fillvalue=np.nan)
            _write_without_padding(group[name], rows, values, recording.continuous)
        else:
            if name not in group:
                group.create_dataset(name, shape, values.dtype)
            group[name][rows] = values


def _get_chunk_shape(recording: Recording, shape: tuple[int, ...]) -> tuple[int, ...]:
    columns = shape[1 if recording.continuous else 2 :]
    bin_count = max(1, HDF5_CHUNK_VALUES // math.prod(columns))
    if recording.continuous:
        return (min(bin_count, recording.n_bins), *columns)
    return (1, min(bin_count, math.ceil(np.median(recording.lengths) / 4)), *columns)


def _write_without_padding(dataset: h5py.Dataset, rows: slice, values: np.ndarray, continuous: bool) -> None:
    """Skip leading and trailing NaN bins. HDF5 stores no chunk for them, and reads back the fill value."""
    for index, series in enumerate([values] if continuous else values):
        bins = np.flatnonzero(~np.isnan(series).all(axis=tuple(range(1, series.ndim))))
        if len(bins):
            start, stop = bins[0], bins[-1] + 1
            in_time = np.s_[rows.start + start : rows.start + stop]
            dataset[in_time if continuous else np.s_[rows.start + index, start:stop]] = series[start:stop]


def _write_hdf5(path: Path, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    with create_hdf5(path) as file:
        _fill_group(file, recording, chunks, labels)


def _write_npz(path: Path, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    """An archive takes one array at a time, so they grow side by side in nameless files."""
    row_count, spools = len(recording.neural), {}
    compression = zipfile.ZIP_DEFLATED if _is_sparse(recording) else zipfile.ZIP_STORED
    with ExitStack() as stack, zipfile.ZipFile(path, "w", compression, compresslevel=4) as archive:
        for name, _, values in iterate_row_slices(chunks, row_count):
            if name not in spools:
                spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                shape = (row_count, *values.shape[1:])
                header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(spools[name], header)
            spools[name].write(np.ascontiguousarray(values).data)
        for name, spool in spools.items():
            with spool, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                spool.seek(0)
                shutil.copyfileobj(spool, member)
        for name, value in labels.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)


def _write_mat(path: Path, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    import scipy.io

    def check(name: str, n_bytes: int) -> None:
        hint = "Write .h5 instead, which MATLAB opens with h5read."
        if n_bytes > MAT_VARIABLE_BYTES:
            raise UserError(f"{name} takes {n_bytes / 1e9:.1f} GB, too much for a .mat file. {hint}")
        check_fits_in_memory(name, 2 * n_bytes, hint)  # SciPy copies each array into MATLAB's order

    # Text goes into cell arrays, which need no padding.
    cells = {name: v.astype(object) for name, v in labels.items() if v.dtype.kind == "U" and v.ndim}
    arrays = gather(chunks, len(recording.neural), check) | labels | cells
    with path.open("wb") as file:
        scipy.io.savemat(
            file, arrays, oned_as="column", long_field_names=True, do_compression=_is_sparse(recording)
        )


def _write_nwb(path: Path, recording: Recording, chunks: Chunks, labels: Chunk) -> None:
    from lfads_suite.data.nwb_writer import write_nwb

    with create_hdf5(path) as file:
        write_nwb(file, recording, chunks, labels)


_WRITERS = {
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
    ".npz": _write_npz,
    ".mat": _write_mat,
    ".nwb": _write_nwb,
}
