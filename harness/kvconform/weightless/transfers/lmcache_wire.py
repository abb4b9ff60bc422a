"""What LMCache's connector sends to its server, put on our clock.

The server keeps real time, and works on several threads. So each message is awaited, which makes a run
repeat. A copy is sent only at the time when the bus has it end.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lmcache.v1.multiprocess.futures import MessagingFuture

from .. import releases
from ..bus import LOAD, LOOKUP, STORE, Bus, Copy
from .connector_worker import EngineBlocks
from .staging import StagingTensors

_LANES = {"store": STORE, "retrieve": LOAD}
_TABLES = 2  # their place in a copy's message
_LONGEST_WAIT_S = 60
Tables = list[list[int]]
Send = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class LmcacheRank:
    number: int
    pages: EngineBlocks
    staging: StagingTensors
    groups: list[int] = field(default_factory=list)
    """vLLM's number for each of LMCache's tables, once it has registered."""

    def bytes_in(self, tables: Tables) -> int:
        sizes = (self.pages.bytes_by_group[group] for group in self.groups)
        return sum(size * sum(map(bool, table)) for size, table in zip(sizes, tables, strict=True))

    def copy(self, tables: Tables, is_loaded: bool, send: Callable[[Tables], Any]) -> Any:
        """`send` has the server copy these blocks of the staging, and waits for that."""
        with self.staging.holding(dict(zip(self.groups, tables, strict=True)), keeps_changes=is_loaded):
            return send([self.staging.numbered(table) for table in tables])


class _Answer(MessagingFuture):
    """That of a copy on the bus."""

    bus: Bus
    copy: Copy

    def query(self) -> bool:
        return self.bus.is_over(self.copy)

    def wait(self, timeout: float | None = None) -> bool:
        self.bus.wait([self.copy])
        return True


class LmcacheTransport:
    """Takes the messages of the clients that are made while it is the latest."""

    latest: "LmcacheTransport"

    def __init__(self, bus: Bus, rank: LmcacheRank | None = None) -> None:
        """Without a rank, it is the scheduler's."""
        self._bus, self._rank = bus, rank
        self._lookups: dict[str, Copy] = {}
        LmcacheTransport.latest = self
        _intercept()

    def send(self, kind: str, fields: list[Any], send: Send) -> Any:
        if kind in _LANES:
            return self._copy(_LANES[kind], fields, send)
        if kind == "lookup":
            self._lookups[fields[0].request_id] = self._bus.send(LOOKUP, 0)
        elif kind == "end_session":
            self._lookups.pop(fields[0], None)
        elif kind == "query_prefetch_status":
            return self._lookup_result(fields, send)
        return _awaited(send(fields))

    def _lookup_result(self, fields: list[Any], send: Send) -> Any:
        """None says that the server is still looking."""
        if (lookup := self._lookups.get(fields[0])) and not self._bus.is_over(lookup):
            (answer := MessagingFuture()).set_result(None)
            return answer
        while (answer := send(fields)).result(_LONGEST_WAIT_S) is None:
            pass
        return answer

    def _copy(self, lane: str, fields: list[Any], send: Send) -> _Answer:
        assert self._rank
        rank, answer, tables = self._rank, _Answer(), [list(table) for table in fields[_TABLES]]
        fails = lane == LOAD and not rank.number and self._bus.fails()

        def send_staged(staged: Tables) -> Any:
            return send([*fields[:_TABLES], staged, *fields[_TABLES + 1 :]]).result(_LONGEST_WAIT_S)

        def land() -> None:
            event, is_done = rank.copy(tables, lane == LOAD and not fails, send_staged)
            answer.set_result((event, is_done and not fails))

        answer.bus, answer.copy = self._bus, self._bus.send(lane, rank.bytes_in(tables), land, rank.number)
        return answer


def _awaited(answer: Any) -> Any:
    if isinstance(answer, MessagingFuture):  # and no stream
        answer.wait(_LONGEST_WAIT_S)
    return answer


@functools.cache
def _intercept() -> None:
    client = releases.lmcache_message_client()
    start, submit = client.__init__, client.submit_request

    def start_on_a_wire(self: Any, *args: Any, **named: Any) -> None:
        self.kvconform_wire = LmcacheTransport.latest
        start(self, *args, **named)

    def submit_on_its_wire(self: Any, kind: Any, fields: list[Any], *more: Any) -> Any:
        # The heartbeat has a thread of its own, and so has what reads the answers.
        if threading.current_thread() is not threading.main_thread():
            return submit(self, kind, fields, *more)
        name = str(getattr(kind, "name", kind)).lower()
        return self.kvconform_wire.send(name, fields, lambda changed: submit(self, kind, changed, *more))

    client.__init__, client.submit_request = start_on_a_wire, submit_on_its_wire


def copy_within_the_step(context: Any, rank: LmcacheRank) -> None:
    """In the mode `engine_driven` the worker itself copies, and the step waits for that."""

    def staged(lane: str, submit: Callable[..., Any], *args: Any, **named: Any) -> Any:
        call, bus = inspect.signature(submit).bind(*args, **named), rank.pages.watcher.bus
        tables = call.arguments["block_ids"]

        def send_staged(numbered: Tables) -> Any:
            call.arguments["block_ids"] = numbered
            return _awaited(submit(*call.args, **call.kwargs))

        if not rank.number:  # the ranks copy side by side
            bus.wait([bus.send(lane, rank.bytes_in(tables))])
        return rank.copy(tables, lane == LOAD, send_staged)

    for kind, lane in _LANES.items():
        setattr(
            context, f"submit_{kind}", functools.partial(staged, lane, getattr(context, f"submit_{kind}"))
        )
