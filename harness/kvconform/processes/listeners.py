"""No server of ours may be reachable from another machine."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from kvconform.errors import EngineError


def refuse_open_ports(name: str, folder: Path) -> None:
    """Of the processes that we started in `folder`, and of all that they started there."""
    if addresses := sorted(set(_beyond_loopback(folder.resolve()))):
        raise EngineError(
            f"{name} listens beyond loopback, so it was stopped. Leave out the flag that opens the port."
            f"\nIt listened on {', '.join(addresses)}."
        )


def _beyond_loopback(folder: Path) -> Iterator[str]:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has ended meanwhile
            for socket in process.net_connections() if Path(process.cwd()).is_relative_to(folder) else ():
                if socket.status == psutil.CONN_LISTEN and not _is_loopback(socket.laddr.ip):
                    yield f"{socket.laddr.ip} port {socket.laddr.port}"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
