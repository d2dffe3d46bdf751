"""The server's port and a device's connection: who gets in, what can travel, and by which way."""

import contextlib
import datetime
import ipaddress
import select
import socket
import ssl

import httpx
import pytest
from cluster import Relay, free_address
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from parties import PATIENT, Parties

from veilrec.client.connection import Connection, https_client
from veilrec.client.node import Participant
from veilrec.crypto import signing
from veilrec.errors import SettingsError, UnreachableError
from veilrec.protocol import calls
from veilrec.protocol.calls import PIECE_BYTES, Contact
from veilrec.protocol.options import host_and_port
from veilrec.protocol.reports import Report
from veilrec.server.founding import enrol, revoke
from veilrec.server.jobs import Server
from veilrec.server.status import check_health


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    return Parties(tmp_path_factory.mktemp("port") / "federation", max_message_mb=16)


@pytest.fixture(scope="module")
def metrics():
    return free_address()


@pytest.fixture(scope="module")
def port(parties, metrics):
    server = Server(parties.home("server"), PATIENT.model_copy(update={"metrics": metrics}))
    with server.listening():
        yield server.port


@pytest.mark.parametrize("path", ["/v1/control/start-run", "/v1/fleet/get-fab", "/docs", "/metrics"])
def test_the_port_has_no_other_api(parties, port, path):
    with parties.client() as client:
        assert {client.post(path).status_code, client.get(path).status_code} == {404}
    check_health(parties.home("server"), None)


def test_metrics_have_a_port_of_their_own(parties, port, metrics):
    before = port.counts["syncs"]
    Participant(parties.home("device-1")).sync()
    lines = httpx.get(f"http://{metrics}/metrics", trust_env=False).text.splitlines()
    assert {f"veilrec_syncs_total {before + 1:.1f}", "veilrec_epsilon_budget 4.0"} <= set(lines)


def test_unenrolled_and_revoked_nodes_are_turned_away(parties, port):
    with parties.client() as client, pytest.raises(UnreachableError, match="not enrolled"):
        Connection(client, parties.federation.fingerprint, signing.new_key_pair()[0]).sync(Contact())
    enrol(parties.folder, ["later"], 1)
    with parties.connected("later") as connection:
        connection.sync(Contact())
        revoke(parties.folder, ["later"])
        with pytest.raises(UnreachableError, match="revoked"):
            connection.sync(Contact())


def test_a_node_cannot_upload_for_another(parties, port):
    with parties.connected("device-2") as other, pytest.raises(UnreachableError, match="does not accept"):
        other.upload("a-0", Report(0, b"forged"))


@pytest.mark.parametrize(
    ("change", "body", "status"),
    [
        ({}, b"{}", 200),
        ({}, b"{ }", 400),
        ({}, bytes(50_000), 413),
        ({"federation": "0" * 64}, bytes(50_000), 401),
        ({"path": calls.JOIN}, b"{}", 401),
    ],
    ids=["as signed", "another body", "too long", "another federation", "another path"],
)
def test_a_signature_covers_the_federation_the_path_and_the_body(parties, port, change, body, status):
    signed = {"federation": parties.federation.fingerprint, "path": calls.SYNC, "body": b"{}"} | change
    headers = {"authorization": calls.authorization(parties.home("device-1").keys.signing, **signed)}
    with parties.client() as client:
        assert client.post(calls.SYNC, headers=headers, content=body).status_code == status


def test_a_stranger_can_neither_send_endless_headers_nor_stay(parties, port, monkeypatch):
    def stranger():
        trust = ssl.create_default_context(cadata=parties.federation.server.certificate)
        plain = socket.create_connection(host_and_port(parties.federation.server.address), timeout=60)
        return trust.wrap_socket(plain, server_hostname="veilrec")

    with stranger() as connection, pytest.raises((ConnectionError, ssl.SSLError)):
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: " + b"x" * (32 << 20))
    monkeypatch.setattr("veilrec.server.port._STRANGER_SECONDS", 0.01)
    with contextlib.suppress(ConnectionError, ssl.SSLError), stranger() as connection:
        assert connection.recv(1) == b""


def test_a_full_server_cuts_the_oldest_connections_of_the_busiest_source(parties, port, monkeypatch):
    monkeypatch.setattr("veilrec.server.port._MOST_CONNECTIONS", 10)
    first = iter(["lone"])
    monkeypatch.setattr("veilrec.server.port.source_of", lambda _: next(first, "crowd"))
    address = host_and_port(parties.federation.server.address)
    with contextlib.ExitStack() as stack:
        lone, *crowd = (stack.enter_context(socket.create_connection(address, 60)) for _ in range(30))
        assert [own.recv(1) for own in crowd[:20]] == [b""] * 20
        assert not select.select([lone, crowd[-1]], [], [], 0)[0]
        check_health(parties.home("server"), None)


