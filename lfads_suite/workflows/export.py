"""`lfads-suite export`: a model's step as an ONNX file, or its rates as a Neural Latents Benchmark submission."""

from pathlib import Path

from lfads_suite.config import Config
from lfads_suite.errors import UserError
from lfads_suite.evaluation.nlb import write_submission
from lfads_suite.files import check_path_writable
from lfads_suite.workflows.fitting import explain_gpu_memory_errors
from lfads_suite.workflows.infer import load_model
from lfads_suite.workflows.loading import load_data
from lfads_suite.workflows.terminal import messages


def run(config: Config) -> None:
    path = Path(str(config["output"])).expanduser()
    exporters = {".onnx": _export_onnx, ".h5": _export_submission, ".hdf5": _export_submission}
    if path.suffix.lower() not in exporters:
        raise UserError(f"output is {path}. End it with .onnx for a decoder, or with .h5 for a submission.")
    if config["adapt"] is not False and (config["adapt"] is not True or path.suffix.lower() != ".onnx"):
        raise UserError(
            f"adapt={config['adapt']} is not valid for {path}. Use true or false, and true only for .onnx."
        )
    check_path_writable(path)
    exporters[path.suffix.lower()](config, path)


def _export_onnx(config: Config, path: Path) -> None:
    load_model(config | {"device": "cpu"}).to_onnx(path, config["session"], config["adapt"])
    messages.print(f"Wrote {path}.")


def _export_submission(config: Config, path: Path) -> None:
    data = dict(config["data"])
    if data["path"] is None:
        if data["source"] == "file":
            raise UserError("data.path is required for a submission. See `lfads-suite export --help`.")
        del data["path"]
    with explain_gpu_memory_errors():
        model = load_model(config)
        recordings = load_data(data, model.layout.get_read_settings(config["session"]))
        group = write_submission(path, model, recordings, config["dataset"], config["check_units"])
    messages.print(f"Wrote the rates for {group} to {path}.")
