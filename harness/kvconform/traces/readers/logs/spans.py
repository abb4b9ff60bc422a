"""OpenTelemetry's spans and events, by its conventions for generative AI, as a plain envelope."""

import json
from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs.shapes import object_in, objects_in, opened
from kvconform.traces.readers.values import BadRow, Fields, LeftOut

BATCHES = {"resourcespans": ("scopeSpans", "spans"), "resourcelogs": ("scopeLogs", "logRecords")}
MESSAGES = "gen_ai.input.messages"
# The span of an agent repeats the messages of the calls that it makes.
_OTHER_OPERATIONS = (
    "embeddings",
    "execute_tool",
    "retrieval",
    "create_agent",
    "invoke_agent",
    "invoke_workflow",
)
_SETTINGS = {
    "request.model": "model",
    "request.max_tokens": "max_tokens",
    "request.choice.count": "n",
    "conversation.id": "session_id",
}


def spans_in(batch: Fields, kind: str) -> Iterator[Document]:
    """Of an export request in OTLP's JSON."""
    scopes, spans = BATCHES[kind]
    for resource in objects_in(batch[kind], kind):
        for scope in objects_in(resource.get(scopes, []), scopes):
            yield from objects_in(scope.get(spans, []), spans)


def _plain(value: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    if not value:
        return None
    kind, inner = next(iter(value.items()))
    if kind == "arrayValue":
        return list(map(_plain, inner.get("values", ())))
    return _by_key(inner.get("values", ())) if kind == "kvlistValue" else inner


def _by_key(pairs: list[Document]) -> Document:
    return {pair["key"]: _plain(pair.get("value", {})) for pair in pairs}


def as_envelope(span: Fields) -> Document:
    stated = opened(span.get("attributes", span))
    attributes = _by_key(stated) if isinstance(stated, list) else object_in(stated)
    own = {name.removeprefix("gen_ai."): value for name, value in attributes.items() if "gen_ai." in name}
    is_a_call = own.keys() & {"input.messages", "request.model"}
    if not is_a_call or own.get("operation.name") in _OTHER_OPERATIONS:
        raise LeftOut.as_no_generation()
    request = {field: own[name] for name, field in _SETTINGS.items() if name in own}
    request["cache_salt"] = next(
        (attributes[name] for name in attributes if name.endswith("cache_salt")), None
    )
    messages = _messages(own.get("input.messages") or [])
    if messages and own.get("system_instructions") and messages[0]["role"] != "system":
        messages[:0] = _messages([{"role": "system", "parts": own["system_instructions"]}])
    tools = objects_in(own.get("tool.definitions") or [], "gen_ai.tool.definitions")
    status = span.get("status")
    code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
    return {name: value for name, value in span.items() if "time" in name} | {
        "call_type": "span",
        "status": "error" if attributes.get("error.type") or code == 2 or "ERROR" in str(code) else None,
        "id": own.get("response.id"),
        "request": request | {"messages": messages or None, "tools": list(map(_tool, tools)) or None},
        "response": _messages(own.get("output.messages") or []),
        "usage": {
            "prompt_tokens": own.get("usage.input_tokens", own.get("usage.prompt_tokens")),
            "completion_tokens": own.get("usage.output_tokens", own.get("usage.completion_tokens")),
            "cached_tokens": own.get("usage.cache_read.input_tokens"),
        },
    }


def _tool(definition: Document) -> Document:
    return definition if "function" in definition else {"type": "function", "function": definition}


def _messages(stated: Any) -> list[Document]:
    return [one for message in objects_in(stated, MESSAGES) for one in _as_chat(message)]


def _as_chat(message: Document) -> Iterator[Document]:
    """A tool's result is a message of its own."""
    if "parts" not in message:
        yield message
        return
    converted: Document = {}
    parts = opened(message["parts"])
    for part in [{"type": "text", "content": parts}] if isinstance(parts, str) else parts:
        match part["type"]:
            case "text":
                converted.setdefault("content", []).append({"type": "text", "text": part["content"]})
            case "reasoning":
                converted["reasoning"] = converted.get("reasoning", "") + part["content"]
            case "tool_call":
                function = {"name": part["name"], "arguments": _as_text(part.get("arguments") or {})}
                call = {"id": part.get("id") or "", "type": "function", "function": function}
                converted.setdefault("tool_calls", []).append(call)
            case "tool_call_response":
                result = _as_text(part.get("response", part.get("result", "")))
                yield {"role": "tool", "tool_call_id": part.get("id") or "", "content": result}
            case "blob" | "uri" if part.get("modality") == "image":
                url = part.get("uri") or f"data:{part.get('mime_type')};base64,{part['content']}"
                converted.setdefault("content", []).append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise BadRow("a message has a part that is no text, image, thought or call of a tool")
    if converted or not parts:
        yield {name: message[name] for name in ("role", "name") if name in message} | converted


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
