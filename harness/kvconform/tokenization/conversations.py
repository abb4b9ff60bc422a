"""Generates seeded conversations with tool calls. The same parameters give the same text in every release."""

import json
from collections.abc import Iterator

from kvconform.errors import InputError
from kvconform.support import limits
from kvconform.support.documents import Document, compact_json
from kvconform.support.seeded import RandomStream
from kvconform.traces.readers.entries import Entry, RequestText

_WORDS = (
    "order parcel invoice refund address ticket status route depot label weight price stock shelf crate "
    "check find send open close move count list change confirm late early heavy spare next last the a of for"
)
_TOOLS = ("find_order", "track_parcel", "list_stock", "open_ticket", "change_address")
_MAX_WORDS_PER_TURN = 400


def _words(stream: RandomStream, max_words: int) -> str:
    """Return random words, at least half of `max_words` and at most all of that number."""
    vocabulary = _WORDS.split()
    return " ".join(
        vocabulary[index]
        for index in stream.below(len(vocabulary), stream.between(max_words // 2, max_words)).tolist()
    )


def _tool(name: str, stream: RandomStream) -> Document:
    properties = {
        "query": {"type": "string", "description": _words(stream, 12)},
        "limit": {"type": "integer"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    return {
        "type": "function",
        "function": {"name": name, "description": _words(stream, 24), "parameters": parameters},
    }


def tool_conversations(
    seed: int = 0, sessions: int = 4, turns: int = 4, system_turns: bool = False
) -> Iterator[Entry]:
    """Yield the requests of generated conversations that use tools.

    In each turn the user asks, and the assistant calls up to two tools and then answers.
    """
    if sessions * turns**2 * _MAX_WORDS_PER_TURN > limits.TRACE_BLOCKS:
        raise InputError(
            f"the generated prompts could have over {limits.TRACE_BLOCKS:,} words. "
            "Lower `sessions` or `turns`."
        )
    stream = RandomStream("tools", seed)
    system = _words(stream, 200)
    tools = [_tool(name, stream) for name in _TOOLS]
    for session in range(sessions):
        messages: list[Document] = [{"role": "system", "content": system}]
        clock = session * 150
        for turn in range(turns):
            messages.append({"role": "user", "content": _words(stream, 60)})
            if system_turns:
                messages.append({"role": "system", "content": f"This is turn {turn}. {_words(stream, 10)}"})
            for calls_left in range(stream.between(0, 2), -1, -1):
                reply: Document = {"role": "assistant", "content": _words(stream, 60)}
                arguments = compact_json({"query": _words(stream, 20), "limit": turn})
                function = {"name": _TOOLS[stream.between(0, len(_TOOLS) - 1)], "arguments": arguments}
                call = {"id": f"call{len(messages)}", "type": "function", "function": function}
                if calls_left:
                    reply |= {"content": None, "tool_calls": [call]}
                text = RequestText("chat", {"messages": list(messages), "tools": tools}, reply)
                clock += stream.between(100, 400)
                yield Entry(clock / 1000, 0, 1, session=session, absent=("output",), text=text)
                messages.append(reply)
                if calls_left:
                    result = json.dumps({"found": _words(stream, 80)})
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
