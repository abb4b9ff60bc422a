"""Conversion of logged messages to the form that the APIs accept.

A message that would lose content in the conversion is refused.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs.shapes import decode_json, normalize_fields, normalize_name, object_in
from kvconform.traces.readers.values import BadRow

_CONTENT_FIELDS = ("content", "tool_calls", "reasoning", "reasoning_content", "refusal")
_KNOWN_FIELDS = {*_CONTENT_FIELDS, "role", "name", "tool_call_id"}
_NEVER_CONTENT = {
    *("id", "type", "status", "index", "model", "timestamp", "createdat", "weight"),
    *(
        "finishreason",
        "cachecontrol",
        "toolname",
        "metadata",
        "responsemetadata",
        "additionalkwargs",
        "providerspecificfields",
    ),
}
_TOOL_CALL_PREFIXES = ("toolcalls", "functioncall", "toolinvocations")
MEDIA = ("image", "images", "video", "videos", "audios")
"""Fields in which datasets and other APIs keep media beside the text."""
_API_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
BAD_REQUEST_ADVICE = (
    "Log the request as it was sent, or point at a field that has it with --trace-field request=PATH. "
    "To leave such rows out, give --skip-bad-rows."
)


def with_api_roles(messages: list[Any]) -> list[Any]:
    """Return the messages with framework and dataset roles, such as "human", replaced by the API's roles."""

    def rename_role(message: Any) -> Any:
        role = message.get("role") if isinstance(message, dict) else None
        if role in ("user", "assistant", "tool", "system") or str(role).lower() not in _API_ROLES:
            return message
        return message | {"role": _API_ROLES[str(role).lower()]}

    return list(map(rename_role, messages))


def tool_call(call_id: Any, name: Any, arguments: Any) -> Document:
    """Return a tool call in the form of the chat completions API."""
    if not name:
        raise BadRow(f"a tool call has no name. {BAD_REQUEST_ADVICE}")
    function = {"name": name, "arguments": _as_text(arguments or {})}
    return {"id": call_id or "", "type": "function", "function": function}


def normalize_messages(messages: list[Document]) -> list[Document]:
    """Return the messages with their content in the API's fields. Raises BadRow if content would be lost."""
    converted = []
    for message in messages:
        is_plain = message.keys() <= _KNOWN_FIELDS and isinstance(message.get("content"), str | list)
        if is_plain or "role" not in message:  # An item of /v1/responses may have no role.
            converted.append(message)
        elif "parts" in message and not message.get("content"):
            converted.extend(_convert_parts(message))
        else:
            # LangChain keeps a message's tool calls and reasoning apart from its other fields.
            extra_fields = {
                name: value for name, value in object_in(message.get("additional_kwargs")).items() if value
            }
            converted.append(
                _validate_message(
                    message | extra_fields | {"additional_kwargs": None} if extra_fields else message
                )
            )
    return converted


def _validate_message(message: Document) -> Document:
    """Return the message, or raise BadRow if its content is missing or is in a field that is not read."""
    content = message.get("content")
    if not isinstance(content, str | list | None):
        raise BadRow(f"the content of a message is neither a text nor a list of parts. {BAD_REQUEST_ADVICE}")
    is_empty = not any(map(message.get, _CONTENT_FIELDS))
    for name in sorted(message.keys() - _KNOWN_FIELDS):
        normalized = normalize_name(name)
        value = message[name]
        is_a_call = normalized.startswith(_TOOL_CALL_PREFIXES) and not (
            message.get("tool_calls") or isinstance(content, list)
        )
        if value and (is_a_call or normalized in MEDIA or (is_empty and normalized not in _NEVER_CONTENT)):
            field = f"its field {name}" if re.fullmatch(r"[\w.]{1,40}", name) else "another field"
            raise BadRow(
                f"a message has content in {field}, which kvconform cannot read. {BAD_REQUEST_ADVICE}"
            )
    may_be_null = message["role"] == "tool" or (message["role"] == "assistant" and "content" in message)
    if is_empty and content is None and not may_be_null:
        raise BadRow(f"a message has no content, so the log has not kept it. {BAD_REQUEST_ADVICE}")
    return message


def _convert_parts(message: Document) -> Iterator[Document]:
    """Convert a message with OpenTelemetry or Gemini `parts`. Each tool result becomes a separate message."""
    converted: Document = {}
    parts = decode_json(message["parts"])
    for part in map(_with_type, [parts] if isinstance(parts, str) else parts):
        match part["type"]:
            case "text":
                converted.setdefault("content", []).append({"type": "text", "text": _text_of(part)})
            case "reasoning" | "thinking":
                converted["reasoning"] = converted.get("reasoning", "") + _text_of(part)
            case "tool_call":
                call = tool_call(part.get("id"), part["name"], part.get("arguments", part.get("args")))
                converted.setdefault("tool_calls", []).append(call)
            case "tool_call_response" if part.keys() & {"response", "result"}:
                result = _as_text(part.get("response", part.get("result")))
                yield {"role": "tool", "tool_call_id": part.get("id") or "", "content": result}
            case "blob" | "uri" if part.get("modality") == "image":
                url = part.get("uri") or f"data:{part.get('mime_type')};base64,{part['content']}"
                converted.setdefault("content", []).append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise BadRow(
                    "a message has a part that is not text, an image, reasoning or a tool call. "
                    + BAD_REQUEST_ADVICE
                )
    if converted or not parts:
        identity = {name: message[name] for name in ("role", "name", "tool_call_id") if name in message}
        calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
        yield from with_api_roles([identity | calls | converted])


def _with_type(part: Any) -> Document:
    """Return a message part with a `type`. Gemini's parts have none, so it is inferred from their field."""
    if isinstance(part, str):
        return {"type": "text", "content": part}
    if "type" in part:
        return dict(part)
    fields = normalize_fields(part)
    if "functioncall" in fields:
        return {**fields["functioncall"], "type": "tool_call"}
    if "functionresponse" in fields:
        return {**fields["functionresponse"], "type": "tool_call_response"}
    if isinstance(part.get("text"), str):
        return {"type": "reasoning" if part.get("thought") else "text", "content": part["text"]}
    return {"type": None}


def _text_of(part: Document) -> str:
    text = part.get("content", part.get("text"))
    if not isinstance(text, str):
        raise BadRow(f"a part of a message has no text, so the log has not kept it. {BAD_REQUEST_ADVICE}")
    return text


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
