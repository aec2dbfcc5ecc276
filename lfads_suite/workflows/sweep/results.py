"""After the trials: trials.csv, the best model and its config, the ensemble and the report."""

import shlex
from pathlib import Path

import pandas as pd

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.errors import UserError
from lfads_suite.evaluation.scores import Scores
from lfads_suite.files import write_text
from lfads_suite.report.sweep import Row, SegmentCurve, write_sweep_report
from lfads_suite.training.diagnostics import collect_diagnostics, summarize_diagnostics
from lfads_suite.workflows.loading import IN_MEMORY, Batching
from lfads_suite.workflows.loggers import log_results, open_logger
from lfads_suite.workflows.resume import RECORD_KEYS
from lfads_suite.workflows.run_directory import to_yaml, write_csv, write_json
from lfads_suite.workflows.sweep.assembly import ModelAssembler
from lfads_suite.workflows.sweep.folds import Finalist
from lfads_suite.workflows.sweep.settings import SweepSettings
from lfads_suite.workflows.sweep.space import Range, Space, apply_values
from lfads_suite.workflows.sweep.state import FAILURES, SweepState
from lfads_suite.workflows.terminal import messages, print_diagnostics, print_scores


def write_sweep_results(
    config: Config,
    settings: SweepSettings,
    space: Space,
    states: tuple[SweepState, SweepState],
    finalists: list[Finalist],
    folds: dict[int, RecordingDataModule],
    run_directory: Path,
) -> None:
    """Write the results into `run_directory`.

    `states` are those of the search and of the runs on further folds. Without `finalists`, fold 0 alone decides.
    """
    state = states[0]
    trials = _make_trial_rows(state, finalists)
    write_csv(run_directory / "trials.csv", pd.DataFrame(trials))
    if not state.ranking:
        # Prefer an exception's message to that of a dead worker.
        first = min(
            (segment for segment in state.segments.values() if segment.status in FAILURES),
            key=lambda segment: (segment.status == "killed", segment.number),
        )
        raise UserError(
            f"All {len(trials)} trials failed; see {run_directory / 'trials.csv'}. Trial {first.trial}: {first.error}"
        )

    ranking = [state.get_run(segment) for segment in state.ranking[: settings.ensemble]]
    best = finalists[0].runs[0] if finalists else ranking[0]
    best_trial = finalists[0].trial if finalists else best.segment.trial
    best_config: Config = apply_values(config, best.segment.values) | {"run_dir": None, "resume": False}
    best_config = {key: value for key, value in best_config.items() if key not in RECORD_KEYS}
    if is_in_memory := config["data"]["source"] == IN_MEMORY:
        best_config["data"] = {"source": "file"} | Batching.of(best_config["data"]).model_dump()
    _write_preset(run_directory / "experiment" / "best.yaml", best_config)
    assembler = ModelAssembler(config, folds, run_directory)
    ensemble = (
        assembler.save_fold_ensemble(finalists, settings.ensemble)
        if finalists
        else assembler.save_search_ensemble(ranking)
    )
    model, best_scores = assembler.save_best_model(best)
    scores = {"best": best_scores, "ensemble": Scores(ensemble["scores"], ensemble["intervals"])}
    member_count, segments = len(ensemble["trials"]), list(state.segments.values())
    summary = {
        "model": model.name,
        "method": settings.method,
        "trials": len(trials),
        "elapsed_s": max(each.get_elapsed_s() for each in states),
        "train_core_s": sum(s.train_s * s.threads for each in states for s in each.segments.values()),
        "best_trial": best_trial,
        "best_score": best.score,
        "best_values": best.segment.values,
        "finalists": [_describe_finalist(finalist, list(folds)) for finalist in finalists],
        "scores": best_scores.values,
        "intervals": best_scores.intervals,
        "ensemble": ensemble,
    }
    diagnostics = collect_diagnostics(model, *scores["best"])
    summary |= summarize_diagnostics(diagnostics)
    write_json(run_directory / "summary.json", summary)
    best_lineage = [segment for segment in best.lineage if segment.number <= best.segment.number]
    write_sweep_report(
        run_directory / "report.html",
        summary,
        trials,
        {key: isinstance(dimension, Range) and dimension.log for key, dimension in space.items()},
        [
            SegmentCurve(segment.values, segment.rows, segment in best_lineage)
            for segment in segments
            if segment.rows
        ],
        to_yaml(best_config),
    )
    results = {
        "best_score": summary["best_score"],
        "best_trial": best_trial,
        "ensemble/size": member_count,
    }
    for prefix, name in (("final", "best"), ("ensemble", "ensemble")):
        results |= {f"{prefix}/{key}": value for key, value in scores[name].values.items()}
    job = {"name": f"{run_directory.name}-results", "group": run_directory.name}
    with open_logger(best_config | {"job": job}, run_directory) as logger:
        log_results(logger, best_config, results, run_directory)
    print_scores(scores["best"], f"best: trial {best_trial}")
    print_diagnostics(diagnostics)
    print_scores(scores["ensemble"], f"ensemble of {member_count}")
    if finalists:
        messages.print("Each validation trial is scored only by models that had not trained on it.")
        if finalists[0].is_default:
            messages.print("In cross-validation, no trial beats the defaults.")
    elif ensemble["score_by_size"][0] > ensemble["score_by_size"][member_count - 1]:
        messages.print("On the validation trials the best model alone beats the ensemble.")
    messages.print(
        f"The sweep is in {run_directory}; open report.html there. To train with the best settings:\n"
        f"  lfads-suite train --config-dir {shlex.quote(str(run_directory))} experiment=best"
        + " data.path=FILE"
        * is_in_memory
    )


