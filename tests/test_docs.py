"""The examples in the README, the docs and each command's help run as written, on small data for a few epochs."""

import importlib.util
import re
import shlex
import shutil
import sys
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import doc_files

import lfads_suite as ls
from lfads_suite import cli, config
from lfads_suite.settings import Settings
from lfads_suite.workflows import loading

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)

# Commands that are only checked for their settings. Other programs' lines (pip, pytest, docker, srun, benchmarks)
# and fragments inside sentences are left alone. Sweeps run their trials in this process, in place of workers.
NOT_RUN = {
    r"launcher=slurm": "submits jobs to SLURM",
    r"sweep\.address=": "joins a Ray cluster",
    r"checkpoint=models/": "reads what a benchmark wrote",
    r"trainer=gpu|device=cuda": "needs a GPU",
    r"trainer=ddp|trainer\.devices=": "starts processes that would not have the caps; see test_distributed.py",
}
CAPS = {"max_epochs": 2, "posterior_samples": 2, "cnn_steps": 2, "seeds": 1, "trials": 3, "n_trials": 40}
CAPS |= {"n_bins": 700, "n_features": 4, "n_sessions": 2, "n_conditions": 8}
# The runs that examples take as given. For `calibrate` they are of a supervised model.
DAY_0 = "data=file data.path=day0.h5"
RUNS = {
    "runs/day0": DAY_0,
    "runs/lfads": DAY_0,
    "runs/causal": f"{DAY_0} model.causal=true",
    "runs/maze": "data=file data.path=mc_maze_small.h5 data.bin_s=0.005",
    "runs/x": "data=file data.path=[monday.h5,tuesday.h5]",
}


def slow(test):
    return pytest.mark.slow(pytest.mark.ci(test))


def commands_in(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line.strip() for line in lines if line.strip().startswith("lfads-suite ")]


def examples_in(page):
    """Each block as its language and text. A later one may use the variables and files of earlier ones."""
    text = page.read_text(encoding="utf-8")
    for language, block in FENCED.findall(text):
        if language == "python" and "class Autoencoder" not in block:  # `write_named_files` saves that one
            yield language, block
        elif commands_in(block) and not block.startswith("docker"):
            yield "shell", block
    if page.name == "formats.md":
        for settings in re.findall(r"\| `(data\.path=[^`]+)` \|", text):
            yield "shell", f"lfads-suite train data=file {settings}"


def capped(values):
    if not isinstance(values, dict):
        return values
    return {
        key: min(value, CAPS[key]) if key in CAPS and type(value) is int else capped(value)
        for key, value in values.items()
    }