def test_a_public_source_may_join_only_so_often_in_an_hour(parties, port, monkeypatch):
    hosts = "8.8.8.8", "2a00:1:2:3::4", "127.0.0.1", "172.18.0.2", "::1"
    assert [sum(port._may_join(host) for _ in range(150)) for host in hosts] == [100, 100, 150, 150, 150]
    assert port._may_join("8.8.8.9") and not port._may_join("2a00:1:2:4::5")
    monkeypatch.setattr(port, "_may_join", lambda _: type(port)._may_join(port, hosts[0]))
    with parties.client() as client, pytest.raises(UnreachableError, match="try again later"):
        Connection(client).call("POST", calls.JOIN)
    port._hour -= 1
    assert port._may_join(hosts[0])


def test_a_stranger_cannot_make_the_server_build_the_whole_terms_again(parties, port, monkeypatch):
    with parties.client() as client:
        whole = Connection(client).terms(None)
        for since in range(10):
            Connection(client).terms(since)
        monkeypatch.setattr("veilrec.protocol.folder.PartyFolder.terms", lambda *_: b"built again")
        assert Connection(client).terms(None) == whole


def test_a_device_trusts_the_pinned_certificate_only(parties, port):
    with (
        https_client(parties.federation.server.address, parties.federation.aggregators[0].certificate) as own,
        pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"),
    ):
        Connection(own).call("GET", calls.HEALTH)


def test_a_port_in_use_is_a_clear_error(parties, port):
    with (
        pytest.raises(SettingsError, match="cannot listen"),
        Server(parties.home("server"), PATIENT).listening(),
    ):
        pass


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [(307, b"", "status 307"), (200, bytes(PIECE_BYTES + 1), "size limit"), (200, b"[]", "malformed")],
    ids=["redirect", "too long", "malformed"],
)
def test_a_device_follows_no_redirect_and_reads_no_long_answer(status, body, message):
    def answer(request):
        assert request.url.path == calls.SYNC
        return httpx.Response(status, headers={"location": "/elsewhere"}, stream=httpx.ByteStream(body))

    client = httpx.Client(base_url="https://127.0.0.1", transport=httpx.MockTransport(answer))
    with pytest.raises(UnreachableError, match=message):
        Connection(client).sync(Contact())


def test_a_download_goes_on_where_it_was_cut(parties, port, tmp_path):
    (file,) = port.publish("test", content := bytes(range(256)) * 4000)
    with Relay(parties.federation.server.address, cut_after=2.5 * PIECE_BYTES, outage=0) as relay:
        with https_client(relay.address, parties.federation.server.certificate) as client:
            with pytest.raises(UnreachableError):
                Connection(client, pauses=()).download(file, tmp_path)
            assert Connection(client).download(file, tmp_path) == content
        assert relay.forwarded < len(content) + PIECE_BYTES


def test_only_a_named_proxy_is_used(parties, port, monkeypatch):
    device = Participant(parties.home("device-1"))
    with Relay(parties.federation.server.address, tunnels=True) as proxy:
        for name in ("https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        device.sync()
        assert not proxy.forwarded
        device.sync(proxy=f"http://{proxy.address}")
        assert proxy.forwarded


def test_a_url_is_reached_through_a_reverse_proxy_with_an_ordinary_certificate(
    parties, port, tmp_path, monkeypatch
):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=proxy"), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, identity = serialization.Encoding.PEM, tmp_path / "proxy.pem"
    identity.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + certificate.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    near = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    near.load_cert_chain(identity)
    far = ssl.create_default_context(cadata=parties.federation.server.certificate)
    device, before = Participant(parties.home("device-1")), port.counts["syncs"]
    with Relay(parties.federation.server.address, tls=(near, far)) as proxy:
        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            device.sync(f"https://{proxy.address}")
        monkeypatch.setenv("SSL_CERT_FILE", str(identity))
        device.sync(f"https://{proxy.address}")
    assert port.counts["syncs"] == before + 1


def test_a_server_that_stops_hangs_up_on_a_handshake(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1)
    host, _, port = parties.federation.server.address.rpartition(":")
    with Server(parties.home("server"), PATIENT).listening():
        silent = socket.create_connection((host, int(port)), 10)
        # Once a later call is answered, the server has accepted the first.
        with parties.client() as client:
            assert client.get("/nothing").status_code == 404
    with silent, contextlib.suppress(ConnectionResetError):
        assert silent.recv(1) == b""
