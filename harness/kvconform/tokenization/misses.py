"""Explains cache misses by finding where each prompt diverges from the previous turn of its session."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from kvconform.estimates.ideal import shared_tokens
from kvconform.support.documents import compact_json
from kvconform.tokenization.prompt_locations import first_difference
from kvconform.tokenization.prompts import RenderedRequest
from kvconform.tokenization.rendering import Renderer
from kvconform.tokenization.sources import TraceSource
from kvconform.traces.readers.values import BadRow
from kvconform.traces.trace import Trace

_SHOWN_BEFORE = 30
_SHOWN_AFTER = 40
_SCOPE_CHANGED = "the salt, the model or the adapter"


@dataclass(frozen=True)
class Miss:
    """The requests that diverge from their previous turn in the same part of the prompt, and their cost."""

    place: str
    requests: int
    tokens_lost: int
    example: int
    """The index of the request that lost the most tokens."""
    at_token: int
    texts: tuple[str, str] | None
    """Excerpts of the previous prompt and of the example where they diverge, only with --show-text."""


def find_misses(trace: Trace, source: TraceSource, show_text: bool) -> list[Miss]:
    """Return the places where prompts diverge from the previous turn, with the costliest first.

    A request loses the tokens that it would have reused if it had only appended to the previous prompt.
    """
    assert trace.tokens
    assert source.encoder
    shared = shared_tokens(trace)
    serials = trace.tokens.serials.tolist()
    latest: dict[int, int] = {}
    previous = {}
    lost = {}
    for index, session in enumerate(trace.sessions.tolist()):
        if (before := latest.get(session)) is not None:
            tokens = int(trace.input_lengths[[before, index]].min() - shared[index])
            if tokens > 0:
                previous[index] = before
                lost[index] = tokens
        latest[session] = index

    # To save memory, a request's text is dropped once every pair that includes it has been compared.
    pairs_of = defaultdict(list)
    for index, before in previous.items():
        for member in (before, index):
            pairs_of[serials[member]].append(index)
    uses = Counter({serial: len(pairs) for serial, pairs in pairs_of.items()})
    held = {}
    by_place: dict[str, list[tuple[int, tuple[str, str] | None]]] = defaultdict(list)
    for serial, entry in source.reread(pairs_of):
        assert isinstance(entry.text, RenderedRequest)
        held[serial] = entry.text, entry.scope
        for index in pairs_of[serial]:
            pair = serials[previous[index]], serials[index]
            if all(member in held for member in pair):
                previous_request, old_scope = held[pair[0]]
                request, scope = held[pair[1]]
                scope_changed = scope != old_scope
                place = (
                    _SCOPE_CHANGED
                    if scope_changed
                    else _diverging_part(previous_request, request, source.encoder.renderer)
                )
                by_place[place].append((index, _excerpts(previous_request, request) if show_text else None))
                uses.subtract(pair)
                for member in (member for member in pair if not uses[member]):
                    del held[member]

    misses = []
    for place, requests in by_place.items():
        example, texts = max(requests, key=lambda pair_with_texts: lost[pair_with_texts[0]])
        at_token = _divergence_position(trace, previous[example], example)
        misses.append(
            Miss(place, len(requests), sum(lost[index] for index, _ in requests), example, at_token, texts)
        )
    return sorted(misses, key=lambda miss: -miss.tokens_lost)


def _divergence_position(trace: Trace, before: int, index: int) -> int:
    """Return the position of the first token at which two requests differ."""
    return int(shared_tokens(trace.select(np.array([before, index])))[1])


def _excerpts(previous_request: RenderedRequest, request: RenderedRequest) -> tuple[str, str]:
    """Return an excerpt of each of two prompts, around their first difference."""
    before, after = str(previous_request.prompt), str(request.prompt)
    offset = first_difference(before, after)
    around = slice(max(offset - _SHOWN_BEFORE, 0), offset + _SHOWN_AFTER)
    return before[around], after[around]


def _diverging_part(previous_request: RenderedRequest, request: RenderedRequest, renderer: Renderer) -> str:
    """Return the name of the part of a request that makes its prompt diverge from the previous turn.

    Each part in succession gets its previous value back, until the two prompts agree for longer.
    """
    if request.truncation:
        return "its truncation"
    if not request.chat:
        return "the prompt"
    before, after = previous_request.chat or {}, request.chat
    common_length = first_difference(str(previous_request.prompt), str(request.prompt))
    old_tools, new_tools = (body.get("tools", []) for body in (before, after))
    is_reordered = sorted(map(compact_json, old_tools)) == sorted(map(compact_json, new_tools))
    reverted = {"the order of the tools" if is_reordered else "the tools": after | {"tools": old_tools}}
    old, new = before.get("messages", []), after["messages"]
    changed = next(
        (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None
    )
    if changed is not None:
        is_system = {old[changed]["role"], new[changed]["role"]} & {"system", "developer"}
        if not is_system:
            name = "an earlier message"
        elif changed:
            name = "a later system message"
        else:
            name = "the system prompt"
        reverted[name] = after | {"messages": [*old[: changed + 1], *new[changed + 1 :]]}
    reverted["the template's settings"] = before | {"messages": new, "tools": new_tools}
    for name, body in reverted.items():
        try:
            if first_difference(str(previous_request.prompt), renderer.prompt(body)) > common_length:
                return name
        except BadRow:  # The template can refuse the mix, such as when roles no longer alternate.
            return name
    return "the template, which renders the history anew"
