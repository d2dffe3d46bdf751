"""What may be published of a run, in a format that any language can read (docs/reference/formats.md).

Everything is chosen by name, so whatever a result gains later stays out until it is listed here.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from veilrec.data.dataset import Catalogue
from veilrec.data.split import SHARED_CUT
from veilrec.errors import RefusedError, StorageError
from veilrec.models.registry import restore
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.guarantee import sentence
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.storage import read_json, write_atomically, write_json
from veilrec.training.folder import check_output, make_private, stored_json
from veilrec.training.run import CATALOGUE, EXPORT, MODEL, Run, check_files
from veilrec.training.summary import held_back, summary

WARNING = "NOT-PRIVATE.txt"
_TENSOR = "$tensor"
# Format 2 adds the blend, whose scores a reader of format 1 would get wrong.
_MIGRATIONS = (dict,)
_SETTINGS = (
    *("model", "trainer", "min_rating", "zeros", "keep", "k_core"),
    *("user_column", "item_column", "rating_column", "time_column"),
)
_PRIVACY = (
    *("private", "void", "epsilon", "delta", "unit", "adjacency"),
    *("trust", "public", "catalogue", "noise_source", "releases"),
)


def write_export(run: Run, out: Path, *, public_catalogue: bool, not_private: bool, overwrite: bool) -> Run:
    privacy = _privacy(run.result, declared=public_catalogue)
    if not (privacy["private"] or not_private):
        helps = _privacy(run.result, declared=True)["private"]
        fix = "--public-catalogue if the items are public, or " if helps else ""
        reason = sentence(privacy).partition("; otherwise")[0]
        raise RefusedError(f"this run is {reason}; pass {fix}--not-private to export it with a warning")
    if out.is_file():
        raise StorageError(f"{out} is a file; --out must name a folder")
    own = stored_json(out / EXPORT, _MIGRATIONS).keys() >= {"guarantee", "privacy", "model", "files"}
    for name in (EXPORT, MODEL, CATALOGUE, WARNING):
        check_output(out / name, overwrite=overwrite, own=own)

    tensors: dict[str, np.ndarray] = {}
    state, catalogue = _named(run.model.state(), (), tensors), run.catalogue
    items = {"format": 1, "ids": catalogue.ids, "attributes": catalogue.attributes}
    files = {MODEL: safetensors.numpy.save(tensors), CATALOGUE: json.dumps(items).encode()}
    about: Any = {
        "guarantee": sentence(privacy),
        "privacy": privacy,
        "settings": {name: run.result["settings"].get(name) for name in _SETTINGS},
        "held_back": held_back(run.result),
        "model": state,
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    if privacy["private"]:
        out.mkdir(parents=True, exist_ok=True)
    else:
        if not out.exists():
            make_private(out)
        files = {WARNING: f"{about['guarantee']}\n".encode(), **files}
    # First, so that an export that was cut short is known as one, and its checksums show it.
    write_json(out / EXPORT, about, version=2 if state["kind"] == "blend" else 1)
    for name, content in files.items():
        write_atomically(out / name, content)
    if privacy["private"]:
        (out / WARNING).unlink(missing_ok=True)
    return Run(run.model, catalogue, _ledger(privacy), about, out)


def read_export(path: Path) -> Run:
    about: Any = read_json(path / EXPORT, _MIGRATIONS)
    try:
        check_files(path, about["files"], EXPORT)
        summary(about)
        model = restore(_filled(about["model"], safetensors.numpy.load_file(path / MODEL)))
        return Run(model, Catalogue.read(path / CATALOGUE), _ledger(about["privacy"]), about, path)
    except (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise StorageError(f"{path / EXPORT} is damaged: a part is missing or wrong ({error})") from error


def _privacy(result: Mapping[str, Any], *, declared: bool) -> dict[str, Any]:
    """A result that does not say where its item ids come from may have taken them from the data."""
    privacy = {name: result["privacy"][name] for name in _PRIVACY if name in result["privacy"]}
    settings = result["settings"]
    listed = "federation" in result or settings.get("listed_only")
    if privacy["private"] and settings.get("k_core", 0) > 1:
        privacy |= {"private": False, "void": "--k-core lets one user decide which users and items are kept"}
    if privacy["private"] and settings.get("split") == "future" and settings.get("test") is None:
        privacy |= {"private": False, "void": SHARED_CUT}
    if privacy.setdefault("catalogue", "table" if listed else "data") == "data":
        if declared:
            privacy["catalogue"] = "declared"
        elif privacy["private"]:
            privacy |= {"private": False, "void": "its catalogue can name items that only one user has"}
    return privacy


def _ledger(privacy: dict[str, Any]) -> Ledger:
    ledger = Ledger(Budget(float(privacy["epsilon"]), privacy["delta"]))
    ledger.charges = {str(at): Charge(release=Release(**own)) for at, own in enumerate(privacy["releases"])}
    return ledger


def _named(value: Any, place: tuple[object, ...], tensors: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Its arrays move to `tensors`, each named by its place, such as encoder.0.1."""
    if isinstance(value, Mapping):
        return {key: _named(own, (*place, key), tensors) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_named(own, (*place, at), tensors) for at, own in enumerate(value)]
    if not isinstance(value, np.ndarray):
        return value.item() if isinstance(value, np.generic) else value
    name = ".".join(map(str, place))
    while name in tensors:
        name += "_"
    tensors[name] = np.asarray(value, order="C")
    return {_TENSOR: name}


def _filled(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_filled(own, tensors) for own in value]
    if not isinstance(value, dict):
        return value
    return tensors[value[_TENSOR]] if _TENSOR in value else {k: _filled(v, tensors) for k, v in value.items()}
