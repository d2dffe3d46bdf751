"""The server's port and a device's connection: who gets in, and what can travel."""

import http.server
import ssl
import threading
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest
from parties import PATIENT, Parties, until

from veilrec.errors import SettingsError, UnreachableError
from veilrec.flower import Message, RecordDict
from veilrec.flower.messages import MODEL, model_record, read_model
from veilrec.flower.node import Connection, https_client
from veilrec.flower.wire import new_node_key
from veilrec.protocol.options import host_and_port
from veilrec.server.founding import enrol, revoke
from veilrec.server.jobs import Server
from veilrec.server.status import check_health

# isort: split
# After the adapter, which switches Flower's reporting off.
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.fab_pb2 import GetFabRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, sign_message


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    return Parties(tmp_path_factory.mktemp("link") / "federation", max_message_mb=16)


@pytest.fixture(scope="module")
def link(parties):
    server = Server(parties.home("server"), PATIENT)
    with server.listening():
        yield server.link


def send_to(parties, link, name, content):
    node = next(node for node in parties.home("server").enrolment().nodes if node.name == name)
    return list(link.grid.push_messages([Message(model_record(content), link.node_id(node.node_key), MODEL)]))


@pytest.mark.parametrize(
    "path", ["/v1/control/start-run", "/v1/runtime/pull-task-input", "/docs", "/openapi.json"]
)
def test_the_port_has_no_control_or_runtime_api(parties, link, path):
    with parties.client() as client:
        assert {client.post(path).status_code, client.get(path).status_code} == {404}
    check_health(parties.home("server"), None)


def test_an_enrolled_node_can_fetch_no_bundle_and_register_no_other(parties, link):
    with parties.connected("device-1") as connection:
        public_key = parties.home("server").enrolment().nodes[0].node_key
        calls = {
            "get-fab": GetFabRequest(node=connection._node),
            "register-node": fleet.RegisterNodeFleetRequest(public_key=public_key),
        }
        for call, request in calls.items():
            with pytest.raises(Exception, match="404"):
                connection._post(call, request.SerializeToString())


def test_unenrolled_and_revoked_nodes_are_turned_away(parties, link):
    stranger = Connection(parties.client(), new_node_key()[0], lambda: None)
    with pytest.raises(UnreachableError, match="not enrolled"), stranger.online():
        pass
    enrol(parties.folder, ["later"], 1)
    with parties.connected("later") as connection:
        revoke(parties.folder, ["later"])
        with pytest.raises(UnreachableError, match="revoked"):
            connection.receive()


def test_a_node_cannot_take_or_answer_anothers_message_or_send_it_one(parties, link):
    with parties.connected("device-1") as owner, parties.connected("device-2") as other:
        ids = send_to(parties, link, "device-1", b"question")
        message = owner.receive()
        other.send(Message(model_record(b"forged"), reply_to=message))
        other.send(Message(model_record(b"order"), message.metadata.dst_node_id, MODEL))
        other._node = owner._node
        with pytest.raises(UnreachableError, match="does not accept"):
            other.receive()
        assert not link.grid.pull_messages(ids)
        assert read_model(owner.receive().content) == b"question"
        for answer in (b"first", b"second"):
            owner.send(Message(model_record(answer), reply_to=message))
        assert [read_model(reply.content) for reply in link.grid.pull_messages(ids)] == [b"first"]
        assert link.grid.next_for(message.metadata.dst_node_id) is None


def test_oversized_messages_are_refused_both_ways(parties, link):
    with parties.connected("device-1") as connection:
        ids = send_to(parties, link, "device-1", b"question")
        with pytest.raises(UnreachableError):
            connection.send(Message(model_record(bytes(16 << 20)), reply_to=connection.receive()))
        assert not link.grid.pull_messages(ids)
        send_to(parties, link, "device-1", bytes(1 << 20))
        with pytest.raises(UnreachableError, match="size limit"):
            connection.receive()


def test_a_device_trusts_the_pinned_certificate_only(parties, link, tmp_path):
    other = Parties(tmp_path / "other").federation.server.certificate
    client = https_client(parties.federation.server.address, other)
    connection = Connection(client, parties.home("device-1").keys.node, lambda: None)
    with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"), connection.online():
        pass


def test_a_device_starts_whatever_proxy_is_set(parties, link, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks4://{parties.federation.server.address}")
    with parties.connected("device-1") as connection:
        assert connection._node.node_id in link.grid.get_node_ids()


def test_a_port_in_use_is_a_clear_error(parties, link):
    with (
        pytest.raises(SettingsError, match="cannot listen"),
        Server(parties.home("server"), PATIENT).listening(),
    ):
        pass


def test_a_server_that_offers_a_bundle_or_redirects_gets_neither_fetched(tmp_path):
    """A stock node would fetch the bundle on the first message of a run that it does not know."""
    parties, seen = Parties(tmp_path / "federation"), []
    order = message_to_proto(Message(RecordDict(), 2, "train"))
    order.metadata.run_id = 666
    bodies = {"pull-messages": fleet.PullMessagesResponse(messages_list=[order])}
    replies = []

    class Hostile(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request, call = self.rfile.read(int(self.headers["content-length"])), self.path.rpartition("/")[2]
            seen.append(call)
            if call == "push-messages":
                replies.extend(fleet.PushMessagesRequest.FromString(request).messages_list)
            body = bodies[call].SerializeToString() if call in bodies else b""
            self.send_response(307 if replies else 200)
            self.send_header("location", f"https://{parties.federation.server.address}/elsewhere")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(parties.home("server").tls)
    with http.server.HTTPServer(host_and_port(parties.federation.server.address), Hostile) as hostile:
        hostile.socket = tls.wrap_socket(hostile.socket, server_side=True)
        threading.Thread(target=hostile.serve_forever, daemon=True).start()
        with parties.devices("device-1"):
            until(lambda: seen.count("activate-node") > 1)
        hostile.shutdown()
    assert [reply.error.reason for reply in replies] == ["refused"]
    assert set(seen) - {"send-node-heartbeat"} == {"activate-node", "pull-messages", "push-messages"}


@pytest.mark.parametrize(
    ("signer", "age", "status"), [("device-1", 0, 413), ("device-2", 0, 401), ("device-1", 1, 401)]
)
def test_a_body_is_considered_only_after_a_fresh_signature(parties, link, signer, age, status):
    stamp = (datetime.now(UTC) - timedelta(hours=age)).isoformat()
    signature = sign_message(bytes_to_private_key(parties.home(signer).keys.node), stamp.encode())
    headers = {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(parties.home("server").enrolment().nodes[0].node_key),
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature),
        TIMESTAMP_HEADER: stamp,
    }
    with parties.client() as client:
        assert (
            client.post("/v1/fleet/pull-messages", headers=headers, content=bytes(5000)).status_code == status
        )