def _describe_finalist(finalist: Finalist, folds: list[int]) -> Config:
    return {
        "trial": finalist.trial,
        "is_default": finalist.is_default,
        "mean_score": finalist.mean_score,
        "failures": finalist.failure_count,
    } | {f"fold_{fold}": finalist.runs[fold].score if fold in finalist.runs else None for fold in folds}


def _make_trial_rows(state: SweepState, finalists: list[Finalist]) -> list[Row]:
    """Return the rows of trials.csv, best first. A population member has the values of its best segment."""
    best = {segment.trial: segment for segment in state.ranking}
    mean_scores = {
        each.trial: each.mean_score
        for each in finalists
        if each.mean_score is not None and each.trial in best and each.values == best[each.trial].values
    }
    rows: list[Row] = []
    for trial in dict.fromkeys([*mean_scores, *best, *state.trials]):
        segments = state.trials[trial]
        listed = best.get(trial, segments[-1])
        best_row = next((row for row in listed.rows if row["epoch"] == listed.best_epoch), {})
        validation = {name: value for name, value in best_row.items() if name.startswith("valid/")}
        rows.append(
            {
                "trial": trial,
                "status": "out of time" if segments[-1].status == "paused" else segments[-1].status,
            }
            | {"score": validation.pop("valid/score", None)}
            | ({"mean_score": mean_scores.get(trial)} if finalists else {})
            | listed.values
            | {
                "best_epoch": listed.best_epoch,
                "epochs": max(segment.epoch for segment in segments),
                "train_s": round(sum(segment.train_s for segment in segments), 2),
                "lost_workers": sum(segment.lost_workers for segment in segments),
                "error": next(
                    (segment.error.partition("\n")[0] for segment in segments if segment.error), ""
                ),
            }
            | validation
        )
    return rows


def _write_preset(path: Path, config: Config) -> None:
    """Write `config` as an `experiment`, which Hydra can read from another directory."""
    # The preset holds every setting of these groups, so that none is merged with another option's.
    groups = {"model": None, "data": config["data"]["source"], "optimizer": None, "logger": None}
    groups |= {} if "_target_" in config["model"] else {"model": config["model"]["name"]}
    defaults = [{f"override /{group}": option} for group, option in groups.items()]
    path.parent.mkdir(exist_ok=True)
    write_text(path, "# @package _global_\n" + to_yaml({"defaults": defaults} | config).replace("${", "\\${"))
