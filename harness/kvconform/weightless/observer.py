"""Whom a worker tells what it sees, and asks what to answer."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import protocol
from .bus import Bus
from .config import worker_config

if TYPE_CHECKING:
    from .sequences import ScheduledChunk

logger = logging.getLogger("vllm.kvconform")  # vLLM prints only the loggers under its own name


class WorkerObserver:
    """A server's. It reaches kvconform through the log, and through a folder."""

    follows_kv = True
    transfer: Any = None
    """The worker's, if it has a connector."""

    def __init__(self) -> None:
        self.bus = Bus()

    def reply_to(self, name: str, tokens: list[int]) -> list[int]:
        """The tokens to play back after these."""
        folder = worker_config().folder
        if not (folder and (path := Path(folder, protocol.REPLY_FILE)).exists()):
            return []
        reply = protocol.read(path, list[int])
        path.unlink()
        protocol.write(path.with_name(protocol.PROMPT_FILE), tokens)
        return reply

    def ran(self, step: Any, work: list["ScheduledChunk"]) -> None:
        """`step` is the scheduler's own account."""

    def received(self, name: str) -> None:
        """Another engine's KV of this request's prompt has arrived."""

    def read_from_disk(self, tokens: int) -> None:
        """For a hit."""

    def kv_checked(self, name: str, reused: int, wrong: int) -> None:
        logger.info("Request %s KV checked, reused: %d, wrong: %d", name, reused, wrong)

    def kv_not_checked(self, name: str, reason: str) -> None:
        logger.info("Request %s KV not checked: %s", name, reason)


waiting: list[WorkerObserver] = []
"""vLLM makes the worker, so one that is to have another watcher takes it from here."""
