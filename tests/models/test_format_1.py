"""Files of format version 1, kept as they were written, still open and mean the same."""

import copy
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.models.migrations import ADDED_SETTINGS, FORMAT_VERSION, migrate_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}  # CPUs differ in the order of their float32 sums


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.ckpt")))
def test_a_checkpoint_gives_its_recorded_outputs(name):
    """fixtures/format_1/make.py records a model when it is first released."""
    model, recording = ls.load(FIXTURES / f"{name}.ckpt"), ls.read(FIXTURES / "recording.h5")
    with np.load(FIXTURES / f"{name}.npz") as file:
        recorded = dict(file)
    assert model.name == name and recorded
    for key, expected in recorded.items():
        mode, field = key.split(".")
        out = model.infer(recording, mode=mode, horizon=2 if mode == "predict" else 1)
        assert np.nanstd(expected) > 100 * TOLERANCE["atol"], key
        np.testing.assert_allclose(getattr(out, field), expected, **TOLERANCE, err_msg=key)


def test_an_output_file_keeps_its_names_types_and_values(tmp_path):
    given = [f"checkpoint={FIXTURES / 'lfads.ckpt'}", f"data.path={FIXTURES / 'recording.h5'}", "device=cpu"]
    cli.main(["infer", *given, f"output={tmp_path / 'output.h5'}"])
    with h5py.File(FIXTURES / "output.h5") as old, h5py.File(tmp_path / "output.h5") as new:
        assert old["format_version"][()] == 1 and "rates" in old
        for name, expected in old.items():
            assert (new[name].shape, new[name].dtype) == (expected.shape, expected.dtype), name
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(new[name][()], expected[()], **TOLERANCE, err_msg=name)
            else:
                np.testing.assert_array_equal(new[name][()], expected[()], err_msg=name)


@pytest.mark.parametrize("name", ["lfads", "lds"])
def test_a_stored_run_finishes_with_its_recorded_outputs_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "runs" / name, tmp_path / name))
    recording, history = ls.read("data.h5"), pd.read_csv("metrics.csv")
    with np.load("factors.npz") as recorded:
        for epochs in (3, 5):
            cli.main(["train", "run_dir=.", "resume=true", f"trainer.max_epochs={epochs}"])
            factors = ls.load("best.ckpt").infer(recording).factors
            np.testing.assert_allclose(factors, recorded[f"epoch_{epochs}"], **TOLERANCE)
    resumed = pd.read_csv("metrics.csv")
    assert resumed["epoch"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(resumed["valid/score"][:3], history["valid/score"], rtol=1e-5)
    assert torch.load("last.ckpt", weights_only=True)["format_version"] == FORMAT_VERSION


def test_the_migration_reaches_nested_members_and_leaves_its_argument_unchanged(monkeypatch):
    monkeypatch.setitem(ADDED_SETTINGS, "lfads", {"added": 7})
    ensemble, nomad = (
        torch.load(FIXTURES / f"{name}.ckpt", weights_only=True) for name in ("ensemble", "nomad")
    )
    before = copy.deepcopy(ensemble["hyper_parameters"])
    migrated = migrate_checkpoint(ensemble)
    assert ensemble["hyper_parameters"] == before and ensemble["format_version"] == 1
    assert migrate_checkpoint(migrated) is migrated
    entries = [
        *migrated["members"],
        *migrated["hyper_parameters"]["settings"]["members"],
        migrate_checkpoint(nomad),
    ]
    assert len(entries) == 5
    for entry in entries:
        assert entry["hyper_parameters"]["settings"]["added"] == 7
        assert entry["hyper_parameters"]["layout"]["sessions"][0]["statistics"] is None
