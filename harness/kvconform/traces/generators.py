"""The built-in seeded workloads. The same parameters give the same trace in every kvconform release."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.seeded import RandomStream
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized

_BLOCK_SIZE = 16


def _build_sorted_trace(requests: list[Request], block_size: int = _BLOCK_SIZE) -> Trace:
    """Sort generated requests into a trace, converting their arrivals from milliseconds to seconds."""
    ordered = sorted(requests, key=lambda request: request.arrival)
    return build_trace([replace(request, arrival=request.arrival / 1000) for request in ordered], block_size)


def _refuse_too_many(requests: int) -> None:
    if requests > limits.REQUESTS:
        raise InputError(
            f"the generator makes up to {requests:,} requests, over the limit of {limits.REQUESTS:,}. "
            "Lower its `sessions` or `turns`."
        )


def _growing_prompts(
    stream: RandomStream,
    session: int,
    shared_tokens: int,
    turns: int,
    new_tokens: int,
    output_tokens: int,
    pause_ms: int,
) -> Iterator[Request]:
    """Yield one conversation, in which each prompt is the previous prompt, its reply and some new tokens."""
    arrival_ms = session * 150 + stream.between(0, 149)
    length = shared_tokens
    for _ in range(turns):
        length += stream.between(1, new_tokens)
        output = stream.between(1, output_tokens)
        block_ids = [
            None if block < shared_tokens // _BLOCK_SIZE else session
            for block in range(-(-length // _BLOCK_SIZE))
        ]
        yield Request(arrival_ms, length, output, block_ids, session)
        length += output
        arrival_ms += stream.between(pause_ms // 2, pause_ms)


def chat(
    seed: int = 0,
    sessions: int = 12,
    turns: int = 5,
    prefix_tokens: int = 96,
    turn_tokens: int = 200,
    reply_tokens: int = 48,
) -> Trace:
    """Generate conversations of 1 to `turns` turns that share one system prompt."""
    refuse_oversized(sessions * turns * (prefix_tokens + turns * (turn_tokens + reply_tokens)) // _BLOCK_SIZE)
    _refuse_too_many(sessions * turns)
    stream = RandomStream("chat", seed)
    requests: list[Request] = []
    for session in range(sessions):
        turn_count = stream.between(1, turns)
        requests += _growing_prompts(
            stream, session, prefix_tokens, turn_count, turn_tokens, reply_tokens, 800
        )
    return _build_sorted_trace(requests)


def agent(
    seed: int = 0,
    sessions: int = 4,
    turns: int = 8,
    prefix_tokens: int = 4096,
    turn_tokens: int = 400,
    reply_tokens: int = 32,
) -> Trace:
    """Generate tool loops of exactly `turns` quick steps that share long instructions and tools."""
    refuse_oversized(sessions * turns * (prefix_tokens + turns * (turn_tokens + reply_tokens)) // _BLOCK_SIZE)
    _refuse_too_many(sessions * turns)
    stream = RandomStream("agent", seed)
    requests: list[Request] = []
    for session in range(sessions):
        requests += _growing_prompts(stream, session, prefix_tokens, turns, turn_tokens, reply_tokens, 300)
    return _build_sorted_trace(requests)


def boundary(seed: int = 0, block_size: int = 16, blocks: int = 3) -> Trace:
    """Generate prompts that end on each block boundary, one token before it and one token after it.

    Each prompt is sent four times: cold, repeated, extended by a block, and with its last token changed.
    """
    refuse_oversized(12 * blocks * (blocks + 1) * block_size)
    stream = RandomStream("boundary", seed)
    edges = {count * block_size + offset for count in range(blocks + 1) for offset in (-1, 0, 1)}
    requests: list[Request] = []
    for length in sorted(edge for edge in edges if edge > 0):
        same = [length] * length
        for tokens in (same, same, same + [length] * block_size, [*same[:-1], -length]):
            requests.append(Request(len(requests) * 20, len(tokens), stream.between(1, 3), tokens, length))
    # One-token blocks let two prompts diverge at any position.
    return _build_sorted_trace(requests, block_size=1)


def churn(
    seed: int = 0, requests: int = 300, documents: int = 8, blocks: int = 40, block_size: int = 16
) -> Trace:
    """Generate prefixes of a few documents, often block-aligned, to tell eviction policies apart."""
    refuse_oversized(requests * (blocks + 3))
    stream = RandomStream("churn", seed)
    generated = []
    for index in range(requests):
        document = stream.between(0, documents - 1)
        prefix_blocks = stream.between(1, blocks)
        tail = stream.between(1, 3 * block_size) if stream.between(0, 1) else 0
        ids = list(itertools.repeat(document, prefix_blocks))
        generated.append(
            Request(index * 20, prefix_blocks * block_size + tail, stream.between(1, 32), ids, document)
        )
    return _build_sorted_trace(generated, block_size)


def bursts(
    seed: int = 0, requests: int = 100, documents: int = 14, blocks: int = 16, block_size: int = 256
) -> Trace:
    """Generate bursts of simultaneous prefixes of a few documents: some cached, some not, some identical."""
    refuse_oversized(requests * (blocks + 1))
    stream = RandomStream("bursts", seed)
    generated: list[Request] = []
    for burst in range(requests):
        favourite = stream.between(0, documents - 1)
        for _ in range(min(stream.between(1, 10), requests - len(generated))):
            document = favourite if stream.between(0, 2) == 0 else stream.between(0, documents - 1)
            prefix_blocks = (
                blocks - document % (blocks // 2 + 1) if stream.between(0, 1) else stream.between(1, blocks)
            )
            tail = stream.between(1, block_size) if stream.between(0, 2) else 0
            output = stream.between(1, 4) if stream.between(0, 2) == 0 else stream.between(1, block_size)
            generated.append(
                Request(
                    burst * 1000,
                    prefix_blocks * block_size + tail,
                    output,
                    [document] * prefix_blocks,
                    len(generated),
                )
            )
    return _build_sorted_trace(generated, block_size)


GENERATORS: dict[str, Callable[..., Trace]] = {
    "chat": chat,
    "agent": agent,
    "boundary": boundary,
    "churn": churn,
    "bursts": bursts,
}