@pytest.fixture(autouse=True)
def small_and_local(tmp_path, monkeypatch):
    parse, load = Settings.parse.__func__, loading.load_recordings
    monkeypatch.setattr(Settings, "parse", classmethod(lambda cls, v, *more: parse(cls, capped(v), *more)))
    monkeypatch.setattr(loading, "load_recordings", lambda **settings: load(**capped(settings)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def trained(settings):
        directory = tmp_path_factory.mktemp("run")
        provide(settings, None)
        cli.main(["train", *settings.split(), "logger=none", f"run_dir={directory}"])
        return directory

    return trained


def provide(text, trained):
    """Write the files that the example names, unless an earlier one has."""
    for path in map(Path, re.findall(r"[\w./*]+", text)):
        if str(path) in doc_files.FILES and not any(Path().glob(str(path))):
            path.parent.mkdir(exist_ok=True)
            doc_files.FILES[str(path)](path)
        elif str(path.parent) in RUNS and not path.exists():
            run = trained(RUNS[str(path.parent)] + " model=kalman" * text.startswith("calibrate"))
            shutil.copytree(run, path.parent)


def write_named_files(page, monkeypatch):
    """Save the blocks that follow a file's name in the current directory, and make them importable."""
    text = page.read_text(encoding="utf-8")
    for name, content in re.findall(r"^`([\w/.]+)`:\n\n```\w+\n(.*?)^```", text, re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())


def check_settings(arguments):
    """Hydra refuses unknown keys and choices as it composes."""
    if "launcher=slurm" not in arguments or importlib.util.find_spec("submitit"):
        if "-m" in arguments:  # only one job can be composed: the first
            arguments = [item if "[" in item else item.split(",")[0] for item in arguments if item != "-m"]
        cli.main([*arguments, "--cfg", "job"])


def run_commands(block, trained, monkeypatch):
    written = set()
    for line in commands_in(block):
        arguments = shlex.split(line, comments=True)[1:]
        settings = dict(argument.partition("=")[::2] for argument in arguments)
        if any(re.search(pattern, " ".join(arguments)) for pattern in NOT_RUN):
            check_settings(arguments)
            continue
        if arguments[0] == "sweep":
            from support.sweep_cases import run_in_process

            from lfads_suite.workflows.sweep import command

            monkeypatch.setattr(
                "lfads_suite.workflows.sweep.run", partial(command.run_sweep, run_segments=run_in_process)
            )
        targets = {Path(settings[key]) for key in ("run_dir", "output") if key in settings}
        # Separate blocks are alternatives, so they may use one name.
        for old in filter(Path.exists, targets - written if "resume" not in settings else ()):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        provide(" ".join(argument for argument in arguments if not argument.startswith("output=")), trained)
        try:
            cli.main(arguments)
        except SystemExit as exit:
            pytest.fail(f"{line}\n{exit.code}")
        assert all(target.exists() for target in targets), line
        written |= targets


@slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples_in(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, trained, monkeypatch):
    write_named_files(page, monkeypatch)
    variables = {"ls": ls, "np": np, "h5py": h5py}
    for language, block in examples_in(page):
        if language == "shell":
            run_commands(block, trained, monkeypatch)
        else:
            provide(block, trained)
            variables = doc_files.variables(block) | variables
            exec(compile(block, f"an example in {page.name}", "exec"), variables)


@slow
@pytest.mark.parametrize("command", config.options())
def test_the_examples_in_a_commands_help_run(command, trained, monkeypatch, capsys):
    cli.main([command, "--help"])
    examples = commands_in(capsys.readouterr().out)
    assert examples
    for example in examples:
        run_commands(example, trained, monkeypatch)


@slow
def test_the_example_model_learns_and_opens_only_through_its_class_or_entry_point(tmp_path, monkeypatch):
    write_named_files(ROOT / "docs/extending.md", monkeypatch)
    monkeypatch.setitem(CAPS, "max_epochs", 30)
    provide(DAY_0, None)
    settings = ["model=autoencoder", *DAY_0.split(), "logger=none"]
    cli.main(["train", *settings, "run_dir=run", "--config-dir", "conf"])
    del sys.modules["mylab"]
    with pytest.raises(ls.UserError, match="no model 'autoencoder'.*model_class"):
        ls.load("run/best.ckpt")
    assert "mylab" not in sys.modules

    (metadata := tmp_path / "site/mylab-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: mylab\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[lfads_suite.models]\nautoencoder = mylab:Autoencoder\n")
    monkeypatch.syspath_prepend(metadata.parent)
    unseen = doc_files.recording(seed=1)
    decoded = ls.load("run/best.ckpt").infer(unseen).behavior
    assert np.mean((decoded - unseen.behavior) ** 2) < 0.5 * unseen.behavior.var()
    cli.main(["train", *settings, "model.factor_dim=2", "trainer.max_epochs=1", "run_dir=plugin"])
    assert ls.load("plugin/best.ckpt").infer(unseen).factors.shape[-1] == 2


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    links, broken = 0, []
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", page.read_text(encoding="utf-8"))):
            name, _, anchor = link.partition("#")
            target, links = page.parent / (name or page.name), links + 1
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert links and not broken
