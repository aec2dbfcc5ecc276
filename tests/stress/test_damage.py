"""Damaged checkpoints and configs are refused by name."""

import shutil

import numpy as np
import pytest
from support.helpers import assert_same_outputs, assert_same_weights, toy_recording
from support.stress_cases import MARKS, command, contents

import lfads_suite as ls

pytestmark = MARKS


def damaged(original, rng):
    """One flipped bit, a zeroed sector, a lost stretch or a lost end."""
    start = rng.integers(len(original))
    before, after = original[:start], original[start:]
    return [
        before + bytes([after[0] ^ 1 << rng.integers(8)]) + after[1:],
        before + bytes(len(after[:512])) + after[512:],
        before + after[rng.integers(1, 100) :],
        before,
    ][rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])]


def test_a_damaged_checkpoint_is_refused_or_gives_the_same_answers(whole, tmp_path):
    """Some bytes of an archive, such as its padding, carry nothing."""
    original, model = (whole / "best.ckpt").read_bytes(), ls.load(whole / "best.ckpt")
    rng, spikes, path, refused = np.random.default_rng(0), toy_recording(2).neural, tmp_path / "a.ckpt", 0
    for _ in range(300):
        path.write_bytes(damaged(original, rng))
        try:
            loaded = ls.load(path)
        except ls.UserError as error:
            assert f"{path} is damaged" in str(error)
            refused += 1
        else:
            assert_same_weights(loaded, model)
            assert_same_outputs(loaded.infer(spikes), model.infer(spikes))
    assert refused > 150


@pytest.mark.parametrize("name", ["last.ckpt", "config.yaml"])
@pytest.mark.parametrize("kept", [0.0, 0.5, 0.9])
def test_resuming_from_a_file_cut_short_names_it_and_changes_nothing(name, kept, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(whole), str(run)))
    lines = (run / name).read_bytes().splitlines(keepends=True)  # cut at a line's end, YAML still parses
    (run / name).write_bytes(b"".join(lines[: int(kept * len(lines))]))
    before = contents(run)
    message = command("train", f"run_dir={run}", "resume=true")
    assert message is not None and f"{name} is damaged" in message
    after = contents(run)
    after["config.yaml"] = after["config.yaml"].replace(b"resume: true", b"resume: false")
    assert after == before
