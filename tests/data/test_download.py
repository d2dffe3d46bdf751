import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from veilrec.data import download
from veilrec.data.load import load
from veilrec.errors import DataError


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


def test_a_failed_download_is_one_line(archive):
    archive.unlink()
    with pytest.raises(DataError, match="cannot download"):
        load("ml-1m")


def test_a_local_folder_of_that_name_wins(archive, write):
    write("9::9::5::978300760\n", "ml-1m/ratings.dat")
    assert load("ml-1m").users == ("9",)
