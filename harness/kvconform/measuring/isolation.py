"""Measures, separately for each cache, whether a request reuses the KV of earlier requests."""

import base64
import io
from collections.abc import Callable, Iterator

from PIL import Image

from kvconform.cases.prepared import PreparedCase
from kvconform.cases.request_bodies import SEND_OPTIONS_KEY, SendOptions, send_options_in
from kvconform.cases.rows import exact_output
from kvconform.engines.bodies import new_salt, probe_body
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import BeyondLimit, SetupFailure, Unsupported
from kvconform.measuring.needs import require
from kvconform.measuring.passes import send_alone
from kvconform.support.documents import Document
from kvconform.traces.readers.entries import Api

LOCAL_CACHE = "vLLM's own cache"
SaltedBodies = Iterator[tuple[Document, str | None]]
"""Request bodies, each with its cache salt."""
RequestFactory = Callable[[], SaltedBodies]
"""A function that makes requests. Each call must make new requests that no cache has seen."""
_IMAGE_SIDE = 448
_OUTPUT_TOKENS = 4
_CHAT_TEMPLATE_TOKENS = 128


def replies_by_cache(target: Target, requests: RequestFactory) -> dict[str, list[tuple[int, Reply]]]:
    """Send the requests once for each cache, and return each request's hit and reply by the cache's name.

    To test a KV connector's cache, vLLM's local prefix cache is reset before each request.
    """
    replies = {}
    has_local_cache = target.layout.prefix_caching
    if has_local_cache or not target.connector:
        require(target, Capability.PREFIX_CACHING)
        replies[LOCAL_CACHE] = [(reply.local_hit, reply) for reply in _send_requests(target, requests, False)]
    if target.connector:
        replies[target.connector.name] = [
            (reply.hit, reply) for reply in _send_requests(target, requests, has_local_cache)
        ]
    return replies


def hits_after_a_control(
    target: Target, requests: RequestFactory, shared: Callable[[Reply], int] = lambda _: 0
) -> dict[str, int]:
    """Send three requests to each cache, and return how many tokens the third one wrongly reused.

    `shared` gives the number of tokens that a request may rightly share with the first. The second request is
    the control: it repeats the first and must hit, because a cache that never hits would also seem isolated.
    """
    hits, missed_controls = {}, []
    for cache, (_, (control_hit, control), (hit, reply)) in replies_by_cache(target, requests).items():
        if control.cached_tokens is None and not target.started_by_kvconform:
            fix = "Start vLLM with --enable-prompt-tokens-details."
            raise Unsupported(f"the server's usage has no prompt_tokens_details, so hits are unknown. {fix}")
        if control_hit > shared(control):
            hits[cache] = max(hit - shared(reply), 0)
        else:
            missed_controls.append(cache)
    if missed_controls and not any(hits.values()):
        raise _error_for_a_missed_control(target, missed_controls[0])
    return hits


def _error_for_a_missed_control(target: Target, cache: str) -> Exception:
    """Return a skip if the cache misses plain repeats too, which is the boundary sweep's finding."""
    body = cacheable_body(target)
    _, (plain_hit, _) = replies_by_cache(target, lambda: iter([(body, new_salt())] * 2))[cache]
    if plain_hit:
        return SetupFailure(
            f"{cache} serves a repeated text prompt, but did not serve a repeat of this check's request. "
            "A miss would therefore prove nothing about isolation."
        )
    return Unsupported(
        f"{cache} did not serve a repeated prompt, so its isolation cannot be tested. "
        "The checks of the boundary sweep say why."
    )


def _send_requests(target: Target, requests: RequestFactory, resets_local_cache: bool) -> Iterator[Reply]:
    if target.connector:
        target.connector.empty()
    for body, salt in requests():
        if resets_local_cache:
            require(target, Capability.RESET)
            target.reset()
        yield send_alone(target, body, salt)


def _cacheable_length(target: Target, extra_tokens: int = 0) -> int:
    """Return a prompt length at which every cache keeps part of the prompt.

    The length allows for speculative decoding, which can drop a hit's last block. Raise `BeyondLimit` if the
    prompt, `extra_tokens` and the output do not fit in one request.
    """
    length = 2 * target.layout.largest_cache_unit + 1
    if length + extra_tokens + _OUTPUT_TOKENS > target.layout.longest_request:
        raise BeyondLimit(
            f"this check needs a prompt of {length} tokens, which does not fit in the engine. "
            "Give the case a larger max_model_len."
        )
    return length


def cacheable_body(target: Target, adapter: str | None = None) -> Document:
    """Return a completion request that is long enough to hit in every cache when it is repeated."""
    return probe_body(_cacheable_length(target), output=_OUTPUT_TOKENS) | {
        SEND_OPTIONS_KEY: SendOptions(adapter=adapter)
    }


def chat_body(target: Target, api: Api, *first_parts: Document) -> Document:
    """Return a chat request that is long enough to be cached. `first_parts` come before its text."""
    text = " and" * _cacheable_length(target, _CHAT_TEMPLATE_TOKENS)
    content = [*first_parts, {"type": "text", "text": text}] if first_parts else text
    messages = [{"role": "user", "content": content}]
    return {
        "input" if api == "responses" else "messages": messages,
        SEND_OPTIONS_KEY: SendOptions(api),
    } | exact_output(_OUTPUT_TOKENS)


def case_chat_body(target: Target, prepared: PreparedCase) -> Document:
    """Return the case's first request, or a generated chat request if the first is too short to hit."""
    if prepared.trace.input_lengths[0] < _cacheable_length(target):
        return chat_body(target, prepared.case.api)
    return prepared.requests[0] | {SEND_OPTIONS_KEY: SendOptions(send_options_in(prepared.requests[0]).api)}


def image_body(target: Target, corner: int) -> Document:
    """Return a chat request with an image and then text. `corner` is the shade of the last pixel."""
    image = Image.new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE), "teal")
    file = io.BytesIO()
    image.putpixel((_IMAGE_SIDE - 1, _IMAGE_SIDE - 1), (corner, corner, corner))
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat_body(target, "chat", {"type": "image_url", "image_url": {"url": url}})
