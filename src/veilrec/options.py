"""Settings from a file and from keywords, with errors that name the setting."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from veilrec.errors import SettingsError

Options = TypeVar("Options", bound=BaseModel)


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from error


def parse(kind: type[Options], values: Mapping[str, Any], config: str | Path | None = None) -> Options:
    """`values` win over the file `config`. Names may have dashes, as on the command line."""
    given = [*(read_toml(config) if config else {}).items(), *values.items()]
    fields = {name.replace("-", "_"): str(v) if isinstance(v, Path) else v for name, v in given}
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise SettingsError(_explain(kind, error.errors()[0])) from error


def _explain(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name.lower(), kind.model_fields, 1)
        return f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
    reason = problem["msg"].removeprefix("Value error, ")
    if not name:
        return reason
    if problem["type"] == "missing":
        return f"the setting {name!r} is missing"
    return f"{name} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}"
