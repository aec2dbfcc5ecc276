"""Full disks and read-only installs, each in a private mount."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.stress_cases import (
    FILES,
    MARKS,
    SMALL,
    Child,
    assert_resumes_to_the_whole_run,
    before_renaming,
    command,
    contents,
    rates,
)

import lfads_suite as ls
from lfads_suite.config import CONF

pytestmark = MARKS
NEW_USER_NAMESPACE, NEW_MOUNT_NAMESPACE = 0x10000000, 0x20000


def mount_privately(*arguments):
    """Only the calling child and its descendants see the mount."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(NEW_USER_NAMESPACE | NEW_MOUNT_NAMESPACE):
        raise OSError("unshare is not permitted")
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    subprocess.run(["mount", *arguments], check=True)


def fill(disk, spare=0):
    free = shutil.disk_usage(disk).free
    (disk / "ballast").write_bytes(bytes(max(0, free - spare)))


@pytest.fixture(scope="module")
def namespaces(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mount")
    try:
        Child(lambda: mount_privately("-t", "tmpfs", "tmpfs", directory)).result()
    except AssertionError as error:
        pytest.skip(f"no mount namespace can be made here: {error}")


@pytest.mark.parametrize("after, spare", [*((name, 0) for name in [None, *FILES[:-1]]), ("best.ckpt", 16384)])
def test_a_run_that_fills_the_disk_says_so_and_resumes(after, spare, train, whole, namespaces, tmp_path):
    def crowded():
        mount_privately("-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path)
        if after is None:
            fill(tmp_path, spare)
        else:
            before_renaming(after, lambda: fill(tmp_path, spare))
        message = command(*train, f"run_dir={tmp_path / 'run'}")
        (tmp_path / "ballast").unlink()
        assert message is not None and "No space left on device" in message and "\n" not in message, message
        assert_resumes_to_the_whole_run(train, tmp_path / "run", whole)

    assert Child(crowded).result() is None


@pytest.mark.parametrize(
    "ending, spare", [("h5", 0), *((end, 100_000) for end in ("h5", "npz", "mat", "nwb"))]
)
def test_an_output_that_fills_the_disk_says_so_and_is_removed(ending, spare, infer, namespaces, tmp_path):
    if ending == "nwb":
        pytest.importorskip("pynwb")

    def crowded():
        mount_privately("-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path)
        fill(tmp_path, spare)
        message = command(*infer, f"output={tmp_path}/out.{ending}")
        assert message is not None and "No space left on device" in message and "\n" not in message, message
        assert list(contents(tmp_path)) == ["ballast"]

    assert Child(crowded).result() is None


def test_a_read_only_install_and_home_still_bin_spikes_and_train(namespaces, tmp_path):
    """As in a container: neither the kernels nor any library can keep a cache."""
    frozen = tmp_path / "frozen"
    shutil.copytree(
        Path(ls.__file__).parent, frozen / "lfads_suite", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(CONF, frozen / "lfads_suite/conf", dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    spikes = np.c_[rng.integers(8, size=8000), np.sort(rng.uniform(0, 40, 8000))]
    np.savetxt("spikes.csv", spikes, fmt="%d,%.4f", header="unit,time", comments="")
    environment = {
        name: value for name, value in os.environ.items() if "CACHE" not in name and "XDG" not in name
    }
    environment |= {"HOME": str(frozen), "PYTHONPATH": str(frozen)}
    job = ["train", *SMALL, "logger=wandb", "data.path=spikes.csv", "data.bin_s=0.02", "run_dir=run"]

    def installed():
        mount_privately("--bind", "-o", "ro", frozen, frozen)
        assert not os.access(frozen, os.W_OK)
        done = subprocess.run(
            [sys.executable, "-m", "lfads_suite", *job], env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stderr[-8000:]

    status, printed = Child(installed).result()
    assert status == 0 and "Traceback" not in printed, printed
    assert printed.count("Set NUMBA_CACHE_DIR") == 1
    assert np.isfinite(rates("run/outputs.h5")).all() and Path("run/report.html").exists()
