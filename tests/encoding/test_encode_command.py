import numpy as np
import pandas as pd
import pytest

from lfads_suite.cli import main


def test_an_event_table_supplies_the_features_and_names_stay_text(tmp_path):
    rng = np.random.default_rng(0)
    tone, other = (np.flatnonzero(rng.random(2000) < 0.05) for _ in range(2))
    response = np.convolve(np.bincount(tone, minlength=2000), np.exp(-np.arange(30) / 7))[:2000]
    neural = np.column_stack([response + rng.normal(0, 0.1, 2000), np.ones(2000)])
    np.savez(tmp_path / "cells.npz", neural=neural, bin_s=0.1, channel_id=["=1+1", "<b>$x^$"])
    events = {
        "event": ["tone"] * len(tone) + ["@<i>$x^$"] * len(other),
        "time": np.r_[tone, other] / 10 + 0.05,
    }
    pd.DataFrame(events).to_csv(tmp_path / "events.csv", index=False)
    run = tmp_path / "run"
    command = ["encode", "data=file", f"data.path={tmp_path}/cells.npz", f"data.events={tmp_path}/events.csv"]
    command += [f"run_dir={run}", "cnn_steps=5", "cnn_width=4", "seeds=2"]
    main(command)

    scores = pd.read_csv(run / "encoding.csv").set_index(["model", "channel"])
    assert list(scores.index.unique("model")) == ["linear", "decay", "polynomial", "cnn"]
    assert scores.r["decay", "'=1+1"] > 0.95 and scores.p["decay", "'=1+1"] < 0.01
    assert scores.r.xs("<b>$x^$", level="channel").isna().all()
    drop = pd.read_csv(run / "ablation.csv").set_index(["model", "group", "channel"])["drop"]
    assert drop["decay", "tone", "'=1+1"] > 0.6 and abs(drop["decay", "'@<i>$x^$", "'=1+1"]) < 0.01
    assert (run / "report.html").read_text(encoding="utf-8").count("<img") == 3
    with pytest.raises(SystemExit, match="never overwritten"):
        main(command)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("data.n_bins=100", "too short"), ("groups={a:[cue_1,nose]}", "'nose'"), ("models=[glm]", "glm")],
)
def test_bad_input_leaves_no_folder(tmp_path, setting, message):
    with pytest.raises(SystemExit, match=message):
        main(["encode", "data.n_channels=2", setting, f"run_dir={tmp_path}/run"])
    assert not (tmp_path / "run").exists()
