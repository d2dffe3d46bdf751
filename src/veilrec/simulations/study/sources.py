"""A study's data, read once. Workers are sent the result, and open no file."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from veilrec.data import download
from veilrec.data.attributes import read_risk
from veilrec.data.load import load
from veilrec.data.options import DataOptions, NamedFrame
from veilrec.data.split import Split, with_test
from veilrec.progress import Progress
from veilrec.simulations.experiment import table_inputs
from veilrec.simulations.study.design import CellSettings
from veilrec.training.draft import digest

FILES = ("users", "items", "item_vectors", "test", "risk")
_READING = {"data", *DataOptions.model_fields, *FILES} - {"split", "holdout"}

Splits = dict[str, Split]
"""Data sets by the hash of their content. One with no `test` is yet to be split."""


class Sources:
    """Paths start at `folder`. `given` holds data, such as frames, that stands for some names."""

    def __init__(self, folder: Path, given: dict[str, Any], progress: Progress) -> None:
        self.splits: Splits = {}
        self._folder, self._given, self._progress = folder, given, progress
        self._digests: dict[str, str] = {}

    def digest_of(self, settings: CellSettings) -> str:
        request = settings.model_dump_json(include=_READING)
        if request not in self._digests:
            split = self._read(settings)
            self._progress.say(f"Read {split.train.description}")
            self._digests[request] = key = digest(split.train.fingerprint(), table_inputs(split))
            self.splits[key] = split
        return self._digests[request]

    def _read(self, settings: CellSettings) -> Split:
        paths = {
            name: str(self._path(path))
            for name in FILES
            if (path := getattr(settings, name)) and not isinstance(path, NamedFrame)
        }
        settings = settings.model_copy(update=paths)
        data = load(self._data(settings.data), settings)
        if settings.risk:
            scores = read_risk(settings.risk, data.catalogue, settings).tolist()
            column = {"risk": tuple("" if math.isnan(score) else f"{score:.15f}" for score in scores)}
            data = replace(
                data, catalogue=replace(data.catalogue, attributes=data.catalogue.attributes | column)
            )
        return with_test(data, settings.test, settings) if settings.test else Split(data, None)

    def _data(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        known = name in download.SHA256 or name.partition(":")[0] == "synthetic"
        return name if known and not self._path(name).exists() else self._path(name)

    def _path(self, name: str) -> Path:
        return self._folder / Path(name).expanduser()
