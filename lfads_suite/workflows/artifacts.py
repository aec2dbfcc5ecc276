"""After training: best.ckpt, outputs.h5, summary.json and report.html."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lfads_suite.config import Config
from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.recording import Recording
from lfads_suite.data.windows import WindowCutter
from lfads_suite.data.writers import create_hdf5, fill_group
from lfads_suite.evaluation.causal import score_causal_behavior
from lfads_suite.evaluation.scores import Chunk, Scorer, Scores, average_scores
from lfads_suite.figures.selection import sample_trials
from lfads_suite.files import write_atomically
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.provenance import get_output_metadata
from lfads_suite.inference.results import Inference
from lfads_suite.models.base import LatentModel
from lfads_suite.report.page import Section
from lfads_suite.report.training import write_training_report
from lfads_suite.training.diagnostics import collect_diagnostics, summarize_diagnostics
from lfads_suite.workflows.run_directory import to_yaml, write_json

REPORT_TRIALS, REPORT_VALUES = 256, 2_000_000
REPORTED = ("rates", "factors", "behavior", "inferred_inputs")


class _ReportSample:
    """The outputs of a few trials, kept for the report as the chunks pass."""

    def __init__(self, recording: Recording):
        count = int(np.clip(REPORT_VALUES // (recording.n_bins * recording.n_channels), 2, REPORT_TRIALS))
        groups = [np.flatnonzero(recording.split == "train"), np.flatnonzero(recording.split != "train")]
        self.trials = np.sort(
            np.concatenate([sample_trials(recording, group, count // 2) for group in groups])
        )
        self.recording = recording.select(self.trials)
        self._parts: list[Chunk] = []
        self._done = 0

    def add(self, chunk: Chunk) -> None:
        first, self._done = self._done, self._done + len(chunk["rates"])
        rows = self.trials[(self.trials >= first) & (self.trials < self._done)] - first
        self._parts.append({name: chunk[name][rows] for name in REPORTED if name in chunk})

    def outputs(self) -> Chunk:
        return {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}


def write_run_artifacts(
    config: Config,
    model: LatentModel,
    data: RecordingDataModule,
    run_directory: Path,
    valid_scores: dict[str, Scores] | None = None,
    member_rows: list[Config] | None = None,
) -> Scores:
    """Test trials are scored here, once, after every choice has been made.

    `valid_scores`, by session, are for a model that has also been trained on the validation trials that were drawn
    for `data`. Those trials are then labelled and scored as training trials. `member_rows` describe an ensemble.
    """
    model.save_checkpoint(run_directory / "best.ckpt")
    if valid_scores:
        data = data.copy_without_drawn_validation()
    sample = _ReportSample(data.store.recordings[0])
    sessions = _write_outputs(run_directory / "outputs.h5", model, data, sample)
    for name, valid in (valid_scores or {}).items():
        sessions[name] = valid.merge(sessions[name])
    scores, progress = average_scores(sessions), model.training_state
    summary = {
        "model": model.name,
        "likelihood": model.likelihood.name,
        "epochs": progress.epoch,
        "steps": progress.step,
        "train_s": progress.elapsed_s,
        "best_epoch": progress.best_epoch,
        "best_score": progress.best_score,
    }
    diagnostics = collect_diagnostics(model, *scores)
    summary |= summarize_diagnostics(diagnostics)
    sections, verdict_section = [], None
    if "verdict" in model.stored:
        from lfads_suite.report.alignment import make_verdict_section

        summary["verdict"] = model.stored["verdict"]
        verdict_section = make_verdict_section(model.stored["verdict"])
    if member_rows:
        summary["members"] = member_rows
        sections.append(
            Section("Members", "The learning curves are means over the members.", table=member_rows)
        )
    if len(sessions) > 1:
        sections.append(_make_sessions_section(sessions))
    write_json(
        run_directory / "summary.json", summary | {"scores": scores.values, "intervals": scores.intervals}
    )
    write_training_report(
        run_directory / "report.html",
        f"{model.name} on {next(iter(sessions)) if len(sessions) == 1 else f'{len(sessions)} sessions'}",
        progress.history,
        {name: value for name, value in scores.values.items() if name.count("/") == 1}
        | {"valid/score": progress.best_score},
        sample.recording,
        Inference.of(
            sample.outputs(),
            behavior_names=model.layout.behavior_names,
            **model.get_input_statistics(),
        ),
        to_yaml(config),
        sections,
        diagnostics,
        None if member_rows else progress.best_epoch,
        verdict_section,
        model.layout.windowed,
    )
    return scores


def _write_outputs(
    path: Path, model: LatentModel, data: RecordingDataModule, sample: _ReportSample
) -> dict[str, Scores]:
    """One session at the file's top level, or several with a group each. They are scored as they pass."""
    mode = model.modes[0]
    sessions: dict[str, Scores] = {}

    def infer_chunks(recording: Recording) -> Iterator[Chunk]:
        return iterate_output_chunks(
            model, model.layout.match(recording, recording.session, check_units=False), mode
        )

    with write_atomically(path) as temporary_path, create_hdf5(temporary_path) as file:
        for recording, trials in zip(data.recordings, data.store.recordings, strict=True):
            scorer = Scorer(trials, model.likelihood.for_counts)
            consumers = [scorer.add] if sessions else [scorer.add, sample.add]
            # The file holds the recording as it was given, also where the split cut, dropped or reordered trials.
            is_intact = recording.n_trials > 1 and np.array_equal(recording.trial_id, trials.trial_id)
            written = trials if is_intact else _copy_split(trials, recording)
            chunks = _pass_trial_outputs(infer_chunks, written, trials, consumers)
            group = (
                file
                if len(data.recordings) == 1
                else file.create_group(_escape_group_name(recording.session))
            )
            fill_group(group, written, chunks, get_output_metadata(model, mode))
            smoothed, causal = scorer.scores(), score_causal_behavior(model, recording, trials)
            sessions[recording.session] = Scores(
                smoothed.values | causal.values, smoothed.intervals | causal.intervals
            )
    return sessions


