"""Receives a server's KV events. kvconform listens on loopback, and each rank's publisher connects to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import zmq

from kvconform.engines.events.wire import EventBatch, decode_batch
from kvconform.errors import EngineError
from kvconform.processes.process import LOOPBACK
from kvconform.support.documents import compact_json

_BIND_ATTEMPTS = 20


class EventStream:
    """A ZeroMQ subscription to the KV events of one server."""

    def __init__(self, socket: Any, port: int) -> None:
        self._socket, self._port = socket, port

    @property
    def serve_flags(self) -> list[str]:
        """The flags that make vLLM publish its KV events to this stream."""
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": _address(self._port)}
        return ["--kv-events-config", compact_json(config)]

    def receive(self, wait_s: float) -> list[EventBatch]:
        """Return all batches that arrived since the last call, waiting up to `wait_s` for the first."""
        messages: list[list[bytes]] = []
        while self._socket.poll(0 if messages else round(1000 * wait_s)):
            messages.append(self._socket.recv_multipart())
        return list(map(decode_batch, messages))


@contextmanager
def listen_for_events(ranks: int) -> Iterator[EventStream]:
    """Open an `EventStream` for a server with `ranks` data-parallel ranks."""
    with zmq.Context() as context:
        for _ in range(_BIND_ATTEMPTS):
            with context.socket(zmq.SUB) as socket:
                socket.setsockopt(zmq.LINGER, 0)
                socket.setsockopt(zmq.RCVHWM, 0)  # Events queue up until a whole pass has been sent.
                socket.subscribe(b"")
                if port := _bind_consecutive_ports(socket, ranks):
                    yield EventStream(socket, port)
                    return
    raise EngineError(f"cannot find {ranks} consecutive free ports for the ranks' KV events. Run again.")


def _bind_consecutive_ports(socket: Any, ranks: int) -> int | None:
    """Bind one port for each rank, and return the first port, or None if a later one is taken.

    The ports are consecutive, because vLLM adds each rank's number to the configured port.
    """
    first: int = socket.bind_to_random_port(f"tcp://{LOOPBACK}")
    try:
        for rank in range(1, ranks):
            socket.bind(_address(first + rank))
    except zmq.ZMQError:
        return None
    return first


def _address(port: int) -> str:
    return f"tcp://{LOOPBACK}:{port}"
