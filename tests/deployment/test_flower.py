"""What veilrec assumes of Flower beyond its public API. docs/reference/wire.md lists the modules."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import veilrec
from veilrec.flower import Message, RecordDict, name_message, start_local_run, wire
from veilrec.flower.link import _FIRST_NODE, _REQUESTS
from veilrec.flower.messages import GONE, MODEL, model_record, read_model
from veilrec.flower.strategies import krum_choice, trim_mean

# isort: split
# After the adapter, which switches Flower's reporting off.
from flwr.common import constant
from flwr.proto import fleet_pb2 as fleet
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.routers.fleet.router import router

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
        Message(RecordDict(), 2, MODEL)
    run, message = start_local_run(), Message(RecordDict(), 2, MODEL)
    name_message(message, "first")
    reply = Message(RecordDict(), reply_to=message).metadata
    assert (reply.run_id, reply.reply_to_message_id) == (run.run_id, "first")


def test_a_message_travels_whole_and_without_its_time():
    start_local_run()
    sent = wire.to_wire(Message(model_record(b"model"), 2, MODEL))
    assert read_model(wire.from_wire(sent).content) == b"model"
    assert not sent.metadata.created_at and not sent.metadata.ttl


def test_the_paths_and_constants_are_flowers_own():
    assert set(_REQUESTS) <= {route.path for route in router.routes}
    assert (wire.MEDIA_TYPE, wire.HEARTBEAT_SECONDS) == (PROTOBUF_MEDIA_TYPE, constant.HEARTBEAT_MIN_INTERVAL)
    assert GONE.code == constant.ErrorCode.NODE_UNAVAILABLE and _FIRST_NODE > constant.SUPERLINK_NODE_ID


def test_flower_accepts_a_nodes_signature():
    key, other = (wire.NodeKey(wire.new_node_key()[0]) for _ in range(2))
    state = SimpleNamespace(protobuf_request=fleet.ActivateNodeRequest(public_key=key.public))
    authenticate_node(SimpleNamespace(headers=key.headers(), state=state))
    with pytest.raises(Exception, match="401"):
        authenticate_node(SimpleNamespace(headers=other.headers(), state=state))


def test_the_trimmed_mean_rounds_its_cut_down_and_krum_returns_the_records_it_was_given():
    updates = np.array([[0.0], [1], [2], [4], [100]])
    assert trim_mean(updates, 1.9 / 5) == pytest.approx([7 / 3])
    assert krum_choice(updates, 1, 1) == [1]
