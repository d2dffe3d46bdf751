"""Other machines: Windows and macOS through mocks, an install that is read-only, and `uv run`."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from veilrec import storage
from veilrec.errors import StorageError
from veilrec.simulations.hosting import cluster, workers

KERNEL = "from veilrec.jit import kernel\n{}\n@kernel\ndef {}():\n    return {}\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "ledger").write_bytes(b"old")
    return tmp_path / "ledger"


@pytest.fixture
def windows(monkeypatch):
    real_open = os.open

    def open_no_folder(path, *flags):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *flags)

    monkeypatch.setattr(os, "open", open_no_folder)
    monkeypatch.setattr(storage, "time", mock.Mock())
    for module in (storage, workers):
        monkeypatch.setattr(module, "sys", mock.Mock(platform="win32"))


@pytest.fixture
def macos(monkeypatch):
    """Both ways to sync, as `fcntl` and `fsync`."""
    calls = mock.Mock(F_FULLFSYNC=51)
    monkeypatch.setattr(storage, "sys", mock.Mock(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", calls)
    monkeypatch.setattr(os, "fsync", calls.fsync)
    return calls


def test_windows_waits_for_a_reader_and_opens_no_folder(windows, file):
    busy = PermissionError(errno.EACCES, "Access is denied")
    with mock.patch("os.replace", wraps=os.replace, side_effect=[busy, busy, mock.DEFAULT]):
        storage.write_atomically(file, b"new")
    with mock.patch("os.replace", side_effect=busy), pytest.raises(StorageError, match="Access is denied"):
        storage.write_atomically(file, b"newer")
    assert file.read_bytes() == b"new" and list(file.parent.iterdir()) == [file]


def test_a_worker_on_windows_ends_with_its_parent(windows):
    with mock.patch.multiple(workers, os=mock.DEFAULT, multiprocessing=mock.DEFAULT) as fake:
        workers._exit_with(1)
    fake["multiprocessing"].parent_process().join.assert_called_once()
    assert fake["os"].mock_calls == [mock.call._exit(1)]


def test_macos_flushes_the_drive_for_the_file_and_then_its_folder(macos, file):
    seen = []
    macos.fcntl.side_effect = lambda own, command: seen.append((stat.S_ISDIR(os.fstat(own).st_mode), command))
    storage.write_atomically(file, b"new")
    assert seen == [(False, 51), (True, 51)] and not macos.fsync.called


def test_macos_uses_fsync_on_a_network_drive_but_reports_a_failing_one(macos, file):
    macos.fcntl.side_effect = OSError(errno.ENOTSUP, "Operation not supported")
    storage.write_atomically(file, b"new")
    assert macos.fsync.call_count == 2
    macos.fcntl.side_effect = OSError(errno.EIO, "Input/output error")
    with pytest.raises(StorageError, match="Input/output error"):
        storage.write_atomically(file, b"newer")
    assert file.read_bytes() == b"new"


def test_a_file_system_that_cannot_sync_a_folder_is_written_to(file):
    with mock.patch("os.fsync", side_effect=[None, OSError(errno.EINVAL, "Invalid argument")]):
        storage.write_atomically(file, b"new")
    assert file.read_bytes() == b"new"


@pytest.fixture
def call_kernel(tmp_path):
    """Gives what `outer` returns in a new process with no home, and whether it came from the cache."""
    package = tmp_path / "package"
    package.mkdir()
    (package / "constants.py").write_text("VALUE = 1")
    (package / "inner.py").write_text(
        KERNEL.format("from package import constants", "inner", "constants.VALUE")
    )
    (package / "outer.py").write_text(KERNEL.format("from package.inner import inner", "outer", "inner()"))
    program = "from package.outer import outer; print(outer(), len(outer.compiled.stats.cache_hits))"
    environment = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    words = [sys.executable, "-B", "-c", program]
    return lambda: subprocess.check_output(words, cwd=tmp_path, env=environment, text=True).split()


def test_the_cache_is_used_until_something_imported_changes(call_kernel, tmp_path):
    assert [call_kernel(), call_kernel()] == [["1", "0"], ["1", "1"]]
    (tmp_path / "package" / "constants.py").write_text("VALUE = 2")
    assert call_kernel() == ["2", "0"]


def test_kernels_run_where_nothing_can_be_written(call_kernel, tmp_path):
    # A file in the folder's place stops root too.
    (tmp_path / "package" / "__pycache__").touch()
    assert call_kernel() == ["1", "0"]


def test_ray_is_given_no_working_directory_under_uv_run(monkeypatch):
    pytest.importorskip("ray")
    from ray._private import ray_constants, worker
    from ray._private.runtime_env import uv_runtime_env_hook as uv

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv, "_get_uv_run_cmdline", lambda: ["uv", "run", "veilrec"])
    monkeypatch.setattr(uv, "hook", lambda _: {"working_dir": "."})
    assert "working_dir" in worker._maybe_modify_runtime_env({}, False)
    cluster._import_ray("127.0.0.1")
    assert worker._maybe_modify_runtime_env({}, False) == {}
