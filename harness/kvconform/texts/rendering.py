"""A chat request as the text that vLLM tokenizes. docs/chat.md lists what it adds to the template."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvconform.models.templates import ChatTemplate
from kvconform.support.documents import Document
from kvconform.texts import anthropic
from kvconform.traces.readers.entries import Text
from kvconform.traces.readers.values import BadRow

_TEXT_PARTS = ("text", "input_text", "output_text")
_MARK = "kvconformmark"
_USER = {"role": "user", "content": "x"}
_PASSED_ON = ("documents", "reasoning_effort", "continue_final_message")


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    default_kwargs: Document = field(default_factory=dict)

    def chat_body(self, text: Text) -> Document:
        return anthropic.as_chat(text.body, self.keeps_inline_system) if text.api == "messages" else text.body

    def prompt(self, body: Document) -> str:
        """Of a request to /v1/chat/completions."""
        settings = {
            "add_generation_prompt": body.get("add_generation_prompt", not body.get("continue_final_message"))
        }
        settings |= {name: body[name] for name in _PASSED_ON if name in body}
        tools = [_tool(tool) for tool in body["tools"]] if body.get("tools") else None
        messages = [self._message(message) for message in body["messages"]]
        return self._render(
            messages,
            **self.default_kwargs | body.get("chat_template_kwargs", {}) | settings | {"tools": tools},
        )

    def reply(self, message: Document) -> str:
        """What a model writes to give this message, and no more than the log holds.

        A template may add to a last turn, as Qwen3's adds an empty thought. So unless the message has a
        thought, it is taken as it would stand in a history.
        """
        opening, ending, next_turn = self._around_a_reply
        turn = self._message(message | {"role": "assistant"})
        if not turn.get("reasoning") and "</think>" not in str(turn["content"]):
            earlier = self._render([_USER, turn, _USER])
            if earlier.startswith(opening) and earlier.endswith(next_turn):
                return earlier[len(opening) : len(earlier) - len(next_turn)] + ending
        last = self._render([_USER, turn])
        return last[len(opening) :].rstrip() if last.startswith(opening) else f"{turn['content']}{ending}"

    @cached_property
    def _around_a_reply(self) -> tuple[str, str, str]:
        marked = {"role": "assistant", "content": _MARK}
        opening, _, next_turn = self._render([_USER, marked, _USER]).partition(_MARK)
        return opening, self._render([_USER, marked]).partition(_MARK)[2].rstrip(), next_turn

    @cached_property
    def keeps_inline_system(self) -> bool:
        system = {"role": "system", "content": "x"}
        return self._tried([system, _USER, system, _USER]) is not None

    @cached_property
    def _takes_parts(self) -> bool:
        rendered = self._tried([{"role": "user", "content": [{"type": "text", "text": _MARK}]}]) or ""
        return _MARK in rendered and "'type'" not in rendered

    def _tried(self, messages: list[Document]) -> str | None:
        try:
            return self._render(messages)
        except BadRow:
            return None

    def _message(self, message: Document) -> Document:
        role, texts = message["role"], texts_in(message.get("content"))
        if role == "developer" and "developer" not in self.template.source:
            role = "system"
        if role == "system" and isinstance(message.get("content"), list):
            texts = [text for text in texts if not text.startswith(anthropic.BILLING_HEADER)]
        as_parts = self._takes_parts and role != "tool"
        converted = {
            "role": role,
            "content": [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts),
        }
        converted |= {
            name: message[name] for name in ("name", "tool_call_id") if message.get(name) is not None
        }
        if message.get("tool_calls"):
            converted["tool_calls"] = [
                call
                | {"function": {"name": call["function"]["name"], "arguments": anthropic.arguments_of(call)}}
                for call in message["tool_calls"]
            ]
        if (thought := message.get("reasoning") or message.get("reasoning_content")) and role == "assistant":
            converted |= {"reasoning": thought, "reasoning_content": thought}
        return converted

    def _render(self, messages: list[Document], **settings: Any) -> str:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = self.template.special_tokens | settings | {"chat_template": self.template.source}
        try:
            return str(render_jinja_template([messages], **arguments)[0][0])
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {str(error)[:200]}") from None


def texts_in(content: Any) -> list[str]:
    parts = [content] if isinstance(content, str) else content or []
    if any(not isinstance(part, str) and part.get("type", "text") not in _TEXT_PARTS for part in parts):
        raise BadRow("it holds an image or another part that is no text, and their tokens are not modelled")
    return [part if isinstance(part, str) else part["text"] for part in parts]


def _tool(tool: Document) -> Document:
    """vLLM passes tools through a type of its own, which orders and fills their keys."""
    stated = tool["function"]
    function = {
        "name": stated["name"],
        "description": stated.get("description"),
        "parameters": stated.get("parameters"),
    }
    function |= {name: stated[name] for name in ("strict", "defer_loading") if stated.get(name) is not None}
    return {"type": "function", "function": function}
