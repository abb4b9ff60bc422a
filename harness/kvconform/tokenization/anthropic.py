"""Anthropic's messages as OpenAI's, in the way that vLLM converts them, and back."""

import json
from collections.abc import Iterator
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.values import unsupported

BILLING_HEADER = "x-anthropic-billing-header"  # it differs in each request, so vLLM leaves it out


def _system_text(content: Any) -> str:
    for block in () if isinstance(content, str) else content:
        if block.get("type", "text") != "text":
            raise unsupported("a system block", block["type"])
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
                yield from _result(block)
            case "image":
                converted.setdefault("content", []).append(_image(block))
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


def _image(block: Document) -> Document:
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _result(block: Document) -> Iterator[Document]:
    """Its references to tools come before its text, and its images in a user's message after it."""
    parts = _blocks(block.get("content"))
    text = "\n".join(part.get("text", "") for part in parts if part["type"] == "text")
    references = [
        {"type": "tool_reference", "name": part.get("tool_name") or part["name"]}
        for part in parts
        if part["type"] == "tool_reference"
    ]
    content = references + _blocks(text) if references else text
    yield {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": content}
    if images := [_image(part) for part in parts if part["type"] == "image"]:
        yield {"role": "user", "content": images}


def as_chat(body: Document, keeps_inline_system: bool, effort_without_thinking: str) -> Document:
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
    rest = {key: body[key] for key in body.keys() & {"chat_template_kwargs"}}
    if body.get("thinking", {}).get("type") in ("disabled", "between_tools"):
        rest["reasoning_effort"] = effort_without_thinking
    elif effort := body.get("output_config", {}).get("effort") or body.get("reasoning_effort"):
        rest["reasoning_effort"] = effort
    if wants_no_tool(body):
        rest["tool_choice"] = "none"
    converted = [chat for message in messages for chat in as_chat_messages(message)]
    return rest | {"messages": first + converted} | ({"tools": tools} if tools else {})


def wants_no_tool(body: Document) -> bool:
    """In any of the APIs."""
    return body.get("tool_choice") in ("none", {"type": "none"})


def _blocks(content: Any) -> list[Document]:
    return (
        [{"type": "text", "text": content}] * bool(content)
        if isinstance(content, str | None)
        else list(content)
    )


def _as_a_block(part: Document) -> Document:
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "tool_name": part["name"]}
    if part["type"] != "image_url":
        return part
    return {"type": "image", "source": {"type": "url", "url": part["image_url"]["url"]}}


def as_message(message: Document) -> Document:
    role, content = message["role"], message.get("content")
    if isinstance(content, list):
        content = list(map(_as_a_block, content))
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
    kept = {key: body[key] for key in body.keys() & {"chat_template_kwargs"}}
    if effort := body.get("reasoning_effort"):
        kept |= (
            {"thinking": {"type": "disabled"}} if effort == "none" else {"output_config": {"effort": effort}}
        )
    if wants_no_tool(body):
        kept["tool_choice"] = {"type": "none"}
    return kept | system | {"messages": messages} | ({"tools": tools} if tools else {})
