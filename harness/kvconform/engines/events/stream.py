"""Our end of a server's KV events. We listen on loopback, and each rank's publisher connects to us."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import zmq

from kvconform.engines.events.wire import EventBatch, batch_in
from kvconform.errors import EngineError
from kvconform.processes.process import LOOPBACK
from kvconform.support.documents import compact_json

_TRIES = 20


class EventStream:
    def __init__(self, socket: Any, port: int) -> None:
        self._socket, self._port = socket, port

    @property
    def serve_flags(self) -> list[str]:
        config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": _address(self._port)}
        return ["--kv-events-config", compact_json(config)]

    def received(self, wait_s: float) -> list[EventBatch]:
        """All that has come since the last call. It waits only for the first."""
        messages: list[list[bytes]] = []
        while self._socket.poll(0 if messages else round(1000 * wait_s)):
            messages.append(self._socket.recv_multipart())
        return list(map(batch_in, messages))


@contextmanager
def listening(ranks: int) -> Iterator[EventStream]:
    with zmq.Context() as context:
        for _ in range(_TRIES):
            with context.socket(zmq.SUB) as socket:
                socket.setsockopt(zmq.LINGER, 0)
                socket.setsockopt(zmq.RCVHWM, 0)  # they are read only after a whole pass
                socket.subscribe(b"")
                if port := _bind_in_a_row(socket, ranks):
                    yield EventStream(socket, port)
                    return
    raise EngineError(f"found no {ranks} free ports in a row for the KV events")


def _bind_in_a_row(socket: Any, ranks: int) -> int | None:
    """vLLM adds each rank's number to the port."""
    first: int = socket.bind_to_random_port(f"tcp://{LOOPBACK}")
    try:
        for rank in range(1, ranks):
            socket.bind(_address(first + rank))
    except zmq.ZMQError:
        return None
    return first


def _address(port: int) -> str:
    return f"tcp://{LOOPBACK}:{port}"
