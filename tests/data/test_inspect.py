import subprocess
import sys

import numpy as np
import pytest

from lfads_suite.cli import main


def test_inspect_prints_findings_and_writes_a_page(tmp_path, capsys):
    neural = np.random.default_rng(0).poisson(0.2 * np.linspace(1, 3, 200)[:, None, None], (200, 30, 12))
    neural[..., 3] = 0
    np.savez(tmp_path / "a.npz", neural=neural, bin_s=0.02, channel_id=[f"<b>{i}" for i in range(12)])
    arguments = ["inspect", f"data.path={tmp_path / 'a.npz'}", f"output={tmp_path / 'a.html'}"]
    main(arguments)
    printed, page = capsys.readouterr().out, (tmp_path / "a.html").read_text()
    assert "[200, 30, 12]" in printed and "Channel <b>3 is silent" in printed and "Slow drift" in printed
    assert "Channel &lt;b&gt;3 is silent" in page and page.count("<img") == 2
    with pytest.raises(SystemExit, match="never overwritten"):
        main(arguments)


def test_contents_are_shown_even_when_a_setting_is_missing(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", spikes=np.ones((40, 3)), eye=np.ones((40, 2)))
    with pytest.raises(SystemExit, match="data.fields.neural") as error:
        main(["inspect", f"data.path={tmp_path / 'a.npz'}"])
    assert "  spikes [40, 3]\n  eye [40, 2]\n" in capsys.readouterr().out and "eye" not in str(error.value)


def test_rates_in_hz_are_not_divided_by_the_bin_width_again(tmp_path, capsys):
    counts = np.random.default_rng(0).poisson(0.8, (40, 50, 12))
    np.savez(tmp_path / "a.npz", neural=counts * 50.0, bin_s=0.02)
    main(["inspect", f"data.path={tmp_path / 'a.npz'}"])
    printed = capsys.readouterr().out
    assert f"Hz, median {np.median(counts.mean((0, 1))) * 50:.3g}" in printed
    assert "whole counts times 50" in printed and "Impossible" not in printed


def test_inspect_does_not_import_torch(tmp_path):
    code = "import sys, lfads_suite.cli as c; c.main(); print(*sys.modules)"
    np.savez(tmp_path / "a.npz", neural=np.random.default_rng(0).poisson(1, (20, 30, 12)), bin_s=0.02)
    command = [sys.executable, "-c", code, "inspect", "data.path=a.npz", "output=a.html"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "Nothing looks wrong" in printed and "torch" not in printed.split()
