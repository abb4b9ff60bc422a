"""A pass of requests, with the events that each one caused."""

import bisect
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvconform.cases.request_bodies import DIRECTIONS, SendOptions
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.events.wire import BlockRemoved, BlockStored, EventBatch, UnknownWireFormat
from kvconform.engines.target import Target
from kvconform.errors import EngineError, SetupFailure
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_in_turn
from kvconform.releases import ONCE_FOR_ALL_COPIES, ONCE_FOR_EACH_COPY
from kvconform.support.documents import Document

_TRIES, _WAIT_S = 20, 0.5


@dataclass(frozen=True)
class ObservedEvents:
    observed: Observation
    batches: list[list[EventBatch]] = field(repr=False)
    """For each request, from its start to that of the next."""


def send_and_listen(target: Target, bodies: Sequence[Document]) -> ObservedEvents:
    sent_at: list[float] = []

    def timed() -> Iterator[Document]:
        for body in bodies:
            sent_at.append(time.time())  # the clock that the server, on this machine, stamps a batch with
            yield body

    _catch_up(target)
    observed = send_in_turn(target, timed())
    sent_at.append(time.time())
    batches = [batch for batch in _catch_up(target) if sent_at[0] <= batch.time < sent_at[-1]]
    _refuse_gaps(batches)
    by_request: list[list[EventBatch]] = [[] for _ in bodies]
    for batch in batches:
        by_request[bisect.bisect_right(sent_at, batch.time) - 1].append(batch)
    return ObservedEvents(observed, by_request)


def observe_wire_format(target: Target) -> str:
    try:
        return next(
            (one.wire_format for one in _catch_up(target) if one.wire_format), "no block is announced"
        )
    except UnknownWireFormat:
        return "a form that kvconform does not know"
    except SetupFailure:
        return "none are published"


def observe_removals(target: Target) -> str:
    """Cache a block twice, evict everything, and describe how the removal of its copies was announced."""
    layout = target.layout
    repeated, longest = probe_body(2 * layout.block_size), layout.longest_request - 1
    fillers = [probe_body(longest, variant) for variant in range(1, layout.usable_tokens // longest + 3)]
    try:
        # The last block of a prompt is always computed, so the repeat stores a second copy of it.
        by_request = send_and_listen(target, [repeated, repeated, *fillers]).batches
    except (UnknownWireFormat, SetupFailure):
        return "the events cannot be read"
    events = [[event for batch in batches for event in batch.events] for batches in by_request]
    stored = [block for one in events[1] if isinstance(one, BlockStored) for block in one.block_hashes]
    if not stored:
        return "a second copy of a block is not announced"
    removals = [one for later in events[2:] for one in later if isinstance(one, BlockRemoved)]
    count = sum(one.block_hashes.count(stored[-1]) for one in removals)
    return {1: ONCE_FOR_ALL_COPIES, 2: ONCE_FOR_EACH_COPY}.get(count, f"two copies are removed {count} times")


def _catch_up(target: Target) -> list[EventBatch]:
    """Every batch so far. A publisher drops what it sends before it has us, so ask until it answers."""
    assert target.events
    batches: list[EventBatch] = []
    for rank in range(target.layout.ranks):
        body, start = probe_body(2 * target.layout.block_size + 1), time.time()
        for _ in range(_TRIES):
            target.complete(body | {DIRECTIONS: SendOptions(rank=rank)}, new_salt())
            batches += target.events.received(_WAIT_S)
            if any(batch.rank == rank and batch.time >= start for batch in batches):
                break
        else:
            raise SetupFailure(f"{target.name} published no KV event for {_TRIES} new prompts")
    return batches


def _refuse_gaps(batches: list[EventBatch]) -> None:
    for rank in {batch.rank for batch in batches}:
        numbers = [batch.number for batch in batches if batch.rank == rank]
        if numbers != list(range(numbers[0], numbers[-1] + 1)):
            raise EngineError("KV events were lost on their way. Use a less busy machine.")
