"""A streamed answer, put together as the same request would have got it whole."""

import re
from collections import defaultdict
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import nested

_DATA = re.compile(r"^data: ?(\{[^\r\n]*)", re.MULTILINE)
_EVENTS = re.compile(r"\s*(data|event|id|:)[^\n]*(\n|$)")
_IN_PIECES = ("content", "text", "reasoning", "reasoning_content")
_OF_A_BLOCK = {"text": "text", "thinking": "thinking", "partial_json": "input"}


def events_in(text: str) -> list[Document]:
    """Of server-sent events. A last one that was cut off is left out."""
    found = map(nested, _DATA.findall(text)) if _EVENTS.match(text) else ()
    return [event for event in found if isinstance(event, dict)]


def is_an_event(value: Any) -> bool:
    return isinstance(value, dict) and (
        "choices" in value or str(value.get("type")).startswith(("message_", "response."))
    )


def whole_answer(events: list[Document]) -> Document:
    kinds = {str(event.get("type")) for event in events}
    if any(kind.startswith("response.") for kind in kinds):  # its last event has it all
        answer: Document = next(
            (event["response"] for event in reversed(events) if event.get("response")), {}
        )
    else:
        answer = _message(events) if "message_start" in kinds else _choices(events)
    return answer | {"error": any(event.get("error") for event in events)}


def _choices(events: list[Document]) -> Document:
    choices: dict[int, Document] = defaultdict(lambda: {"message": {"role": "assistant"}})
    calls: dict[tuple[int, int], Document] = {}
    answer: Document = {}
    for event in events:
        answer |= {name: event[name] for name in ("id", "usage") if event.get(name)}
        for piece in event.get("choices") or ():
            choice, delta = choices[number := piece.get("index") or 0], piece.get("delta") or piece
            message = choice["message"]
            choice["finish_reason"] = piece.get("finish_reason") or choice.get("finish_reason")
            for name in filter(delta.get, _IN_PIECES):
                key = "content" if name == "text" else name
                message[key] = message.get(key, "") + delta[name]
            for part in delta.get("tool_calls") or ():
                if (place := (number, part.get("index") or 0)) not in calls:
                    function = {"name": "", "arguments": ""}
                    calls[place] = {"id": part.get("id"), "type": "function", "function": function}
                    message.setdefault("tool_calls", []).append(calls[place])
                for name in ("name", "arguments"):
                    calls[place]["function"][name] += (part.get("function") or {}).get(name) or ""
    return answer | {"choices": [choices[number] for number in sorted(choices)]}


def _message(events: list[Document]) -> Document:
    answer: Document = {"type": "message", "usage": {}}
    blocks: dict[int, Document] = {}
    for event in events:
        answer["usage"] |= (event.get("message") or event).get("usage") or {}
        delta = event.get("delta") or {}
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"] | {"input": ""}
        elif event.get("type") == "content_block_delta":
            for name in filter(delta.get, _OF_A_BLOCK):
                block, key = blocks[event["index"]], _OF_A_BLOCK[name]
                block[key] = block.get(key, "") + delta[name]
        elif "stop_reason" in delta:
            answer["stop_reason"] = delta["stop_reason"]
    return answer | {"content": [block | {"input": nested(block["input"])} for block in blocks.values()]}
