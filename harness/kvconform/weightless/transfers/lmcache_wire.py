"""Intercepts the messages from LMCache's connector to its server, and puts them on the virtual clock.

The server runs in real time on several threads, so each message is awaited to make a run reproducible. A copy
is sent to the server only at the time when it ends on the bus.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lmcache.v1.multiprocess.futures import MessagingFuture

from .. import releases
from ..bus import FETCH, LOOKUP, STORE, Bus, Copy
from .connector_worker import EngineBlocks
from .staging import StagingTensors

_LANES = {"store": STORE, "retrieve": FETCH}
_TABLES_INDEX = 2  # The block tables are at this index in the fields of a copy's message.
_TIMEOUT_S = 60
Tables = list[list[int]]
Send = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class LmcacheRank:
    """One worker rank of LMCache's connector, with its staging tensors."""

    number: int
    engine_blocks: EngineBlocks
    staging: StagingTensors
    groups: list[int] = field(default_factory=list)
    """The vLLM KV cache group of each of LMCache's block tables, filled in once the rank has registered."""

    def bytes_in(self, tables: Tables) -> int:
        """Return the size of the real model's KV in the blocks of `tables`, not counting null blocks."""
        sizes = (self.engine_blocks.bytes_by_group[group] for group in self.groups)
        return sum(size * sum(map(bool, table)) for size, table in zip(sizes, tables, strict=True))

    def copy(self, tables: Tables, is_fetch: bool, send: Callable[[Tables], Any]) -> Any:
        """Stage the blocks of `tables`, and return the result of calling `send` with their staged ids.

        `send` must have the blocks copied, and wait until that is done.
        """
        with self.staging.stage(dict(zip(self.groups, tables, strict=True)), keeps_changes=is_fetch):
            return send([self.staging.staged_block_ids(table) for table in tables])


class _CopyFuture(MessagingFuture):
    """The future of a store or fetch message, which is done when the bus reports the copy."""

    bus: Bus
    copy: Copy

    def query(self) -> bool:
        return self.bus.is_finished(self.copy)

    def wait(self, timeout: float | None = None) -> bool:
        self.bus.wait([self.copy])
        return True


class LmcacheTransport:
    """Handles the messages of each LMCache client that is created while this is the latest transport.

    A transport without a `rank` belongs to the connector's scheduler side.
    """

    latest: "LmcacheTransport"

    def __init__(self, bus: Bus, rank: LmcacheRank | None = None) -> None:
        self._bus, self._rank = bus, rank
        self._lookups: dict[str, Copy] = {}
        LmcacheTransport.latest = self
        _intercept()

    def send(self, kind: str, fields: list[Any], send: Send) -> Any:
        """Pass one message on to the server through `send`, and return the future of its answer."""
        if kind in _LANES:
            return self._copy(_LANES[kind], fields, send)
        if kind == "lookup":
            self._lookups[fields[0].request_id] = self._bus.send(LOOKUP, 0)
        elif kind == "end_session":
            self._lookups.pop(fields[0], None)
        elif kind == "query_prefetch_status":
            return self._lookup_result(fields, send)
        return _wait_for(send(fields))

    def _lookup_result(self, fields: list[Any], send: Send) -> Any:
        """Return the future of a lookup's result, which holds None until the lookup has ended on the bus."""
        if (lookup := self._lookups.get(fields[0])) and not self._bus.is_finished(lookup):
            answer = MessagingFuture()
            answer.set_result(None)
            return answer
        while (answer := send(fields)).result(_TIMEOUT_S) is None:
            pass
        return answer

    def _copy(self, lane: str, fields: list[Any], send: Send) -> _CopyFuture:
        """Queue a store or a fetch on the bus, and send it to the server when it ends there."""
        assert self._rank
        rank = self._rank
        answer = _CopyFuture()
        tables = [list(table) for table in fields[_TABLES_INDEX]]
        should_fail = lane == FETCH and not rank.number and self._bus.should_fail_fetch()

        def send_staged(staged: Tables) -> Any:
            return send([*fields[:_TABLES_INDEX], staged, *fields[_TABLES_INDEX + 1 :]]).result(_TIMEOUT_S)

        def send_to_server() -> None:
            event, is_done = rank.copy(tables, lane == FETCH and not should_fail, send_staged)
            answer.set_result((event, is_done and not should_fail))

        answer.bus = self._bus
        answer.copy = self._bus.send(lane, rank.bytes_in(tables), send_to_server, rank.number)
        return answer


def _wait_for(answer: Any) -> Any:
    if isinstance(answer, MessagingFuture):  # A stream is not waited for.
        answer.wait(_TIMEOUT_S)
    return answer


@functools.cache
def _intercept() -> None:
    """Patch LMCache's message queue client to send the main thread's messages through a transport."""
    client = releases.lmcache_message_client()
    start, submit = client.__init__, client.submit_request

    def init_with_transport(self: Any, *args: Any, **kwargs: Any) -> None:
        self.kvconform_transport = LmcacheTransport.latest
        start(self, *args, **kwargs)

    def submit_through_transport(self: Any, kind: Any, fields: list[Any], *rest: Any) -> Any:
        # The heartbeat and the reader of the answers run on other threads, and bypass the transport.
        if threading.current_thread() is not threading.main_thread():
            return submit(self, kind, fields, *rest)
        name = str(getattr(kind, "name", kind)).lower()
        return self.kvconform_transport.send(name, fields, lambda changed: submit(self, kind, changed, *rest))

    client.__init__, client.submit_request = init_with_transport, submit_through_transport


def copy_within_the_step(context: Any, rank: LmcacheRank) -> None:
    """Patch a transfer context for LMCache's mode `engine_driven`.

    In that mode the worker copies the KV, and the step waits for the copy.
    """

    def submit_staged(lane: str, submit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(submit).bind(*args, **kwargs)
        bus = rank.engine_blocks.observer.bus
        tables = call.arguments["block_ids"]

        def send_staged(staged_tables: Tables) -> Any:
            call.arguments["block_ids"] = staged_tables
            return _wait_for(submit(*call.args, **call.kwargs))

        if not rank.number:  # The ranks copy in parallel, so only the first rank's time counts.
            bus.wait([bus.send(lane, rank.bytes_in(tables))])
        return rank.copy(tables, lane == FETCH, send_staged)

    for kind, lane in _LANES.items():
        method = f"submit_{kind}"
        setattr(context, method, functools.partial(submit_staged, lane, getattr(context, method)))
