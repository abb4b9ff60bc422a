"""A case's requests as they are sent one at a time."""

from dataclasses import dataclass

from kvconform.cases.case import Case
from kvconform.cases.rows import exact_output
from kvconform.cases.workload import Workload
from kvconform.support.documents import Document
from kvconform.traces.readers.entries import Api
from kvconform.traces.trace import Ints, Trace

DIRECTIONS = "kvconform"
"""The key of a body that holds its `Directions`."""


@dataclass(frozen=True)
class Directions:
    """What a request tells the target, and not its server."""

    api: Api = "completions"
    reply: list[int] | None = None
    """The tokens to play back."""
    rank: int | None = 0
    """None leaves the choice to a data-parallel server."""
    adapter: str | None = None


def directions_in(body: Document) -> Directions:
    found: Directions = body.get(DIRECTIONS, Directions())
    return found


def pinned_ranks(case: Case, trace: Trace) -> Ints:
    """Sessions take turns, as under a router that keeps each on one rank."""
    return trace.sessions % case.deployment.dp


def live_requests(case: Case, workload: Workload, bodies: list[Document]) -> list[Document]:
    trace, requests = workload.trace, []
    for index, (body, pinned) in enumerate(zip(bodies, pinned_ranks(case, trace).tolist(), strict=True)):
        reply = None
        if workload.texts and trace.tokens:
            one = workload.texts[index]
            reply = one.reply[: trace.tokens.replies[index]].tolist()
            if case.api != "completions":
                body = _as_logged(one.text.body, case.api) | exact_output(body["max_tokens"])
        requests.append(
            body | {DIRECTIONS: Directions(case.api, reply, None if case.is_balanced else pinned)}
        )
    return requests


def _as_logged(logged: Document, api: Api) -> Document:
    body = {key: value for key, value in logged.items() if key != "cache_salt"}
    # Tools are still rendered, and the server then needs no parser and applies no grammar.
    return body | (
        {"tool_choice": "none" if api == "chat" else {"type": "none"}} if body.get("tools") else {}
    )
