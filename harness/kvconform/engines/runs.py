"""One pass of requests through an engine, with all that the engine said about it.

Each run has a salt of its own. Other runs' blocks can then never hit, and since they are ahead of ours in
the free queue they act just like empty ones, so a run needs no reset to start cold.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvconform.engines import lmcache
from kvconform.engines.client import Reply
from kvconform.engines.engine import Engine
from kvconform.engines.logs import EngineLog, read_log
from kvconform.engines.metrics import Metrics
from kvconform.engines.process import wait_until
from kvconform.engines.replay import Timed, replay
from kvconform.estimates.tiers import Estimate, estimate
from kvconform.support.documents import Document
from kvconform.support.progress import progress
from kvconform.traces.trace import Trace

_LAG_S = 3  # counters and logs trail the last answer


@dataclass(frozen=True)
class Run:
    name: str
    salt: str = field(repr=False)
    replies: list[Reply] = field(repr=False)
    counters: dict[str, int]
    """How much each grew. One that the server lacks is absent."""
    log: EngineLog | None = field(repr=False)
    had_other_traffic: bool

    @property
    def hits(self) -> list[int]:
        return [reply.hit for reply in self.replies]

    @property
    def reports_hits(self) -> bool:
        """Null details mean no hit only if some reply has details, or the counters saw no hit either."""
        counted = self.counters.get("hits", 1) + self.counters.get("external_hits", 0)
        return not counted or any(reply.cached_tokens is not None for reply in self.replies)

    def index_of(self, logged_id: object) -> int:
        return int(str(logged_id).partition(f"{self.name}n")[2].partition("-")[0])


def new_salt() -> str:
    return f"kvconform{uuid.uuid4().hex[:16]}"


def _request_id(name: str, index: int) -> str:
    return f"{name}n{index}"


def expected_hits(trace: Trace, engine: Engine, assumed_rules: str | None = None) -> Estimate:
    geometry = engine.geometry
    return estimate(
        trace,
        vllm=assumed_rules or engine.version,
        block_size=geometry.block_size,
        num_blocks=geometry.num_blocks,
        prefix_caching=geometry.prefix_caching,
        lmcache=engine.lmcache.version if engine.lmcache else None,
        num_chunks=geometry.num_chunks,
        chunk_size=geometry.chunk_size,
    )


def run_in_turn(engine: Engine, bodies: Sequence[Document], salt: str | None = None) -> Run:
    """One request at a time. Given an earlier run's salt, it goes on from that run's cache."""

    def send(name: str, salt: str) -> list[Reply]:
        replies = []
        for index, body in enumerate(progress(bodies, "sending")):
            replies.append(engine.complete(body, salt, _request_id(name, index)))
            lmcache.settle(engine)
        return replies

    return _observe(engine, send, salt)


def run_together(engine: Engine, bodies: Sequence[Document], most_at_once: int) -> Run:
    """The first request alone, so that what all of them share is cached, and then the rest at once."""

    def send(name: str, salt: str) -> list[Reply]:
        first = engine.complete(bodies[0], salt, _request_id(name, 0))
        rest = [engine.request(body, salt) for body in bodies[1:]]
        ids = [_request_id(name, index) for index in range(1, len(bodies))]
        return [
            first,
            *(one.reply for one in replay(engine.client, rest, [0] * len(rest), ids, most_at_once)),
        ]

    return _observe(engine, send, None)


def run_on_time(
    engine: Engine, bodies: Sequence[Document], due_s: Sequence[float]
) -> tuple[Run, list[Timed]]:
    timings: list[Timed] = []

    def send(name: str, salt: str) -> list[Reply]:
        ids = [_request_id(name, index) for index in range(len(bodies))]
        timings.extend(replay(engine.client, [engine.request(body, salt) for body in bodies], due_s, ids))
        return [one.reply for one in timings]

    return _observe(engine, send, None), timings


def _metrics(engine: Engine) -> Metrics:
    """Each side's own metrics: vLLM's page can repeat some of its connector's."""
    sides = {"vllm:": engine.client, "lmcache": engine.lmcache.client if engine.lmcache else None}
    pages = {prefix: client.metrics().samples for prefix, client in sides.items() if client}
    return Metrics(
        tuple(sample for prefix in pages for sample in pages[prefix] if sample.name.startswith(prefix))
    )


def _observe(engine: Engine, send: Callable[[str, str], list[Reply]], salt: str | None) -> Run:
    name = new_salt()
    if salt is None:
        lmcache.empty(engine)
    was_idle = engine.ours or wait_until(lambda: not engine.client.metrics().busy, _LAG_S / 3)
    before = _steady_metrics(engine)
    offset = engine.log.stat().st_size if engine.log else 0
    replies = send(name, salt or name)

    wait_until(
        lambda: engine.client.metrics().since(before).get("finished", len(replies)) >= len(replies), _LAG_S
    )
    counters = _steady_metrics(engine).since(before)
    log = None
    if path := engine.log:
        wait_until(lambda: len(read_log(path, offset, name).starts) >= len(replies), _LAG_S, 0.2)
        log = read_log(path, offset, name)
    stayed_ours = engine.ours or (
        counters.get("finished", 0) <= len(replies)
        and wait_until(lambda: not engine.client.metrics().busy, _LAG_S / 3)
    )
    return Run(name, salt or name, replies, counters, log, had_other_traffic=not (was_idle and stayed_ours))


def _steady_metrics(engine: Engine) -> Metrics:
    """LMCache counts on a thread of its own, so read until two readings agree."""
    readings = [_metrics(engine)]

    def is_steady() -> bool:
        time.sleep(0.2)
        readings.append(_metrics(engine))
        return not any(readings[-1].since(readings[-2]).values())

    if engine.lmcache:
        wait_until(is_steady, _LAG_S)
    return readings[-1]
