"""The observer to which a weightless worker reports its steps, and which supplies replies to play back."""

import logging
from collections.abc import MutableSequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import protocol
from .bus import Bus
from .config import worker_config

if TYPE_CHECKING:
    from .sequences import ScheduledChunk

logger = logging.getLogger("vllm.kvconform")  # vLLM prints only loggers named `vllm.*`.
TierFiles = dict[int, tuple[float, tuple[Any, ...]]]
"""The files of a filesystem tier by the hash of their path: when each is complete, and its shadow KV."""


class WorkerObserver:
    """The observer of a server's worker, which reaches kvconform through the log and the job's folder.

    A simulation uses the subclass `RequestLedger` instead.
    """

    follows_kv = True
    skips_steps = False
    draft_acceptance: float | None = None
    transfer: Any = None
    """The worker's `ConnectorRunner`, if the worker has a KV connector."""
    worker: Any = None
    """The `WeightlessWorker` that reports to this observer."""

    def __init__(self) -> None:
        self.bus = Bus()
        self.tier_files: TierFiles = {}

    def reply_to(self, request_id: str, tokens: MutableSequence[int]) -> list[int]:
        """Return the logged reply to play back after the prompt `tokens`, which is empty if there is none."""
        folder = worker_config().folder
        if not (folder and (path := Path(folder, protocol.REPLY_FILE)).exists()):
            return []
        reply = protocol.read(path, list[int])
        path.unlink()
        protocol.write(path.with_name(protocol.PROMPT_FILE), list(tokens))
        return reply

    def on_step(self, scheduler_output: Any, chunks: list["ScheduledChunk"]) -> None:
        """Record that the worker ran the `chunks` of one scheduler output."""

    def on_kv_received(self, request_id: str) -> None:
        """Record that the KV of a request's prompt has arrived from another engine."""

    def on_disk_read(self, tokens: int) -> None:
        """Record that the KV of this many tokens was read from disk for a hit."""

    def on_kv_checked(self, request_id: str, reused: int, wrong: int) -> None:
        """Record how many tokens a request reused, and for how many the shadow KV found wrong KV."""
        logger.info("Request %s KV checked, reused: %d, wrong: %d", request_id, reused, wrong)

    def on_kv_not_checked(self, request_id: str, reason: str) -> None:
        logger.info("Request %s KV not checked: %s", request_id, reason)


next_observers: list[WorkerObserver] = []
"""Observers for the next workers to take instead of the default, since vLLM constructs the workers."""
