"""The `lfads-suite` command: parses and dispatches. A command is conf/<name>.yaml and workflows/<name>.py."""

import itertools
import os
import re
import sys
from collections.abc import Callable

from lfads_suite.config import (
    CONF,
    compose,
    flatten,
    is_group,
    options,
    register_plugin_models,
    register_resolvers,
)
from lfads_suite.errors import UserError, make_missing_extra_error
from lfads_suite.metadata import __version__
from lfads_suite.overrides import prepare_hydra_arguments
from lfads_suite.process import restore_environment

Prepare = Callable[[str], None]

USAGE = """usage: lfads-suite COMMAND [setting=value ...]

{commands}

`lfads-suite COMMAND --help` shows a command's examples and settings."""


def main(argv: list[str] | None = None, prepare: Prepare | None = None) -> None:
    """Run a command. `prepare` is given its name once the settings are composed, before its imports."""
    arguments = sys.argv[1:] if argv is None else [os.fspath(argument) for argument in argv]
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    command, *arguments = arguments or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(
                USAGE.format(
                    commands="\n".join(f"  {name:<10} {_read_help_lines(name)[0]}" for name in options())
                )
            )
        elif command == "--version":
            print(__version__)
        elif command not in options():
            raise UserError(f"There is no command '{command}'. Choose one of: {', '.join(options())}.")
        elif {"-h", "--help"} & set(arguments):
            print("\n".join(_read_help_lines(command)))
        else:
            arguments = prepare_hydra_arguments(command, arguments)
            _launch_command(command, arguments, prepare)
    except BrokenPipeError:  # as in `lfads-suite --help | head`
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (message := _explain_error(error, command, arguments)) is None:
            raise
        sys.exit(f"error: {message}")


def _read_help_lines(command: str) -> list[str]:
    """The comment that opens the command's config, with the present list of models."""
    text = (CONF / f"{command}.yaml").read_text(encoding="utf-8")
    lines = text.replace("{models}", ", ".join(options("model"))).splitlines()
    return [line[2:] for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]


def _launch_command(command: str, arguments: list[str], prepare: Prepare | None) -> None:
    import hydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import DictConfig, OmegaConf

    from lfads_suite.workflows.job import run_job
    from lfads_suite.workflows.multirun import Multirun

    multirun = Multirun()

    def run_explained(composed: DictConfig) -> None:
        """The SLURM launcher pickles this function with its closure."""
        multirun.job_directory = None
        try:
            run_job(composed, command, arguments, multirun, prepare or (lambda command: None))
        except Exception as error:
            hydra_config = HydraConfig.get()
            overrides = list(hydra_config.overrides.task)
            message = _explain_error(error, command, overrides)
            is_multirun = hydra_config.mode is not None and hydra_config.mode.name == "MULTIRUN"
            if is_multirun and command in ("train", "sweep"):
                multirun.record_failure(hydra_config.job.num, overrides, message or repr(error))
            if message is None:
                raise
            if not is_multirun:
                sys.exit(f"error: {message}")  # Hydra would add lines of its own to an exception
            print(f"Job {hydra_config.job.num} failed: {message}", file=sys.stderr)
            raise

    register_resolvers()
    register_plugin_models()
    OmegaConf.register_resolver("lfads_suite.multirun_directory", multirun.resolve_directory, replace=True)
    caller_arguments, sys.argv = sys.argv, ["lfads-suite", *arguments]
    try:
        with restore_environment():
            os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach `main`
            hydra.main(config_path=str(CONF), config_name=command)(run_explained)()
    finally:
        sys.argv = caller_arguments
        if command in ("train", "sweep"):
            multirun.write_results()


def _explain_error(error: Exception, command: str, arguments: list[str]) -> str | None:
    """One message for an error that the user can mend; None for a fault in the program."""
    if isinstance(error, UserError):
        return str(error)
    if resolver_error := re.search(r"UserError raised while resolving interpolation: (.*)", str(error)):
        return resolver_error[1]
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "Out of memory. Lower data.batch_size, or set data.memory_gb to read the data from disk."

    from hydra.errors import HydraException, MissingConfigException
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    see_help = f"`lfads-suite {command} --help`"
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required. See {see_help}."
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.partition("/")
        if option == "launcher/submitit_slurm":
            return str(make_missing_extra_error("launcher=slurm", "slurm"))
        if group == "data" and re.search(r"[./]", option):
            return f"data= chooses a simulator. For a file, write data.path={option}"
        if option and is_group(group):
            return f"There is no {group} '{option}'. Choose one of: {', '.join(options(group))}."
    if isinstance(error, HydraException | OmegaConfBaseException):
        cause = str(error).splitlines()[0].rstrip(".")
        if misspelt := re.match(r"Could not override '([^']+)'\.\s+To append", str(error)):
            return _describe_unknown_setting(misspelt[1], command, arguments)
        if group_not_taken := re.match(r"Could not override '([^']+)'\. No match", cause):
            return f"{command} takes no {group_not_taken[1]}=. See {see_help}."
        if cause.startswith("Ambiguous value"):
            return f"{cause}. Add -m for one run of each value, or write a list as [a,b]."
        if bare := [
            argument for argument in arguments if f"'{argument}'" in cause and os.path.lexists(argument)
        ]:
            return f"Write settings as name=value, such as data.path={bare[0]}; see {see_help}."
        return f"{cause}. Write settings as name=value; see {see_help}."
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space."
    return None


def _describe_unknown_setting(key: str, command: str, arguments: list[str]) -> str:
    from hydra.errors import HydraException

    from lfads_suite.settings import make_unknown_key_error

    if key.startswith("data.") and key in dict(flatten(compose("inspect"))):
        return f"{key} is a setting of files, so it needs data=file and data.path."
    # The first of a multirun's choices, such as `model=fa` of `model=fa,lds`.
    choices = [argument.split(",")[0] for argument in arguments if is_group(argument.partition("=")[0])]
    try:
        config = compose(command, choices)
    except HydraException:
        config = {}
    return str(make_unknown_key_error(key, [*config, *dict(flatten(config))]))
