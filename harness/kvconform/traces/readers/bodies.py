"""Of a request's fields, those that decide its prompt. No message here quotes a value."""

from collections.abc import Iterable
from datetime import datetime

from kvconform.support.documents import Document
from kvconform.traces.readers import values
from kvconform.traces.readers.entries import Api, RequestText
from kvconform.traces.readers.logs.messages import WAY_FORWARD, readable
from kvconform.traces.readers.logs.tools import as_a_function, tools_in
from kvconform.traces.readers.rows import PROMPT_FIELDS
from kvconform.traces.readers.time_bases import ticks_of_an_epoch
from kvconform.traces.readers.values import BadRow, Fields, first_of, nested

_OF_ANY = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
_OF_MESSAGES = (
    *("system", "tools", "tool_choice", "documents", "chat_template_kwargs", "mm_processor_kwargs"),
    *("reasoning_effort", "thinking", "output_config", "add_generation_prompt", "continue_final_message"),
)
_OF_RESPONSES = (
    *("instructions", "tools", "tool_choice", "chat_template_kwargs", "mm_processor_kwargs"),
    *("reasoning", "truncation", "previous_response_id"),
)
_TEXTS = ("system", "instructions")
_REFUSED = {
    "chat_template": "brings a template of its own",
    "prompt_embeds": "has no tokens",
    "previous_input_messages": "is in gpt-oss's own format",
    "conversation": "is kept by another server",
    "use_beam_search": "makes a request for each step",
    "prompt_logprobs": "turns the cache off for it",
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def settings_in(body: Fields, names: Iterable[str] = (*_OF_ANY, *_OF_MESSAGES)) -> Document:
    settings = {name: nested(body[name]) for name in names if name in body and values.has(body, name)}
    for name in settings.keys() & _TEXTS:  # a text may happen to be JSON
        if not (isinstance(blocks := settings[name], list) and blocks and isinstance(blocks[0], dict)):
            settings[name] = body[name]
    return settings | ({"tools": tools_in(settings["tools"])} if "tools" in settings else {})


def _of_a_request(body: Fields, names: Iterable[str]) -> Document:
    for name in body.keys() & _REFUSED:
        if body[name] not in (None, "", "false") and body[name] is not False:
            raise BadRow(f"its {name} is not supported, as that {_REFUSED[name]}")
    return settings_in(body, names)


def api_of(settings: Fields, messages: list[Document]) -> Api:
    blocks = (block for one in messages if isinstance(one.get("content"), list) for block in one["content"])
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
    return text_of(_of_a_request(body, (*_OF_ANY, *_OF_MESSAGES)), messages, api)


def text_of(settings: Document, messages: list[Document], api: Api | None = None) -> RequestText:
    """Return a request in the API whose shape it has. Gateways and tracers mix those of two APIs."""
    messages, tools = readable(messages), settings.get("tools", ())
    if (api or api_of(settings, messages)) == "messages" and not _is_converted(settings, messages):
        return RequestText("messages", settings | {"messages": messages})
    body = {name: value for name, value in settings.items() if name != "system"}
    if settings.get("system") and not has_a_system_message(messages):
        messages = [*readable([{"role": "system", "parts": _as_parts(settings["system"])}]), *messages]
    if tools:
        body["tools"] = list(map(as_a_function, tools))
    return RequestText("chat", body | {"messages": messages})


def _is_converted(settings: Fields, messages: list[Document]) -> bool:
    """Return whether a request has something that /v1/messages does not take, and a chat does."""
    system = settings.get("system")
    return (
        any("function" in tool or "parameters" in tool for tool in settings.get("tools", ()))
        or any(one.get("tool_calls") or one.get("reasoning") or one.get("role") == "tool" for one in messages)
        or (isinstance(system, list) and any("content" in part for part in system))
        or (bool(system) and has_a_system_message(messages) and messages[0].get("content") == system)
    )


def _as_parts(system: str | list[Document]) -> list[str] | list[Document]:
    return [system] if isinstance(system, str) else system


def has_a_system_message(messages: list[Document]) -> bool:
    return bool(messages) and messages[0].get("role") in ("system", "developer")


def has_a_system_prompt(text: RequestText) -> bool:
    turns = text.body.get("messages") or text.body.get("input")
    return bool(text.body.get("system") or text.body.get("instructions")) or (
        isinstance(turns, list) and any(turn.get("role") in ("system", "developer") for turn in turns)
    )


def responses_text(body: Fields) -> RequestText:
    items = readable(body["input"]) if isinstance(body["input"], list) else body["input"]
    settings = _of_a_request(body, _OF_RESPONSES)
    if "tools" in settings:  # one without a type would be taken for a tool that the model is not shown
        settings["tools"] = [tool if tool.get("type") else as_a_function(tool) for tool in settings["tools"]]
    if body.get("system") and "instructions" not in settings:
        first = readable([{"role": "system", "parts": _as_parts(settings_in(body, ["system"])["system"])}])
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        items = items if has_a_system_message(items) else first + items
    return RequestText("responses", settings | {"input": items})


def completion_text(body: Fields) -> RequestText:
    if name := next((name for name in ("system", "tools") if nested(body.get(name))), None):
        raise BadRow(
            f"it has a plain prompt beside its {name}, so it is not the request that a server got. "
            + WAY_FORWARD
        )
    return RequestText(
        "completions", {"prompt": prompt_in(body), "add_special_tokens": True} | _of_a_request(body, _OF_ANY)
    )


def prompt_in(fields: Fields) -> str | list[int]:
    prompt = fields[name] if (name := first_of(fields, PROMPT_FIELDS)) else None
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not (isinstance(prompt, str) or values.is_token_ids(prompt)):
        raise BadRow("it has no messages, and no prompt that is one text or one list of token ids")
    return prompt  # type: ignore[return-value]


def time_in(sources: Iterable[Fields], names: Iterable[str]) -> tuple[float | None, int | None]:
    """With its ticks in a second, which a flag may overrule. A date or an epoch needs none."""
    for fields in sources:
        if name := first_of(fields, names):
            if isinstance(fields[name], datetime) or (isinstance(fields[name], str) and ":" in fields[name]):
                return values.date_time(fields, name), None
            time = values.moment(fields, name)
            return (time / ticks, None) if (ticks := ticks_of_an_epoch(time)) else (time, 1)
    return None, None
