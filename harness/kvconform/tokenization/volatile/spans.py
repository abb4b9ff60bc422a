"""Finds the short spans in which two versions of a text differ, as patterns that fit any version."""

import bisect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

SpanKind = Literal["timestamp", "id", "text"]

_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?"
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = (
    rf"\d{{4}}[-/]\d\d[-/]\d\d|\d{{1,2}}[/.]\d{{1,2}}[/.]\d{{4}}"
    rf"|(?:{_MONTH}  ?{_DAY}|{_DAY} {_MONTH}),?(?: {_TIME})? \d{{4}}"
)
_UNIX_TIME = r"1\d{9}(?:\d{3}|\.\d{1,9})?(?![\w-])"
_VALUE_PATTERNS: dict[SpanKind, str] = {
    "timestamp": rf"(?<![\w-])(?:{_WEEKDAY}(?:{_DATE})(?:(?:T|,? |,? at ){_TIME})?|{_TIME}|{_UNIX_TIME})",
    "id": r"(?<![\w-])(?=[\w-]{0,127}\d)[\w-]{1,128}+",
}
_ANY_VALUE = f"(?:{'|'.join(_VALUE_PATTERNS.values())})"
_MAX_VALUE_CHARACTERS = 128
_MAX_TEXT_CHARACTERS = 400
# Two texts agree again after a span once this many characters are equal.
_REJOINING_CHARACTERS = 24
_ANCHOR_CHARACTERS = 16
_MAX_SPANS = 12


@dataclass(frozen=True)
class Span:
    """A place at which two texts differ."""

    kind: SpanKind
    pattern: str
    """A regular expression for the span and the text around it. Its only group is the span."""
    length: int
    equal_after: int
    """For how many characters the texts agree after the span."""
    is_last: bool
    """True if the texts agree from the span to their ends."""


def common_length(first: str, second: str) -> int:
    """Return the length of the longest prefix that two texts share."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not second.startswith(first[:length]))


def differing_spans(old: str, new: str) -> Iterator[Span]:
    """Yield the spans in which two texts differ, in order, for as long as they agree again after each."""
    old_at = new_at = common_length(old, new)
    equal_from = anchor_from = 0
    for _ in range(_MAX_SPANS):
        if (old_at, new_at) == (len(old), len(new)):
            return
        found = _value_span(old, old_at, new, new_at, equal_from) or _text_span(old, old_at, new, new_at)
        if not found:
            return
        kind, start, old_end, new_end = found
        start = max(start, equal_from)
        pattern = _anchor(new, anchor_from, start)
        if kind == "text":
            after = re.escape(new[new_end : new_end + _ANCHOR_CHARACTERS]) or r"\Z"
            pattern += rf"((?s:.{{0,{_MAX_TEXT_CHARACTERS}}}?))(?={after})"
            anchor_from = new_end
        else:
            pattern += f"({_VALUE_PATTERNS[kind]})"
        equal = common_length(old[old_end:], new[new_end:])
        old_at, new_at, equal_from = old_end + equal, new_end + equal, new_end
        yield Span(kind, pattern, new_end - start, equal, (old_at, new_at) == (len(old), len(new)))


def cut_spans(text: str, patterns: Iterable[str]) -> list[tuple[int, int]]:
    """Return the start and the end of each span that the patterns match in a text, with overlaps joined."""
    matches = sorted(match.span(1) for pattern in patterns for match in re.finditer(pattern, text, re.ASCII))
    joined: list[tuple[int, int]] = []
    for start, end in matches:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


_Found = tuple[SpanKind, int, int, int]
"""A span's kind, its start in the new text, and its ends in the old and in the new text."""


def _value_span(old: str, old_at: int, new: str, new_at: int, equal_from: int) -> _Found | None:
    """Return the timestamp or id that both texts have where they differ, if they have one."""
    for kind, pattern in _VALUE_PATTERNS.items():
        in_old, in_new = _match_around(pattern, old, old_at), _match_around(pattern, new, new_at)
        if not (in_old and in_new) or in_old[0] == in_new[0] or in_new.start() < equal_from:
            continue
        if old_at - in_old.start() == new_at - in_new.start():
            return kind, in_new.start(), in_old.end(), in_new.end()
    return None


def _match_around(pattern: str, text: str, position: int) -> re.Match[str] | None:
    reach = _MAX_VALUE_CHARACTERS
    matches = re.compile(pattern, re.ASCII).finditer(text, max(position - reach, 0), position + reach)
    return next((match for match in matches if match.start() <= position <= match.end()), None)


def _text_span(old: str, old_at: int, new: str, new_at: int) -> _Found | None:
    """Return the fewest whole words after which two texts agree again, if they do so soon."""

    def word_ends(text: str, start: int) -> Iterator[int]:
        for end in range(start, min(start + _MAX_TEXT_CHARACTERS // 2, len(text)) + 1):
            if not (text[end - 1 : end].isalnum() and text[end : end + 1].isalnum() and text[end].isascii()):
                yield end

    old_ends = {old[end : end + _REJOINING_CHARACTERS]: end for end in reversed(list(word_ends(old, old_at)))}
    rejoinings = [
        (old_ends[following], end)
        for end in word_ends(new, new_at)
        if (following := new[end : end + _REJOINING_CHARACTERS]) in old_ends
    ]
    if not rejoinings:
        return None
    word_start = re.search(r"\w*\Z", new[max(new_at - _MAX_VALUE_CHARACTERS, 0) : new_at], re.ASCII)
    assert word_start
    return "text", new_at - len(word_start[0]), *min(rejoinings, key=sum)


def _anchor(text: str, earliest: int, end: int) -> str:
    """Return a pattern for the text just before `end`, in which a timestamp or an id may vary."""
    start = max(earliest, end - 2 * _MAX_VALUE_CHARACTERS)
    literals = re.split(_ANY_VALUE, text[start:end], flags=re.ASCII)
    kept: list[str] = []
    while literals and (needed := _ANCHOR_CHARACTERS - sum(map(len, kept))) > 0:
        kept.insert(0, literals.pop()[-needed:])
    begins_the_text = start == 0 and not literals and sum(map(len, kept)) < _ANCHOR_CHARACTERS
    return (r"\A" if begins_the_text else "") + _ANY_VALUE.join(map(re.escape, kept))
