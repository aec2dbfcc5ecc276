"""Running a command on each of many input files, so that one bad file does not stop the others."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.data.sources import expand_paths
from lfads_suite.errors import UserError
from lfads_suite.workflows.loading import load_data
from lfads_suite.workflows.terminal import messages

type InputHandler = Callable[[str, Sequence[Recording]], None]


def is_directory_path(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).expanduser().is_dir()


def name_inputs(data: Config) -> dict[str, Config]:
    """Return the `data` group of each input, by the name for its output.

    The name is the file's, without its suffix. Files that share one are named by their paths, with "-" for "/".
    """
    if data["source"] != "file":
        return {data["source"]: data}
    paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in expand_paths(data["path"])))  # noqa: PTH100 (keeps links)
    stem_counts = Counter(path.stem for path in paths)
    parent = os.path.commonpath([path.parent for path in paths])
    names = [p.stem if stem_counts[p.stem] == 1 else "-".join(p.relative_to(parent).parts) for p in paths]
    return {name: data | {"path": str(path)} for name, path in zip(names, paths, strict=True)}


def process_inputs(inputs: dict[str, Config], read_settings: Config, handle: InputHandler) -> list[str]:
    """Read each input with `read_settings` as defaults, and pass its name and recordings to `handle`.

    Returns:
        The paths that failed, whose errors have been printed. The error of a single input is raised instead.
    """
    failed_paths = []
    for number, (name, data) in enumerate(inputs.items(), 1):
        if len(inputs) > 1:
            messages.print(f"[{number}/{len(inputs)}] {data['path']}")
        try:
            handle(name, load_data(data, read_settings))
        except (UserError, OSError) as error:
            if len(inputs) == 1:
                raise
            messages.print(f"error: {error}")
            failed_paths.append(data["path"])
    return failed_paths


def check_no_failures(failed_paths: list[str], input_count: int) -> None:
    if failed_paths:
        raise UserError(f"{len(failed_paths)} of {input_count} inputs failed: {', '.join(failed_paths)}")
