"""`lfads-suite infer`: a trained model's outputs for a recording, written a chunk at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.data.writers import check_output_path, write_output
from lfads_suite.errors import UserError
from lfads_suite.inference.chunks import check_horizon, iterate_output_chunks
from lfads_suite.inference.provenance import get_output_metadata, warn_if_untrusted
from lfads_suite.models.base import LatentModel
from lfads_suite.models.checkpoint import load
from lfads_suite.workflows.fitting import explain_gpu_memory_errors
from lfads_suite.workflows.inputs import check_no_failures, is_directory_path, name_inputs, process_inputs
from lfads_suite.workflows.terminal import messages


def load_model(config: Config) -> LatentModel:
    """Open `config["checkpoint"]` on `config["device"]`, with a warning if it is an untrusted alignment."""
    check_horizon(config.get("mode", "smooth"), config.get("horizon", 1))
    device = config["device"]
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load(str(config["checkpoint"]), device).select_session(config.get("session"))
    warn_if_untrusted(model)
    return model


def run(config: Config) -> None:
    inputs, output, suffix = name_inputs(config["data"]), str(config["output"]), config["output_format"]
    is_directory = is_directory_path(output) or (len(inputs) > 1 and not Path(output).suffix)
    if not is_directory:
        if len(inputs) > 1:
            raise UserError(
                f"data.path names {len(inputs)} recordings. Set output to a directory, such as outputs/."
            )
        if suffix is not None:
            raise UserError(
                "output_format applies to a directory. For one file, the suffix of output decides."
            )
        check_output_path(output)
    mode, horizon = config["mode"], config["horizon"]

    def write_outputs(name: str, recordings: Sequence[Recording]) -> None:
        if len(recordings) > 1:
            raise UserError(f"{name} has {len(recordings)} recordings, and an output holds one.")
        path = check_output_path(Path(output, f"{name}.{suffix or 'h5'}") if is_directory else output)
        selected = model.select_session(config["session"], recordings[0])
        matched = selected.layout.match(
            recordings[0], config["session"], config["check_units"], mode != "smooth"
        )
        chunks = iterate_output_chunks(selected, matched, mode, horizon, config["uncertainty"])
        write_output(path, matched.in_output_order, chunks, get_output_metadata(selected, mode, horizon))
        messages.print(f"Wrote {path}.")

    with explain_gpu_memory_errors():
        model = load_model(config)
        failed_paths = process_inputs(
            inputs, model.layout.get_read_settings(config["session"]), write_outputs
        )
    check_no_failures(failed_paths, len(inputs))
