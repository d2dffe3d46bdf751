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
from typing import TYPE_CHECKING, Any, TypeVar

from veilrec.errors import SettingsError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from veilrec.models.base import Model, Task, Trained
    from veilrec.models.trainer import Trainer
    from veilrec.privacy.query import Query

Train = Callable[["Task"], "Trained"]
Module = TypeVar("Module", bound=type)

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
            raise SettingsError(f"the plugin {self.path} failed{failure(error, module.__name__)}") from error
        _loaded.pop(self.path, None)
        _loaded[self.path] = self


def failure(error: Exception, module: str) -> str:
    """The end of a sentence: where in the user's `module` an error came about, and what it says."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
    place = f" at line {lines[-1]}" if lines else ""
    return f"{place}: {type(error).__name__}: {' '.join(str(error).split())}"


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
    from veilrec.models.trainer import Trainer
    from veilrec.models.validation import Vote

    def add(train: Train) -> Train:
        trainer = Trainer(train, lambda *_: [Vote.wire_name, *(own.wire_name for own in queries)], **declared)
        _register(model, trainer, options, train.__module__)
        return train

    return add


def torch_model(
    kind: str,
    *,
    local: Collection[str] = (),
    rank: int = 8,
    options: "type[BaseModel] | None" = None,
    **defaults: Any,
) -> Callable[[Module], Module]:
    """Decorates a `torch.nn.Module` class, and gives it user-level DP-SGD as `--model KIND`.

    The class is called as `Module(items, options)`. Its method `loss(batch)` gives one loss for each user,
    and `scores(batch)` a score for each user and item. A batch is a `veilrec.models.module.batches.Batch`.

    Args:
        kind: The model's name.
        local: Names of parameters or layers that each device fits to its own history, and never sends.
        rank: What `options.rank` is without `--rank`.
        options: A pydantic class of the module's own settings, which it also finds in `options`.
        defaults: Its own defaults for the settings of every module, such as `local_epochs`.
    """
    from veilrec.models.module.model import ModuleModel, settings_class
    from veilrec.models.module.trainer import declared

    settings = settings_class(options, defaults)

    def add(module: Module) -> Module:
        names = (local,) if isinstance(local, str) else tuple(local)
        about = {"kind": kind, "module": module, "options": settings, "local": names, "usual_rank": rank}
        # The registry finds a model by its place.
        place = {"__module__": module.__module__, "__qualname__": f"{module.__qualname__}.veilrec_model"}
        model = module.veilrec_model = type(module.__name__, (ModuleModel,), about | place)  # type: ignore[attr-defined]
        _register(model, declared(model), settings, module.__module__)
        return module

    return add


def _register(
    model: type["Model"], trainer: "Trainer", options: "type[BaseModel] | None", module: str
) -> None:
    from veilrec.models.registry import MODELS, Entry, register

    if MODELS.get(model.kind, "").startswith("veilrec."):
        raise SettingsError(f"{model.kind} is a built-in model; give yours another kind")
    entry = Entry(trainer, options, getattr(sys.modules[module], "__digest__", None))
    register("plugin", {model.kind: f"{model.__module__}:{model.__qualname__}"}, entry)
