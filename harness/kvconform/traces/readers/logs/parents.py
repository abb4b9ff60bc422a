"""Deduplication of a call that is logged twice, such as by a framework's span and a client's child span."""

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
from kvconform.traces.readers.logs.envelopes import parse_call
from kvconform.traces.readers.logs.shapes import SHAPE_ERRORS, normalize_fields, object_in
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_ROWS_AHEAD = 256
_PARENT_FIELDS = ("parentspanid", "parentobservationid", "parentid", "enclosingspan")
_START_FIELDS = ("starttimeunixnano", "starttime", "timestamp")
_END_FIELDS = ("endtimeunixnano", "endtime")


@dataclass(frozen=True, slots=True)
class SpanLink:
    """The position of a logged call in its tree of spans. Each id is stored as a hash."""

    span: int | None
    parent: int | None
    copy: int | None
    """An id that all copies of a span share. It covers the start time, since some tools reuse span ids."""
    has_a_prompt: bool


class NestedCalls:
    """Selects, among nested spans of the same call, the innermost span that has a prompt.

    That span is the closest to what the server received.
    """

    def __init__(self) -> None:
        self._parent_of: dict[int, int] = {}
        self._with_prompts: set[int | None] = set()
        self._wrappers: set[int] = set()
        self._kept: set[int | None] = set()
        self._inner_calls: FIFOCache[int, Fields] = FIFOCache(2 * _ROWS_AHEAD)

    def link_rows(self, rows: Iterable[Row]) -> Iterator[tuple[Row, SpanLink | None]]:
        """Yield each row with its span link, holding a span back until the next rows have been seen.

        The delay lets a child span be found before its parent is read.
        """
        held: deque[tuple[Row, SpanLink | None]] = deque()
        try:
            for row in rows:
                held.append((row, self._record_link(row.fields)))
                while held and (held[0][1] is None or len(held) > _ROWS_AHEAD):
                    yield held.popleft()
        except TruncatedFile:
            yield from held
            raise
        yield from held

    def _record_link(self, fields: Fields) -> SpanLink | None:
        """Record a row's position in its tree of spans and return its link, or None if it is not a call."""
        try:
            link = _link_of(fields)
        except SHAPE_ERRORS:  # The row is refused later, when it is parsed.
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
        """Return a call's parent span, and further ancestors for as long as each parent is also a call."""
        ancestors: list[int] = []
        parent = link.parent
        while parent is not None and parent not in ancestors and len(ancestors) < limits.NESTING:
            ancestors.append(parent)
            parent = self._parent_of.get(parent)
        return ancestors

    def check(self, row: Row, link: SpanLink, tools_are_named: bool) -> None:
        """Raise IgnoredRow if another row logs the same call, or BadRow if the right row cannot be chosen."""
        ancestors = self._ancestors(link)
        if link.copy in self._kept or not (
            link.has_a_prompt or self._with_prompts.isdisjoint([link.copy, *ancestors])
        ):
            raise IgnoredRow.duplicate()
        if link.span is not None and link.span in self._wrappers:
            inner = self._inner_calls.get(link.span)
            if inner and link.has_a_prompt and _starts_after_parent(inner, row.fields):
                return
            if inner and not tools_are_named and _has_tools(row.fields) and not _has_tools(inner):
                raise BadRow(
                    "this span has tools, but the span inside it, which logs the same call, has none. Have "
                    "the inner instrumentation record the tools, or export only the outer spans."
                )
            raise IgnoredRow("wrap another logged call")
        if not self._kept.isdisjoint(ancestors):
            raise BadRow(
                f"its parent span logs the same call, and is in an earlier file or over {_ROWS_AHEAD} rows "
                "before it. Put the spans into one file, sorted by time, or give --skip-bad-rows to keep "
                "only the parent."
            )

    def keep(self, link: SpanLink) -> None:
        """Record that a row produced requests. A failed or refused row does not make others duplicates."""
        if link.span is not None:
            self._kept.update([link.copy] if link.span in self._wrappers else [link.copy, link.span])


def _link_of(fields: Fields) -> SpanLink | None:
    """Return the link of a span or an observation that is a call to a model, and None for other rows."""
    if langfuse.is_an_observation(fields):
        if not langfuse.is_a_generation(fields):
            return None
        has_a_prompt = bool(fields.get("input"))
    elif spans.is_a_span(fields):
        attributes = attributes_of(fields)
        if not conventions.is_a_call(attributes):
            return None
        has_a_prompt = conventions.has_a_prompt(attributes)
    else:
        return None
    row = normalize_fields(fields)
    if "context" in row:  # OpenTelemetry's Python SDK prints a span's ids under `context`.
        row |= normalize_fields(object_in(row["context"]))
    span, parent = first_value(row, "spanid", "context.spanid", "id"), first_value(row, *_PARENT_FIELDS)
    # Jaeger has the parent under `references`, and the Python SDK under `parent`.
    if parent is None and (related := row.get("references") or row.get("parent")):
        parent = normalize_fields(object_in(related[0] if isinstance(related, list) else related)).get(
            "spanid"
        )
    if "timeunixnano" in row:  # An event carries the id of the span that contains it.
        span, parent = None, span or parent
    trace = str(first_value(row, "traceid", "context.traceid"))
    span_hash = None if span is None else hash((trace, str(span)))
    return SpanLink(
        span_hash,
        None if parent in (None, span) else hash((trace, str(parent))),
        None if span_hash is None else hash((span_hash, str(first_value(row, *_START_FIELDS)))),
        has_a_prompt,
    )


def _starts_after_parent(inner: Fields, outer: Fields) -> bool:
    """Return whether a child span began after its parent ended, which makes it a separate call."""
    with suppress(BadRow):
        start = bodies.time_in([normalize_fields(inner)], _START_FIELDS)[0]
        end = bodies.time_in([normalize_fields(outer)], _END_FIELDS)[0]
        return start is not None and end is not None and start > end
    return False


def _has_tools(fields: Fields) -> bool:
    with suppress(BadRow, IgnoredRow, *SHAPE_ERRORS):
        if parse_call(fields).body.get("tools"):
            return True
    return any(kind == "tools" for kind, _, _ in overlooked.prompt_fields(fields))
