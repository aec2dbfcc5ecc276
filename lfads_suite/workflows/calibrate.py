"""`lfads-suite calibrate`: a decoder refitted on a few labelled trials, as a new checkpoint."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lfads_suite.config import Config
from lfads_suite.data.recording import Recording
from lfads_suite.data.transforms import keep_trials
from lfads_suite.errors import UserError
from lfads_suite.evaluation.scores import score
from lfads_suite.files import check_path_absent
from lfads_suite.models.decoding.base import BehaviorFilter
from lfads_suite.workflows.fitting import explain_gpu_memory_errors
from lfads_suite.workflows.infer import load_model
from lfads_suite.workflows.loading import load_data
from lfads_suite.workflows.terminal import messages, print_scores


def run(config: Config) -> None:
    path = Path(config["output"]).expanduser()
    check_path_absent(path)
    with explain_gpu_memory_errors():
        model = load_model(config)
        if not isinstance(model, BehaviorFilter):
            raise UserError(
                f"{model.name} cannot be calibrated. Give a kalman or meta_kf checkpoint, or adapt LFADS with "
                "`lfads-suite train model=nomad`."
            )
        recordings = load_data(config["data"], model.layout.get_read_settings(config["session"]))
        if len(recordings) > 1:
            raise UserError(f"data.path names {len(recordings)} recordings. Calibrate on each alone.")
        recording = _assign_test_trials(recordings[0], config["trials"])
        calibrated = model.calibrate(recording, session=config["session"])
        calibrated.save_checkpoint(path)
        messages.print(f"Wrote {path}.")
        if recording.split is not None and len(test_trials := np.flatnonzero(recording.split == "test")):
            scores = score(calibrated, keep_trials(recording, test_trials), "filter").scores()
            print_scores(scores, f"{model.name}, causal, on {len(test_trials)} other trials")


def _assign_test_trials(recording: Recording, trial_count: object) -> Recording:
    """Label all but the first `trial_count` of the trials that may be fitted as test trials."""
    if trial_count is None:
        return recording
    if recording.continuous:
        raise UserError("The recording is continuous, so it has no trials to count. Leave `trials` out.")
    is_eligible = np.ones(recording.n_trials, bool) if recording.split is None else recording.split != "test"
    if type(trial_count) is not int or not 1 <= trial_count <= is_eligible.sum():
        raise UserError(
            f"trials={trial_count} is not allowed. Give a whole number from 1 to {is_eligible.sum()}."
        )
    return replace(
        recording, split=np.where(is_eligible & (is_eligible.cumsum() <= trial_count), "train", "test")
    )
