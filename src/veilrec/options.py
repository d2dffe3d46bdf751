"""Settings from a file and from keywords, with errors that name the setting."""

import difflib
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import webencodings
from pydantic import BaseModel, ValidationError

from veilrec.errors import SettingsError

MAX_SETTINGS_BYTES = 2**20

Options = TypeVar("Options", bound=BaseModel)


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
        if len(content) > MAX_SETTINGS_BYTES:
            raise SettingsError(f"{path} is over the limit of 1 MiB for settings; is it the right file?")
        return tomllib.loads(webencodings.decode(content, "utf-8", errors="strict")[0])
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from error


def parse(kind: type[Options], values: Mapping[str, Any], config: str | Path | None = None) -> Options:
    """`values` win over the file `config`. Names may have dashes, as on the command line."""
    given = [*(read_toml(config) if config else {}).items(), *values.items()]
    fields = {name.replace("-", "_"): str(v) if isinstance(v, Path) else v for name, v in given}
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # A misspelt name also leaves a setting missing, and is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise SettingsError(_explain(kind, first)) from error


def _explain(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], dict) and problem["input"].keys() & kind.model_fields.keys():
            return f"settings go at the top of the file, under no heading; remove the line [{name}]"
        close = difflib.get_close_matches(name.lower(), kind.model_fields, 1)
        return f"there is no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
    reason = problem["msg"].removeprefix("Value error, ")
    if not name:
        return reason
    if problem["type"] == "missing":
        return f"the setting {name!r} is missing"
    return f"{name} cannot be {reprlib.repr(problem['input'])}: {reason[0].lower()}{reason[1:]}"
