"""Opening a path as a catalogue: array files, and directories of them such as Kilosort's and suite2p's."""

import logging
import re
from pathlib import Path

import h5py
import numpy as np

from lfads_suite.data.readers.containers import (
    Catalog,
    isolate_errors,
    load_entry,
    open_hdf5,
    open_npy,
    open_npz,
)
from lfads_suite.data.readers.contents import format_listing
from lfads_suite.data.readers.settings import Settings
from lfads_suite.data.readers.time_units import TimeFormat
from lfads_suite.errors import UserError

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
CLUSTER_LABELS = "cluster_*.tsv"  # the entry for the labels of Kilosort and phy
SUITE2P_TRACES = ("spks", "F", "Fneu")


def open_catalog(path: Path, settings: Settings) -> tuple[Catalog, TimeFormat]:
    """Return the named arrays at `path`, and what its format says about their times."""
    if path.is_dir():
        return _open_directory(path, settings)
    match path.suffix.lower():
        case ".mat":
            from lfads_suite.data.readers.matlab import open_matlab

            return open_matlab(path, settings.open_files), TimeFormat(first_index=1)
        case ".npy":
            return {"array": open_npy(path)}, TimeFormat()
        case ".npz":
            return open_npz(path), TimeFormat()
        case suffix if suffix in (".h5", ".hdf5", ".hdf", ".nwb") or h5py.is_hdf5(path):
            return open_hdf5(path, settings.open_files), TimeFormat()
    raise UserError(
        "Its format is not known. Use .h5, .npz, .npy, .mat, .nwb, .csv, .tsv, or a directory of .npy files. "
        "Save a spreadsheet as 'CSV UTF-8'. Pickles are never loaded, because they can run code."
    )


def _open_arrays(directory: Path, prefix: str = "") -> Catalog:
    paths = sorted(directory.glob("*.npy"))
    catalog = {path.stem: isolate_errors(path.name, open_npy, path) for path in paths}
    for trace in [name for name in SUITE2P_TRACES if len(getattr(catalog.get(name), "shape", ())) == 2][:1]:
        catalog.setdefault("iscell", np.ones(catalog[trace].shape[0]))  # without curation, all are cells
        if catalog["iscell"].shape[:1] != catalog[trace].shape[:1]:
            raise UserError(
                f"iscell.npy has shape {list(catalog['iscell'].shape)} and {trace}.npy has "
                f"{catalog[trace].shape[0]} regions. Export them again."
            )
    return {prefix + name: entry for name, entry in catalog.items()}


def _open_directory(directory: Path, settings: Settings) -> tuple[Catalog, TimeFormat]:
    catalog = _open_arrays(directory)
    if "spike_times" in catalog and catalog["spike_times"].dtype.kind in "iu":
        return _add_kilosort_files(directory, catalog, settings)
    if "iscell" not in catalog:
        # suite2p's interface saves the curation of several planes in `combined` only.
        for pattern in ("combined", "suite2p/combined", "plane*", "suite2p/plane*"):
            planes = [path for path in directory.glob(pattern) if "iscell" in _open_arrays(path)]
            for plane in planes:
                catalog |= _open_arrays(plane, f"{plane.name}." if len(planes) > 1 else "")
            if planes:
                logger.info("Reading suite2p's %s.", ", ".join(sorted(plane.name for plane in planes)))
                break
    if not catalog:
        raise UserError(
            "This directory has no .npy files. To read other files in it, give their path or a glob. It holds: "
            f"{format_listing(dict.fromkeys(sorted(path.name for path in directory.iterdir())))}."
        )
    return catalog, TimeFormat()


def _add_kilosort_files(directory: Path, catalog: Catalog, settings: Settings) -> tuple[Catalog, TimeFormat]:
    """params.py is searched as text, never run."""
    params = directory / "params.py"
    text = params.read_text(errors="replace") if params.exists() else ""
    rates = re.findall(r"^sample_rate\s*=\s*(\d[\d_]*\.?\d*(?:[eE]\+?\d+)?)\s*(?:#.*)?$", text, re.M)
    if not rates and not settings.sample_rate_hz:
        raise UserError(
            "Its spike times are sample numbers, and no params.py gives a plain sample_rate. "
            "Set it, for example data.sample_rate_hz=30000."
        )
    samples = load_entry("spike_times.npy", catalog["spike_times"]).ravel()
    catalog["spike_times"] = samples = samples.view(np.int64) if samples.dtype == np.uint64 else samples
    for name in [name for name in ("spike_clusters", "spike_templates") if name in catalog][:1]:
        catalog[name] = clusters = load_entry(f"{name}.npy", catalog[name]).ravel()
        if len(samples) == len(clusters) > 0 > samples.min():
            logger.warning("Leaving out %d spikes from before the first sample.", (samples < 0).sum())
            catalog["spike_times"], catalog[name] = samples[samples >= 0], clusters[samples >= 0]
    catalog[CLUSTER_LABELS] = _read_cluster_labels(directory)
    return catalog, TimeFormat(sample_rate_hz=float(rates[-1]) if rates else None)


def _read_cluster_labels(directory: Path) -> np.ndarray:
    """[cluster, 2]: ids and labels. Labels from curation in phy replace Kilosort's own."""
    labels: dict[int, str] = {}
    for name in ("cluster_KSLabel.tsv", "cluster_info.tsv", "cluster_groups.csv", "cluster_group.tsv"):
        if (path := directory / name).exists() and path.stat().st_size:
            import pandas as pd

            # A spreadsheet may have saved it with another separator. Guessing would prefer a comma to a tab.
            separator = "\t" if b"\t" in path.read_bytes().partition(b"\n")[0] else None
            engine = "c" if separator else "python"
            table = pd.read_csv(path, sep=separator, engine=engine, index_col=0, encoding="utf-8-sig")
            for column in ("KSLabel", "group"):
                labels |= table[column].dropna().to_dict() if column in table else {}
    return np.array(list(labels.items()), str).reshape(-1, 2)
