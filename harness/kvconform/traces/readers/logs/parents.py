"""One call that is logged more than once, as by a framework's span and by the client's span inside it."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from cachetools import FIFOCache

from kvconform.support import limits
from kvconform.support.files import TruncatedFile
from kvconform.traces.readers import bodies
from kvconform.traces.readers.logs import conventions, langfuse, overlooked, spans
from kvconform.traces.readers.logs.attributes import attributes_of, first_value
from kvconform.traces.readers.logs.envelopes import call_in
from kvconform.traces.readers.logs.shapes import SHAPE_ERRORS, object_in, squeezed
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_ROWS_AHEAD = 256
_PARENTS = ("parentspanid", "parentobservationid", "parentid", "enclosingspan")
_STARTS = ("starttimeunixnano", "starttime", "timestamp")
_ENDS = ("endtimeunixnano", "endtime")


@dataclass(frozen=True, slots=True)
class SpanLink:
    """A call's place in its trace. Each id is a hash."""

    span: int | None
    parent: int | None
    copy: int | None
    """Equal for the copies of one span. Some tools give all spans one id, so it covers the start too."""
    has_a_prompt: bool


class NestedCalls:
    """Keeps the innermost of nested calls that has a prompt, which is nearest to what the server got."""

    def __init__(self) -> None:
        self._parent_of: dict[int, int] = {}
        self._with_prompts: set[int | None] = set()
        self._wrappers: set[int] = set()
        self._kept: set[int | None] = set()
        self._inner_calls: FIFOCache[int, Fields] = FIFOCache(2 * _ROWS_AHEAD)

    def linked(self, rows: Iterable[Row]) -> Iterator[tuple[Row, SpanLink | None]]:
        """Yield each row with its link, once the rows that follow it closely have been seen."""
        held: deque[tuple[Row, SpanLink | None]] = deque()
        try:
            for row in rows:
                held.append((row, self._noted(row.fields)))
                while held and (held[0][1] is None or len(held) > _ROWS_AHEAD):
                    yield held.popleft()
        except TruncatedFile:
            yield from held
            raise
        yield from held

    def _noted(self, fields: Fields) -> SpanLink | None:
        try:
            link = _link_of(fields)
        except SHAPE_ERRORS:  # the row is refused when it is read
            return None
        if not link:
            return None
        if link.span is not None and link.parent is not None:
            self._parent_of[link.span] = link.parent
        if link.has_a_prompt and link.span is not None:
            self._with_prompts.update((link.span, link.copy))
        if link.has_a_prompt or link.span in self._wrappers:
            inner = fields if link.has_a_prompt else self._inner_calls.get(link.span or 0)
            for ancestor in self._ancestors(link):
                self._wrappers.add(ancestor)
                self._inner_calls[ancestor] = inner or {}
        return link

    def _ancestors(self, link: SpanLink) -> list[int]:
        """Return a call's parent, and that one's parent for as long as it is a call too."""
        found: list[int] = []
        parent = link.parent
        while parent is not None and parent not in found and len(found) < limits.NESTING:
            found.append(parent)
            parent = self._parent_of.get(parent)
        return found

    def check(self, row: Row, link: SpanLink, tools_are_named: bool) -> None:
        """Raise LeftOut if another row has the same call, and BadRow if that cannot be put right."""
        ancestors = self._ancestors(link)
        if link.copy in self._kept or not (
            link.has_a_prompt or self._with_prompts.isdisjoint([link.copy, *ancestors])
        ):
            raise IgnoredRow.as_a_repeat()
        if link.span is not None and link.span in self._wrappers:
            inner = self._inner_calls.get(link.span)
            if inner and link.has_a_prompt and _follows(inner, row.fields):
                return
            if inner and not tools_are_named and _has_tools(row.fields) and not _has_tools(inner):
                raise BadRow(
                    "it has tools, and the span inside it, which logs the same call, has none. Have the "
                    "inner instrumentation record the tools, or export only the outer spans."
                )
            raise IgnoredRow("only wrap another logged call")
        if not self._kept.isdisjoint(ancestors):
            raise BadRow(
                f"its parent span logs the same call, and is in an earlier file or over {_ROWS_AHEAD} rows "
                "before it. Put the spans into one file, sorted by time, or give --skip-bad-rows to keep "
                "only the parent."
            )

    def keep(self, link: SpanLink) -> None:
        """Note that a row gave requests. One that failed or was refused stands in for no other."""
        if link.span is not None:
            self._kept.update([link.copy] if link.span in self._wrappers else [link.copy, link.span])


def _link_of(fields: Fields) -> SpanLink | None:
    if langfuse.is_an_observation(fields):
        if not langfuse.is_a_generation(fields):
            return None
        has_a_prompt = bool(fields.get("input"))
    elif spans.is_a_span(fields) and conventions.is_a_call(attributes := attributes_of(fields)):
        has_a_prompt = conventions.has_a_prompt(attributes)
    else:
        return None
    row = squeezed(fields)
    if "context" in row:  # as the Python SDK prints a span
        row |= squeezed(object_in(row["context"]))
    span, parent = first_value(row, "spanid", "context.spanid", "id"), first_value(row, *_PARENTS)
    if parent is None and (related := row.get("references") or row.get("parent")):  # Jaeger's, the SDK's
        parent = squeezed(object_in(related[0] if isinstance(related, list) else related)).get("spanid")
    if "timeunixnano" in row:  # an event has the id of the span that it is in
        span, parent = None, span or parent
    trace = str(first_value(row, "traceid", "context.traceid"))
    own = None if span is None else hash((trace, str(span)))
    return SpanLink(
        own,
        None if parent in (None, span) else hash((trace, str(parent))),
        None if own is None else hash((own, str(first_value(row, *_STARTS)))),
        has_a_prompt,
    )


def _follows(inner: Fields, outer: Fields) -> bool:
    """Return whether a child began only after its parent's end, and so is a call of its own."""
    with suppress(BadRow):
        start = bodies.time_in([squeezed(inner)], _STARTS)[0]
        end = bodies.time_in([squeezed(outer)], _ENDS)[0]
        return start is not None and end is not None and start > end
    return False


def _has_tools(fields: Fields) -> bool:
    with suppress(BadRow, IgnoredRow, *SHAPE_ERRORS):
        if call_in(fields).body.get("tools"):
            return True
    return any(kind == "tools" for kind, _, _ in overlooked.prompt_fields(fields))
