"""`lfads-suite encode`: predict each channel from task features."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich.table import Table

from lfads_suite.config import Config, compose
from lfads_suite.data.recording import Recording, list_recordings
from lfads_suite.encoding.comparison import Encoding, compare_models, prepare_problem
from lfads_suite.encoding.settings import EncodeSettings
from lfads_suite.report.encoding import COLUMNS, write_encoding_report
from lfads_suite.workflows.loading import load_data
from lfads_suite.workflows.run_directory import (
    check_run_directory_unused,
    lock_run_directory,
    make_paths_absolute,
    to_yaml,
    write_csv,
)
from lfads_suite.workflows.terminal import messages, results


def run(config: Config) -> Path:
    config = make_paths_absolute(config)
    settings = EncodeSettings.parse(_select_encode_settings(config))
    check_run_directory_unused(config)
    recordings = load_data(config["data"])
    problem = prepare_problem(recordings, settings)
    with lock_run_directory(config, "encode") as directory:
        encoding = compare_models(problem)
        write_csv(directory / "encoding.csv", encoding.scores)
        if len(encoding.ablation):
            write_csv(directory / "ablation.csv", encoding.ablation)
        title = f"Encoding models of {', '.join(recording.session for recording in recordings)}"
        write_encoding_report(directory / "report.html", title, encoding, to_yaml(config))
    _print_summary(encoding)
    messages.print(f"The run is in {directory}; open report.html there.")
    return directory


def encode(recording: Recording | Sequence[Recording], **settings: object) -> Encoding:
    """Fit encoding models that predict each channel from `Recording.inputs`. No file is written.

    Args:
        recording: One recording, or several sessions with the same channels, of which the last is held out.
        **settings: The settings of `lfads-suite encode`, such as `models` and `ablation`.

    Returns:
        The held-out scores of each model and channel, the ablation table and the predictions.
    """
    parsed = EncodeSettings.parse(_select_encode_settings(compose("encode")) | settings)
    return compare_models(prepare_problem(list_recordings(recording), parsed))


def _select_encode_settings(config: Config) -> Config:
    return {name: value for name, value in config.items() if name not in ("data", "run_dir")}


def _print_summary(encoding: Encoding) -> None:
    summary = encoding.summary().rename(columns=COLUMNS)
    table = Table(*summary.columns, title=f"Held out: {encoding.held_out}")
    for row in summary.itertuples(index=False):
        table.add_row(*("" if pd.isna(x) else f"{x:.3f}" if isinstance(x, float) else str(x) for x in row))
    results.print(table)
