"""Of a request's fields, those that decide its prompt. No message here quotes a value."""

from collections.abc import Iterable
from datetime import datetime

from kvconform.support.documents import Document
from kvconform.traces.readers import values
from kvconform.traces.readers.clocks import ticks_of_an_epoch
from kvconform.traces.readers.entries import Api, Text
from kvconform.traces.readers.logs.shapes import objects_in
from kvconform.traces.readers.rows import PROMPT_FIELDS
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
    settings = {name: nested(body[name]) for name in names if values.has(body, name)}
    for name in settings.keys() & _TEXTS:  # a text may happen to be JSON
        if not (isinstance(blocks := settings[name], list) and blocks and isinstance(blocks[0], dict)):
            settings[name] = body[name]
    return settings | ({"tools": objects_in(settings["tools"], "tools")} if "tools" in settings else {})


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


def chat_text(body: Fields, messages: list[Document], api: Api | None) -> Text:
    settings = _of_a_request(body, (*_OF_ANY, *_OF_MESSAGES))
    if api == "messages" and any("function" in tool for tool in settings.get("tools", ())):
        api = "chat"  # a gateway has converted it
    return Text(api or api_of(settings, messages), settings | {"messages": messages})


def responses_text(body: Fields) -> Text:
    return Text("responses", _of_a_request(body, _OF_RESPONSES) | {"input": body["input"]})


def completion_text(body: Fields) -> Text:
    return Text(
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
