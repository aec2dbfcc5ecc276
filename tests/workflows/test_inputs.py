"""`infer` and `evaluate` on many files."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.helpers import run_tiny_training, toy_recording

import lfads_suite as ls
from lfads_suite import cli
from lfads_suite.data.writers import write_recording

NAMES = {"new/one/day.h5": "one-day.h5", "new/two/day.h5": "two-day.h5", "new/two/z.h5": "z"}
SETTINGS = ["checkpoint=run/best.ckpt", "data.path=new/*/*.h5", "output=outputs/"]


@pytest.fixture(autouse=True)
def inputs(working_directory):
    run_tiny_training("model=pca")
    for seed, path in enumerate(NAMES, 1):
        write_recording(path, toy_recording(seed=seed))
    Path("new/one/damaged.h5").write_text("no HDF5")


def test_infer_writes_one_output_for_each_good_file(capsys):
    with pytest.raises(SystemExit, match=r"1 of 4 inputs failed: \S+damaged.h5"):
        cli.main(["infer", *SETTINGS])
    assert "[4/4]" in capsys.readouterr().err and len(list(Path("outputs").iterdir())) == 3
    for path, name in NAMES.items():
        with h5py.File(f"outputs/{name}.h5") as output:
            np.testing.assert_array_equal(
                output["rates"], ls.load("run/best.ckpt").infer(ls.read(path)).rates
            )


def test_evaluate_scores_each_good_file():
    with pytest.raises(SystemExit, match="1 of 4 inputs failed"):
        cli.main(["evaluate", *SETTINGS])
    cli.main(["evaluate", SETTINGS[0], "data.path=new/two/z.h5", "output=alone.json"])
    assert sorted(path.name for path in Path("outputs").iterdir()) == [
        f"{name}.json" for name in NAMES.values()
    ]
    assert json.loads(Path("outputs/z.json").read_text()) == json.loads(Path("alone.json").read_text())


def test_an_experiment_supplies_the_settings_even_if_it_also_describes_training():
    Path("conf/experiment").mkdir(parents=True)
    header = "# @package _global_\ndefaults: [override /data: file, override /model: pca, override /logger: none]\n"
    text = (
        header
        + "data: {path: new/two/z.h5}\nmodel: {factor_dim: 2}\nseed: 1\ncheckpoint: run/best.ckpt\nmode: filter\n"
    )
    Path("conf/experiment/mine.yaml").write_text(text)
    command = ["infer", "experiment=mine", "output=out.npz", "--config-dir", "conf"]
    cli.main(command)
    expected = ls.load("run/best.ckpt").infer(ls.read("new/two/z.h5"), mode="filter")
    np.testing.assert_array_equal(np.load("out.npz")["rates"], expected.rates)
    Path("conf/experiment/mine.yaml").write_text(text + "horizn: 2\n")
    with pytest.raises(SystemExit, match="Did you mean horizon"):
        cli.main(command)
