"""From a config to comparison.csv, differences.csv and report.html."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from rich.table import Table

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.errors import UserError
from lfads_suite.evaluation.comparison import (
    SCORES,
    ComparisonRow,
    list_scores,
    make_difference_table,
    make_score_table,
)
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import load
from lfads_suite.report.comparison import format_model_label, write_comparison_report
from lfads_suite.workflows.compare.runner import ComparisonRunner
from lfads_suite.workflows.compare.settings import BASELINE, CompareSettings
from lfads_suite.workflows.fitting import explain_gpu_memory_errors
from lfads_suite.workflows.loading import load_data
from lfads_suite.workflows.run_directory import (
    check_run_directory_unused,
    lock_run_directory,
    make_paths_absolute,
    to_yaml,
    write_csv,
)
from lfads_suite.workflows.terminal import messages, results

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    compare_models(config)


def compare_models(
    config: Config,
    recordings: Sequence[Recording] | None = None,
    trained: Mapping[str, LatentModel | Path] | None = None,
) -> pd.DataFrame:
    """Run the comparison. Return the table of comparison.csv, with the run directory in `attrs["run_dir"]`.

    `recordings` replace those of `config["data"]`. `trained` holds the model or the checkpoint of some labels.
    """
    config, trained = make_paths_absolute(config), trained or {}
    settings = CompareSettings.of(config)
    for label in trained.keys() & settings.settings.keys():
        raise UserError(f"settings.{label} is for a model that is already trained. Leave it out.")
    configs = {label: None if label in trained else settings.train_config(label) for label in settings.models}
    check_run_directory_unused(config)
    entries = [ComparisonRow(label) for label in configs]
    checkpoints: dict[str, LatentModel] = {}
    for entry in (entry for entry in entries if configs[entry.label] is None):
        with _record_failure(entry):
            source = trained.get(entry.label, entry.label)
            device = "cuda" if settings.trainer.on_gpu else "cpu"
            checkpoints[entry.label] = source if isinstance(source, LatentModel) else load(source, device)
    read_settings = next((model.layout.get_read_settings() for model in checkpoints.values()), None)
    recordings = recordings or load_data(config["data"], read_settings)
    if config["models"] == "auto" and all(recording.behavior is None for recording in recordings):
        entries = [entry for entry in entries if entry.label != BASELINE]
    runner = ComparisonRunner(settings, recordings, list(checkpoints.values()))

    with lock_run_directory(config, "compare") as directory:
        for done, entry in enumerate(entries, 1):
            messages.print(f"{entry.label} ({done} of {len(entries)})")
            with _record_failure(entry):
                if (train_config := configs[entry.label]) is not None:
                    runner.score_model(entry, train_config)
                elif entry.label in checkpoints:
                    runner.score_checkpoint(entry, checkpoints.pop(entry.label))
            # After each model, so that a run that is stopped keeps its finished rows.
            write_csv(directory / "comparison.csv", make_score_table(entries[:done]))
        write_csv(directory / "differences.csv", make_difference_table(entries))
        write_comparison_report(
            directory / "report.html",
            entries,
            runner.evaluators,
            settings.heldout_sessions,
            to_yaml(config),
        )
    if not any(entry.fits for entry in entries):
        raise UserError(f"No model could be scored. {entries[0].label}: {entries[0].error}")
    _print(entries)
    messages.print(f"The comparison is in {directory}; open report.html there.")
    table = make_score_table(entries)
    table.attrs["run_dir"] = directory
    return table


@contextmanager
def _record_failure(entry: ComparisonRow) -> Iterator[None]:
    try:
        with explain_gpu_memory_errors():
            yield
    except Exception as error:  # whatever stops one model must not cost the others their rows
        entry.error = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        log.warning("%s failed. %s", entry.label, entry.error, exc_info=not isinstance(error, UserError))


def _print(entries: Sequence[ComparisonRow]) -> None:
    scores = [score for score in list_scores(entries) if score not in ("true_rates_r2", "variance_explained")]
    supervised = any(entry.supervised for entry in entries)
    table = Table(caption="* fitted to behaviour" if supervised else None, box=None, pad_edge=False)
    for heading in ("model", *(SCORES[score].replace("-neuron-", " neuron ") for score in scores), "fit (s)"):
        table.add_column(heading, overflow="fold")
    for entry, row in zip(entries, make_score_table(entries).to_dict("records"), strict=True):
        cells = [f"{row[score]:.3f}" for score in scores] + [f"{row['fit_s']:.1f}"]
        table.add_row(
            format_model_label(entry),
            *(["failed"] if not entry.fits else [cell.replace("nan", "") for cell in cells]),
        )
    results.print(table)
    for entry in entries:
        for note in filter(None, dict.fromkeys([entry.error, *entry.notes])):
            messages.print(f"{entry.label}: {note}")
