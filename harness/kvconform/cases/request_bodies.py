"""A case's requests as they are sent one at a time."""

from dataclasses import dataclass, replace

from kvconform.cases.case import Case
from kvconform.cases.rows import exact_output
from kvconform.cases.workload import Workload
from kvconform.support.documents import Document
from kvconform.tokenization.anthropic import wants_no_tool
from kvconform.tokenization.prompts import EncodedRequest
from kvconform.traces.readers.entries import Api, CacheScope
from kvconform.traces.trace import Ints, Trace

DIRECTIONS = "kvconform"
"""The key of a body that holds its `SendOptions`."""


@dataclass(frozen=True)
class SendOptions:
    """What a request tells the target, and not its server."""

    api: Api = "completions"
    reply: list[int] | None = None
    """The tokens to play back."""
    rank: int | None = 0
    """None leaves the choice to a data-parallel server."""
    adapter: str | None = None
    scope: CacheScope | None = None
    """In place of the body's `cache_salt`, for a target that can give other weights an adapter."""


def directions_in(body: Document) -> SendOptions:
    found: SendOptions = body.get(DIRECTIONS, SendOptions())
    return found


def pinned_ranks(case: Case, trace: Trace) -> Ints:
    """Sessions take turns, as under a router that keeps each on one rank."""
    return trace.sessions % case.deployment.dp


def live_requests(case: Case, workload: Workload, bodies: list[Document]) -> list[Document]:
    trace, texts, requests = workload.trace, workload.texts or [], []
    images = [image for one in texts for image in one.text.images]
    # A server would fetch an address. And an image's stand-in shares nothing with that image.
    sends_images = case.deployment.takes_images and all(image.data for image in images)
    for index, (body, pinned) in enumerate(zip(bodies, pinned_ranks(case, trace).tolist(), strict=True)):
        directions = SendOptions(case.api, rank=None if case.is_balanced else pinned)
        if texts and trace.tokens:
            one = texts[index]
            is_rendered = case.api == "completions" or (one.text.images and not sends_images)
            api = "completions" if is_rendered else one.text.api
            reply = one.reply[: trace.tokens.replies[index]].tolist()
            directions = replace(directions, api=api, reply=reply, scope=one.entry.scope)
            body = body if is_rendered else _as_logged(one) | exact_output(body["max_tokens"])
        requests.append(body | {DIRECTIONS: directions})
    return requests


def _as_logged(one: EncodedRequest) -> Document:
    """A named or a required tool would bring a grammar, which a reply that is played back may not fit."""
    body, api = {key: value for key, value in one.text.body.items() if key != "tool_choice"}, one.text.api
    if "messages" in body:  # gateways log a null for each field that a message lacks, and vLLM refuses some
        body["messages"] = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in body["messages"]
        ]
    if one.text.kept and api == "chat":  # the server's length may not be production's
        body["truncate_prompt_tokens"] = len(one.prompt)
    return with_no_tool_wanted(body, api) if wants_no_tool(one.text.body) else body


def with_no_tool_wanted(body: Document, api: str) -> Document:
    """The tools are still rendered and no parser is needed, unless the server has a flag that strips them."""
    return (
        body | {"tool_choice": {"type": "none"} if api == "messages" else "none"}
        if body.get("tools")
        else body
    )
