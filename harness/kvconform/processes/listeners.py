"""Makes sure that no server that kvconform starts can be reached from another machine."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from kvconform.errors import EngineError


def require_loopback_only(name: str, folder: Path) -> None:
    """Raise if a descendant of this process that runs in `folder` listens on a non-loopback address."""
    if addresses := sorted(set(_exposed_addresses(folder.resolve()))):
        raise EngineError(
            f"{name} listens beyond loopback, where other machines can reach it, so it was stopped. "
            "Leave out the flag that opens the port."
            f"\nIt listened on {', '.join(addresses)}."
        )


def _exposed_addresses(folder: Path) -> Iterator[str]:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # The process may have just ended.
            if not Path(process.cwd()).is_relative_to(folder):
                continue
            for socket in process.net_connections():
                if socket.status == psutil.CONN_LISTEN and not _is_loopback(socket.laddr.ip):
                    yield f"{socket.laddr.ip} port {socket.laddr.port}"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
