"""Sends a case's requests to a server: sequentially, concurrently, as a burst or at their arrival times.

One sending of the requests is called a pass. Each pass has a new cache salt, so it never hits the blocks of
earlier passes. Those blocks also come first in the free queue, and so act like empty blocks. A pass therefore
starts cold without a cache reset.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from kvconform.cases.request_bodies import SEND_OPTIONS_KEY, SendOptions, send_options_in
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

# The counters and the log can lag this long behind the last reply.
_LAG_S = 3
_IDLE_WITHIN_S = 1
_STEADY_FOR_S = 0.2
_TOKENS_BEFORE_AN_ABORT = 50
_ABORTED_WITHIN_S = 30
# The data-parallel load balancer takes this long to learn that a request has ended.
_WEIGHTLESS_BALANCER_HEARS_S = 0.4
_ANY_BALANCER_HEARS_S = 5.6


def send_alone(target: Target, body: Document, salt: str | None, name: str | None = None) -> Reply:
    """Send one request, and wait until the KV connector, if any, has finished storing and evicting."""
    with target.connector.sequential_request() if target.connector else nullcontext():
        return target.complete(body, salt, name)


def _send_and_time(target: Target, body: Document, salt: str, name: str) -> Exchange:
    sent_s = time.monotonic()
    reply = send_alone(target, body, salt, name)
    end_s = time.monotonic()
    return Exchange(send_options_in(body), reply, sent_s, end_s, end_s)


def _send_streaming(
    target: Target,
    bodies: Sequence[Document],
    salt: str,
    due_s: Sequence[float],
    ids: list[str],
    concurrency: int,
) -> tuple[list[Exchange], list[TimedReply]]:
    """Stream each request at its time in `due_s`, with at most `concurrency` requests in flight."""
    start = time.monotonic()
    timings = target.replay(bodies, salt, due_s, ids, concurrency)
    exchanges = [
        Exchange(
            send_options_in(body),
            timing.reply,
            start + timing.sent,
            start + timing.first_token_at,
            start + timing.ended,
        )
        for body, timing in zip(bodies, timings, strict=True)
    ]
    return exchanges, timings


def send_sequentially(
    target: Target, bodies: Iterable[Document], salt: str | None = None, trace: Trace | None = None
) -> Observation:
    """Send the requests one at a time. Give an earlier pass's `salt` to reuse what that pass cached."""

    def send(name: str, salt: str) -> list[Exchange]:
        exchanges = []
        for index, body in enumerate(progress(bodies, "sending")):
            exchanges.append(_send_and_time(target, body, salt, request_id(name, index)))
            if send_options_in(body).rank is None and target.layout.ranks > 1:
                # Wait for the balancer to see this request end, or timing would decide the next one's rank.
                time.sleep(
                    _WEIGHTLESS_BALANCER_HEARS_S if target.started_by_kvconform else _ANY_BALANCER_HEARS_S
                )
        return exchanges

    # The label lets a weightless server delay its other threads. A KV connector or a balancer would notice.
    is_alone = target.started_by_kvconform and target.layout.ranks == 1 and not target.connector
    return replace(_observe(target, send, salt, trace, "alone" if is_alone else ""), is_sequential=True)


def send_concurrently(
    target: Target, bodies: Sequence[Document], concurrency: int, trace: Trace | None = None
) -> Observation:
    """Send the first request alone, so that the shared prefix is cached, and then the rest concurrently."""

    def send(name: str, salt: str) -> list[Exchange]:
        first = _send_and_time(target, bodies[0], salt, request_id(name, 0))
        ids = [request_id(name, index) for index in range(1, len(bodies))]
        return [first, *_send_streaming(target, bodies[1:], salt, [0] * len(ids), ids, concurrency)[0]]

    return _observe(target, send, None, trace)


def send_as_a_burst(target: Target, bodies: Sequence[Document]) -> Observation:
    """Send all requests at once to a cold cache.

    The request ids tell a weightless server to schedule all of them in the same step.
    """

    def send(name: str, salt: str) -> list[Exchange]:
        ids = [request_id(name, index) for index in range(len(bodies))]
        return _send_streaming(target, bodies, salt, [0] * len(ids), ids, len(ids))[0]

    return _observe(target, send, None, None, f"burst{len(bodies)}")


