"""Why turns miss: where each request parts from its session's previous one."""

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

_SHOWN_BEFORE, _SHOWN_AFTER = 30, 40
_APART = "the salt, the model or the adapter"


@dataclass(frozen=True)
class Miss:
    place: str
    requests: int
    tokens_lost: int
    example: int
    """The request that lost the most."""
    at_token: int
    texts: tuple[str, str] | None
    """Around the place, in the previous request and in that one. Only where they were asked for."""


def misses_in(trace: Trace, source: TraceSource, shows_text: bool) -> list[Miss]:
    """The costliest first. A request loses what it would reuse if it only added to the previous prompt."""
    assert trace.tokens
    assert source.prompter
    shared, serials = shared_tokens(trace), trace.tokens.serials.tolist()
    latest: dict[int, int] = {}
    previous, lost = {}, {}
    for index, session in enumerate(trace.sessions.tolist()):
        if (before := latest.get(session)) is not None:
            tokens = int(trace.input_lengths[[before, index]].min() - shared[index])
            if tokens > 0:
                previous[index], lost[index] = before, tokens
        latest[session] = index

    # A text is held only until both requests of each pair that it is in have been read.
    pairs_of = defaultdict(list)
    for index, before in previous.items():
        for member in (before, index):
            pairs_of[serials[member]].append(index)
    uses, held = Counter({serial: len(pairs) for serial, pairs in pairs_of.items()}), {}
    found: dict[str, list[tuple[int, tuple[str, str] | None]]] = defaultdict(list)
    for serial, entry in source.again(pairs_of):
        assert isinstance(entry.text, RenderedRequest)
        held[serial] = entry.text, entry.scope
        for index in pairs_of[serial]:
            pair = serials[previous[index]], serials[index]
            if all(member in held for member in pair):
                (was, old_scope), (now, scope) = held[pair[0]], held[pair[1]]
                is_apart = scope != old_scope
                place = _APART if is_apart else _place(was, now, source.prompter.renderer)
                found[place].append((index, _around(was, now) if shows_text else None))
                uses.subtract(pair)
                for member in (member for member in pair if not uses[member]):
                    del held[member]

    misses = []
    for place, requests in found.items():
        example, texts = max(requests, key=lambda one: lost[one[0]])
        at_token = _parts_at(trace, previous[example], example)
        misses.append(
            Miss(place, len(requests), sum(lost[index] for index, _ in requests), example, at_token, texts)
        )
    return sorted(misses, key=lambda miss: -miss.tokens_lost)


def _parts_at(trace: Trace, before: int, index: int) -> int:
    return int(shared_tokens(trace.select(np.array([before, index])))[1])


def _around(was: RenderedRequest, now: RenderedRequest) -> tuple[str, str]:
    before, after = str(was.prompt), str(now.prompt)
    offset = first_difference(before, after)
    around = slice(max(offset - _SHOWN_BEFORE, 0), offset + _SHOWN_AFTER)
    return before[around], after[around]


def _place(was: RenderedRequest, now: RenderedRequest, renderer: Renderer) -> str:
    """By experiment: the part whose previous value makes the two prompts agree for longer."""
    if now.kept:
        return "its truncation"
    if not now.chat:
        return "the prompt"
    before, after = was.chat or {}, now.chat
    agreed = first_difference(str(was.prompt), str(now.prompt))
    old_tools, new_tools = (body.get("tools", []) for body in (before, after))
    is_reordered = sorted(map(compact_json, old_tools)) == sorted(map(compact_json, new_tools))
    undone = {"the order of the tools" if is_reordered else "the tools": after | {"tools": old_tools}}
    old, new = before.get("messages", []), after["messages"]
    changed = next(
        (place for place, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None
    )
    if changed is not None:
        is_system = {old[changed]["role"], new[changed]["role"]} & {"system", "developer"}
        name = (
            "an earlier message"
            if not is_system
            else "a later system message"
            if changed
            else "the system prompt"
        )
        undone[name] = after | {"messages": [*old[: changed + 1], *new[changed + 1 :]]}
    undone["the template's settings"] = before | {"messages": new, "tools": new_tools}
    for name, body in undone.items():
        try:
            if first_difference(str(was.prompt), renderer.prompt(body)) > agreed:
                return name
        except BadRow:  # as when roles no longer alternate
            return name
    return "the template, which renders the history anew"
