"""Sends requests sequentially and collects the KV events that each request caused."""

import bisect
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvconform.cases.request_bodies import SEND_OPTIONS_KEY, SendOptions
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.events.wire import BlockRemoved, BlockStored, EventBatch, UnknownWireFormat
from kvconform.engines.target import Target
from kvconform.errors import EngineError, SetupFailure
from kvconform.measuring.observation import Observation
from kvconform.measuring.passes import send_sequentially
from kvconform.releases import ONCE_FOR_ALL_COPIES, ONCE_FOR_EACH_COPY
from kvconform.support.documents import Document

_TRIES = 20
_WAIT_S = 0.5


@dataclass(frozen=True)
class ObservedEvents:
    """The observation of a sequential pass, together with the KV events that the server published."""

    observed: Observation
    batches: list[list[EventBatch]] = field(repr=False)
    """For each request, the event batches that were published between its start and the next request's."""


def send_and_listen(target: Target, bodies: Sequence[Document]) -> ObservedEvents:
    """Send the requests sequentially, and assign each batch of KV events to the request that caused it."""
    sent_at: list[float] = []

    def timed_bodies() -> Iterator[Document]:
        for body in bodies:
            # The server runs on this machine, and stamps each batch with this same clock.
            sent_at.append(time.time())
            yield body

    _receive_all_batches(target)
    observed = send_sequentially(target, timed_bodies())
    sent_at.append(time.time())
    batches = [batch for batch in _receive_all_batches(target) if sent_at[0] <= batch.time < sent_at[-1]]
    _raise_if_batches_were_lost(batches)
    by_request: list[list[EventBatch]] = [[] for _ in bodies]
    for batch in batches:
        by_request[bisect.bisect_right(sent_at, batch.time) - 1].append(batch)
    return ObservedEvents(observed, by_request)


def observe_wire_format(target: Target) -> str:
    """Return the value of the `event_format` behaviour, which says how the server encodes KV events."""
    try:
        return next(
            (batch.wire_format for batch in _receive_all_batches(target) if batch.wire_format),
            "no block is announced",
        )
    except UnknownWireFormat:
        return "a form that kvconform does not know"
    except SetupFailure:
        return "none are published"


def observe_removals(target: Target) -> str:
    """Return the value of the `removal_events` behaviour.

    The probe caches one block twice, evicts everything, and counts the removal events for that block.
    """
    layout = target.layout
    repeated = probe_body(2 * layout.block_size)
    longest = layout.longest_request - 1
    fillers = [probe_body(longest, variant) for variant in range(1, layout.usable_tokens // longest + 3)]
    try:
        # The last block of a prompt is always computed, so the repeat stores a second copy of it.
        by_request = send_and_listen(target, [repeated, repeated, *fillers]).batches
    except (UnknownWireFormat, SetupFailure):
        return "the events cannot be read"
    events = [[event for batch in batches for event in batch.events] for batches in by_request]
    stored = [block for event in events[1] if isinstance(event, BlockStored) for block in event.block_hashes]
    if not stored:
        return "a second copy of a block is not announced"
    removals = [event for later in events[2:] for event in later if isinstance(event, BlockRemoved)]
    count = sum(event.block_hashes.count(stored[-1]) for event in removals)
    return {1: ONCE_FOR_ALL_COPIES, 2: ONCE_FOR_EACH_COPY}.get(count, f"two copies are removed {count} times")


def _receive_all_batches(target: Target) -> list[EventBatch]:
    """Return all event batches that the server has published since the last call.

    A publisher drops events until the subscriber is connected. So this sends new prompts to each rank until
    an event for one of them arrives.
    """
    assert target.events
    batches: list[EventBatch] = []
    for rank in range(target.layout.ranks):
        body = probe_body(2 * target.layout.block_size + 1)
        start = time.time()
        for _ in range(_TRIES):
            target.complete(body | {SEND_OPTIONS_KEY: SendOptions(rank=rank)}, new_salt())
            batches += target.events.receive(_WAIT_S)
            if any(batch.rank == rank and batch.time >= start for batch in batches):
                break
        else:
            raise SetupFailure(
                f"{target.name} published no KV event for {_TRIES} new prompts, although KV events are "
                "enabled. A KV-aware router would not learn what this release has cached."
            )
    return batches


def _raise_if_batches_were_lost(batches: list[EventBatch]) -> None:
    for rank in {batch.rank for batch in batches}:
        numbers = [batch.number for batch in batches if batch.rank == rank]
        if numbers != list(range(numbers[0], numbers[-1] + 1)):
            raise EngineError(
                "KV events were lost between the server and kvconform: their sequence numbers have a gap. "
                "Run again on a less busy machine."
            )
