"""Names for places in a rendered prompt. They hold none of its text."""

import json

from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.tokenization.prompts import RenderedRequest
from kvconform.tokenization.rendering import texts_in

_ROLES = ("system", "developer", "user", "assistant", "tool")


def first_difference(one: str | Tokens, other: str | Tokens) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def place_of_token(text: RenderedRequest, tokens: Tokens, position: int, tokenizer: Tokenizer) -> str:
    if not (text.chat and isinstance(text.prompt, str)):
        return "in the prompt"
    prompt, offset = text.prompt, len(tokenizer.text_of(tokens[:position]))
    spans, searched = [], 0
    for number, message in enumerate(text.chat["messages"], 1):
        calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        for part in filter(None, (part.strip() for part in [*texts_in(message.get("content")), *calls])):
            if (start := prompt.find(part, searched)) >= 0:
                searched = start + len(part)
                role = message["role"] if message["role"] in _ROLES else "another role"
                spans.append((start, searched, f"message {number} ({role})"))
    functions = [tool["function"] for tool in text.chat.get("tools", ())]
    if starts := [start for one in functions if (start := prompt.find(json.dumps(one["name"]))) >= 0]:
        spans.append((min(starts), max(starts) + len(json.dumps(functions[-1])), "the tools"))
    start, end, name = min((span for span in spans if span[1] + 1 >= offset), default=(0, -1, ""))
    if not name:
        return "after the last message"
    return (
        f"before {name}" if offset < start else f"in {name}" if offset < end - 1 else f"at the end of {name}"
    )
