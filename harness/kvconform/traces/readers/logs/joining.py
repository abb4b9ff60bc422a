"""Calls that are spread over several rows."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kvconform.support.files import TruncatedFile
from kvconform.traces.readers.entries import Entry, RequestText
from kvconform.traces.readers.logs.envelopes import has_an_answer
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, IgnoredRow, first_of

_IDS = ("request_id", "requestid", "rid", "custom_id")
_ANSWERED_WITHIN_ROWS = 1000


def with_their_answers(rows: Iterable[Row]) -> Iterator[Row]:
    """Where an answer has a row of its own, it joins that of the request with its id."""
    held: OrderedDict[int, tuple[str | None, Row]] = OrderedDict()
    waiting: dict[str | None, int] = {}
    failure: list[TruncatedFile] = []
    for place, row in enumerate(_until_cut_short(rows, failure)):
        call = str(row.fields[name]) if (name := first_of(row.fields, _IDS)) else None
        is_answered = call is not None and has_an_answer(row.fields)
        if is_answered and call in waiting:
            _, request = held[own := waiting.pop(call)]
            held[own] = call, replace(request, fields={**row.fields, **request.fields})
        else:
            held[place] = call, row
            if call is not None and not is_answered:
                waiting[call] = place
        while held:
            first, (call, oldest) = next(iter(held.items()))
            if waiting.get(call) == first:
                if len(held) <= _ANSWERED_WITHIN_ROWS:
                    break
                del waiting[call]
            del held[first]
            yield oldest
    yield from (row for _, row in held.values())
    if failure:
        raise failure[0]


def _until_cut_short(rows: Iterable[Row], failure: list[TruncatedFile]) -> Iterator[Row]:
    """Yield the rows up to a packed file's early end, so that rows which are held back are still read."""
    try:
        yield from rows
    except TruncatedFile as error:
        failure.append(error)


class ResponseHistories:
    """What a request's `previous_response_id` stands for. The log may have it in any row."""

    def __init__(self, read_all: Callable[[], Iterator[Entry]]) -> None:
        self._read_all = read_all

    @cached_property
    def _turns(self) -> dict[str, RequestText]:
        """The log is read twice more, so as to hold only those that something follows."""
        followed = {one.text.body.get("previous_response_id") for one in self._read_all() if one.text}
        return {
            one.call: one.text for one in self._read_all() if one.call and one.call in followed and one.text
        }

    def resolved(self, text: RequestText) -> RequestText:
        earlier: dict[str, RequestText] = {}
        latest = text
        while previous := latest.body.get("previous_response_id"):
            if not isinstance(previous, str) or previous in earlier:
                raise BadRow("its previous_response_id is not that of an earlier response")
            if previous not in self._turns or not self._turns[previous].reply:
                raise IgnoredRow("go on from a response that is not in the log")
            latest = earlier[previous] = self._turns[previous]
        return replace(text, earlier=tuple(reversed(earlier.values())))
