"""Converts /v1/responses requests to chat requests the way that vLLM does, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.entries import RequestText
from kvconform.traces.readers.values import unsupported_type_error

# Besides functions, vLLM puts only these types of tool into the prompt. kvconform cannot render them.
_UNSUPPORTED_TOOL_TYPES = ("custom", "namespace", "tool_search")
_SHARED_WITH_CHAT = ("chat_template_kwargs", "mm_processor_kwargs", "tool_choice")


def as_chat(body: Document, earlier: Sequence[RequestText] = ()) -> Document:
    """Return the chat request that vLLM makes of a /v1/responses request and its `earlier` turns.

    From an earlier turn, vLLM keeps the input without its system messages, and the text of the output.
    """
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for turn in earlier:
        messages += [message for message in messages_of(turn.body["input"]) if message["role"] != "system"]
        messages += [{"role": "assistant", "content": text} for text in _texts_of(turn.reply)]
    chat = {name: body[name] for name in _SHARED_WITH_CHAT if name in body}
    chat["messages"] = messages + messages_of(body["input"])
    for tool in body.get("tools", ()):
        if tool["type"] in _UNSUPPORTED_TOOL_TYPES:
            raise unsupported_type_error("a tool", tool["type"])
    last = body["input"][-1] if body["input"] and isinstance(body["input"], list) else {}
    settings = {
        "tools": [
            {
                "type": "function",
                "function": tool.get("function") or {key: tool[key] for key in tool if key != "type"},
            }
            for tool in body.get("tools", ())
            if tool["type"] == "function"
        ],
        "reasoning_effort": body.get("reasoning", {}).get("effort"),
        "truncate_prompt_tokens": -1 if body.get("truncation") == "auto" else None,
    }
    if last.get("status") in ("in_progress", "incomplete") and chat["messages"][-1]["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat | {name: value for name, value in settings.items() if value}


def _texts_of(reply: Any) -> list[str]:
    """Return the texts of a logged reply, without its reasoning and tool calls."""
    if isinstance(reply, str) or "output" not in reply:  # A gateway has converted the reply.
        return list(filter(None, [reply if isinstance(reply, str) else _first_text(reply.get("content"))]))
    return [part["text"] for item in reply["output"] if item["type"] == "message" for part in item["content"]]


def _first_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    text: str = content[0].get("text", "") if content else ""
    return text


def messages_of(items: str | list[Document]) -> list[Document]:
    """Return the items of a /v1/responses input as chat messages.

    An assistant's reasoning, text and tool calls are separate items, which are merged into one message.
    """
    messages: list[Document] = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        message = _message(item)
        last = messages[-1] if messages else {}
        key = next(reversed(message))
        if not message["role"] == last.get("role") == "assistant":
            messages.append(message)
        elif key == "tool_calls":
            last.setdefault(key, []).extend(message[key])
        elif key in last:
            messages.append(message)
        else:
            last[key] = message[key]
    return messages


def _message(item: Document) -> Document:
    """Return one item of a /v1/responses input as a chat message."""
    match item.get("type") or "message":
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            return {
                "role": "assistant",
                "tool_calls": [{"id": item["call_id"], "type": "function", "function": function}],
            }
        case "function_call_output":
            return {
                "role": "tool",
                "tool_call_id": item["call_id"],
                "content": _as_chat_parts(item["output"]),
            }
        case "reasoning":
            return {"role": "assistant", "reasoning": _first_text(item.get("content") or item.get("summary"))}
        case "message" if item["role"] == "assistant":
            return {"role": "assistant", "content": _first_text(item.get("content"))}
        case "message":
            return {"role": item["role"], "content": _as_chat_parts(item["content"])}
    raise unsupported_type_error("an item", item["type"])


def _as_chat_parts(content: Any) -> Any:
    def convert(part: Document) -> Document:
        if part["type"] == "input_image":
            return {"type": "image_url", "image_url": {"url": part.get("image_url") or part["file_id"]}}
        return {"type": "text", "text": part["text"]} if part["type"].endswith("_text") else part

    return content if isinstance(content, str) else list(map(convert, content))


def as_responses(body: Document) -> Document:
    """Return a chat request as a /v1/responses request."""
    converted = {name: body[name] for name in _SHARED_WITH_CHAT if name in body}
    converted["input"] = [item for message in body["messages"] for item in _items(message)]
    if body.get("tools"):
        converted["tools"] = [{"type": "function"} | tool["function"] for tool in body["tools"]]
    return converted | (
        {"reasoning": {"effort": body["reasoning_effort"]}} if "reasoning_effort" in body else {}
    )


def _items(message: Document) -> Iterator[Document]:
    """Yield the /v1/responses input items for one chat message."""
    role, content = message["role"], message.get("content")
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
    if isinstance(content, list):
        content = (
            "\n".join(part["text"] for part in content) if role == "assistant" else list(map(_part, content))
        )
    if role == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message.get("tool_call_id", ""),
            "output": content or "",
        }
    elif content or not message.get("tool_calls"):
        yield {"role": role, "content": content or ""}
    for call in message.get("tool_calls") or ():
        function = call["function"]
        yield {
            "type": "function_call",
            "call_id": call.get("id") or "call",
            "name": function["name"],
            "arguments": function.get("arguments") or "{}",
        }


def _part(part: Document) -> Document:
    """Return a part of a chat message as a /v1/responses content part."""
    if part["type"] == "image_url":
        return {"type": "input_image", "detail": "auto", "image_url": part["image_url"]["url"]}
    return {"type": "input_text", "text": part["text"]}
