"""`lfads-suite evaluate stability=true`: align each later recording to day 0, and score it beside the controls."""

import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
from rich.table import Column, Table

from lfads_suite.config import Config, compose
from lfads_suite.data.matching import select_columns
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.evaluation.stability import Baseline, Stability, split_day
from lfads_suite.models.adaptation.source import match_recording, open_sources
from lfads_suite.models.checkpoint import load
from lfads_suite.models.lfads.model import Lfads
from lfads_suite.report.stability import make_stability_tables, write_stability_report
from lfads_suite.workflows import fitting, train
from lfads_suite.workflows.api import train_config
from lfads_suite.workflows.infer import load_model
from lfads_suite.workflows.loading import Batching, load_data
from lfads_suite.workflows.resume import read_stored_config
from lfads_suite.workflows.run_directory import (
    check_run_directory_unused,
    lock_run_directory,
    to_yaml,
    write_csv,
    write_json,
)
from lfads_suite.workflows.terminal import messages, results

log = logging.getLogger(__name__)


def run(config: Config) -> Config:
    """Run the evaluation, and return the contents of summary.json."""
    if config["mode"] not in ("filter", "smooth"):
        raise UserError(f"stability=true needs mode=filter or mode=smooth, not mode={config['mode']}.")
    check_run_directory_unused(config)
    checkpoint = Path(config["checkpoint"]).expanduser().absolute()
    session = config["session"] or config["nomad"]["source_session"]
    model = load_model(config | {"session": session})
    source = open_sources(str(checkpoint), session, Lfads)[0]
    if not source.get_decoders():
        raise UserError(
            "stability=true needs a checkpoint with a decoder. Train day 0 on data with behaviour."
        )
    shared = {name: config["data"][name] for name in Batching.model_fields} | {"seed": config["seed"]}
    shared |= {"trainer": "gpu" if model.on_gpu else "cpu", "logger": "none"}
    gru, nomad = train_config("gru", **shared), train_config("nomad", source=checkpoint, **shared)
    nomad["model"] = config["nomad"] | {"source": str(checkpoint), "source_session": session}
    fitting.parse_model_settings(nomad)

    def prepare_recording(recording: Recording) -> Recording:
        if recording.behavior is None:
            raise _make_unlabelled_error(recording)
        return select_columns(recording, "behavior", model.layout.behavior_names)

    def train_baseline(recording: Recording) -> Baseline:
        data = fitting.make_data(gru, [recording])
        baseline = fitting.make_model(gru, data)
        fitting.fit_model(gru, baseline, data, finalize=True)
        return Baseline(baseline, fitting.make_data(gru, [recording]) if model.on_gpu else data)

    read_settings = model.layout.get_read_settings(source.channels.name)
    recordings = list(map(prepare_recording, load_data(config["data"], read_settings)))
    if all(recording.day is not None for recording in recordings):
        recordings.sort(key=lambda recording: recording.day or 0)
    days = list(map(split_day, recordings))
    for fitted, _ in days:
        data = fitting.make_data(nomad, [fitted])
        if not data.store.labelled.any():
            raise _make_unlabelled_error(fitted)
        match_recording(source, data)
    listed = {fitted.session: fitted for fitted, _ in days}
    day_zero = listed.get(source.channels.name) if not config["day_zero"] else None
    day_zero = day_zero or _read_day_zero(config, checkpoint, source.channels.name, read_settings)
    reference = prepare_recording(day_zero or days[0][0])
    if day_zero is None:
        log.warning(
            "Day 0's recording was not found, so the renormalised GRU and Procrustes are fitted with the behaviour "
            "of '%s'. Set day_zero to the file that the checkpoint was trained on.", reference.session,
        )  # fmt: skip

    with lock_run_directory(config, "stability") as run_directory:
        messages.print(f"Training the GRU baseline on {reference.session}.")
        stability = Stability(model, session, train_baseline(reference), config["mode"], config["chain"])
        if day_zero:
            stability.score_day_zero()
        for number, (fitted, scored) in enumerate(days, 1):
            messages.print(f"Aligning {fitted.session} ({number} of {len(days)}).")
            directory = run_directory / f"nomad-{number}"
            with results.capture():  # its validation scores would precede the table
                train.run(nomad | {"run_dir": str(directory)}, [replace(fitted, behavior=None)])
            path = str(shutil.copy(directory / "best.ckpt", f"{directory}.ckpt"))
            retrained = stability.reference if fitted is day_zero else train_baseline(fitted)
            stability.add(scored, load(path, model.device), retrained)
            if config["chain"]:
                nomad["model"] |= {"source": path, "source_session": None}
        write_csv(run_directory / "stability.csv", pd.DataFrame(stability.rows))
        summary = {
            "mode": config["mode"],
            "reference": reference.session,
            "scores": [
                {name: _to_json_value(value) for name, value in row.items()} for row in stability.rows
            ],
            "half_life_days": {
                method: _to_json_value(life) for method, life in stability.fit_half_lives().items()
            },
        }
        write_json(run_directory / "summary.json", summary)
        write_stability_report(run_directory / "report.html", stability, to_yaml(config))
    for title, rows in make_stability_tables(stability).items():
        columns = (Column(name, overflow="fold") for name in rows[0])
        table = Table(*columns, title=title, box=None, pad_edge=False)  # rules would not fit in 80 columns
        for row in rows:
            table.add_row(*row.values())
        results.print(table)
    messages.print(f"The run is in {run_directory}; open report.html there.")
    return summary


def _read_day_zero(config: Config, checkpoint: Path, session: str, read_settings: Config) -> Recording | None:
    """Return the recording that `day_zero` names, or else that of `session` in the checkpoint's run, if any."""
    if config["day_zero"]:
        data = compose("evaluate", ["checkpoint=unused", "data.path=unused"])["data"]
        recordings = load_data(data | {"path": config["day_zero"]}, read_settings)
        return next((each for each in recordings if each.session == session), recordings[-1])
    try:
        recordings = load_data(read_stored_config(checkpoint.parent)["data"])
    except (UserError, OSError):  # no config.yaml, data from Python, or files that have moved
        return None
    return next((each for each in recordings if each.session == session and each.behavior is not None), None)


def _make_unlabelled_error(recording: Recording) -> UserError:
    return UserError(
        f"'{recording.session}' has no behaviour to score. To align without it, use `train model=nomad`."
    )


def _to_json_value(value: object) -> object:
    """Return `value`, or None for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
