"""Checked settings. Their defaults live in conf/ alone."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lfads_suite.errors import UserError

Rate = Annotated[float, Field(ge=0, lt=1)]


def make_unknown_key_error(key: str, valid_keys: Iterable[str]) -> UserError:
    """Return an error that suggests the closest `valid_keys`. Keys are compared without their groups."""
    by_name: dict[str, list[str]] = {}
    for other in dict.fromkeys(valid_keys):
        by_name.setdefault(other.rpartition(".")[2], []).append(other)
    names = difflib.get_close_matches(key.rpartition(".")[2], by_name, n=1)
    close = difflib.get_close_matches(key, by_name[names[0]], n=2, cutoff=0) if names else []
    hint = f"Did you mean {' or '.join(close)}?" if close else "`lfads-suite COMMAND --cfg job` lists them."
    return UserError(f"There is no setting '{key}'. {hint}")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), UserError):  # from a validator
                raise cause from None
            if first["type"] == "extra_forbidden":
                key = prefix + ".".join(map(str, first["loc"]))
                raise make_unknown_key_error(key, (prefix + name for name in cls.model_fields)) from None
            key = prefix + ".".join(map(str, first["loc"][:2] if "." not in prefix else first["loc"][:1]))
            value_text = "" if first["type"] == "missing" else f"={first['input']!r}"
            raise UserError(f"{key}{value_text} is not allowed. {first['msg']}.") from None
