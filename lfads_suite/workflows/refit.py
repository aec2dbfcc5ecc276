"""The last stage of `train` for one LFADS model: training on the drawn validation trials too."""

import logging
from copy import deepcopy

import numpy as np
from torch.optim import Optimizer

from lfads_suite.data.module import RecordingDataModule
from lfads_suite.data.splits import has_own_validation
from lfads_suite.data.transforms import keep_trials
from lfads_suite.errors import DivergenceError
from lfads_suite.evaluation.causal import score_causal_behavior
from lfads_suite.evaluation.scores import Scorer, Scores
from lfads_suite.inference.chunks import iterate_output_chunks
from lfads_suite.inference.seen_rows import record_seen_trials
from lfads_suite.models.base import LatentModel
from lfads_suite.models.lfads.model import Lfads
from lfads_suite.ops.torch_state import RandomSequence
from lfads_suite.training.decoders import fit_decoders
from lfads_suite.training.refit import WARMUP_STEPS, continue_training
from lfads_suite.workflows.terminal import messages

log = logging.getLogger(__name__)

MAX_AUTO_STEPS = 400
# With more training trials, the gain no longer justifies giving up the only trials that the model has not seen.
MAX_AUTO_TRIALS = 128
MAX_AUTO_TRIALS_WITH_TEST = 512  # beyond this, MAX_AUTO_STEPS are too few epochs to matter


def refit_on_validation(model: LatentModel, data: RecordingDataModule) -> dict[str, Scores] | None:
    """Continue the finalised `model` on the validation trials that were drawn for `data`, if its settings ask for it.

    Returns:
        Each such session's `valid/` scores from before, or None if the model is unchanged. The decoder's type, the
        calibration, the diagnostics and `held_out_gain` also remain those from before.
    """
    if not isinstance(model, Lfads) or not (step_count := count_refit_steps(model, data)):
        return None
    sessions = [index for index, recording in enumerate(data.recordings) if not has_own_validation(recording)]
    optimizer = model.configure_optimizers()
    if not sessions or not isinstance(optimizer, Optimizer):
        if model.settings.refit_steps != "auto":
            cause = (
                "a scheduler sets the learning rate" if sessions else "the data labels its own `valid` trials"
            )
            log.warning("model.refit_steps=%d is ignored, because %s.", step_count, cause)
        return None

    scores = {data.recordings[index].session: _score_validation(model, data, index) for index in sessions}
    merged, selected_weights = data.copy_without_drawn_validation(), deepcopy(model.state_dict())
    messages.print(
        f"Training for {step_count} more steps on {len(merged.train_trials)} trials, with the validation ones."
    )
    try:
        continue_training(model, optimizer, merged, step_count)
    except DivergenceError as error:
        log.warning("The model keeps the weights of its best epoch, because the refit failed: %s", error)
        model.load_state_dict(selected_weights)
        return None
    with RandomSequence(0, model.device).activate():
        model.update_training_statistics(merged)
        for mode in model.get_decoded_modes() if model.decoders else ():
            model.decoders |= fit_decoders(
                model, merged.store, mode, model.layout.windowed, model.decoders[mode]
            )
    record_seen_trials(model.stored, merged.store)
    return scores


def count_refit_steps(model: Lfads, data: RecordingDataModule) -> int:
    """Resolve `refit_steps` for a model whose fit has ended. A model adapted from a `source` is never refitted."""
    settings, state = model.settings, model.training_state
    if settings.source:
        return 0
    if settings.refit_steps != "auto":
        return settings.refit_steps
    max_trials = MAX_AUTO_TRIALS_WITH_TEST if len(data.store.trials("test")) else MAX_AUTO_TRIALS
    if settings.causal or settings.supervised or model.layout.n_train_trials > max_trials:
        return 0
    if not model.should_stop_early and state.step < 2 * MAX_AUTO_STEPS:  # a low max_epochs ended the fit
        return 0
    # A model that overfitted early would do so again, so the length follows that of the selected fit.
    return min(MAX_AUTO_STEPS, WARMUP_STEPS + state.best_step // 2)


def _score_validation(model: Lfads, data: RecordingDataModule, session: int) -> Scores:
    """Return the `valid/` scores of the session with index `session`. True latents need its training trials too."""
    recording, trials = data.recordings[session], data.store.recordings[session]
    is_needed = trials.split == "valid" if trials.true_latents is None else trials.split != "test"
    trials = keep_trials(trials, np.flatnonzero(is_needed))
    chunks = iterate_output_chunks(
        model, model.layout.match(trials, recording.session, check_units=False), "smooth"
    )
    scores = Scorer(trials, model.likelihood.for_counts).add_all(chunks).scores()
    scores = scores.merge(score_causal_behavior(model, recording, trials))
    return Scores(
        {key: value for key, value in scores.values.items() if key.startswith("valid/")},
        {key: limits for key, limits in scores.intervals.items() if key.startswith("valid/")},
    )
