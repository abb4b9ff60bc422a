"""Sending requests without waiting for earlier answers, and timing their streams."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from kvconform.engines.client import Client, Reply
from kvconform.support.documents import Document

_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
# Under the 5 s after which the server drops an idle connection, so that we never send into a closing one.
_KEEP_ALIVE_S = 2


@dataclass(frozen=True)
class Timed:
    """Seconds from the start of the replay."""

    due: float
    sent: float
    first_token: float
    last_token: float
    ended: float
    reply: Reply


def replay(
    client: Client,
    bodies: Sequence[Document],
    due_s: Sequence[float],
    request_ids: Sequence[str],
    most_at_once: int | None = None,
) -> list[Timed]:
    """Send each body at its time. One failure ends the replay, as the cache's state is then unknown."""
    payloads = [json.dumps(body | _STREAMING).encode() for body in bodies]
    try:
        return asyncio.run(_replay(client, payloads, due_s, request_ids, most_at_once or len(payloads)))
    except ExceptionGroup as group:
        first = group.exceptions[0]
        raise (
            client.lose(first) if isinstance(first, aiohttp.ClientError | TimeoutError) else first
        ) from None


async def _replay(
    client: Client,
    payloads: list[bytes],
    due_s: Sequence[float],
    request_ids: Sequence[str],
    most_at_once: int,
) -> list[Timed]:
    places = asyncio.Semaphore(most_at_once)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=client.timeout_s, sock_read=client.timeout_s),
        headers=client.headers | {"Content-Type": "application/json"},
        trust_env=client.uses_proxies,
    ) as session:
        origin = time.perf_counter()

        async def send(index: int) -> Timed:
            async with places:
                return await _stream(
                    session, client, payloads[index], request_ids[index], due_s[index], origin
                )

        tasks = {}
        async with asyncio.TaskGroup() as group:
            for index in sorted(range(len(payloads)), key=due_s.__getitem__):
                await asyncio.sleep(origin + due_s[index] - time.perf_counter())
                tasks[index] = group.create_task(send(index))
    return [tasks[index].result() for index in range(len(payloads))]


async def _stream(
    session: aiohttp.ClientSession, client: Client, payload: bytes, request_id: str, due: float, origin: float
) -> Timed:
    path = "/v1/completions"
    sent = time.perf_counter() - origin
    token_times, usage = [], None
    async with session.post(
        client.url + path, data=payload, headers={"X-Request-Id": request_id}, allow_redirects=False
    ) as response:
        if response.status != 200:
            raise client.refusal(path, response.status, await response.text(errors="replace"))
        async for line in response.content:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                try:
                    event = json.loads(line[5:])
                except ValueError:
                    raise client.error("a stream held an event that is not JSON") from None
                if event.get("choices"):
                    token_times.append(time.perf_counter() - origin)
                if "error" in event:
                    raise client.error("a stream ended in an error", str(event["error"])[:300])
                usage = event if event.get("usage") else usage
    if not (token_times and usage):
        raise client.error("a stream ended without its tokens or its usage")
    return Timed(due, sent, token_times[0], token_times[-1], time.perf_counter() - origin, Reply.parse(usage))
