"""Describes positions in a rendered prompt without quoting any of its text."""

import json

from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.tokenization.prompts import RenderedRequest
from kvconform.tokenization.rendering import text_parts

_ROLES = ("system", "developer", "user", "assistant", "tool")


def first_difference(first: Tokens, second: Tokens) -> int:
    """Return the first index at which two sequences differ, or else the length of the shorter one."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


def describe_token_position(
    text: RenderedRequest, tokens: Tokens, position: int, tokenizer: Tokenizer
) -> str:
    """Return a phrase that says where a token is in a prompt, such as "in message 2 (user)"."""
    if not (text.chat and isinstance(text.prompt, str)):
        return "in the prompt"
    prompt = text.prompt
    offset = len(tokenizer.text_of(tokens[:position]))
    spans = []
    searched = 0
    for number, message in enumerate(text.chat["messages"], 1):
        calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        for part in filter(None, (part.strip() for part in [*text_parts(message.get("content")), *calls])):
            if (start := prompt.find(part, searched)) >= 0:
                searched = start + len(part)
                role = message["role"] if message["role"] in _ROLES else "another role"
                spans.append((start, searched, f"message {number} ({role})"))
    functions = [tool["function"] for tool in text.chat.get("tools", ())]
    positions = (prompt.find(json.dumps(function["name"])) for function in functions)
    if starts := [start for start in positions if start >= 0]:
        spans.append((min(starts), max(starts) + len(json.dumps(functions[-1])), "the tools"))
    start, end, name = min((span for span in spans if span[1] + 1 >= offset), default=(0, -1, ""))
    if not name:
        return "after the last message"
    if offset < start:
        return f"before {name}"
    return f"in {name}" if offset < end - 1 else f"at the end of {name}"
