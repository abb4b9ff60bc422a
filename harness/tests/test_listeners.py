"""A server that kvconform started is refused if it listens beyond loopback."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from kvconform.errors import EngineError
from kvconform.processes.listeners import require_loopback_only

LISTENER = (
    "import socket, sys; held = socket.create_server(('127.0.0.1', 0)); print(flush=True); sys.stdin.read()"
)


@pytest.fixture
def server(tmp_path):
    with subprocess.Popen([sys.executable, "-c", LISTENER], cwd=tmp_path, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process


@pytest.mark.parametrize(
    ("address", "is_refused"),
    [("127.0.0.1", False), ("::1", False), ("::ffff:127.0.0.1", False), ("0.0.0.0", True), ("::", True)],
)
def test_only_loopback_is_let_through(server, tmp_path, monkeypatch, address, is_refused):
    """The socket stays on loopback, and only its reported address changes. tests/real opens a real port."""
    real = psutil.Process.net_connections

    def readdressed(process):
        return [
            SimpleNamespace(status=one.status, laddr=one.laddr._replace(ip=address)) for one in real(process)
        ]

    monkeypatch.setattr(psutil.Process, "net_connections", readdressed)
    require_loopback_only("another server", tmp_path / "elsewhere")
    if is_refused:
        with pytest.raises(EngineError, match="the server listens beyond loopback"):
            require_loopback_only("the server", tmp_path)
    else:
        require_loopback_only("the server", tmp_path)
