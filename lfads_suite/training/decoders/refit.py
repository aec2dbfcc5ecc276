"""Fitting another decoder for a model that is already trained."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lfads_suite.data.layout import Layout, measure_range
from lfads_suite.data.matching import unite_column_names
from lfads_suite.data.recording import Recording, find_observed_bins
from lfads_suite.data.splits import check_fraction, count_folds
from lfads_suite.data.store import TrialStore
from lfads_suite.data.windows import as_trials
from lfads_suite.errors import UserError
from lfads_suite.inference.calibration import recalibrate_for_decoder
from lfads_suite.inference.seen_rows import record_seen_trials
from lfads_suite.training.protocols import Refittable

WINDOW_OVERLAP = 0.5


@dataclass
class DecoderRefit:
    """Implements `LatentModel.refit_decoder`, whose arguments it holds."""

    recordings: Sequence[Recording]
    session: str | None
    valid_fraction: float | None
    seed: int | None
    settings: dict[str, object]
    _prepared: dict[str, tuple[Layout, TrialStore]] = field(default_factory=dict)

    def prepare_data(self, layout: Layout) -> tuple[Layout, TrialStore]:
        """Return the result of `prepare_refit_data`, which models with equal layouts share."""
        if (key := layout.model_dump_json()) not in self._prepared:
            arguments = self.recordings, self.session, self.valid_fraction, self.seed
            self._prepared[key] = prepare_refit_data(layout, *arguments)
        return self._prepared[key]

    def apply[M: Refittable](self, model: M) -> M:
        """Return a copy of `model` with the new decoders."""
        if not (modes := model.get_decoded_modes()):
            raise UserError(
                f"This {model.name} model predicts behaviour itself, so it has no decoder to refit. Train it again."
            )
        layout, store = self.prepare_data(model.layout)
        columns = [
            (each.n_behavior, each.behavior_names, each.behavior_lag_s or 0.0)
            for each in (layout, model.layout)
        ]
        if model.predicts_behavior and columns[0] != columns[1]:
            raise UserError(
                f"This {model.name} model is supervised, so the behaviour's (column count, names, behavior_lag_s) "
                f"must be {columns[1]}, not {columns[0]}. Train a model on the new behaviour."
            )
        checkpoint = model.serialize() | {"decoders": {}, "stored": deepcopy(model.stored)}
        checkpoint["hyper_parameters"]["layout"] = layout.model_dump()
        model = model.deserialize(checkpoint, **self.settings).to(model.device)
        store.move_to(model.device, resident=False)
        model.fit_decoders(store, modes, any(each.n_trials == 1 for each in self.recordings))
        recalibrate_for_decoder(model, store, self.recordings)
        record_seen_trials(model.stored, store)
        return model


def prepare_refit_data(
    layout: Layout,
    recordings: Sequence[Recording],
    session: str | None,
    valid_fraction: float | None,
    seed: int | None,
) -> tuple[Layout, TrialStore]:
    """Return `layout` with the behaviour of `recordings`, and their split trials in the model's channel order."""
    if any(recording.behavior is None for recording in recordings):
        raise UserError("refit_decoder requires a Recording with `behavior`, or a list of them.")
    names = unite_column_names(recordings, "behavior")
    layout = layout.model_copy(deep=True)
    if set(names or ()) != set(layout.behavior_names or ()):  # the same columns keep the model's order
        layout.behavior_names = names
    layout.behavior_lag_s = recordings[0].read_settings.get("behavior_lag_s", 0.0)
    matches = [layout.match(recording, session) for recording in recordings]
    sessions = [matched.session for matched in matches]
    if len(set(sessions)) < len(sessions):
        raise UserError(
            "refit_decoder takes one recording for each of the model's sessions. Join those of one session."
        )
    by_session = dict(zip(sessions, recordings, strict=True))
    for index, trained in enumerate(layout.sessions):
        _replace_behavior_settings(trained.read_settings, by_session.get(index, recordings[0]).read_settings)
    valid_fraction = layout.valid_fraction if valid_fraction is None else valid_fraction
    seed = layout.split_seed if seed is None else seed
    check_fraction("valid_fraction", valid_fraction)
    store = TrialStore(
        [
            as_trials(
                m.in_model_order,
                _choose_window_s(layout, m.in_model_order),
                WINDOW_OVERLAP,
                valid_fraction,
                seed,
                fold=layout.valid_fold % count_folds(valid_fraction),
            )
            for m in matches
        ],
        sessions,
        layout.n_channels,
        [layout.sessions[index].cleaning.count_unit for index in sessions],
    )
    store.input_mean, layout.n_behavior = torch.tensor(layout.input_mean), store.widths["behavior"]
    for trials in store.chunks(store.trials()):
        behavior = store.batch(trials).behavior
        assert behavior is not None
        store.labelled[trials] = ~behavior.isnan().flatten(1).all(1).numpy()
    if not len(store.get_labelled_trials("train")):
        raise UserError("refit_decoder requires behaviour in the training trials, and all of it is NaN.")
    layout.behavior_range = measure_range(np.asarray(batch.behavior) for batch in store.batches("train"))
    return layout, store


def _choose_window_s(layout: Layout, recording: Recording) -> float | None:
    """Return the window of training, or None for a shorter default if `recording` does not hold three of them."""
    window_bins = layout.bins - layout.forward_bins
    is_short = (
        recording.n_trials == 1 and np.count_nonzero(find_observed_bins(recording.neural)) < 3 * window_bins
    )
    return None if is_short else window_bins * layout.bin_s


def _replace_behavior_settings(stored: dict[str, Any], new: dict[str, Any]) -> None:
    """Update the read settings `stored`, so that later files give the behaviour that the new decoder was fitted to."""
    stored.pop("behavior_lag_s", None)
    stored |= {name: value for name, value in new.items() if name == "behavior_lag_s"}
    if new:  # a recording that was built in memory has no field names
        fields = {name: value for name, value in stored.get("fields", {}).items() if "behavior" not in name}
        fields |= {name: value for name, value in new.get("fields", {}).items() if "behavior" in name}
        stored["fields"] = fields
