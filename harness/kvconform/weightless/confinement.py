"""Keeps a server that kvconform starts from listening or connecting beyond loopback, whatever its flags say.

This covers Python's sockets and ZeroMQ's. processes/listeners.py looks for ports that other libraries open.
"""

import ipaddress
import socket
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from .hooks import hook

_OVER_IP = (socket.AF_INET, socket.AF_INET6)
_ZEROMQ_ON_THIS_MACHINE = ("ipc", "inproc")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _require_loopback(host: str, action: str) -> None:
    if not _is_loopback(host):
        raise PermissionError(
            f"a server that kvconform starts may not {action} beyond loopback. "
            "Remove any flag or variable that names another address."
        )


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse connections and name lookups beyond loopback. This is a hook for `sys.addaudithook`."""
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        if arguments[0].family in _OVER_IP and arguments[1]:
            _require_loopback(arguments[1][0], "connect")
    elif event in _LOOKUPS and arguments[0] not in (None, "", socket.gethostname()):
        _require_loopback(arguments[0], "look up a name")


def _guard_listening() -> None:
    """Refuse `listen` beyond loopback. `bind` stays allowed, because vLLM uses it to find a free port."""
    listen = socket.socket.listen

    def listen_on_loopback(self: socket.socket, *backlog: int) -> None:
        if self.family in _OVER_IP:
            _require_loopback(self.getsockname()[0], "listen")
        listen(self, *backlog)

    socket.socket.listen = listen_on_loopback  # type: ignore[method-assign, assignment]


def _guard_zmq_method(method: Callable[..., Any], action: str) -> Callable[..., Any]:
    """Wrap a ZeroMQ socket's `bind` or `connect` so that it refuses addresses beyond loopback."""

    def on_loopback(self: Any, addr: str) -> Any:
        if (address := urlsplit(addr)).scheme not in _ZEROMQ_ON_THIS_MACHINE:
            _require_loopback(address.hostname or "", action)
        return method(self, addr)

    return on_loopback


def stay_on_loopback() -> None:
    """Confine the sockets of this process, and of its forks, to loopback."""
    sys.addaudithook(_audit)
    _guard_listening()
    with hook("ZeroMQ stays on loopback"):
        import zmq

        for name, action in (("bind", "listen"), ("connect", "connect")):
            setattr(zmq.Socket, name, _guard_zmq_method(getattr(zmq.Socket, name), action))
