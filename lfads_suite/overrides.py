"""From the arguments that users type to those that Hydra reads."""

import os
import re

from lfads_suite.config import get_shipped_options, is_group
from lfads_suite.errors import UserError

# Hydra's grammar rejects or misreads many file names, so these values are quoted before it sees them.
TEXT_KEY = re.compile(
    r"run_dir|checkpoint|output|session|model\.source(_session)?|sweep\.address|logger\.(project|group|entity|name|tags|save_dir)"
    r"|models|heldout_sessions|dataset|settings\.[^.]+\.source"
    r"|data\.(path|trials|behavior|events|session|align|fields\.\w+)"
)
TRAINING_GROUPS = ("model", "trainer", "logger", "callbacks", "optimizer", "scheduler")
NOT_TEXT = re.compile(r"null|true|false|[\d.]+", re.IGNORECASE)  # a group's choice must be text
HYDRA_FLAG = re.compile(
    r"--(multirun|run|cfg|resolve|package|info|config-(dir|path|name)|hydra-help|version|shell-completion)"
    r"|-(m|r|c|p|i|cd|cp|cn|sc)"
)


def prepare_hydra_arguments(command: str, arguments: list[str]) -> list[str]:
    """Return the `arguments` of `command` with values quoted, and with `+` on exactly the keys that may be new."""
    _check_flags(arguments)
    values_by_key = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    multirun = bool({"-m", "--multirun"} & set(values_by_key))
    if "launcher" in values_by_key and not multirun and not {"--cfg", "hydra.mode"} & set(values_by_key):
        raise UserError("A launcher submits the jobs of a multirun. Add -m, or the run would train here.")
    if command in ("infer", "evaluate"):  # their defaults list these groups only for an experiment's sake
        for key in (key for key in values_by_key if key.partition(".")[0] in TRAINING_GROUPS):
            raise UserError(f"{command} takes no {key}=. See `lfads-suite {command} --help`.")
    implied = []
    if "data.path" in values_by_key and not {"data", "experiment", "-cn", "--config-name"} & set(
        values_by_key
    ):
        implied.append("data=file")
    open_prefixes = ["sweep.space", "settings.", "model_class"]
    if command in ("train", "sweep"):  # these keys are checked later, against the class that takes them
        open_prefixes += ["callbacks.", "optimizer."]
        open_prefixes += ["logger."] * (
            values_by_key.get("logger", "wandb") not in ("wandb", "none")
            or "logger._target_" in values_by_key
        )
        is_shipped = values_by_key.get("model", "lfads") in get_shipped_options("model")
        open_prefixes += ["model."] * (
            not is_shipped or bool({"experiment", "model._target_", "resume"} & set(values_by_key))
        )
    open_prefixes += ["trainer."] * (command in ("train", "sweep", "compare"))
    prepared = [
        *implied,
        *(_prepare_argument(argument, multirun, tuple(open_prefixes)) for argument in arguments),
    ]
    # Hydra requires the settings together, and the flags after them.
    return sorted(prepared, key=lambda argument: argument.startswith("-") or "=" not in argument)


def _check_flags(arguments: list[str]) -> None:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, value = argument.partition("=")
        if flag.startswith("-") and not HYDRA_FLAG.fullmatch(flag):
            value = value or (
                following if following and "=" not in following and following[0] != "-" else "..."
            )
            setting = f"{flag.lstrip('-').replace('-', '_')}={value}"
            raise UserError(
                f"There is no option {flag}. Write settings as name=value, with no dashes: {setting}"
            )


def _prepare_argument(argument: str, multirun: bool, open_prefixes: tuple[str, ...]) -> str:
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if not equals or name.startswith(("-", "hydra.", "hydra/")):
        return argument
    if is_group(name):
        return f"{name}={_quote_text(value) if NOT_TEXT.fullmatch(value) else value}"
    if TEXT_KEY.fullmatch(name) and not value:  # as from a shell variable that was never set
        raise UserError(f"{name}= has no value. Give one, or leave it out.")
    if TEXT_KEY.fullmatch(name) and value not in ("null", "false") and value[0] not in "'\"":
        value = _quote_value(value, is_list=multirun and name != "run_dir")
    if name.startswith(open_prefixes):
        return f"++{name}={value}"
    # Without its `+`, Hydra refuses a misspelt key instead of adding it.
    return f"{name}={value}"


def _quote_value(value: str, is_list: bool) -> str:
    if os.path.lexists(value):
        return _quote_text(value)
    if value[0] + value[-1] == "[]":
        return f"[{_quote_value(value[1:-1] or 'null', is_list=True)}]"
    if is_list:
        return ",".join(_quote_text(part.strip().strip("'\"")) for part in value.split(","))
    return _quote_text(value)


def _quote_text(text: str) -> str:
    # In Hydra's grammar a backslash is special only before a quote, the closing one included.
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + (match[2] and "\\'"), text) + "'"
