"""Compares a request with an earlier one, and finds the repairs that make their prompts agree for longer."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvconform.support.documents import Document
from kvconform.tokenization.prompts import RenderedRequest, RequestEncoder
from kvconform.tokenization.volatile import bodies
from kvconform.tokenization.volatile.bodies import Place
from kvconform.tokenization.volatile.repairs import Repair, Turn, Volatility, only_appends, repair_turn
from kvconform.tokenization.volatile.spans import Span, SpanKind, common_length, differing_spans

_KINDS: dict[SpanKind, Volatility] = {
    "timestamp": Volatility.TIMESTAMP,
    "id": Volatility.ID,
    "text": Volatility.TEXT,
}
_MIN_GAIN_CHARACTERS = 16
# Two different texts may have a phrase in common. A span is volatile only if much more than that follows.
_MIN_EQUAL_AFTER, _MIN_EQUAL_PER_CHARACTER = 256, 4
_REASONING = re.compile(r"</think>|<\|channel\|>analysis")
_SHOWN_BEFORE, _SHOWN_AFTER = 30, 40


@dataclass(frozen=True)
class Pair:
    """A request and an earlier one whose prefix it might have reused."""

    earlier: RenderedRequest = field(repr=False)
    later: RenderedRequest = field(repr=False)
    is_one_session: bool
    encoder: RequestEncoder = field(repr=False)

    def repaired(self, repairs: Sequence[Repair]) -> tuple[Turn, Turn]:
        earlier = repair_turn(self.earlier, None, repairs, self.encoder)
        return earlier, repair_turn(
            self.later, earlier if self.is_one_session else None, repairs, self.encoder
        )

    def _texts(self, repairs: Sequence[Repair]) -> tuple[str, str]:
        earlier, later = (turn.request for turn in self.repaired(repairs))
        return f"{earlier.prompt}{earlier.reply_text}", str(later.prompt)

    def agreement(self, repairs: Sequence[Repair]) -> int:
        """Return for how many characters the later prompt repeats the earlier one and its reply."""
        return common_length(*self._texts(repairs))

    def excerpts(self, repairs: Sequence[Repair]) -> tuple[str, str]:
        """Return the text of each prompt around their first difference."""
        earlier, later = self._texts(repairs)
        offset = common_length(earlier, later)
        around = slice(max(offset - _SHOWN_BEFORE, 0), offset + _SHOWN_AFTER)
        return earlier[around], later[around]


def find_repairs(pair: Pair, known: Sequence[Repair]) -> tuple[list[Repair], int]:
    """Return the repairs beyond the `known` ones that a pair needs, and how many characters they gain."""
    if not (isinstance(pair.earlier.prompt, str) and isinstance(pair.later.prompt, str)):
        return [], 0
    if pair.is_one_session and pair.later.truncation and Repair(Volatility.TRUNCATION) not in known:
        return [Repair(Volatility.TRUNCATION)], len(pair.later.prompt)
    # The patterns of all spans are applied together, so they are looked for in the texts as they were sent.
    without_spans = [repair for repair in known if not repair.patterns]
    old, new = (turn.body for turn in pair.repaired(without_spans))
    found = [
        repair for repair in dict.fromkeys(_differences(old, new, pair.is_one_session)) if repair not in known
    ]
    if pair.is_one_session:
        found += _rerendering(*pair.repaired([*known, *found]))
    if not found:
        return [], 0
    best = pair.agreement([*known, *found])
    if (gain := best - pair.agreement(known)) < _MIN_GAIN_CHARACTERS:
        return [], 0
    for repair in reversed(found[:] if found[1:] else []):
        others = [other for other in found if other != repair]
        if pair.agreement([*known, *others]) >= best:
            found = others
    return found, gain


def _differences(old: Document, new: Document, is_one_session: bool) -> Iterator[Repair]:
    """Yield a repair for each part in which two bodies differ in a way that could be neutralised."""
    if "messages" not in old or "messages" not in new:
        yield from _span_repairs(str(old.get("prompt", "")), str(new.get("prompt", "")), "prompt")
        return
    (old_system, old_history), (new_system, new_history) = map(bodies.split_messages, (old, new))
    added_from = bodies.first_added_message(old_history, new_history) if is_one_session else None
    continues = added_from is not None
    yield from _tool_differences(old.get("tools") or [], new.get("tools") or [], continues)
    if continues and any(old.get(key) != new.get(key) for key in bodies.SETTINGS):
        yield Repair(Volatility.SETTINGS)
    in_system = [
        repair for pair in zip(old_system, new_system, strict=False) for repair in _text_differences(*pair)
    ]
    yield from (repair for repair in in_system if not (continues and repair.kind is Volatility.TEXT))
    if continues and old_system != new_system:
        yield Repair(Volatility.SYSTEM)
    if added_from is not None:
        yield from _history_differences(old_history, new_history[:added_from])
    elif old_history and new_history:
        yield from _text_differences(old_history[0], new_history[0])


def _tool_differences(old: list[Document], new: list[Document], continues: bool) -> Iterator[Repair]:
    old_tools, new_tools = ({bodies.tool_name(tool): tool for tool in tools} for tools in (old, new))
    shared = [name for name in old_tools if name in new_tools]
    if shared != [name for name in new_tools if name in old_tools]:
        yield Repair(Volatility.TOOL_ORDER)
    for before, after in ((old_tools[name], new_tools[name]) for name in shared):
        if before != after:
            for texts in zip(bodies.strings_in(before), bodies.strings_in(after), strict=False):
                yield from (one for one in _span_repairs(*texts, "tools") if one.kind is not Volatility.TEXT)
        elif json.dumps(before) != json.dumps(after):
            yield Repair(Volatility.KEY_ORDER, "tools")
    if continues and old_tools != new_tools:
        yield Repair(Volatility.TOOLS)


def _text_differences(old: Document, new: Document) -> Iterator[Repair]:
    """Yield the repairs for the texts of two messages that stand at the same place in their requests."""
    place = bodies.place_of(new)
    if place != bodies.place_of(old):
        return
    for before, after in zip(bodies.texts_of(old), bodies.texts_of(new), strict=False):
        if before != after and bodies.with_sorted_keys(before) == bodies.with_sorted_keys(after):
            yield Repair(Volatility.KEY_ORDER, place)
        else:
            yield from _span_repairs(before, after, place)


def _span_repairs(old: str, new: str, place: Place) -> Iterator[Repair]:
    """Yield a repair for each volatile span of a text, up to the last after which the texts clearly agree."""
    spans = list(differing_spans(old, new))
    # What users write differs by nature, but a system prompt and a tool are meant to be the same for all.
    is_meant_to_agree = place in ("system", "tools") or all(span.kind == "timestamp" for span in spans)
    while spans and not ((is_meant_to_agree and spans[-1].is_last) or _is_followed_by_more(spans)):
        spans.pop()
    yield from (Repair(_KINDS[span.kind], place, (span.pattern,)) for span in spans)


def _is_followed_by_more(spans: list[Span]) -> bool:
    needed = max(_MIN_EQUAL_AFTER, _MIN_EQUAL_PER_CHARACTER * sum(span.length for span in spans))
    return spans[-1].equal_after >= needed


def _history_differences(old: list[Document], new: list[Document]) -> Iterator[Repair]:
    """Yield the repairs for a history that is not sent again as it was. The more specific ones come first."""
    if len(new) < len(old):
        is_trimmed = not all(map(bodies.are_alike, old, new))
        yield Repair(Volatility.TRIMMING if is_trimmed else Volatility.EDIT)
        return
    changed = [pair for pair in zip(old, new, strict=True) if not bodies.are_alike(*pair)]
    for pair in changed:
        yield from (
            one
            for one in _text_differences(*pair)
            if one.kind in (Volatility.TIMESTAMP, Volatility.KEY_ORDER)
        )
    if changed:
        sorted_calls = [
            [bodies.map_strings(message, bodies.with_sorted_keys) for message in pair] for pair in changed
        ]
        only_reordered = all(bodies.are_alike(*pair) for pair in sorted_calls)
        yield Repair(Volatility.ARGUMENT_ORDER if only_reordered else Volatility.EDIT)


def _rerendering(earlier: Turn, later: Turn) -> list[Repair]:
    """Return the repair for a turn that only appends messages, and whose prompt still starts differently."""
    if not only_appends(earlier.body, later.body):
        return []
    has_reasoning = _REASONING.search(earlier.request.reply_text) or any(
        any(map(message.get, bodies.REASONING_FIELDS)) or _REASONING.search(str(message.get("content")))
        for message in (*earlier.body["messages"], *later.body["messages"])
        if message["role"] == "assistant"
    )
    return [Repair(Volatility.REASONING if has_reasoning else Volatility.RERENDERING)]
