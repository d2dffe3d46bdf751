"""The arithmetic of Flower's robust strategies, on plain arrays."""

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
from flwr.serverapp.strategy.multikrum import select_multikrum

__all__ = ["krum_choice", "trim_mean"]


def krum_choice(updates: np.ndarray, dishonest: int, count: int) -> list[int]:
    """The `count` rows that lie closest to their neighbours."""
    records = [RecordDict({"update": ArrayRecord([update])}) for update in updates]
    rows = {id(record): row for row, record in enumerate(records)}
    return [rows[id(record)] for record in select_multikrum(records, dishonest, count)]
