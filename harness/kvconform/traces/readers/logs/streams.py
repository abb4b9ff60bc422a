"""Reassembly of a streamed response into the response that a non-streaming request would have got."""

import re
from collections import defaultdict
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import parse_nested_json

_DATA = re.compile(r"^data: ?(\{[^\r\n]*)", re.MULTILINE)
_EVENTS = re.compile(r"\s*(data|event|id|:)[^\n]*(\n|$)")
_STREAMED_TEXT_FIELDS = ("content", "text", "reasoning", "reasoning_content")
_BLOCK_FIELD_BY_DELTA = {"text": "text", "thinking": "thinking", "partial_json": "input"}


def events_in(text: str) -> list[Document]:
    """Parse the JSON objects in a text of server-sent events, leaving out a truncated last event."""
    parsed = map(parse_nested_json, _DATA.findall(text)) if _EVENTS.match(text) else ()
    return [event for event in parsed if isinstance(event, dict)]


def is_an_event(value: Any) -> bool:
    """Return whether a value is a streaming event of the chat, completions, messages or responses API."""
    return isinstance(value, dict) and (
        "choices" in value or str(value.get("type")).startswith(("message_", "response."))
    )


def join_events(events: list[Document]) -> Document:
    """Combine the streaming events of any of the APIs into one response object."""
    kinds = {str(event.get("type")) for event in events}
    if any(kind.startswith("response.") for kind in kinds):
        # In /v1/responses, the last event holds the whole response.
        answer: Document = next(
            (event["response"] for event in reversed(events) if event.get("response")), {}
        )
    else:
        answer = _join_message_events(events) if "message_start" in kinds else _join_completion_chunks(events)
    return answer | {"error": any(event.get("error") for event in events)}


def _join_completion_chunks(events: list[Document]) -> Document:
    """Combine the chunks of a streamed chat or text completion into one response."""
    choices: dict[int, Document] = defaultdict(lambda: {"message": {"role": "assistant"}})
    calls: dict[tuple[int, int], Document] = {}
    answer: Document = {}
    for event in events:
        answer |= {name: event[name] for name in ("id", "usage") if event.get(name)}
        for piece in event.get("choices") or ():
            number = piece.get("index") or 0
            choice = choices[number]
            delta = piece.get("delta") or piece
            message = choice["message"]
            choice["finish_reason"] = piece.get("finish_reason") or choice.get("finish_reason")
            for name in filter(delta.get, _STREAMED_TEXT_FIELDS):
                key = "content" if name == "text" else name
                message[key] = message.get(key, "") + delta[name]
            for part in delta.get("tool_calls") or ():
                call_key = (number, part.get("index") or 0)
                if call_key not in calls:
                    function = {"name": "", "arguments": ""}
                    calls[call_key] = {"id": part.get("id"), "type": "function", "function": function}
                    message.setdefault("tool_calls", []).append(calls[call_key])
                for name in ("name", "arguments"):
                    calls[call_key]["function"][name] += (part.get("function") or {}).get(name) or ""
    return answer | {"choices": [choices[number] for number in sorted(choices)]}


def _join_message_events(events: list[Document]) -> Document:
    """Combine the events of a streamed /v1/messages response into one response."""
    answer: Document = {"type": "message", "usage": {}}
    blocks: dict[int, Document] = {}
    for event in events:
        answer["usage"] |= (event.get("message") or event).get("usage") or {}
        delta = event.get("delta") or {}
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"] | {"input": ""}
        elif event.get("type") == "content_block_delta":
            for name in filter(delta.get, _BLOCK_FIELD_BY_DELTA):
                block = blocks[event["index"]]
                key = _BLOCK_FIELD_BY_DELTA[name]
                block[key] = block.get(key, "") + delta[name]
        elif "stop_reason" in delta:
            answer["stop_reason"] = delta["stop_reason"]
    return answer | {
        "content": [block | {"input": parse_nested_json(block["input"])} for block in blocks.values()]
    }