def _pass_trial_outputs(
    infer_chunks: Callable[[Recording], Iterator[Chunk]],
    recording: Recording,
    trials: Recording,
    consumers: Sequence[Callable[[Chunk], None]],
) -> Iterator[Chunk]:
    """Yield the outputs of `recording`, and give each of `consumers` those of `trials`, which were taken from it.

    They require an inference of their own only if the split has reordered them, or if windows have forward bins.
    """

    def consume(chunk: Chunk) -> None:
        for consumer in consumers:
            consumer(chunk)

    if recording.n_trials == 1 and recording.split is None and not trials.forward_bins:
        cutter = WindowCutter(trials.trial_id, trials.n_bins)
        for chunk in infer_chunks(recording):
            series = {name: values for name, values in chunk.items() if name in REPORTED}
            for windows in cutter.cut(
                series if recording.continuous else {n: v[0] for n, v in series.items()}
            ):
                consume(windows)
            yield chunk
        return
    is_kept = (
        np.zeros(len(recording.neural), bool)
        if recording.n_trials == 1
        else np.isin(recording.trial_id, trials.trial_id)
    )
    if not is_kept.any() or not np.array_equal(recording.trial_id[is_kept], trials.trial_id):
        is_kept[:] = False
        for chunk in infer_chunks(trials):
            consume(chunk)
    for chunk in infer_chunks(recording):
        rows, is_kept = np.split(is_kept, [len(chunk["rates"])])
        if rows.any():
            consume({name: values[rows] for name, values in chunk.items() if name in REPORTED})
        yield chunk


def _copy_split(trials: Recording, recording: Recording) -> Recording:
    """Return `recording` with the split of `trials`, in which a dropped trial is labelled `train`."""
    if recording.n_trials == 1 or len(np.unique(recording.trial_id)) < recording.n_trials:
        return recording
    labels = dict(zip(trials.trial_id.tolist(), trials.split, strict=True))
    return replace(
        recording, split=[labels.get(trial_id, "train") for trial_id in recording.trial_id.tolist()]
    )


def _escape_group_name(session: str) -> str:
    """The name itself, with what HDF5 would read as a path escaped as in a URL."""
    return {"": "%", ".": "%2E"}.get(session, session.replace("%", "%25").replace("/", "%2F"))


def _make_sessions_section(sessions: dict[str, Scores]) -> Section:
    rows = [
        {"session": name}
        | {key: value for key, value in scores.values.items() if not key.startswith("train/")}
        for name, scores in sessions.items()
    ]
    text = f"The scores above are means over the sessions, and the figures show {next(iter(sessions))}."
    return Section("Sessions", text, table=rows)
