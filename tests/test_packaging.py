"""The wheel, used from outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
COMPOSE_ALL = """
from lfads_suite.config import CONF, compose, options
for command in options():
    compose(command)
for group in ("model", "data", "trainer", "logger", "experiment"):
    for option in options(group):
        compose("train", [f"{group}={option}"])
print(CONF)
"""


def test_the_wheel_holds_every_file_and_its_configs_compose(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        shipped = {name.replace("lfads_suite/conf/", "conf/") for name in archive.namelist()}
    sources = [
        *ROOT.glob("conf/**/*.yaml"),
        *ROOT.glob("lfads_suite/**/*.py"),
        *ROOT.glob("lfads_suite/**/*.html"),
    ]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= shipped
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", COMPOSE_ALL], cwd=tmp_path, env=environment, text=True
    )
    assert printed.strip() == str(tmp_path / "site/lfads_suite/conf")
