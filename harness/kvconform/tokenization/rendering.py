"""Renders a chat request as the text that vLLM tokenizes.

docs/guides/your-logs.md lists what vLLM does beyond a plain call of the chat template.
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
from kvconform.tokenization.images import Image, parse_image
from kvconform.traces.readers.entries import RequestText
from kvconform.traces.readers.logs.messages import BAD_REQUEST_ADVICE
from kvconform.traces.readers.values import BadRow, unsupported_type_error

_TEXT_KEY_BY_TYPE = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "thinking": "thinking",
    "refusal": "refusal",
    "tool_reference": "name",
}
_MARK = "kvconformmark"
_USER = {"role": "user", "content": "x"}
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}
_FORWARDED_FIELDS = ("documents", "continue_final_message")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class RenderSettings:
    """The settings of a vLLM server that change how it renders a prompt."""

    template_kwargs: Document = field(default_factory=dict)
    effort_map: Document = field(default_factory=dict)
    effort_without_thinking: str = "auto"
    content_format: str = "auto"
    excludes_unwanted_tools: bool = False


@dataclass(frozen=True)
class Renderer:
    """Applies a chat template to requests the way that vLLM does."""

    template: ChatTemplate
    settings: RenderSettings = field(default_factory=RenderSettings)

    def chat_body(self, text: RequestText) -> Document:
        """Return a request in any of the chat APIs as a body for /v1/chat/completions."""
        if text.api == "messages":
            return anthropic.as_chat(text.body, self.keeps_inline_system, self._effort_without_thinking)
        return responses.as_chat(text.body, text.earlier_turns) if text.api == "responses" else text.body

    def prompt(self, body: Document) -> str:
        """Return the prompt of a request to /v1/chat/completions."""
        return self.prompt_and_images(body)[0]

    def prompt_and_images(self, body: Document) -> tuple[str, list[Image]]:
        """Return a chat request's prompt and its images. The prompt has each image's marker in its place."""
        is_unwanted = body.get("tool_choice") == "none" and self.settings.excludes_unwanted_tools
        tools = (
            [_convert_tool(tool) for tool in body["tools"]] if body.get("tools") and not is_unwanted else None
        )
        images = [
            parse_image(part, body.get("mm_processor_kwargs") or {})
            for message in body["messages"]
            if isinstance(message.get("content"), list)
            for part in message["content"]
            if _part_type(part) == "image_url"
        ]
        messages = [self._convert_message(message) for message in body["messages"]]
        for role in {message["role"] for message in messages} - _USUAL_ROLES:
            self._refuse_if_skipped(role)
        if not self._has_developer_role and any(message["role"] == "developer" for message in messages):
            messages = _merge_system_messages(messages)
        prompt = self._render(messages, **self._template_kwargs(body) | {"tools": tools})
        if not images:
            return prompt, images
        first, *others = prompt.split(self.placeholder or _MARK)
        if len(others) != len(images):
            raise BadRow(
                "the chat template does not place each of the request's images exactly once. "
                "Name the server's template with --chat-template FILE, or chat_template in a case."
            )
        return first + "".join(image.mark + text for image, text in zip(images, others, strict=True)), images

    def _refuse_if_skipped(self, role: str) -> None:
        """Raise BadRow if the template leaves out messages with this role.

        Many templates skip a role that they do not know, which would shorten the prompt.
        """
        rendered = self._try_render([_USER, self._convert_message({"role": role, "content": _MARK})])
        if rendered is not None and _MARK not in rendered:
            name = f"the role {role}" if re.fullmatch(r"[\w.-]{1,30}", str(role)) else "a role"
            raise BadRow(f"a message has {name}, which the chat template leaves out. {BAD_REQUEST_ADVICE}")

    def _template_kwargs(self, body: Document) -> Document:
        """Return the template's variables for a request, merged over the server's defaults."""
        kwargs = dict(body.get("chat_template_kwargs") or {})
        defaults = self.settings.template_kwargs
        if effort := body.get("reasoning_effort"):
            kwargs["reasoning_effort"] = effort = self.settings.effort_map.get(effort, effort)
            kwargs.setdefault("enable_thinking", effort != "none")
        kwargs["add_generation_prompt"] = body.get(
            "add_generation_prompt", not body.get("continue_final_message")
        )
        kwargs |= {name: body[name] for name in _FORWARDED_FIELDS if name in body}
        return defaults | {
            name: value for name, value in kwargs.items() if not (defaults and value in (None, "auto"))
        }

    def reply(self, message: Document) -> str:
        """Return the text that a model generates to give this message, with nothing that the log lacks.

        A template may add text to the last turn, such as Qwen3's empty reasoning block. So a message without
        reasoning is rendered as an earlier turn of a conversation.
        """
        content = message.get("content")
        if message.get("tool_calls") and isinstance(content, str) and content.rstrip() not in ("", content):
            # The tool parser left the space before the call in the text, and the template would add it again.
            before, _, call = self.reply(message | {"content": _MARK}).partition(_MARK)
            return before + content + call.lstrip()
        opening, ending, next_turn = self._reply_delimiters
        turn = self._convert_message(message | {"role": "assistant"})
        if not turn.get("reasoning") and "</think>" not in str(turn["content"]):
            earlier = self._render([_USER, turn, _USER])
            if earlier.startswith(opening) and earlier.endswith(next_turn):
                return earlier[len(opening) : len(earlier) - len(next_turn)] + ending
        last = self._render([_USER, turn])
        return last[len(opening) :].rstrip() if last.startswith(opening) else f"{turn['content']}{ending}"

    def without_ending(self, reply: str) -> str:
        """Return a generated reply without the token that ends a last turn."""
        return reply.removesuffix(self._reply_delimiters[1])

    @cached_property
    def _reply_delimiters(self) -> tuple[str, str, str]:
        """The text before a reply, the text after a last reply, and the text after an earlier reply."""
        marked = self._convert_message({"role": "assistant", "content": _MARK})
        opening, _, next_turn = self._render([_USER, marked, _USER]).partition(_MARK)
        return opening, self._render([_USER, marked]).partition(_MARK)[2].rstrip(), next_turn

    @cached_property
    def keeps_inline_system(self) -> bool:
        """Return whether the template accepts a system message in the middle of a conversation."""
        system = {"role": "system", "content": "x"}
        return self._try_render([system, _USER, system, _USER]) is not None

    @cached_property
    def _has_developer_role(self) -> bool:
        return bool(re.search("""(["'])developer\\1""", self.template.source))

    @cached_property
    def _effort_without_thinking(self) -> str:
        """The reasoning effort that vLLM uses for an Anthropic request with thinking disabled.

        It is `none`, or `low` if the template refuses `none` or renders it like another effort.
        """
        if self.settings.effort_without_thinking != "auto":
            return self.settings.effort_without_thinking
        none, *others = (
            self._try_render([_USER], **self._template_kwargs({"reasoning_effort": effort}))
            for effort in ("none", *_EFFORTS)
        )
        return "low" if none is None or none in others else "none"

    @cached_property
    def _takes_parts(self) -> bool:
        """Return whether the template takes a message's content as a list of parts, and not as one string."""
        if self.settings.content_format != "auto":
            return self.settings.content_format == "openai"
        rendered = self._try_render([{"role": "user", "content": [{"type": "text", "text": _MARK}]}]) or ""
        return _MARK in rendered and "'type'" not in rendered

    @cached_property
    def placeholder(self) -> str | None:
        """The token that a server repeats for an image, or None if the template has none.

        A template may also put a start token before it and an end token after it.
        """
        text = {"type": "text", "text": "x"}
        plain, with_image = (
            self._try_render([{"role": "user", "content": parts}]) or ""
            for parts in ([text], [{"type": "image"}, text])
        )
        added = list(Counter(_SPECIAL_TOKEN.findall(with_image)) - Counter(_SPECIAL_TOKEN.findall(plain)))
        return added[len(added) // 2] if added and self._takes_parts else None

    def _try_render(self, messages: list[Document], **settings: Any) -> str | None:
        """Return the rendered messages, or None if the template refuses them."""
        try:
            return self._render(messages, **settings)
        except BadRow:
            return None

    def _convert_content(self, role: str, content: Any) -> str | list[Document]:
        """Return a message's content in the form that the template takes."""
        parts = list(map(_convert_part, [content] if isinstance(content, str) else content or []))
        if role == "system":
            parts = [part for part in map(_strip_billing_header, parts) if part]
        has_only_text = all(part["type"] == "text" for part in parts)
        if self._takes_parts and (role != "tool" or not has_only_text):
            return (
                parts
                if self.placeholder
                else [_convert_part(_MARK) if part["type"] == "image" else part for part in parts]
            )
        images = [self.placeholder or _MARK for part in parts if part["type"] == "image"]
        return "\n".join([*images, *filter(None, (part.get("text", part.get("name")) for part in parts))])

    def _convert_message(self, message: Document) -> Document:
        """Return a chat message in the form that vLLM passes to the template."""
        role, content = message["role"], message.get("content")
        if not content and message.get("refusal"):
            content = message["refusal"]
        is_plain = isinstance(content, str) and role != "system" and not self._takes_parts
        converted = {"role": role, "content": content if is_plain else self._convert_content(role, content)}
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
        """Call the chat template, within the limits of CPU time and memory."""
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
                "the chat template calls itself without end, or the request nests too deeply. "
                "Check the template, or give --skip-bad-rows."
            ) from None
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise BadRow(f"the chat template refuses the request: {str(error)[:200]}") from None
        return str(rendered[0][0])


