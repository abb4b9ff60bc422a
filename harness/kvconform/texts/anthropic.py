"""Anthropic's messages as OpenAI's, in the way that vLLM converts them, and back."""

import json
from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document

BILLING_HEADER = "x-anthropic-billing-header"  # it differs in each request, so vLLM leaves it out


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [block.get("text") or "" for block in content]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def as_chat_messages(message: Document) -> Iterator[Document]:
    """A tool's result is a message of its own."""
    role, content = message["role"], message["content"]
    if role == "system":
        yield from [{"role": role, "content": text}] if (text := _system_text(content)) else ()
        return
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    converted: Document = {"role": role}
    for block in content:
        match block["type"]:
            case "tool_result":
                yield {
                    "role": "tool",
                    "tool_call_id": block.get("tool_use_id", ""),
                    "content": block.get("content", ""),
                }
            case "tool_use":
                function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
                call = {"id": block.get("id", ""), "type": "function", "function": function}
                converted.setdefault("tool_calls", []).append(call)
            case "thinking":
                converted["reasoning"] = converted.get("reasoning", "") + block["thinking"]
            case kind if kind != "redacted_thinking" and (kind != "text" or block["text"]):
                converted.setdefault("content", []).append(block)
    if role != "user" or "content" in converted:
        yield converted


def as_chat(body: Document, keeps_inline_system: bool) -> Document:
    """Where the template takes only a first system message, vLLM moves the later ones into it."""
    system, messages = body.get("system") or "", body["messages"]
    system = system if isinstance(system, str) else _system_text(system)
    if not keeps_inline_system:
        system += "".join(_system_text(one["content"]) for one in messages if one["role"] == "system")
        messages = [one for one in messages if one["role"] != "system"]
    first = [{"role": "system", "content": system}] if system else []
    tools = [
        {
            "type": "function",
            "function": {key: tool[key] for key in tool if key != "input_schema"}
            | {"parameters": tool.get("input_schema")},
        }
        for tool in body.get("tools", ())
    ]
    rest = {key: value for key, value in body.items() if key != "system"}
    converted = [chat for message in messages for chat in as_chat_messages(message)]
    return rest | {"messages": first + converted} | ({"tools": tools} if tools else {})


def _blocks(content: Any) -> list[Document]:
    return (
        [{"type": "text", "text": content}] * bool(content)
        if isinstance(content, str | None)
        else list(content)
    )


def as_message(message: Document) -> Document:
    role, content = message["role"], message.get("content")
    if role == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message.get("tool_call_id", ""),
            "content": content or "",
        }
        return {"role": "user", "content": [result]}
    thought = message.get("reasoning") or message.get("reasoning_content")
    calls = [
        {
            "type": "tool_use",
            "id": call.get("id", "call"),
            "name": call["function"]["name"],
            "input": arguments_of(call),
        }
        for call in message.get("tool_calls") or ()
    ]
    if thought or calls:
        content = (
            [{"type": "thinking", "thinking": thought, "signature": ""}] * bool(thought)
            + _blocks(content)
            + calls
        )
    return {"role": "system" if role == "developer" else role, "content": content or ""}


def arguments_of(call: Document) -> Any:
    """vLLM parses them, and takes what is no JSON object for none."""
    arguments = call["function"].get("arguments")
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {}


def as_messages(body: Document) -> Document:
    messages = list(map(as_message, body["messages"]))
    system = {"system": messages.pop(0)["content"]} if messages[0]["role"] == "system" else {}
    functions = (tool["function"] for tool in body.get("tools", ()))
    tools = [
        {key: one[key] for key in one if key != "parameters"}
        | {"input_schema": one.get("parameters") or {"type": "object"}}
        for one in functions
    ]
    kept = {key: body[key] for key in ("chat_template_kwargs", "cache_salt") if key in body}
    return kept | system | {"messages": messages} | ({"tools": tools} if tools else {})
