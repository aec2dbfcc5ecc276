"""The entry point of the extra processes of `trainer=ddp` on one machine."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from lfads_suite.data.readers import read
from lfads_suite.errors import DivergenceError
from lfads_suite.ops.memory import enable_allocator_tuning
from lfads_suite.workflows import distributed, fitting


def main(rendezvous_directory: Path, rank: int) -> None:
    job = json.loads((rendezvous_directory / "job.json").read_text(encoding="utf-8"))
    config = job["config"]
    trainer = fitting.TrainSettings.parse(config).trainer
    # Joining comes first, so that any later failure here ends the first process's wait.
    with distributed.join_process_group(
        rendezvous_directory, rank, trainer.processes, trainer.on_gpu
    ) as environment:
        data = fitting.make_data(config, [read(path) for path in job["recordings"]])
        model, last = fitting.make_model(config, data), Path(config["run_dir"], "last.ckpt")
        with suppress(DivergenceError):  # the first process reports it
            fitting.fit_model(config, model, data, last, environment=environment)


if __name__ == "__main__":
    enable_allocator_tuning()
    main(Path(sys.argv[1]), int(sys.argv[2]))
