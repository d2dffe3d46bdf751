"""Validated JSON files."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from veilrec.errors import SettingsError, StorageError
from veilrec.storage import Migrations, read_json, write_json


class Document(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="hex",
        val_json_bytes="hex",
        ser_json_inf_nan="strings",
        hide_input_in_errors=True,
    )

    migrations: ClassVar[Migrations] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, cls.migrations))
        except ValidationError as error:
            problem = error.errors()[0]
            place, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            raise StorageError(f"{path} is damaged: {place and place + ': '}{reason}") from error
        except SettingsError as error:
            raise StorageError(f"{path} is damaged: {error}") from error

    def stored(self) -> dict[str, Any]:
        return json.loads(self.model_dump_json())

    def write(self, path: Path, *, secret: bool = False) -> None:
        write_json(path, self.stored(), secret=secret, version=len(self.migrations) + 1)
