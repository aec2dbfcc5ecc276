"""`lfads-suite export` to ONNX."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.helpers import assert_same_outputs, quick_fit, toy_recording
from support.streams import run_onnx, run_stream

from lfads_suite import UserError, cli


@pytest.mark.slow
@pytest.mark.ci
def test_a_session_is_exported_without_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    narrow = toy_recording(channels=12, session="narrow", heldout=np.arange(12) == 5)
    narrow = replace(narrow, neural=50 * narrow.neural)
    model = quick_fit([toy_recording(channels=15, session="wide"), narrow], "dfine").eval()
    model.save_checkpoint("a.ckpt")
    command = ["export", "checkpoint=a.ckpt", "output=rig/decoder.onnx"]
    with pytest.raises(SystemExit, match="Set `session` to one of: wide, narrow"):
        cli.main(command)
    cli.main([*command, "session=narrow"])

    neural = narrow.neural.reshape(-1, 12).copy()
    neural[20:30], neural[50:90, 2] = np.nan, np.nan
    expected = model.infer(neural, "filter", session="narrow")
    assert_same_outputs(run_onnx("rig/decoder.onnx", neural), expected, 1e-4)
    exported = onnx.load("rig/decoder.onnx")
    assert [value.name for value in exported.graph.input] == ["neural", "state"]
    assert {node.domain for node in exported.graph.node} == {""}
    assert {entry.key: json.loads(entry.value) for entry in exported.metadata_props}["bin_s"] == 0.02
    cli.main([*command[:2], "output=adaptive.onnx", "session=narrow", "adapt=true"])
    streamed = run_stream(model, neural, session="narrow", adapt=True)
    assert_same_outputs(run_onnx("adaptive.onnx", neural), streamed, 1e-4)
    with pytest.raises(SystemExit, match="true only for .onnx"):
        cli.main([*command[:2], "output=a.h5", "adapt=true"])
    for output, message in (
        ("rig/decoder.onnx", "already exists"),
        ("a.h5", "data.path"),
        ("a.pt", "End it"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli.main(["export", "checkpoint=a.ckpt", f"output={output}", "session=narrow"])


def test_a_model_is_exported_from_python(tmp_path, monkeypatch):
    recording = toy_recording()
    model = quick_fit(recording, "kalman").eval()
    model.to_onnx(tmp_path / "rig/decoder.onnx")
    expected = model.infer(recording.neural[0], "filter")
    assert_same_outputs(run_onnx(str(tmp_path / "rig/decoder.onnx"), recording.neural[0]), expected, 1e-4)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match="requires the onnx extra"):
        model.to_onnx(tmp_path / "other.onnx")
