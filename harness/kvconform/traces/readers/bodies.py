"""Extraction of the request fields that determine a prompt. Errors here never quote a field's value."""

from collections.abc import Iterable
from datetime import datetime

from kvconform.support.documents import Document
from kvconform.traces.readers import values
from kvconform.traces.readers.entries import Api, RequestText
from kvconform.traces.readers.logs.messages import BAD_REQUEST_ADVICE, normalize_messages
from kvconform.traces.readers.logs.tools import as_a_function, tools_in
from kvconform.traces.readers.rows import PROMPT_FIELDS
from kvconform.traces.readers.time_bases import epoch_ticks_per_second
from kvconform.traces.readers.values import BadRow, Fields, first_present_name, parse_nested_json

_COMMON_SETTINGS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
_CHAT_SETTINGS = (
    *("system", "tools", "tool_choice", "documents", "chat_template_kwargs", "mm_processor_kwargs"),
    *("reasoning_effort", "thinking", "output_config", "add_generation_prompt", "continue_final_message"),
)
_RESPONSES_SETTINGS = (
    *("instructions", "tools", "tool_choice", "chat_template_kwargs", "mm_processor_kwargs"),
    *("reasoning", "truncation", "previous_response_id"),
)
_SYSTEM_PROMPT_FIELDS = ("system", "instructions")
_UNSUPPORTED_FIELDS = {
    "chat_template": "it replaces the server's chat template",
    "prompt_embeds": "embeddings have no token ids",
    "previous_input_messages": "it is in a format that is specific to gpt-oss",
    "conversation": "the conversation is stored on another server",
    "use_beam_search": "beam search makes a separate request for each step",
    "prompt_logprobs": "it disables prefix caching for the request",
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def settings_in(body: Fields, names: Iterable[str] = (*_COMMON_SETTINGS, *_CHAT_SETTINGS)) -> Document:
    """Return the fields of a request body that are listed in `names`, with JSON strings parsed."""
    settings = {
        name: parse_nested_json(body[name]) for name in names if name in body and values.has(body, name)
    }
    for name in (
        settings.keys() & _SYSTEM_PROMPT_FIELDS
    ):  # A system prompt that happens to be JSON must stay text.
        blocks = settings[name]
        if not (isinstance(blocks, list) and blocks and isinstance(blocks[0], dict)):
            settings[name] = body[name]
    if "tools" in settings:
        settings["tools"] = tools_in(settings["tools"])
    return settings


def _supported_settings(body: Fields, names: Iterable[str]) -> Document:
    """Return the named settings of a request, or raise BadRow if it has a field that is not supported."""
    for name in body.keys() & _UNSUPPORTED_FIELDS:
        if body[name] not in (None, "", "false") and body[name] is not False:
            raise BadRow(
                f"its {name} is not supported, because {_UNSUPPORTED_FIELDS[name]}. "
                "Give --skip-bad-rows to leave such rows out."
            )
    return settings_in(body, names)


def detect_api(settings: Fields, messages: list[Document]) -> Api:
    """Return "messages" if a request has features of Anthropic's /v1/messages, and otherwise "chat"."""
    blocks = (
        block
        for message in messages
        if isinstance(message.get("content"), list)
        for block in message["content"]
    )
    is_anthropic = (
        settings.get("system")
        or any("input_schema" in tool for tool in settings.get("tools", ()))
        or any(
            isinstance(block, dict) and ("source" in block or block.get("type") in _ANTHROPIC_BLOCKS)
            for block in blocks
        )
    )
    return "messages" if is_anthropic else "chat"


def chat_text(body: Fields, messages: list[Document], api: Api | None) -> RequestText:
    """Return the `RequestText` of a logged request that has messages."""
    return build_request_text(_supported_settings(body, (*_COMMON_SETTINGS, *_CHAT_SETTINGS)), messages, api)


def build_request_text(settings: Document, messages: list[Document], api: Api | None = None) -> RequestText:
    """Return a `RequestText` for /v1/messages or for chat completions, whichever fits the request's shape.

    Gateways and tracers mix the shapes of the two APIs, so a mixed request is converted to a chat request.
    """
    messages = normalize_messages(messages)
    tools = settings.get("tools", ())
    if (api or detect_api(settings, messages)) == "messages" and not _has_chat_features(settings, messages):
        return RequestText("messages", settings | {"messages": messages})
    body = {name: value for name, value in settings.items() if name != "system"}
    if settings.get("system") and not has_a_system_message(messages):
        messages = [
            *normalize_messages([{"role": "system", "parts": _as_parts(settings["system"])}]),
            *messages,
        ]
    if tools:
        body["tools"] = list(map(as_a_function, tools))
    return RequestText("chat", body | {"messages": messages})


def _has_chat_features(settings: Fields, messages: list[Document]) -> bool:
    """Return whether a request has a feature that chat completions accept and /v1/messages does not."""
    system = settings.get("system")
    return (
        any("function" in tool or "parameters" in tool for tool in settings.get("tools", ()))
        or any(
            message.get("tool_calls") or message.get("reasoning") or message.get("role") == "tool"
            for message in messages
        )
        or (isinstance(system, list) and any("content" in part for part in system))
        or (bool(system) and has_a_system_message(messages) and messages[0].get("content") == system)
    )


def _as_parts(system: str | list[Document]) -> list[str] | list[Document]:
    return [system] if isinstance(system, str) else system


def has_a_system_message(messages: list[Document]) -> bool:
    """Return whether the first message has the system or developer role."""
    return bool(messages) and messages[0].get("role") in ("system", "developer")


def has_a_system_prompt(text: RequestText) -> bool:
    """Return whether a request has a system prompt, in a field or in any message."""
    turns = text.body.get("messages") or text.body.get("input")
    return bool(text.body.get("system") or text.body.get("instructions")) or (
        isinstance(turns, list) and any(turn.get("role") in ("system", "developer") for turn in turns)
    )


def responses_text(body: Fields) -> RequestText:
    """Return the `RequestText` of a request to /v1/responses."""
    items = normalize_messages(body["input"]) if isinstance(body["input"], list) else body["input"]
    settings = _supported_settings(body, _RESPONSES_SETTINGS)
    if "tools" in settings:
        # A tool without a type would be mistaken for a kind of tool that is not shown to the model.
        settings["tools"] = [tool if tool.get("type") else as_a_function(tool) for tool in settings["tools"]]
    if body.get("system") and "instructions" not in settings:
        system_messages = normalize_messages(
            [{"role": "system", "parts": _as_parts(settings_in(body, ["system"])["system"])}]
        )
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not has_a_system_message(items):
            items = system_messages + items
    return RequestText("responses", settings | {"input": items})


def completion_text(body: Fields) -> RequestText:
    """Return the `RequestText` of a request to /v1/completions."""
    if name := next((name for name in ("system", "tools") if parse_nested_json(body.get(name))), None):
        raise BadRow(
            f"the row has a plain prompt beside its {name} field, so it is not the request as it was sent. "
            + BAD_REQUEST_ADVICE
        )
    return RequestText(
        "completions",
        {"prompt": prompt_in(body), "add_special_tokens": True} | _supported_settings(body, _COMMON_SETTINGS),
    )


def prompt_in(fields: Fields) -> str | list[int]:
    """Return a row's plain prompt as text or token ids, or raise BadRow if it does not have exactly one."""
    name = first_present_name(fields, PROMPT_FIELDS)
    prompt = fields[name] if name else None
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not (isinstance(prompt, str) or values.is_token_ids(prompt)):
        raise BadRow(
            "the row has no messages, and no prompt that is one text or one list of token ids. "
            + BAD_REQUEST_ADVICE
        )
    return prompt  # type: ignore[return-value]


def time_in(sources: Iterable[Fields], names: Iterable[str]) -> tuple[float | None, int | None]:
    """Return the first time that is found under one of `names`, and its ticks per second.

    A date or an epoch time is returned in seconds, with None for the ticks. Any other number gets 1 tick per
    second, which --trace-time-unit can override. If there is no time, both values are None.
    """
    for fields in sources:
        if name := first_present_name(fields, names):
            if isinstance(fields[name], datetime) or (isinstance(fields[name], str) and ":" in fields[name]):
                return values.date_time(fields, name), None
            time = values.numeric_time(fields, name)
            if ticks := epoch_ticks_per_second(time):
                return time / ticks, None
            return time, 1
    return None, None
