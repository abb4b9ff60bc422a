"""Seeded conversations with tools. The same parameters give the same text in every release."""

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
_MOST_WORDS_IN_A_TURN = 400


def _words(stream: RandomStream, most: int) -> str:
    known = _WORDS.split()
    return " ".join(
        known[place] for place in stream.below(len(known), stream.between(most // 2, most)).tolist()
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
    """In each turn a user asks, the assistant calls up to two tools, and then answers."""
    if sessions * turns**2 * _MOST_WORDS_IN_A_TURN > limits.TRACE_BLOCKS:
        raise InputError(f"its prompts could have over {limits.TRACE_BLOCKS:,} words")
    stream = RandomStream("tools", seed)
    system, tools = _words(stream, 200), [_tool(name, stream) for name in _TOOLS]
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
                reply |= {"content": None, "tool_calls": [call]} if calls_left else {}
                text = RequestText("chat", {"messages": list(messages), "tools": tools}, reply)
                yield Entry(
                    (clock := clock + stream.between(100, 400)) / 1000,
                    0,
                    1,
                    session=session,
                    absent=("output",),
                    text=text,
                )
                messages.append(reply)
                if calls_left:
                    result = json.dumps({"found": _words(stream, 80)})
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
