"""Patches that keep a data-parallel server on loopback, and let it be tested in seconds."""

import socket
from typing import Any
from unittest import mock

from .hooks import hook

_HEARTBEAT_MS = 50


@hook("ranks meet on loopback")
def confine_stores() -> None:
    """Make the TCPStore at which the ranks meet listen only on loopback.

    By default it listens on every interface, whatever host it is given.
    """
    import torch.distributed

    start = torch.distributed.TCPStore.__init__

    def start_on_loopback(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs |= dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False))
        if kwargs.get("is_master") and kwargs.get("master_listen_fd") is None:
            listener = socket.create_server(("127.0.0.1", kwargs["port"]))
            kwargs |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
        start(self, *args[4:], **kwargs)

    torch.distributed.TCPStore.__init__ = start_on_loopback


@hook("the balancer's heartbeat", changes_hits=True)
def speed_up_heartbeat() -> None:
    """Shorten the coordinator's heartbeat, so that the load balancer soon learns that a rank is idle.

    By default the load balancer may learn that only every 5 s.
    """
    import zmq
    from vllm.v1.engine.coordinator import DPCoordinatorProc

    run, poll = DPCoordinatorProc.process_input_socket, zmq.Poller.poll

    def poll_briefly(poller: Any, timeout: int | None = None) -> Any:
        return poll(poller, min(timeout, _HEARTBEAT_MS) if timeout else timeout)

    def run_with_short_polls(*args: Any, **kwargs: Any) -> None:
        # The coordinator runs in a separate process, so no other poller is affected.
        with mock.patch.object(zmq.Poller, "poll", poll_briefly):
            run(*args, **kwargs)

    DPCoordinatorProc.process_input_socket = run_with_short_polls
