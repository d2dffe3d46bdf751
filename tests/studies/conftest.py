from unittest import mock

import pytest

from veilrec import plugins
from veilrec.models.registry import MODELS, TRAINERS
from veilrec.simulations.attacks.running import ATTACKS


@pytest.fixture(autouse=True)
def forget_plugins():
    with (
        mock.patch.dict(MODELS),
        mock.patch.dict(TRAINERS),
        mock.patch.dict(ATTACKS),
        mock.patch.dict(plugins._loaded, clear=True),
    ):
        yield


@pytest.fixture
def faulty_plugin(tmp_path):
    """Writes a model that runs the given statement between two rounds, and then ranks by popularity."""

    def write(statement):
        path = tmp_path / "faulty.py"
        path.write_text(f"""
import os, pathlib, signal
from veilrec.models.base import Trained
from veilrec.models.base import Popularity
from veilrec.models.spectral.counts import Counts
from veilrec.plugins import trainer_of

class Faulty(Popularity):
    kind = "faulty"

@trainer_of(Faulty)
def train(task):
    counts, epsilon = Counts.ask(task, 1.0, 1.0), task.sums.budget.epsilon
    {statement}
    return Trained(Faulty.of(counts.values))
""")
        return str(path)

    return write
