"""Models and attacks from a user's own file (docs/reference/own-models.md).

A file runs only when the user names it. Nothing in a run folder, a federation file or a broadcast can name
one. A federation pins a digest, and its parties refuse to work with any other file.
"""

import hashlib
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from veilrec.errors import SettingsError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from veilrec.models.base import Model, Task, Trained
    from veilrec.privacy.query import Query

Train = Callable[["Task"], "Trained"]

_PREFIX = "veilrec_plugin_"
_loaded: dict[str, "Plugin"] = {}


@dataclass(frozen=True)
class Plugin:
    """A file's text, which workers are sent, so that they run what was read and need no copy of the file."""

    path: str
    source: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def install(self) -> None:
        if _loaded.get(self.path) == self:
            return
        module = ModuleType(_PREFIX + self.digest[:16])
        vars(module).update(__file__=self.path, __digest__=self.digest)
        sys.modules[module.__name__] = module
        try:
            exec(compile(self.source, self.path, "exec"), vars(module))
        except Exception as error:
            lines = [
                at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == self.path
            ]
            place = f" at line {lines[-1]}" if lines else ""
            raise SettingsError(
                f"the plugin {self.path} failed{place}: {type(error).__name__}: {error}"
            ) from error
        _loaded.pop(self.path, None)
        _loaded[self.path] = self


def load(path: str | Path) -> None:
    """Run a file, so that its models and attacks can be used by name. A changed file is run again."""
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read the plugin {path}: {error.strerror}") from error
    Plugin(str(Path(path).resolve()), source).install()


def loaded() -> tuple[Plugin, ...]:
    return tuple(_loaded.values())


def trainer_of(
    model: type["Model"],
    *,
    queries: Collection[type["Query"]] = (),
    options: "type[BaseModel] | None" = None,
    **declared: Any,
) -> Callable[[Train], Train]:
    """Decorates a function, and makes it the trainer for `--model KIND`.

    Args:
        model: The class of what it trains.
        queries: The classes of all that it asks. Deployed devices answer no others.
        options: A pydantic class of its own settings, which it reads from `task.options`.
        declared: `limits`, `rounds` or `schedule`, as in `veilrec.models.trainer.Trainer`.
    """
    # Imported here because every worker imports this module before it can take its setup.
    from veilrec.models.registry import MODELS, Entry, register
    from veilrec.models.trainer import Trainer

    def add(train: Train) -> Train:
        if MODELS.get(model.kind, "").startswith("veilrec."):
            raise SettingsError(f"{model.kind} is a built-in model; give yours another kind")
        trainer = Trainer(train, lambda *_: [query.wire_name for query in queries], **declared)
        entry = Entry(trainer, options, getattr(sys.modules[train.__module__], "__digest__", None))
        register("plugin", {model.kind: f"{model.__module__}:{model.__qualname__}"}, entry)
        return train

    return add
