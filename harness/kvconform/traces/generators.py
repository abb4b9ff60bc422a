"""Seeded workloads of the project's own. The same parameters give the same trace in every release."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.seeded import RandomStream
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized

_BLOCK = 16


def _in_arrival_order(requests: list[Request], block_size: int = _BLOCK) -> Trace:
    """Generators count in whole milliseconds."""
    ordered = sorted(requests, key=lambda request: request.arrival)
    return build_trace([replace(request, arrival=request.arrival / 1000) for request in ordered], block_size)


def _refuse_too_many(requests: int) -> None:
    if requests > limits.REQUESTS:
        raise InputError(f"it makes up to {requests:,} requests, over the limit of {limits.REQUESTS:,}")


def _growing_prompts(
    stream: RandomStream,
    session: int,
    shared_tokens: int,
    turns: int,
    new_tokens: int,
    output_tokens: int,
    pause_ms: int,
) -> Iterator[Request]:
    """One conversation: each prompt is the last one, its answer and something new."""
    clock = session * 150 + stream.between(0, 149)
    length = shared_tokens
    for _ in range(turns):
        length += stream.between(1, new_tokens)
        output = stream.between(1, output_tokens)
        owners = [
            None if block < shared_tokens // _BLOCK else session for block in range(-(-length // _BLOCK))
        ]
        yield Request(clock, length, output, owners, session)
        length += output
        clock += stream.between(pause_ms // 2, pause_ms)


def chat(
    seed: int = 0,
    sessions: int = 12,
    turns: int = 5,
    prefix_tokens: int = 96,
    turn_tokens: int = 200,
    reply_tokens: int = 48,
) -> Trace:
    """Conversations of 1 to `turns` turns under one system prompt."""
    refuse_oversized(sessions * turns * (prefix_tokens + turns * (turn_tokens + reply_tokens)) // _BLOCK)
    _refuse_too_many(sessions * turns)
    stream = RandomStream("chat", seed)
    requests: list[Request] = []
    for session in range(sessions):
        length = stream.between(1, turns)
        requests += _growing_prompts(stream, session, prefix_tokens, length, turn_tokens, reply_tokens, 800)
    return _in_arrival_order(requests)


def agent(
    seed: int = 0,
    sessions: int = 4,
    turns: int = 8,
    prefix_tokens: int = 4096,
    turn_tokens: int = 400,
    reply_tokens: int = 32,
) -> Trace:
    """Tool loops of exactly `turns` quick steps under one long prefix of instructions and tools."""
    refuse_oversized(sessions * turns * (prefix_tokens + turns * (turn_tokens + reply_tokens)) // _BLOCK)
    _refuse_too_many(sessions * turns)
    stream = RandomStream("agent", seed)
    requests: list[Request] = []
    for session in range(sessions):
        requests += _growing_prompts(stream, session, prefix_tokens, turns, turn_tokens, reply_tokens, 300)
    return _in_arrival_order(requests)


def boundary(seed: int = 0, block_size: int = 16, blocks: int = 3) -> Trace:
    """Lengths on and beside each block boundary: sent cold, repeated, extended, and changed at the end."""
    refuse_oversized(12 * blocks * (blocks + 1) * block_size)
    stream = RandomStream("boundary", seed)
    edges = {count * block_size + offset for count in range(blocks + 1) for offset in (-1, 0, 1)}
    requests: list[Request] = []
    for length in sorted(edge for edge in edges if edge > 0):
        same = [length] * length
        for tokens in (same, same, same + [length] * block_size, [*same[:-1], -length]):
            requests.append(Request(len(requests) * 20, len(tokens), stream.between(1, 3), tokens, length))
    # One-token blocks let two prompts part at any position.
    return _in_arrival_order(requests, block_size=1)


def churn(
    seed: int = 0, requests: int = 300, documents: int = 8, blocks: int = 40, block_size: int = 16
) -> Trace:
    """Prefixes of a few documents, often block-aligned: the pattern that tells eviction rules apart."""
    refuse_oversized(requests * (blocks + 3))
    stream = RandomStream("churn", seed)
    made = []
    for index in range(requests):
        document = stream.between(0, documents - 1)
        kept = stream.between(1, blocks)
        tail = stream.between(1, 3 * block_size) if stream.between(0, 1) else 0
        ids = list(itertools.repeat(document, kept))
        made.append(Request(index * 20, kept * block_size + tail, stream.between(1, 32), ids, document))
    return _in_arrival_order(made, block_size)


def bursts(
    seed: int = 0, requests: int = 100, documents: int = 14, blocks: int = 16, block_size: int = 256
) -> Trace:
    """Prefixes of a few documents that come many at once: warm, cold, and the very same."""
    refuse_oversized(requests * (blocks + 1))
    stream = RandomStream("bursts", seed)
    made: list[Request] = []
    for burst in range(requests):
        favourite = stream.between(0, documents - 1)
        for _ in range(min(stream.between(1, 10), requests - len(made))):
            document = favourite if stream.between(0, 2) == 0 else stream.between(0, documents - 1)
            kept = (
                blocks - document % (blocks // 2 + 1) if stream.between(0, 1) else stream.between(1, blocks)
            )
            tail = stream.between(1, block_size) if stream.between(0, 2) else 0
            output = stream.between(1, 4) if stream.between(0, 2) == 0 else stream.between(1, block_size)
            made.append(Request(burst * 1000, kept * block_size + tail, output, [document] * kept, len(made)))
    return _in_arrival_order(made, block_size)


GENERATORS: dict[str, Callable[..., Trace]] = {
    "chat": chat,
    "agent": agent,
    "boundary": boundary,
    "churn": churn,
    "bursts": bursts,
}
