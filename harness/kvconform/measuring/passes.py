"""Sending a case's requests to a target, in one of four ways.

Each pass has a salt of its own. Other passes' blocks can then never hit, and since they are ahead of ours in
the free queue they act just like empty ones, so a pass needs no reset to start cold.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from kvconform.cases.request_bodies import DIRECTIONS, SendOptions, directions_in
from kvconform.clients.metrics import Metrics
from kvconform.engines.bodies import new_salt
from kvconform.engines.logs import EngineLog, read_log
from kvconform.engines.replies import Reply, TimedReply
from kvconform.engines.target import Target
from kvconform.errors import BeyondLimit, EngineError
from kvconform.measuring.observation import Observation
from kvconform.measuring.pass_results import Exchange, RawPass, observation_of, request_id
from kvconform.support.documents import Document
from kvconform.support.progress import progress
from kvconform.support.waiting import wait_until
from kvconform.traces.trace import Trace
from kvconform.weightless.protocol import EngineTotals

_LAG_S = 3  # counters and logs trail the last answer
_IDLE_WITHIN_S, _STEADY_FOR_S = 1, 0.2
_TOKENS_BEFORE_AN_ABORT, _ABORTED_WITHIN_S = 50, 30
_OUR_BALANCER_HEARS_S, _ANY_BALANCER_HEARS_S = 0.4, 5.6


def send_alone(target: Target, body: Document, salt: str | None, name: str | None = None) -> Reply:
    with target.tier.lone_request() if target.tier else nullcontext():
        return target.complete(body, salt, name)


def _exchange(target: Target, body: Document, salt: str, name: str) -> Exchange:
    sent_s = time.monotonic()
    reply, end_s = send_alone(target, body, salt, name), time.monotonic()
    return Exchange(directions_in(body), reply, sent_s, end_s, end_s)


def _streamed(
    target: Target,
    bodies: Sequence[Document],
    salt: str,
    due_s: Sequence[float],
    ids: list[str],
    at_once: int,
) -> tuple[list[Exchange], list[TimedReply]]:
    start = time.monotonic()
    timings = target.replay(bodies, salt, due_s, ids, at_once)
    exchanges = [
        Exchange(directions_in(body), one.reply, start + one.sent, start + one.first_token, start + one.ended)
        for body, one in zip(bodies, timings, strict=True)
    ]
    return exchanges, timings


def send_in_turn(
    target: Target, bodies: Iterable[Document], salt: str | None = None, trace: Trace | None = None
) -> Observation:
    """One request at a time. Given an earlier pass's salt, it goes on from that pass's cache."""

    def send(name: str, salt: str) -> list[Exchange]:
        exchanges = []
        for index, body in enumerate(progress(bodies, "sending")):
            exchanges.append(_exchange(target, body, salt, request_id(name, index)))
            if directions_in(body).rank is None and target.layout.ranks > 1:
                # Until the balancer hears of this request's end, the next one's rank would be left to luck.
                time.sleep(_OUR_BALANCER_HEARS_S if target.is_ours else _ANY_BALANCER_HEARS_S)
        return exchanges

    return replace(_observe(target, send, salt, trace), is_sequential=True)


def send_together(
    target: Target, bodies: Sequence[Document], at_once: int, trace: Trace | None = None
) -> Observation:
    """The first request alone, so that what all of them share is cached, and then the rest at once."""

    def send(name: str, salt: str) -> list[Exchange]:
        first = _exchange(target, bodies[0], salt, request_id(name, 0))
        ids = [request_id(name, index) for index in range(1, len(bodies))]
        return [first, *_streamed(target, bodies[1:], salt, [0] * len(ids), ids, at_once)[0]]

    return _observe(target, send, None, trace)


def send_as_a_burst(target: Target, bodies: Sequence[Document]) -> Observation:
    """All at once, to a cold cache. From their ids, a weightless server knows to start them in one step."""

    def send(name: str, salt: str) -> list[Exchange]:
        ids = [request_id(name, index) for index in range(len(bodies))]
        return _streamed(target, bodies, salt, [0] * len(ids), ids, len(ids))[0]

    return _observe(target, send, None, None, f"burst{len(bodies)}")


def send_on_time(
    target: Target, bodies: Sequence[Document], due_s: Sequence[float], trace: Trace
) -> tuple[Observation, list[TimedReply]]:
    timings: list[TimedReply] = []

    def send(name: str, salt: str) -> list[Exchange]:
        ids = [request_id(name, index) for index in range(len(bodies))]
        unpinned = [body | {DIRECTIONS: SendOptions(rank=None)} for body in bodies]
        exchanges, timings[:] = _streamed(target, unpinned, salt, due_s, ids, len(bodies))
        return exchanges

    return _observe(target, send, None, trace), timings


def send_and_abort(target: Target, bodies: Sequence[Document], at_once: int) -> None:
    """Fill the caches, and then hang up on requests that find their prompts there."""
    salt, crowd = send_in_turn(target, bodies).salt, bodies[-at_once:]
    before = target.metrics()
    target.abort(crowd, salt, _TOKENS_BEFORE_AN_ABORT)
    if not wait_until(lambda: not target.metrics().busy, _ABORTED_WITHIN_S):
        raise EngineError(f"requests still ran {_ABORTED_WITHIN_S} s after their client had hung up")
    if target.metrics().since(before).get("finished", 0) >= len(crowd):
        raise BeyondLimit("every request ended before it could be aborted. Give the case longer outputs.")


def observe_idle(target: Target) -> Observation:
    """Observe the blocks that a server holds once all requests have ended."""
    totals = EngineTotals()
    # A tier may hold blocks until the engine's next step, and another client may hold some too.
    if target.is_ours and not target.tier:
        wait_until(lambda: not target.metrics().cache_usage, _LAG_S)
        totals = EngineTotals(held_when_idle=target.metrics().cache_usage)
    return Observation(layout=target.layout, requests=[], engines=[totals], per_request=[])


def observe_locks(target: Target) -> Observation:
    """Observe the chunks that a tier's own server keeps locked once all requests have ended."""
    assert target.tier
    totals = EngineTotals(locks=target.tier.locked_chunks())
    return Observation(layout=target.layout, requests=[], engines=[totals], per_request=[])


