"""Reading and writing checkpoint files. Nothing in a file is unpickled."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from lfads_suite.errors import UserError
from lfads_suite.files import write_atomically
from lfads_suite.models.migrations import FORMAT_VERSION, migrate_checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as an internal error
    torch.save(checkpoint, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_checkpoint(path: str | os.PathLike) -> dict[str, Any]:
    """Return the contents of the checkpoint file at `path`, migrated to the present format."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}. Give the path of a run's best.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch does not compare the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        format_version = int(checkpoint["format_version"])
    except PermissionError:
        raise
    except Exception as error:  # damage shows up as almost any exception
        raise UserError(
            f"{path} is damaged or is not an lfads_suite checkpoint. Use another copy."
        ) from error
    if format_version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {format_version}, from a newer lfads_suite. Upgrade to open it."
        )
    return migrate_checkpoint(checkpoint)
