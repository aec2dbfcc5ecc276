"""Rates in the submission layout of the Neural Latents Benchmark (Pei et al. 2021)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import keep_trials
from lfads_suite.data.writers import create_hdf5
from lfads_suite.errors import UserError
from lfads_suite.evaluation.protocol import has_test, pad_bins
from lfads_suite.files import check_path_absent, write_atomically
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.provenance import get_alignment_warning
from lfads_suite.metrics import RATE_FLOOR
from lfads_suite.models.base import LatentModel

DATASETS = ("mc_maze_small", "mc_maze_medium", "mc_maze_large", "mc_maze", "mc_rtt", "area2_bump", "dmfc_rsg")
SUFFIXES = {0.005: "", 0.02: "_20"}


def get_group_name(dataset: str | None, recording: Recording) -> str:
    name = dataset or next((name for name in DATASETS if name in recording.session.lower()), None)
    if name not in DATASETS:
        problem = (
            f"The benchmark has no data set '{name}'" if name else "The session's name is not a data set's"
        )
        raise UserError(f"{problem}. Set `dataset` to one of: {', '.join(DATASETS)}.")
    for bin_s, suffix in SUFFIXES.items():
        if math.isclose(recording.bin_s, bin_s, rel_tol=1e-4):
            return f"{name}{suffix}"
    raise UserError(
        f"The benchmark takes 5 ms or 20 ms bins, and these are {recording.bin_s:g} s. Train on those."
    )


def write_submission(
    path: str | Path,
    model: LatentModel,
    recordings: Sequence[Recording],
    dataset: str | None = None,
    check_units: bool = True,
) -> str:
    """Test trials, or else validation trials, are the benchmark's `eval`; the rest are its `train`.

    Both keep their order. Returns the name of the group written.
    """
    path = Path(path)
    check_path_absent(path)
    name = get_group_name(dataset, recordings[0])
    evaluated = "test" if any(map(has_test, recordings)) else "valid"
    parts: dict[str, list[Recording]] = {"train": [], "eval": []}
    for recording in recordings:
        if recording.continuous:
            raise UserError(f"Session '{recording.session}' is continuous. Give the benchmark's trials.")
        is_evaluated = (
            np.zeros(recording.n_trials, bool) if recording.split is None else recording.split == evaluated
        )
        for phase, rows in (("train", ~is_evaluated), ("eval", is_evaluated)):
            if rows.any():
                parts[phase].append(keep_trials(recording, np.flatnonzero(rows)))
    for phase in (phase for phase, found in parts.items() if not found):
        raise UserError(
            f"The data has no {phase} trials, and a submission needs both kinds. Give one file with both, or "
            "the two files: 'data.path=[train.h5,eval.h5]'."
        )
    lengths = np.unique(np.concatenate([r.lengths - r.forward_bins for r in recordings]))
    if len(lengths) > 1:
        raise UserError(
            f"The trials have {lengths[0]} to {lengths[-1]} bins. Cut them to the benchmark's window."
        )
    forward = max(model.layout.forward_bins, *(recording.forward_bins for recording in recordings))
    for recording in recordings:
        model.layout.match(recording, check_units=check_units)
    with write_atomically(path) as temporary_path, create_hdf5(temporary_path) as file:
        if warning := get_alignment_warning(model):
            file.attrs["warning"] = warning
        group = file.create_group(name)
        for phase, found in parts.items():
            _write_phase(group, phase, model, found, int(lengths[0]), forward)
    return name


def _write_phase(
    group: h5py.Group, phase: str, model: LatentModel, parts: list[Recording], bins: int, forward: int
) -> None:
    spans = {"": slice(bins)} | (
        {"_forward": slice(bins, bins + forward)} if phase == "eval" and forward else {}
    )
    count, done = sum(part.n_trials for part in parts), 0
    for part in parts:
        # The evaluation inputs stop before the forward bins, which are forecast all the same.
        series = {
            name: pad_bins(values, max(part.n_bins, bins + forward)) for name, values in part.series().items()
        }
        part = replace(part, **series, lengths=np.full(part.n_trials, bins + forward), forward_bins=forward)
        matched = model.layout.match(part, check_units=False)
        heldout = matched.in_output_order.heldout
        if not heldout.any():
            raise UserError(
                "The model has no held-out channels. Train it on the benchmark's held-in and held-out."
            )
        for chunk in iterate_output_chunks(model, matched):
            rates = np.maximum(chunk["rates"], RATE_FLOOR)
            for channel_set, channels in (("heldin", ~heldout), ("heldout", heldout)):
                for suffix, span in spans.items():
                    values = rates[:, span][..., channels]
                    stored = group.require_dataset(
                        f"{phase}_rates_{channel_set}{suffix}", (count, *values.shape[1:]), "f4"
                    )
                    stored[done : done + len(values)] = values
            done += len(rates)