def _observe(
    target: Target,
    send: Callable[[str, str], list[Exchange]],
    salt: str | None,
    trace: Trace | None,
    label: str = "",
) -> Observation:
    name = new_salt() + label
    if target.tier and salt is None:
        target.tier.empty()
    was_idle = _is_idle(target)
    before = _steady_metrics(target)
    offset = target.log.stat().st_size if target.log else 0
    exchanges = send(name, salt or name)

    sent = len(exchanges)
    wait_until(lambda: target.metrics().since(before).get("finished", sent) >= sent, _LAG_S)
    after = _steady_metrics(target)
    log = EngineLog()
    if path := target.log:
        wait_until(lambda: len(read_log(path, offset, name).starts) >= sent, _LAG_S, 0.2)
        log = read_log(path, offset, name)
    finished = after.since(before).get("finished", 0)
    was_alone = target.is_ours or (was_idle and finished <= sent and _is_idle(target))
    raw = RawPass(name, salt or name, exchanges, before, after, log, had_other_traffic=not was_alone)
    return observation_of(raw, target, trace)


def _is_idle(target: Target) -> bool:
    return target.is_ours or wait_until(lambda: not target.metrics().busy, _IDLE_WITHIN_S)


def _all_metrics(target: Target) -> Metrics:
    return Metrics(target.metrics().samples + (target.tier.metrics().samples if target.tier else ()))


def _steady_metrics(target: Target) -> Metrics:
    """A tier counts on a thread of its own, so read until two readings agree."""
    readings = [_all_metrics(target)]

    def is_steady() -> bool:
        time.sleep(_STEADY_FOR_S)
        readings.append(_all_metrics(target))
        return not any(readings[-1].since(readings[-2]).values())

    if target.tier:
        wait_until(is_steady, _LAG_S)
    return readings[-1]
