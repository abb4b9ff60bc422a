"""What a data-parallel server needs to stay on loopback, and to be tested in seconds."""

import socket
from typing import Any
from unittest import mock

from .hooks import hook

_HEARTBEAT_MS = 50


@hook("ranks meet on loopback")
def confine_stores() -> None:
    """The ranks meet at a TCPStore, which listens on every interface whatever host it is given."""
    import torch.distributed

    start = torch.distributed.TCPStore.__init__

    def start_on_loopback(self: Any, *args: Any, **named: Any) -> None:
        named |= dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False))
        if named.get("is_master") and named.get("master_listen_fd") is None:
            listener = socket.create_server(("127.0.0.1", named["port"]))
            named |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
        start(self, *args[4:], **named)

    torch.distributed.TCPStore.__init__ = start_on_loopback


@hook("the balancer's heartbeat", changes_hits=True)
def hasten_heartbeat() -> None:
    """The balancer may learn only every 5 s that a rank is idle again. This spares waiting for that."""
    import zmq
    from vllm.v1.engine.coordinator import DPCoordinatorProc

    run, poll = DPCoordinatorProc.process_input_socket, zmq.Poller.poll

    def poll_briefly(poller: Any, timeout: int | None = None) -> Any:
        return poll(poller, timeout and min(timeout, _HEARTBEAT_MS))

    def run_hastened(*args: Any, **named: Any) -> None:
        with mock.patch.object(zmq.Poller, "poll", poll_briefly):  # the coordinator has a process of its own
            run(*args, **named)

    DPCoordinatorProc.process_input_socket = run_hastened