def _part_type(part: str | Document) -> str:
    if isinstance(part, str):
        return "text"
    kind: str = part.get("type", "image_url" if "image_url" in part else "text")
    return kind


def _convert_part(part: str | Document) -> Document:
    """Return a part of a message's content in the form that vLLM passes to the template."""
    if (kind := _part_type(part)) == "image_url":
        return {"type": "image"}
    if kind not in _TEXT_KEY_BY_TYPE:
        raise unsupported_type_error("a part", kind)
    text = part if isinstance(part, str) else part[_TEXT_KEY_BY_TYPE[kind]]
    return {"type": kind, "name": text} if kind == "tool_reference" else {"type": "text", "text": text}


def _strip_billing_header(part: Document) -> Document | None:
    if not part.get("text", "").startswith(anthropic.BILLING_HEADER):
        return part
    rest = part["text"].partition("\n")[2]
    return _convert_part(rest) if rest else None


def _merge_system_messages(messages: list[Document]) -> list[Document]:
    """Return the messages with all system and developer messages merged into one at the top.

    vLLM does this when the template lacks the developer role, so a later such message changes the prefix.
    """
    system = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if system == messages[:1]:
        return [system[0] | {"role": "system"}, *others]
    texts = ("\n".join(text_parts(message["content"])) for message in system)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def text_parts(content: Any) -> list[str]:
    """Return the texts of the text parts in a message's content."""
    parts = [content] if isinstance(content, str) else content or []
    return [
        _convert_part(part)["text"] for part in parts if _TEXT_KEY_BY_TYPE.get(_part_type(part)) == "text"
    ]


def _convert_tool(tool: Document) -> Document:
    """Return a tool with its keys ordered and filled in, as vLLM's request type leaves them."""
    stated = tool["function"]
    function = {
        "name": stated["name"],
        "description": stated.get("description"),
        "parameters": stated.get("parameters"),
    }
    function |= {name: stated[name] for name in ("strict", "defer_loading") if stated.get(name) is not None}
    return {"type": "function", "function": function}