def send_at_arrival_times(
    target: Target, bodies: Sequence[Document], due_s: Sequence[float], trace: Trace
) -> tuple[Observation, list[TimedReply]]:
    """Send each request at its time in `due_s`, and return the observation and each request's timings."""
    timings: list[TimedReply] = []

    def send(name: str, salt: str) -> list[Exchange]:
        ids = [request_id(name, index) for index in range(len(bodies))]
        unpinned = [body | {SEND_OPTIONS_KEY: SendOptions(rank=None)} for body in bodies]
        exchanges, new_timings = _send_streaming(target, unpinned, salt, due_s, ids, len(bodies))
        timings.extend(new_timings)
        return exchanges

    return _observe(target, send, None, trace), timings


def send_and_abort(target: Target, bodies: Sequence[Document], concurrency: int) -> None:
    """Send the requests to fill the caches, then send the last ones again concurrently and abort them."""
    salt = send_sequentially(target, bodies).salt
    to_abort = bodies[-concurrency:]
    before = target.metrics()
    target.abort(to_abort, salt, _TOKENS_BEFORE_AN_ABORT)
    if not wait_until(lambda: not target.metrics().is_busy, _ABORTED_WITHIN_S):
        raise EngineError(
            f"requests were still running {_ABORTED_WITHIN_S} s after their client had disconnected, "
            "so the engine did not abort them"
        )
    if target.metrics().since(before).get("finished", 0) >= len(to_abort):
        raise BeyondLimit("every request ended before it could be aborted. Give the case longer outputs.")


def observe_idle(target: Target) -> Observation:
    """Measure the share of its KV cache blocks that a server still holds after all requests have ended."""
    totals = EngineTotals()
    # A KV connector may hold blocks until the engine's next step, and a user's server may have other clients.
    if target.started_by_kvconform and not target.connector:
        wait_until(lambda: not target.metrics().cache_usage, _LAG_S)
        totals = EngineTotals(idle_cache_usage=target.metrics().cache_usage)
    return Observation(layout=target.layout, requests=[], engines=[totals], per_request=[])


def observe_locks(target: Target) -> Observation:
    """Count the chunks that a KV connector's separate server keeps locked after all requests have ended."""
    assert target.connector
    totals = EngineTotals(locks=target.connector.locked_chunks())
    return Observation(layout=target.layout, requests=[], engines=[totals], per_request=[])


def _observe(
    target: Target,
    send: Callable[[str, str], list[Exchange]],
    salt: str | None,
    trace: Trace | None,
    label: str = "",
) -> Observation:
    """Run one pass, and combine its replies with the server's metrics and log into an `Observation`.

    `send` takes the pass's name and its cache salt, and sends the requests.
    """
    name = new_salt() + label
    if target.connector and salt is None:
        target.connector.empty()
    was_idle = _is_idle(target)
    before = _steady_metrics(target)
    offset = target.log.stat().st_size if target.log else 0
    exchanges = send(name, salt or name)

    sent_count = len(exchanges)
    wait_until(lambda: target.metrics().since(before).get("finished", sent_count) >= sent_count, _LAG_S)
    after = _steady_metrics(target)
    log = EngineLog()
    if path := target.log:
        wait_until(lambda: len(read_log(path, offset, name).starts) >= sent_count, _LAG_S, 0.2)
        log = read_log(path, offset, name)
    finished = after.since(before).get("finished", 0)
    was_alone = target.started_by_kvconform or (was_idle and finished <= sent_count and _is_idle(target))
    raw = RawPass(name, salt or name, exchanges, before, after, log, had_other_traffic=not was_alone)
    return observation_of(raw, target, trace)


def _is_idle(target: Target) -> bool:
    return target.started_by_kvconform or wait_until(lambda: not target.metrics().is_busy, _IDLE_WITHIN_S)


def _all_metrics(target: Target) -> Metrics:
    return Metrics(
        target.metrics().samples + (target.connector.metrics().samples if target.connector else ())
    )


def _steady_metrics(target: Target) -> Metrics:
    """Return the metrics of the server and its KV connector, once they have stopped changing.

    A KV connector updates its counters on a separate thread, so this waits until two readings agree.
    """
    readings = [_all_metrics(target)]

    def is_steady() -> bool:
        time.sleep(_STEADY_FOR_S)
        readings.append(_all_metrics(target))
        return not any(readings[-1].since(readings[-2]).values())

    if target.connector:
        wait_until(is_steady, _LAG_S)
    return readings[-1]
