import contextlib
import hashlib
import os
import socket
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from veilrec.data import download
from veilrec.data.load import load
from veilrec.errors import DataError

BEGINNING = b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nabc"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A small archive that a local server offers as ml-1m."""
    path = tmp_path / "ml-1m.zip"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("ml-1m/ratings.dat", "1::2::5::978300760\n")
        file.writestr("ml-1m/movies.dat", "2::Été::Drama\n".encode("latin-1"))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(download, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setitem(download.SHA256, "ml-1m", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setenv("VEILREC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    yield path
    server.shutdown()
    server.server_close()


def test_downloads_once(archive):
    assert load("ml-1m").catalogue.attributes["title"] == ("Été",)
    archive.unlink()
    assert load("ml-1m").users == ("1",)


def test_a_wrong_checksum_leaves_nothing(archive):
    archive.write_bytes(b"something else")
    with pytest.raises(DataError, match="checksum"):
        load("ml-1m")
    assert not list((archive.parent / "cache").iterdir())


def test_a_missing_file_gives_the_servers_answer(archive):
    archive.unlink()
    with pytest.raises(DataError, match=r"cannot download .* 404"):
        load("ml-1m")


@pytest.fixture
def closed():
    """An address on loopback that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("proxy", "cause"),
    [
        ("socks5://ann:secret@{}", "SOCKS"),
        ("http://ann:secret@{}", r"your proxy failed \(Connection refused"),
        ("gopher://ann:secret@{}", "proxy is not valid"),
        ("http://ann:secret@{}:port", "proxy is not valid"),
    ],
)
def test_a_proxy_is_named_as_the_cause_without_its_password(archive, closed, monkeypatch, proxy, cause):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", proxy.format(closed))
    with pytest.raises(DataError, match=cause) as raised:
        load("ml-1m")
    assert "secret" not in str(raised.value) and "checksum" not in str(raised.value)


def test_a_refused_connection_is_named(archive, closed, monkeypatch):
    monkeypatch.setattr(download, "BASE_URL", f"http://{closed}/")
    with pytest.raises(DataError, match="Connection refused"):
        load("ml-1m")


@pytest.mark.parametrize(
    ("scheme", "answer", "hangs_up", "cause"),
    [
        ("http", b"", False, "nothing arrived for 0.5 seconds"),
        ("http", BEGINNING, False, "nothing arrived for 0.5 seconds"),
        ("http", BEGINNING, True, "connection failed .* 97 more expected"),
        ("https", BEGINNING, False, "TLS failed"),
    ],
)
def test_a_server_that_stalls_or_breaks_off_is_named(archive, monkeypatch, scheme, answer, hangs_up, cause):
    def serve():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            connection.recv(1 << 16)
            connection.sendall(answer)
            if not hangs_up:
                connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        monkeypatch.setattr(download, "BASE_URL", f"{scheme}://127.0.0.1:{server.getsockname()[1]}/")
        monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5 if "nothing" in cause else 30)
        with pytest.raises(DataError, match=cause):
            load("ml-1m")
    assert not list((archive.parent / "cache").iterdir())


def test_a_cache_that_cannot_be_written_is_named(archive, monkeypatch):
    monkeypatch.setenv("VEILREC_CACHE", str(archive / "cache"))
    with pytest.raises(DataError, match=r"cannot write in .*Not a directory.*VEILREC_CACHE"):
        load("ml-1m")


def test_a_local_folder_of_that_name_wins(archive, write):
    write("9::9::5::978300760\n", "ml-1m/ratings.dat")
    assert load("ml-1m").users == ("9",)
