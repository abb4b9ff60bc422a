"""Whether a request reuses what earlier ones left, asked of each cache in turn."""

import base64
import io
from collections.abc import Callable, Iterator

from PIL import Image

from kvconform.cases.live import DIRECTIONS, Directions
from kvconform.cases.rows import exact_output
from kvconform.support.documents import Document
from kvconform.targets.needs import require
from kvconform.targets.observation import Reply
from kvconform.targets.passes import lone_request, probe_body
from kvconform.targets.target import Capability, Target

OWN_CACHE = "vLLM's own cache"
Sent = Iterator[tuple[Document, str | None]]
"""Bodies, each with its salt."""
Requests = Callable[[], Sent]
"""Every call must make ones that no cache has seen."""
_IMAGE_SIDE = 448


def last_reply_by_cache(target: Target, requests: Requests) -> dict[str, tuple[int, Reply]]:
    """The last request's hit and its reply. For a tier, vLLM's own cache is emptied before each request."""
    found = {}
    if target.layout.prefix_caching or not target.tiers:
        require(target, Capability.PREFIX_CACHING)
        reply = _last_reply(target, requests, empties_own_cache=False)
        found[OWN_CACHE] = reply.own_hit, reply
    for tier in target.tiers:
        reply = _last_reply(target, requests, empties_own_cache=target.layout.prefix_caching)
        found[tier.name] = reply.hit, reply
    return found


def last_hit_by_cache(target: Target, requests: Requests) -> dict[str, int]:
    return {cache: hit for cache, (hit, _) in last_reply_by_cache(target, requests).items()}


def _last_reply(target: Target, requests: Requests, empties_own_cache: bool) -> Reply:
    replies = []
    for body, salt in requests():
        if empties_own_cache:
            require(target, Capability.RESET)
            target.reset()
        with lone_request(target):
            replies.append(target.complete(body, salt))
    return replies[-1]


def _smallest_hit(target: Target) -> int:
    return max([target.layout.block_size, *(tier.layout.chunk_size for tier in target.tiers)])


def cacheable_body(target: Target, adapter: str | None = None) -> Document:
    """Long enough for every cache to keep some of it."""
    return probe_body(2 * _smallest_hit(target) + 1, output=4) | {DIRECTIONS: Directions(adapter=adapter)}


def image_body(target: Target, corner: int) -> Document:
    """An image and then text. `corner` is the shade of its last pixel."""
    image, file = Image.new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE), "teal"), io.BytesIO()
    image.putpixel((_IMAGE_SIDE - 1, _IMAGE_SIDE - 1), (corner, corner, corner))
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": " and" * 2 * _smallest_hit(target)},
    ]
    messages = [{"role": "user", "content": parts}]
    return {"messages": messages, DIRECTIONS: Directions("chat")} | exact_output(4)
