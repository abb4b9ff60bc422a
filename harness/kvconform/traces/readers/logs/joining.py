"""Joining of logged calls that are spread over several rows."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kvconform.support.files import TruncatedFile
from kvconform.traces.readers.entries import Entry, RequestText
from kvconform.traces.readers.logs.envelopes import has_a_response
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, IgnoredRow, first_present_name

_ID_FIELDS = ("request_id", "requestid", "rid", "custom_id")
_ANSWERED_WITHIN_ROWS = 1000


def join_responses(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows in order, merging each separately logged response into the request with the same id."""
    held: OrderedDict[int, tuple[str | None, Row]] = OrderedDict()
    waiting: dict[str | None, int] = {}
    failure: list[TruncatedFile] = []
    for position, row in enumerate(_read_until_truncated(rows, failure)):
        id_field = first_present_name(row.fields, _ID_FIELDS)
        call_id = str(row.fields[id_field]) if id_field else None
        is_answered = call_id is not None and has_a_response(row.fields)
        if is_answered and call_id in waiting:
            request_position = waiting.pop(call_id)
            _, request = held[request_position]
            held[request_position] = call_id, replace(request, fields={**row.fields, **request.fields})
        else:
            held[position] = call_id, row
            if call_id is not None and not is_answered:
                waiting[call_id] = position
        while held:
            oldest_position, (call_id, oldest) = next(iter(held.items()))
            if waiting.get(call_id) == oldest_position:
                if len(held) <= _ANSWERED_WITHIN_ROWS:
                    break
                del waiting[call_id]
            del held[oldest_position]
            yield oldest
    yield from (row for _, row in held.values())
    if failure:
        raise failure[0]


def _read_until_truncated(rows: Iterable[Row], failure: list[TruncatedFile]) -> Iterator[Row]:
    """Yield rows until a truncated compressed file ends, and append the error to `failure`.

    The caller can then yield the rows that it still holds before it raises the error.
    """
    try:
        yield from rows
    except TruncatedFile as error:
        failure.append(error)


class ResponseHistories:
    """Finds the earlier turns that a `previous_response_id` refers to, which may be in any row of the log."""

    def __init__(self, read_all: Callable[[], Iterator[Entry]]) -> None:
        self._read_all = read_all

    @cached_property
    def _turns(self) -> dict[str, RequestText]:
        """The turns that a later request continues, by response id.

        The log is read two more times, so that only these turns are held in memory.
        """
        followed = {entry.text.body.get("previous_response_id") for entry in self._read_all() if entry.text}
        return {
            entry.call_id: entry.text
            for entry in self._read_all()
            if entry.call_id and entry.call_id in followed and entry.text
        }

    def attach_history(self, text: RequestText) -> RequestText:
        """Return the request with its earlier turns attached. Raises IgnoredRow if the log lacks a turn."""
        earlier: dict[str, RequestText] = {}
        latest = text
        while previous := latest.body.get("previous_response_id"):
            if not isinstance(previous, str) or previous in earlier:
                raise BadRow(
                    "its previous_response_id is not the id of an earlier response. "
                    "Give --skip-bad-rows to leave such rows out."
                )
            if previous not in self._turns or not self._turns[previous].reply:
                raise IgnoredRow("continue a response that is not in the log")
            latest = earlier[previous] = self._turns[previous]
        return replace(text, earlier_turns=tuple(reversed(earlier.values())))
