"""Errors that users can act on. The command line prints them as one message, with no traceback."""


class UserError(ValueError):
    """A bad input or setting. The message names the cause and the remedy."""


class DivergenceError(UserError):
    """Training produced a loss that is no longer usable."""


def make_missing_extra_error(feature: str, extra: str) -> UserError:
    """Return the error for a `feature` whose libraries, those of the optional dependency `extra`, are missing."""
    return UserError(
        f"{feature} requires the {extra} extra. Run `pip install 'lfads-suite[{extra}]'` in this environment, "
        "or `uv sync --extra all` in a clone."
    )
