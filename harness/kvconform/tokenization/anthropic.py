"""Converts /v1/messages (Anthropic) requests to chat requests the way that vLLM does, and back."""

import json
from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import unsupported_type_error

# This header differs in each request, so vLLM leaves it out of the prompt.
BILLING_HEADER = "x-anthropic-billing-header"


def _system_text(content: Any) -> str:
    """Return the text of a system prompt, without Anthropic's billing header."""
    for block in () if isinstance(content, str) else content:
        if block.get("type", "text") != "text":
            raise unsupported_type_error("a system block", block["type"])
    texts = [content] if isinstance(content, str) else [block.get("text") or "" for block in content]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def as_chat_messages(message: Document) -> Iterator[Document]:
    """Yield the chat messages for one Anthropic message. Each tool result becomes a separate message."""
    role, content = message["role"], message["content"]
    if role == "system":
        if text := _system_text(content):
            yield {"role": role, "content": text}
        return
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    converted: Document = {"role": role}
    for block in content:
        match block["type"]:
            case "tool_result":
                yield from _tool_result_messages(block)
            case "image":
                converted.setdefault("content", []).append(_image_part(block))
            case "tool_use":
                function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
                call = {"id": block.get("id", ""), "type": "function", "function": function}
                converted.setdefault("tool_calls", []).append(call)
            case "thinking":
                converted["reasoning"] = converted.get("reasoning", "") + block["thinking"]
            case kind if kind not in ("redacted_thinking", "tool_reference") and (
                kind != "text" or block["text"]
            ):
                converted.setdefault("content", []).append(block)
    if role != "user" or "content" in converted:
        yield converted


def _image_part(block: Document) -> Document:
    """Return an Anthropic image block as a chat `image_url` part."""
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_result_messages(block: Document) -> Iterator[Document]:
    """Yield the chat messages for a `tool_result` block.

    Its tool references come before its text, and its images follow in a user message.
    """
    parts = _blocks(block.get("content"))
    text = "\n".join(part.get("text", "") for part in parts if part["type"] == "text")
    references = [
        {"type": "tool_reference", "name": part.get("tool_name") or part["name"]}
        for part in parts
        if part["type"] == "tool_reference"
    ]
    content = references + _blocks(text) if references else text
    yield {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": content}
    if images := [_image_part(part) for part in parts if part["type"] == "image"]:
        yield {"role": "user", "content": images}


def as_chat(body: Document, keeps_inline_system: bool, effort_without_thinking: str) -> Document:
    """Return the chat request that vLLM makes of a /v1/messages request.

    If the template takes a system message only at the start, vLLM moves the later ones into the first.
    """
    system, messages = body.get("system") or "", body["messages"]
    system = system if isinstance(system, str) else _system_text(system)
    if not keeps_inline_system:
        system += "".join(
            _system_text(message["content"]) for message in messages if message["role"] == "system"
        )
        messages = [message for message in messages if message["role"] != "system"]
    first = [{"role": "system", "content": system}] if system else []
    tools = [
        {
            "type": "function",
            "function": {key: tool[key] for key in tool if key != "input_schema"}
            | {"parameters": tool.get("input_schema")},
        }
        for tool in body.get("tools", ())
    ]
    settings = {key: body[key] for key in body.keys() & {"chat_template_kwargs"}}
    if body.get("thinking", {}).get("type") in ("disabled", "between_tools"):
        settings["reasoning_effort"] = effort_without_thinking
    elif effort := body.get("output_config", {}).get("effort") or body.get("reasoning_effort"):
        settings["reasoning_effort"] = effort
    if wants_no_tool(body):
        settings["tool_choice"] = "none"
    converted = [chat for message in messages for chat in as_chat_messages(message)]
    return settings | {"messages": first + converted} | ({"tools": tools} if tools else {})


def wants_no_tool(body: Document) -> bool:
    """Return whether a request in any of the APIs sets `tool_choice` to none."""
    return body.get("tool_choice") in ("none", {"type": "none"})


def _blocks(content: Any) -> list[Document]:
    """Return a message's content as a list of blocks."""
    if isinstance(content, str | None):
        return [{"type": "text", "text": content}] if content else []
    return list(content)


def _as_block(part: Document) -> Document:
    """Return a part of a chat message as an Anthropic content block."""
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "tool_name": part["name"]}
    if part["type"] != "image_url":
        return part
    return {"type": "image", "source": {"type": "url", "url": part["image_url"]["url"]}}


def as_message(message: Document) -> Document:
    """Return a chat message as an Anthropic message."""
    role, content = message["role"], message.get("content")
    if isinstance(content, list):
        content = list(map(_as_block, content))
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
        thinking = [{"type": "thinking", "thinking": thought, "signature": ""}] if thought else []
        content = [*thinking, *_blocks(content), *calls]
    return {"role": "system" if role == "developer" else role, "content": content or ""}


def arguments_of(call: Document) -> Any:
    """Return a tool call's parsed arguments. Like vLLM, it gives {} for anything but a JSON object."""
    arguments = call["function"].get("arguments")
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {}


def as_messages(body: Document) -> Document:
    """Return a chat request as a /v1/messages request."""
    messages = list(map(as_message, body["messages"]))
    system = {"system": messages.pop(0)["content"]} if messages[0]["role"] == "system" else {}
    functions = (tool["function"] for tool in body.get("tools", ()))
    tools = [
        {key: function[key] for key in function if key != "parameters"}
        | {"input_schema": function.get("parameters") or {"type": "object"}}
        for function in functions
    ]
    settings = {key: body[key] for key in body.keys() & {"chat_template_kwargs"}}
    if effort := body.get("reasoning_effort"):
        settings |= (
            {"thinking": {"type": "disabled"}} if effort == "none" else {"output_config": {"effort": effort}}
        )
    if wants_no_tool(body):
        settings["tool_choice"] = {"type": "none"}
    return settings | system | {"messages": messages} | ({"tools": tools} if tools else {})
