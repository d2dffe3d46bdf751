"""What veilrec assumes of Flower beyond its public API. docs/reference/wire.md lists the modules."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import veilrec
from veilrec.flower import Message, RecordDict, name_message, start_local_run
from veilrec.flower.messages import SUM
from veilrec.flower.strategies import krum_choice, trim_mean

# isort: split
# After the adapter, which switches Flower's reporting off.
from flwr.supercore.task_identity import TaskIdentity

SOURCE = Path(veilrec.__file__).parent
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{own.name}".lstrip(".") for own in node.names)


def test_only_the_adapter_imports_flower_and_only_the_documented_modules():
    page = (Path(__file__).parents[2] / "docs/reference/wire.md").read_text()
    used = {(path, name) for path in SOURCE.rglob("*.py") for name in imported(path) if name[:4] == "flwr"}
    assert {path.parent.name for path, _ in used} == {"flower"}
    for _, name in used:
        module = name.rpartition(".")[0]
        assert module in PUBLIC or f"`{module}`" in page or f"`{name}`" in page


def test_reporting_is_off_even_if_flower_was_imported_first():
    code = "from flwr.supercore import telemetry as t; import veilrec.flower; print(t.FLWR_TELEMETRY_ENABLED)"
    bare = {name: value for name, value in os.environ.items() if name != "FLWR_TELEMETRY_ENABLED"}
    assert subprocess.check_output([sys.executable, "-c", code], env=bare, text=True) == "0\n"


def test_a_message_needs_a_run_and_a_reply_refers_to_the_name_that_it_was_given():
    TaskIdentity.run_id = None
    with pytest.raises(RuntimeError):
        Message(RecordDict(), 2, SUM)
    run, message = start_local_run(), Message(RecordDict(), 2, SUM)
    name_message(message, "first")
    reply = Message(RecordDict(), reply_to=message).metadata
    assert (reply.run_id, reply.reply_to_message_id) == (run.run_id, "first")


def test_the_trimmed_mean_rounds_its_cut_down_and_krum_returns_the_records_it_was_given():
    updates = np.array([[0.0], [1], [2], [4], [100]])
    assert trim_mean(updates, 1.9 / 5) == pytest.approx([7 / 3])
    assert krum_choice(updates, 1, 1) == [1]
