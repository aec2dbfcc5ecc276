"""`lfads-suite evaluate`: a trained model's scores on recordings."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.evaluation.evaluator import ModelEvaluator
from lfads_suite.evaluation.scores import Scores
from lfads_suite.files import check_path_absent
from lfads_suite.workflows import stability
from lfads_suite.workflows.fitting import explain_gpu_memory_errors
from lfads_suite.workflows.infer import load_model
from lfads_suite.workflows.inputs import check_no_failures, is_directory_path, name_inputs, process_inputs
from lfads_suite.workflows.run_directory import write_json
from lfads_suite.workflows.terminal import print_scores

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    config = config | {"mode": config["mode"] or ("filter" if config["stability"] else "smooth")}
    output = config["output"] and Path(config["output"]).expanduser()
    is_directory = bool(output) and is_directory_path(str(config["output"])) and not config["stability"]
    if output and not is_directory:
        check_path_absent(output)
    with explain_gpu_memory_errors():
        if config["stability"]:
            _write_summary(output, stability.run(config))
        else:
            _score_inputs(config, output, is_directory)


def _write_summary(path: Path | None, summary: Config) -> None:
    if path:
        write_json(path, summary)


def _score_inputs(config: Config, output: Path, is_directory: bool) -> None:
    """Score each input. A directory gets one summary an input, and a file gets their mean."""
    model, inputs = load_model(config), name_inputs(config["data"])
    if model.name == "lfads" and len(inputs) > len(model.layout.sessions):
        log.info("If these are later days, add stability=true to compare ways of adapting to them.")
    evaluator = ModelEvaluator(model, *(config[key] for key in ("mode", "horizon", "session", "check_units")))

    def report_scores(path: Path | None) -> None:
        title, result = f"{model.name} on {', '.join(evaluator.sessions)}", evaluator.summarize()
        print_scores(_omit_pooled_scores(Scores(result, result.intervals)), title)
        _write_summary(path, {"scores": result, "intervals": result.intervals, "caveats": result.caveats})

    def score_recordings(name: str, recordings: Sequence[Recording]) -> None:
        if is_directory:
            check_path_absent(output / f"{name}.json")
            evaluator.reset()
        for recording in recordings:
            evaluator.add_recording(recording, name)
        if is_directory:
            report_scores(output / f"{name}.json")

    failed_paths = process_inputs(inputs, model.layout.get_read_settings(config["session"]), score_recordings)
    if evaluator.sessions and not is_directory:
        report_scores(output)
    check_no_failures(failed_paths, len(inputs))


def _omit_pooled_scores(scores: Scores) -> Scores:
    """Return `scores` without each `all` score that pools training data and is also given by split."""
    split_names = {key.partition("/")[2] for key in scores.values if not key.startswith("all/")}
    pooled = {f"all/{name}" for name in split_names}
    return scores._replace(values={key: value for key, value in scores.values.items() if key not in pooled})
