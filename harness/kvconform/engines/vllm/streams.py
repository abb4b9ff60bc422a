"""Sends streamed requests concurrently, and times their tokens."""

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
from kvconform.engines.vllm.api import COMPLETIONS, parse_completion
from kvconform.errors import EngineError
from kvconform.support.documents import Document

_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
# The server drops an idle connection after 5 s. Staying below that avoids sending into a closing one.
_KEEP_ALIVE_S = 2
_SPARE_EVENTS = 1000
T = TypeVar("T")


@dataclass(frozen=True)
class OutgoingRequest:
    """The body and the headers of a request that is ready to be sent."""

    body: Document
    headers: Headers


def replay(
    client: HttpClient, requests: Sequence[OutgoingRequest], due_s: Sequence[float], at_once: int
) -> list[TimedReply]:
    """Send each request at its time. One failure ends the replay, since the cache's state is then unknown."""
    return _run(client, _replay(client, requests, due_s, at_once))


def abort(client: HttpClient, requests: Sequence[OutgoingRequest], after_tokens: int) -> None:
    """Send all requests at once, and abort them as `Target.abort` describes."""
    _run(client, _abort(client, requests, after_tokens))


def _run(client: HttpClient, sending: Coroutine[None, None, T]) -> T:
    """Run a coroutine that sends requests, and turn its first connection error into an `EngineError`."""
    try:
        with closing(sending):
            client.raise_if_unreachable()
            return asyncio.run(sending)
    except ExceptionGroup as group:
        first = group.exceptions[0]
        if isinstance(first, HttpProcessingError):
            raise _stream_error(client, "held a line that is too long, or damaged") from None
        if isinstance(first, aiohttp.ClientError | TimeoutError):
            raise client.mark_unreachable(first) from None
        raise first from None


def _ssl_context(client: HttpClient) -> ssl.SSLContext | bool:
    if not (path := client.ca_bundle):
        return True
    return (
        ssl.create_default_context(capath=path) if path.is_dir() else ssl.create_default_context(cafile=path)
    )


def _session(client: HttpClient) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=_ssl_context(client)),
        timeout=aiohttp.ClientTimeout(),
        headers=client.headers | {"Content-Type": "application/json"},
        trust_env=client.uses_proxies,
    )


def _payload(request: OutgoingRequest) -> bytes:
    return json.dumps(request.body | _STREAMING).encode()


async def _replay(
    client: HttpClient, requests: Sequence[OutgoingRequest], due_s: Sequence[float], at_once: int
) -> list[TimedReply]:
    payloads = list(map(_payload, requests))
    slots = asyncio.Semaphore(at_once)
    async with _session(client) as session:
        origin = time.perf_counter()

        async def send(index: int) -> TimedReply:
            async with slots:
                sent = time.perf_counter()
                token_times, usage_event = await _stream(session, client, requests[index], payloads[index])
            times = (sent, token_times[0], token_times[-1], time.perf_counter())
            sent, first_token, last_token, ended = (moment - origin for moment in times)
            return TimedReply(
                due_s[index],
                sent,
                first_token,
                last_token,
                ended,
                parse_completion(client, usage_event, None),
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
        """Count a token, and abort the requests that are due.

        Waiting requests are aborted first. Otherwise they would start, and chance would decide what an abort
        interrupts.
        """
        tokens[index] += 1
        for task, received in zip(tasks, tokens, strict=True):
            if sum(tokens) == after_tokens * (2 if received else 1):
                task.cancel()

    async with _session(client) as session, asyncio.TaskGroup() as group:
        tasks += (
            group.create_task(
                _stream(session, client, request, _payload(request), partial(count_a_token, index))
            )
            for index, request in enumerate(requests)
        )


async def _stream(
    session: aiohttp.ClientSession,
    client: HttpClient,
    request: OutgoingRequest,
    payload: bytes,
    on_token: Callable[[], None] = lambda: None,
) -> tuple[list[float], Document]:
    """Stream one completion, and return the arrival time of each token and the event with the usage."""
    token_times, usage = [], None
    url = client.url + COMPLETIONS
    max_events = request.body["max_tokens"] + _SPARE_EVENTS
    async with (
        asyncio.timeout(client.timeout_s) as limit,
        session.post(url, data=payload, headers=request.headers, allow_redirects=False) as response,
    ):
        if response.status != 200:
            text = (await response.content.read(2**16)).decode(errors="replace")
            raise client.status_error(COMPLETIONS, HttpResponse(response.status, text))
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = _parse_event(client, line[5:])
            usage = event if event.get("usage") else usage
            if event.get("choices"):
                token_times.append(time.perf_counter())
                on_token()
                # Only a token extends the timeout, since a proxy can send keep-alive comments forever.
                limit.reschedule(asyncio.get_running_loop().time() + client.timeout_s)
            if len(token_times) > max_events:
                raise _stream_error(client, "went on far past the tokens that were asked for")
    if not (token_times and usage):
        raise _stream_error(client, "ended without its tokens or its usage")
    return token_times, usage


def _parse_event(client: HttpClient, data: bytes) -> Document:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise _stream_error(client, "held an event that is not a JSON object")
    if "error" in event:
        raise _stream_error(client, "ended in an error", str(event["error"]))
    return event


def _stream_error(client: HttpClient, problem: str, details: str = "") -> EngineError:
    message = f"the server's stream {problem}. Read its log, and check any proxy in front of it."
    return client.error(message, details)
