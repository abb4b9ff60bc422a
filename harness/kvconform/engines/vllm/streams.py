"""Sending requests without waiting for earlier answers, and timing their streams."""

import asyncio
import json
import ssl
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from kvconform.clients.http import Headers, HttpClient, HttpResponse
from kvconform.engines.replies import TimedReply
from kvconform.engines.vllm.api import COMPLETIONS, reply_in
from kvconform.support.documents import Document

_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
# Under the 5 s after which the server drops an idle connection, so that we never send into a closing one.
_KEEP_ALIVE_S = 2
_SPARE_EVENTS = 1000
T = TypeVar("T")


@dataclass(frozen=True)
class OutgoingRequest:
    body: Document
    headers: Headers


def replay(
    client: HttpClient, requests: Sequence[OutgoingRequest], due_s: Sequence[float], at_once: int
) -> list[TimedReply]:
    """Send each request at its time. One failure ends the replay, as the cache's state is then unknown."""
    return _run(client, _replay(client, requests, due_s, at_once))


def abort(client: HttpClient, requests: Sequence[OutgoingRequest], after_tokens: int) -> None:
    _run(client, _abort(client, requests, after_tokens))


def _run(client: HttpClient, sending: Coroutine[None, None, T]) -> T:
    try:
        with closing(sending):
            client.refuse_if_lost()
            return asyncio.run(sending)
    except ExceptionGroup as group:
        first = group.exceptions[0]
        if isinstance(first, HttpProcessingError):
            raise client.error("a stream held a line that is too long, or damaged") from None
        raise (
            client.lose(first) if isinstance(first, aiohttp.ClientError | TimeoutError) else first
        ) from None


def _trust(client: HttpClient) -> ssl.SSLContext | bool:
    if not (path := client.authorities):
        return True
    return (
        ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)
    )


def _session(client: HttpClient) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=_trust(client)),
        timeout=aiohttp.ClientTimeout(),
        headers=client.headers | {"Content-Type": "application/json"},
        trust_env=client.uses_proxies,
    )


def _payload(request: OutgoingRequest) -> bytes:
    return json.dumps(request.body | _STREAMING).encode()


async def _replay(
    client: HttpClient, requests: Sequence[OutgoingRequest], due_s: Sequence[float], at_once: int
) -> list[TimedReply]:
    payloads, places = list(map(_payload, requests)), asyncio.Semaphore(at_once)
    async with _session(client) as session:
        origin = time.perf_counter()

        async def send(index: int) -> TimedReply:
            async with places:
                sent = time.perf_counter()
                tokens_at, last = await _stream(session, client, requests[index], payloads[index])
            times = (sent, tokens_at[0], tokens_at[-1], time.perf_counter())
            sent, first_token, last_token, ended = (moment - origin for moment in times)
            return TimedReply(
                due_s[index], sent, first_token, last_token, ended, reply_in(client, last, None)
            )

        tasks = {}
        async with asyncio.TaskGroup() as group:
            for index in sorted(range(len(payloads)), key=due_s.__getitem__):
                await asyncio.sleep(origin + due_s[index] - time.perf_counter())
                tasks[index] = group.create_task(send(index))
    return [tasks[index].result() for index in range(len(payloads))]


async def _abort(client: HttpClient, requests: Sequence[OutgoingRequest], after_tokens: int) -> None:
    tasks: list[asyncio.Task[object]] = []
    tokens = [0] * len(requests)

    def count_a_token(index: int) -> None:
        """Those that wait go first. Else they would start, and what an abort interrupts would be luck."""
        tokens[index] += 1
        for task, given in zip(tasks, tokens, strict=True):
            if sum(tokens) == after_tokens * (2 if given else 1):
                task.cancel()

    async with _session(client) as session, asyncio.TaskGroup() as group:
        tasks += (
            group.create_task(_stream(session, client, one, _payload(one), partial(count_a_token, index)))
            for index, one in enumerate(requests)
        )


async def _stream(
    session: aiohttp.ClientSession,
    client: HttpClient,
    request: OutgoingRequest,
    payload: bytes,
    on_token: Callable[[], None] = lambda: None,
) -> tuple[list[float], Document]:
    """When each token came, and the event with the usage."""
    tokens_at, usage = [], None
    url, most_events = client.url + COMPLETIONS, request.body["max_tokens"] + _SPARE_EVENTS
    async with (
        asyncio.timeout(client.timeout_s) as limit,
        session.post(url, data=payload, headers=request.headers, allow_redirects=False) as response,
    ):
        if response.status != 200:
            text = (await response.content.read(2**16)).decode(errors="replace")
            raise client.refusal(COMPLETIONS, HttpResponse(response.status, text))
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = _event(client, line[5:])
            usage = event if event.get("usage") else usage
            if event.get("choices"):
                tokens_at.append(time.perf_counter())
                on_token()
                # Only a token earns more time. A proxy's keep-alive comments can go on without end.
                limit.reschedule(asyncio.get_running_loop().time() + client.timeout_s)
            if len(tokens_at) > most_events:
                raise client.error("a stream went on far past the tokens that were asked for")
    if not (tokens_at and usage):
        raise client.error("a stream ended without its tokens or its usage")
    return tokens_at, usage


def _event(client: HttpClient, data: bytes) -> Document:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise client.error("a stream held an event that is not a JSON object")
    if "error" in event:
        raise client.error("a stream ended in an error", str(event["error"]))
    return event
