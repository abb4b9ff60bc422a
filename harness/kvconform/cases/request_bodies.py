"""Building the request bodies that are sent to a server when a case runs sequentially."""

from dataclasses import dataclass, replace

from kvconform.cases.case import Case
from kvconform.cases.rows import exact_output
from kvconform.cases.transfer_params import params_of
from kvconform.cases.workload import Workload
from kvconform.support.documents import Document
from kvconform.tokenization.anthropic import wants_no_tool
from kvconform.tokenization.prompts import EncodedRequest
from kvconform.traces.readers.entries import Api, CacheScope
from kvconform.traces.trace import Ints, Trace

SEND_OPTIONS_KEY = "kvconform"
"""The key under which a request body carries its `SendOptions`. It is removed before the body is sent."""


@dataclass(frozen=True)
class SendOptions:
    """Instructions for how kvconform sends one request, as opposed to the fields of the request's body."""

    api: Api = "completions"
    reply: list[int] | None = None
    """The output tokens for a weightless server to play back."""
    rank: int | None = 0
    """The data-parallel rank to send the request to. None lets the server choose."""
    adapter: str | None = None
    scope: CacheScope | None = None
    """The request's cache scope. It replaces the body's `cache_salt` on a target that can represent other
    weights with an adapter."""


def send_options_in(body: Document) -> SendOptions:
    options: SendOptions = body.get(SEND_OPTIONS_KEY, SendOptions())
    return options


def pinned_ranks(case: Case, trace: Trace) -> Ints:
    """Return each request's rank. Sessions are assigned round robin, as by a session-affinity router."""
    return trace.sessions % case.deployment.dp


def live_requests(case: Case, workload: Workload, bodies: list[Document]) -> list[Document]:
    """Return the bodies to send for a case, each in the form of the case's API and with its `SendOptions`."""
    trace = workload.trace
    texts = workload.texts or []
    requests = []
    images = [image for request in texts for image in request.text.images]
    # Images are sent only if all of them are inline: a server would download an image URL, and the tokens
    # that stand in for an unsent image share nothing with the real image.
    sends_images = case.deployment.takes_images and all(image.data for image in images)
    for index, (body, pinned) in enumerate(zip(bodies, pinned_ranks(case, trace).tolist(), strict=True)):
        options = SendOptions(case.api, rank=None if case.uses_dp_balancer else pinned)
        if texts and trace.tokens:
            request = texts[index]
            is_rendered = case.api == "completions" or (request.text.images and not sends_images)
            api = "completions" if is_rendered else request.text.api
            reply = request.reply[: trace.tokens.replies[index]].tolist()
            options = replace(options, api=api, reply=reply, scope=request.entry.scope)
            body = body if is_rendered else _logged_body(request) | exact_output(body["max_tokens"])
        requests.append(body | params_of(trace, index) | {SEND_OPTIONS_KEY: options})
    return requests


def _logged_body(request: EncodedRequest) -> Document:
    """Return a request's body as it was logged, adjusted so that it can be replayed.

    `tool_choice` is dropped, because a named or required tool turns on a grammar that the played-back reply
    may not match.
    """
    api = request.text.api
    body = {key: value for key, value in request.text.body.items() if key != "tool_choice"}
    if "messages" in body:
        # Gateways log a null for each field that a message lacks, and vLLM rejects some of those nulls.
        body["messages"] = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in body["messages"]
        ]
    if request.text.truncation and api == "chat":
        # The prompt was truncated, and this server's maximum length may differ from production's.
        body["truncate_prompt_tokens"] = len(request.prompt)
    return with_tool_choice_none(body, api) if wants_no_tool(request.text.body) else body


def with_tool_choice_none(body: Document, api: str) -> Document:
    """Return the body with `tool_choice` set to none, if it has tools.

    The server then needs no tool parser. It still renders the tools, unless one of its flags strips them.
    """
    if not body.get("tools"):
        return body
    return body | {"tool_choice": {"type": "none"} if api == "messages" else "none"}
