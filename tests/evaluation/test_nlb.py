"""The Neural Latents Benchmark's submission layout, read back by its own tools."""

import h5py
import numpy as np
import pytest
from support.helpers import quick_fit, toy_recording

import lfads_suite as ls
from lfads_suite.cli import main
from lfads_suite.evaluation.nlb import write_submission
from lfads_suite.evaluation.scores import score

BINS, HELD_IN = 10, 8


@pytest.fixture(scope="module")
def tensors():
    """The benchmark's arrays by name: 30 training and 10 evaluation trials."""
    recording, arrays = toy_recording(40, BINS + 4, HELD_IN + 3), {}
    for phase, rows in (("train", slice(30)), ("eval", slice(30, None))):
        arrays[f"{phase}_behavior"] = recording.behavior[rows, :BINS]
        for kind, channels in (("heldin", slice(HELD_IN)), ("heldout", slice(HELD_IN, None))):
            arrays[f"{phase}_spikes_{kind}"] = recording.neural[rows, :BINS, channels]
            arrays[f"{phase}_spikes_{kind}_forward"] = recording.neural[rows, BINS:, channels]
    return arrays


@pytest.fixture(scope="module")
def directory(tensors, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nlb")
    inputs = {
        "all": tensors,
        "train": [name for name in tensors if "train" in name],
        "eval": ["eval_spikes_heldin"],
    }
    for file, names in inputs.items():
        with h5py.File(directory / f"mc_rtt_{file}.h5", "w") as stored:
            stored.update({name: tensors[name] for name in names})
    quick_fit(ls.read(directory / "mc_rtt_train.h5", bin_s=0.02), "lds").save_checkpoint(
        directory / "lds.ckpt"
    )
    return directory


def test_nlb_tools_scores_the_submission_as_we_do(tensors, directory):
    evaluate = pytest.importorskip("nlb_tools.evaluation").evaluate
    files, output = f"[{directory}/mc_rtt_train.h5,{directory}/mc_rtt_eval.h5]", directory / "submission.h5"
    main(
        [
            "export",
            f"checkpoint={directory}/lds.ckpt",
            f"data.path={files}",
            "data.bin_s=0.02",
            f"output={output}",
        ]
    )
    (theirs,) = evaluate({"mc_rtt_20": tensors}, str(output))
    ours = score(ls.load(directory / "lds.ckpt"), ls.read(directory / "mc_rtt_all.h5", bin_s=0.02)).values(
        "test"
    )
    assert theirs["mc_rtt_20_split"]["co-bps"] == pytest.approx(ours["co_bps"], abs=1e-6)
    assert theirs["mc_rtt_20_split"]["fp-bps"] == pytest.approx(ours["forward_bps"], abs=1e-6)
    assert theirs["mc_rtt_20_split"]["vel R2"] > 0.7


def test_the_layout_and_its_refusals(directory, tmp_path):
    model, recording = ls.load(directory / "lds.ckpt"), ls.read(directory / "mc_rtt_all.h5", bin_s=0.02)
    assert write_submission(tmp_path / "a.h5", model, [recording], "mc_maze") == "mc_maze_20"
    rates = model.infer(recording).rates
    with h5py.File(tmp_path / "a.h5") as file:
        assert len(file["mc_maze_20"]) == 6
        np.testing.assert_allclose(
            file["mc_maze_20/train_rates_heldin"], rates[:30, :BINS, :HELD_IN], rtol=1e-5
        )
        np.testing.assert_allclose(
            file["mc_maze_20/eval_rates_heldout_forward"], rates[30:, BINS:, HELD_IN:], rtol=1e-5
        )
    for name, trials, dataset, message in [
        ("a.h5", recording, None, "never overwritten"),
        ("b.h5", recording, "maze", "no data set 'maze'"),
        ("b.h5", recording.select(slice(30)), None, "no eval trials"),
        ("b.h5", toy_recording(bin_s=0.01), "mc_rtt", "5 ms or 20 ms"),
    ]:
        with pytest.raises(ls.UserError, match=message):
            write_submission(tmp_path / name, model, [trials], dataset)
    assert not (tmp_path / "b.h5").exists()
