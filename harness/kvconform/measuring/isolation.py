"""Whether a request reuses what earlier ones left, asked of each cache in turn."""

import base64
import io
from collections.abc import Callable, Iterator

from PIL import Image

from kvconform.cases.prepared import PreparedCase
from kvconform.cases.request_bodies import DIRECTIONS, SendOptions, directions_in
from kvconform.cases.rows import exact_output
from kvconform.engines.bodies import probe_body
from kvconform.engines.replies import Reply
from kvconform.engines.target import Capability, Target
from kvconform.errors import BeyondLimit, SetupFailure, Unsupported
from kvconform.measuring.needs import require
from kvconform.measuring.passes import send_alone
from kvconform.support.documents import Document
from kvconform.traces.readers.entries import Api

OWN_CACHE = "vLLM's own cache"
Sent = Iterator[tuple[Document, str | None]]
"""Bodies, each with its salt."""
Requests = Callable[[], Sent]
"""Every call must make ones that no cache has seen."""
_IMAGE_SIDE = 448
_OUTPUT, _ROOM_FOR_A_TEMPLATE = 4, 128


def replies_by_cache(target: Target, requests: Requests) -> dict[str, list[tuple[int, Reply]]]:
    """Each request's hit and its reply. For a tier, vLLM's own cache is emptied before each request."""
    found, has_own = {}, target.layout.prefix_caching
    if has_own or not target.tier:
        require(target, Capability.PREFIX_CACHING)
        found[OWN_CACHE] = [(reply.own_hit, reply) for reply in _replies(target, requests, False)]
    if target.tier:
        found[target.tier.name] = [(reply.hit, reply) for reply in _replies(target, requests, has_own)]
    return found


def hits_after_a_control(
    target: Target, requests: Requests, shared: Callable[[Reply], int] = lambda _: 0
) -> dict[str, int]:
    """What the last of three requests reuses, beyond the tokens that it rightly shares with the first.

    The second is the control. It repeats the first and must hit, since a dead cache shares nothing either.
    """
    hits = {}
    for cache, (_, (control_hit, control), (hit, reply)) in replies_by_cache(target, requests).items():
        if control.cached_tokens is None and not target.is_ours:
            fix = "Start vLLM with --enable-prompt-tokens-details."
            raise Unsupported(f"the usage has no prompt_tokens_details. {fix}")
        if control_hit <= shared(control):
            raise SetupFailure(f"{cache} did not serve a repeated prompt, so a miss would prove nothing")
        hits[cache] = max(hit - shared(reply), 0)
    return hits


def _replies(target: Target, requests: Requests, empties_own_cache: bool) -> Iterator[Reply]:
    if target.tier:
        target.tier.empty()
    for body, salt in requests():
        if empties_own_cache:
            require(target, Capability.RESET)
            target.reset()
        yield send_alone(target, body, salt)


def _cacheable_length(target: Target, more: int = 0) -> int:
    """Long enough for every cache to keep some of it, even where drafts cost it the last block."""
    length = 2 * target.layout.largest_unit + 1
    if length + more + _OUTPUT > target.layout.longest_request:
        raise BeyondLimit(f"a prompt of {length} tokens does not fit. Give the case a larger max_model_len.")
    return length


def cacheable_body(target: Target, adapter: str | None = None) -> Document:
    return probe_body(_cacheable_length(target), output=_OUTPUT) | {DIRECTIONS: SendOptions(adapter=adapter)}


def chat_body(target: Target, api: Api, *first_parts: Document) -> Document:
    text = " and" * _cacheable_length(target, _ROOM_FOR_A_TEMPLATE)
    content = [*first_parts, {"type": "text", "text": text}] if first_parts else text
    messages = [{"role": "user", "content": content}]
    return {
        "input" if api == "responses" else "messages": messages,
        DIRECTIONS: SendOptions(api),
    } | exact_output(_OUTPUT)


def own_chat_body(target: Target, prepared: PreparedCase) -> Document:
    """The case's first request, unless that is too short for the control to hit."""
    if prepared.trace.input_lengths[0] < _cacheable_length(target):
        return chat_body(target, prepared.case.api)
    return prepared.requests[0] | {DIRECTIONS: SendOptions(directions_in(prepared.requests[0]).api)}


def image_body(target: Target, corner: int) -> Document:
    """An image and then text. `corner` is the shade of its last pixel."""
    image, file = Image.new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE), "teal"), io.BytesIO()
    image.putpixel((_IMAGE_SIDE - 1, _IMAGE_SIDE - 1), (corner, corner, corner))
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat_body(target, "chat", {"type": "image_url", "image_url": {"url": url}})
