"""A chat request as the text that vLLM tokenizes.

docs/guides/your-logs.md lists what it adds to the template.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvconform.errors import InputError
from kvconform.models.templates import ChatTemplate
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.tokenization import anthropic, responses
from kvconform.tokenization.budget import TemplateBudgetExceeded, within_budget
from kvconform.tokenization.images import Image, image_in
from kvconform.traces.readers.entries import RequestText
from kvconform.traces.readers.logs.messages import WAY_FORWARD
from kvconform.traces.readers.values import BadRow, unsupported

_TEXT_OF = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "thinking": "thinking",
    "refusal": "refusal",
    "tool_reference": "name",
}
_MARK = "kvconformmark"
_USER = {"role": "user", "content": "x"}
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}
_PASSED_ON = ("documents", "continue_final_message")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class RenderSettings:
    """Of a server, as far as they change a prompt."""

    template_kwargs: Document = field(default_factory=dict)
    effort_map: Document = field(default_factory=dict)
    effort_without_thinking: str = "auto"
    content_format: str = "auto"
    excludes_unwanted_tools: bool = False


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    settings: RenderSettings = field(default_factory=RenderSettings)

    def chat_body(self, text: RequestText) -> Document:
        if text.api == "messages":
            return anthropic.as_chat(text.body, self.keeps_inline_system, self._effort_without_thinking)
        return responses.as_chat(text.body, text.earlier) if text.api == "responses" else text.body

    def prompt(self, body: Document) -> str:
        """Of a request to /v1/chat/completions."""
        return self.with_images(body)[0]

    def with_images(self, body: Document) -> tuple[str, list[Image]]:
        """Each has its mark in the prompt."""
        is_unwanted = body.get("tool_choice") == "none" and self.settings.excludes_unwanted_tools
        tools = [_tool(tool) for tool in body["tools"]] if body.get("tools") and not is_unwanted else None
        images = [
            image_in(part, body.get("mm_processor_kwargs") or {})
            for message in body["messages"]
            if isinstance(message.get("content"), list)
            for part in message["content"]
            if _kind(part) == "image_url"
        ]
        messages = [self._message(message) for message in body["messages"]]
        for role in {message["role"] for message in messages} - _USUAL_ROLES:
            self._refuse_if_skipped(role)
        if not self._knows_developers and any(message["role"] == "developer" for message in messages):
            messages = _with_one_system_message(messages)
        prompt = self._render(messages, **self._template_kwargs(body) | {"tools": tools})
        if not images:
            return prompt, images
        first, *others = prompt.split(self.placeholder or _MARK)
        if len(others) != len(images):
            raise BadRow("the chat template does not place each of its images once")
        return first + "".join(image.mark + text for image, text in zip(images, others, strict=True)), images

    def _refuse_if_skipped(self, role: str) -> None:
        """Many templates pass over a role that they do not know, which would shorten the prompt."""
        rendered = self._tried([_USER, self._message({"role": role, "content": _MARK})])
        if rendered is not None and _MARK not in rendered:
            name = f"the role {role}" if re.fullmatch(r"[\w.-]{1,30}", str(role)) else "a role"
            raise BadRow(f"a message has {name}, which the chat template leaves out. {WAY_FORWARD}")

    def _template_kwargs(self, body: Document) -> Document:
        own, defaults = dict(body.get("chat_template_kwargs") or {}), self.settings.template_kwargs
        if effort := body.get("reasoning_effort"):
            own["reasoning_effort"] = effort = self.settings.effort_map.get(effort, effort)
            own.setdefault("enable_thinking", effort != "none")
        own["add_generation_prompt"] = body.get(
            "add_generation_prompt", not body.get("continue_final_message")
        )
        own |= {name: body[name] for name in _PASSED_ON if name in body}
        return defaults | {
            name: value for name, value in own.items() if not (defaults and value in (None, "auto"))
        }

    def reply(self, message: Document) -> str:
        """What a model writes to give this message, and no more than the log holds.

        A template may add to a last turn, as Qwen3's adds an empty thought. So unless the message has a
        thought, it is taken as it would stand in a history.
        """
        content = message.get("content")
        if message.get("tool_calls") and isinstance(content, str) and content.rstrip() not in ("", content):
            # A parser has left the space before the call in the text, and a template adds its own.
            before, _, call = self.reply(message | {"content": _MARK}).partition(_MARK)
            return before + content + call.lstrip()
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
        marked = self._message({"role": "assistant", "content": _MARK})
        opening, _, next_turn = self._render([_USER, marked, _USER]).partition(_MARK)
        return opening, self._render([_USER, marked]).partition(_MARK)[2].rstrip(), next_turn

    @cached_property
    def keeps_inline_system(self) -> bool:
        system = {"role": "system", "content": "x"}
        return self._tried([system, _USER, system, _USER]) is not None

    @cached_property
    def _knows_developers(self) -> bool:
        return bool(re.search("""(["'])developer\\1""", self.template.source))

    @cached_property
    def _effort_without_thinking(self) -> str:
        """vLLM takes `low` where the template refuses `none`, or cannot tell it from an effort."""
        if self.settings.effort_without_thinking != "auto":
            return self.settings.effort_without_thinking
        none, *others = (
            self._tried([_USER], **self._template_kwargs({"reasoning_effort": effort}))
            for effort in ("none", *_EFFORTS)
        )
        return "low" if none is None or none in others else "none"

    @cached_property
    def _takes_parts(self) -> bool:
        if self.settings.content_format != "auto":
            return self.settings.content_format == "openai"
        rendered = self._tried([{"role": "user", "content": [{"type": "text", "text": _MARK}]}]) or ""
        return _MARK in rendered and "'type'" not in rendered

    @cached_property
    def placeholder(self) -> str | None:
        """The token that a server repeats for an image. A template may put one more on each side."""
        text = {"type": "text", "text": "x"}
        plain, shown = (
            self._tried([{"role": "user", "content": parts}]) or ""
            for parts in ([text], [{"type": "image"}, text])
        )
        added = list(Counter(_SPECIAL_TOKEN.findall(shown)) - Counter(_SPECIAL_TOKEN.findall(plain)))
        return added[len(added) // 2] if added and self._takes_parts else None

    def _tried(self, messages: list[Document], **settings: Any) -> str | None:
        try:
            return self._render(messages, **settings)
        except BadRow:
            return None

    def _content(self, role: str, content: Any) -> str | list[Document]:
        parts = list(map(_part, [content] if isinstance(content, str) else content or []))
        if role == "system":
            parts = [part for part in map(_without_billing_header, parts) if part]
        has_only_text = all(part["type"] == "text" for part in parts)
        if self._takes_parts and (role != "tool" or not has_only_text):
            return (
                parts
                if self.placeholder
                else [_part(_MARK) if part["type"] == "image" else part for part in parts]
            )
        images = [self.placeholder or _MARK for part in parts if part["type"] == "image"]
        return "\n".join([*images, *filter(None, (part.get("text", part.get("name")) for part in parts))])

    def _message(self, message: Document) -> Document:
        role, content = message["role"], message.get("content")
        if not content and message.get("refusal"):
            content = message["refusal"]
        is_plain = isinstance(content, str) and role != "system" and not self._takes_parts
        converted = {"role": role, "content": content if is_plain else self._content(role, content)}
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
        seconds = limits.TEMPLATE_SECONDS + len(messages) * limits.TEMPLATE_SECONDS_PER_MESSAGE
        try:
            rendered = within_budget(
                lambda: render_jinja_template([messages], **arguments), seconds, limits.TEMPLATE_BYTES
            )
        except TemplateBudgetExceeded as error:
            raise InputError(
                f"{self.template.origin}: the chat template is over the limit of {error} for one prompt. "
                "Look in it for a loop or a value that grows without end, or name another template with "
                "--chat-template FILE, or chat_template in a case."
            ) from None
        except RecursionError:
            raise BadRow(
                "the chat template calls itself without end, or the request nests too deeply"
            ) from None
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise BadRow(f"the chat template refuses it: {str(error)[:200]}") from None
        return str(rendered[0][0])


def _kind(part: str | Document) -> str:
    return (
        "text" if isinstance(part, str) else part.get("type", "image_url" if "image_url" in part else "text")
    )


def _part(part: str | Document) -> Document:
    """As a template gets it."""
    if (kind := _kind(part)) == "image_url":
        return {"type": "image"}
    if kind not in _TEXT_OF:
        raise unsupported("a part", kind)
    text = part if isinstance(part, str) else part[_TEXT_OF[kind]]
    return {"type": kind, "name": text} if kind == "tool_reference" else {"type": "text", "text": text}


def _without_billing_header(part: Document) -> Document | None:
    if not part.get("text", "").startswith(anthropic.BILLING_HEADER):
        return part
    return _part(rest) if (rest := part["text"].partition("\n")[2]) else None


def _with_one_system_message(messages: list[Document]) -> list[Document]:
    """A developer's message makes vLLM merge them all at the top, so the prefix breaks there."""
    system = [one for one in messages if one["role"] in ("system", "developer")]
    others = [one for one in messages if one["role"] not in ("system", "developer")]
    if system == messages[:1]:
        return [system[0] | {"role": "system"}, *others]
    texts = ("\n".join(texts_in(one["content"])) for one in system)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def texts_in(content: Any) -> list[str]:
    parts = [content] if isinstance(content, str) else content or []
    return [_part(part)["text"] for part in parts if _TEXT_OF.get(_kind(part)) == "text"]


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
