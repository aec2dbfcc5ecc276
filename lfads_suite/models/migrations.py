"""Upgrades of stored checkpoints to the present format: plain data in, plain data out, before a model is built."""

from typing import Any

FORMAT_VERSION = 2

STATE_KEYS = ("state_dict", "best_state")

Checkpoint = dict[str, Any]

# By model name: each setting that format 2 added, with the value that reproduces format 1's behaviour.
# A NoMAD checkpoint holds a copy of its source's settings, so it also receives those of "lfads".
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "kalman": {"lead_s": 0.0, "derivatives": 0, "integral_s": 0.0, "outlier_std": None},
    "meta_kf": {"outlier_std": None},
    "nomad": {"method": "paper", "distillation_weight": 0.0},
    "lfads": {
        "causal": False,
        "supervised": False,
        "behavior_weight": 1.0,
        "refit_steps": 0,
        "max_decay_scale": 1.0,
        "decay_exponent": 1.0,
        "step_bins": 1,
        "read_out_hidden_dim": 0,
    },
}


def migrate_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint`, of any earlier format version, in the present format. The argument is not modified."""
    return _migrate_format_1(checkpoint) if checkpoint["format_version"] == 1 else checkpoint


def _migrate_format_1(checkpoint: Checkpoint) -> Checkpoint:
    migrated = _migrate_constructor_arguments(checkpoint) | {"format_version": 2}
    migrated |= {
        key: _reshape_tuning(_add_outlier_limits(checkpoint[key])) for key in STATE_KEYS if key in checkpoint
    }
    if "members" in checkpoint:
        migrated["members"] = [_migrate_format_1(member) for member in checkpoint["members"]]
    if "data_checksum" in checkpoint:
        migrated["field_checksums"] = {}  # format 1 can verify the activity and the split only
    if "average_weights" in checkpoint:
        # Format 1's state_dict holds the optimiser's weights, and its optimiser holds the last scheduled rate.
        (optimizer,) = checkpoint["optimizer_states"]
        rate = checkpoint["hyper_parameters"]["settings"]["learning_rate"]
        groups = [group | {"lr": rate} for group in optimizer["param_groups"]]
        migrated["optimizer_states"] = [optimizer | {"param_groups": groups}]
        migrated |= {"training_weights": None, "reference_learning_rate": rate}
    return migrated


def _add_outlier_limits(state: Checkpoint) -> Checkpoint:
    """Return the weights `state` with infinite limits for each LFADS network in it: format 1 clips nothing."""
    limits = {}
    for prefix in (
        key.removesuffix("network.to_factors") for key in state if key.endswith("network.to_factors")
    ):
        mean = state[f"{prefix}normalizer.mean"]
        for name, width in (("max_rms", 1), ("robust_rms", 1), ("max_rate", mean.shape[1])):
            limits[f"{prefix}limits.{name}"] = mean.new_full((len(mean), width), float("inf"))
    return state | limits


def _reshape_tuning(state: Checkpoint) -> Checkpoint:
    """Return the weights `state` with each Kalman decoder's scalar `typical_tuning` as a vector of one block."""
    return state | {key: value[None] for key, value in state.items() if key.endswith("typical_tuning")}


def _migrate_constructor_arguments(entry: Checkpoint) -> Checkpoint:
    """Migrate the `hyper_parameters` of a checkpoint, or of an entry in an ensemble's `settings.members`."""
    name, arguments = entry["model"], entry["hyper_parameters"]
    # Format 1 has no input specification. None marks a value as unknown, which disables its check.
    sessions = [
        session | {"read_settings": {}, "statistics": None, "cleaning": {}}
        for session in arguments["layout"]["sessions"]
    ]
    layout = arguments["layout"] | {"sessions": sessions, "behavior_names": None, "behavior_lag_s": None}
    inherited = ADDED_SETTINGS.get("lfads", {}) if name == "nomad" else {}
    settings = inherited | ADDED_SETTINGS.get(name, {}) | arguments["settings"]
    if name == "ensemble":
        settings["members"] = [_migrate_constructor_arguments(member) for member in settings["members"]]
    return entry | {"hyper_parameters": {"layout": layout, "settings": settings}}
