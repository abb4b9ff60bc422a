"""Extraction of prompts and replies from span attributes of OpenTelemetry, OpenInference and OpenLLMetry."""

from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import messages, tools
from kvconform.traces.readers.logs.attributes import first_value, numbered_items
from kvconform.traces.readers.logs.shapes import decode_json, is_damaged_json, object_in, objects_in
from kvconform.traces.readers.values import BadRow, Fields

MESSAGES = "gen_ai.input.messages"
_NUMBERED_PROMPTS = ("gen_ai.prompt", "llm.prompts")
_PROMPT_PREFIXES = (MESSAGES, "llm.input_messages", "gen_ai.prompt.", "llm.prompts")
# The span of an agent repeats the messages of the calls that it makes.
_OTHER_OPERATIONS = {
    *("embeddings", "embedding", "rerank", "retrieval", "image_generation"),
    *("execute_tool", "create_agent", "invoke_agent", "invoke_workflow"),
}
_CONTENT_PART_TYPES = {"text", "image_url", "image", "tool_use", "tool_result", "thinking", "input_text"}
_TRUNCATED_ATTRIBUTES = (
    "the span's attributes were cut short. Raise OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT in the application, "
    "or give --skip-bad-rows to leave such rows out."
)


def is_a_call(attributes: Fields) -> bool:
    """Return whether a span is a call to a model, rather than to an agent, a tool or an embedding."""
    if kind := attributes.get("openinference.span.kind"):
        return str(kind).upper() == "LLM"
    if str(first_value(attributes, "gen_ai.operation.name", "llm.request.type")) in _OTHER_OPERATIONS:
        return False
    return "gen_ai.request.model" in attributes or has_a_prompt(attributes)


def has_a_prompt(attributes: Fields) -> bool:
    """Return whether any attribute holds a prompt. Instrumentation can be configured to omit prompts."""
    return any(value for name, value in attributes.items() if name.startswith(_PROMPT_PREFIXES)) or (
        "openinference.span.kind" in attributes and bool(sent_body(attributes))
    )


def sent_body(attributes: Fields) -> Document:
    """Return the request body as it was sent, or an empty dict if the span lacks it.

    OpenInference records the body when it instruments the API's client library.
    """
    body = object_in(attributes.get("input.value"))
    return body if "model" in body and body.keys() & {"messages", "input", "prompt"} else {}


def prompt_in(attributes: Fields) -> Document:
    """Return the request fields that hold a span's prompt, or an empty dict if the span has no prompt."""
    if body := sent_body(attributes):
        return body
    if logged_messages := attributes.get(MESSAGES):
        logged_messages = decode_json(logged_messages)
        if is_damaged_json(logged_messages):
            raise BadRow(_TRUNCATED_ATTRIBUTES)
        return {"messages": objects_in(logged_messages, MESSAGES)}
    if items := numbered_items(attributes, "llm.input_messages"):
        _refuse_cut_values(attributes)
        return {"messages": list(map(_convert_openinference_message, items))}
    if attributes.get("llm.prompts") or "llm.prompts.0.prompt.text" in attributes:
        raise BadRow(
            "the span's llm.prompts holds a framework's text, which may have been sent as a completion or as "
            "a chat. Instrument the API's client library too. If the calls were completions, name the text "
            "with --trace-field request=PATH, as in request=attributes.llm.prompts.0."
        )
    for name in _NUMBERED_PROMPTS:
        items = numbered_items(attributes, name)
        is_a_completion = attributes.get("llm.request.type") == "completion" and len(items) == 1
        if items and (is_a_completion or "user" in items[0]):
            return {"prompt": [first_value(item, "user", "content") for item in items]}
        if items:
            return {"messages": list(map(_convert_openllmetry_message, items))}
    return {}


def _refuse_cut_values(attributes: Fields) -> None:
    """Raise BadRow if a limit on attribute length truncated one of the span's messages.

    Such a limit cuts the JSON of the whole input and any long message to the same length, which reveals it.
    """
    whole_input = decode_json(attributes.get("input.value"))
    if is_damaged_json(whole_input) and any(
        isinstance(value, str) and len(value) == len(whole_input)
        for name, value in attributes.items()
        if name.startswith("llm.input_messages")
    ):
        raise BadRow(_TRUNCATED_ATTRIBUTES)


def settings_in(attributes: Fields) -> Document:
    """Return the request fields that a span records, other than the messages."""
    effort = first_value(attributes, "gen_ai.request.reasoning_effort", "llm.request.reasoning_effort")
    settings = {
        "model": first_value(attributes, "gen_ai.request.model"),
        "max_tokens": attributes.get("gen_ai.request.max_tokens"),
        "n": attributes.get("gen_ai.request.choice.count"),
        # OpenLLMetry writes an empty list when no effort was set.
        "reasoning_effort": effort if str(effort).isalpha() else None,
        "system": decode_json(attributes.get("gen_ai.system_instructions")),
        "tools": _tools_in(attributes),
        "cache_salt": next((attributes[name] for name in attributes if name.endswith("cache_salt")), None),
    }
    parameters = object_in(attributes.get("llm.invocation_parameters"))
    return parameters | {name: value for name, value in settings.items() if value not in (None, "", [], ())}


def _tools_in(attributes: Fields) -> list[Document]:
    definitions = attributes.get("gen_ai.tool.definitions") or [
        *(item.get("tool.json_schema", item) for item in numbered_items(attributes, "llm.tools")),
        *(_as_a_function(item) for item in numbered_items(attributes, "llm.request.functions")),
    ]
    return [tools.as_a_function({"type": "function"} | tool) for tool in tools.tools_in(definitions)]


def _as_a_function(item: Document) -> Document:
    schema = decode_json(first_value(item, "parameters", "input_schema", "arguments"))
    if isinstance(schema, str):
        raise BadRow(_TRUNCATED_ATTRIBUTES)
    return {"name": item["name"], "description": item.get("description"), "parameters": schema}


def replies_in(attributes: Fields) -> list[Document]:
    """Return the assistant message of each choice, or an empty list if the span has no readable reply."""
    try:
        if logged_messages := attributes.get("gen_ai.output.messages"):
            return objects_in(logged_messages, "gen_ai.output.messages")
        if items := numbered_items(attributes, "llm.output_messages"):
            return [_convert_openinference_message({"message.role": "assistant"} | item) for item in items]
        items = numbered_items(attributes, "gen_ai.completion") or numbered_items(
            attributes, "llm.completions"
        )
        return [_convert_openllmetry_message({"role": "assistant"} | item) for item in items]
    except BadRow:
        return []


def usage_in(attributes: Fields) -> Document:
    """Return the span's token counts under OpenAI's usage field names."""
    return {
        "prompt_tokens": first_value(
            attributes, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"
        ),
        "completion_tokens": first_value(
            attributes,
            "gen_ai.usage.output_tokens",
            "gen_ai.usage.completion_tokens",
            "llm.token_count.completion",
        ),
        "cached_tokens": first_value(
            attributes,
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
            "llm.token_count.prompt_details.cache_read",
        ),
    }


def _convert_openinference_message(item: Document) -> Document:
    """Convert an OpenInference message to a chat message.

    Unknown attributes stay in the message, so that validation can name them in its error.
    """
    message = {
        name.removeprefix("message."): value
        for name, value in item.items()
        if not name.startswith(("message.contents", "message.tool_calls"))
    }
    for part in numbered_items(item, "message.contents"):
        text = part.get("message_content.text", "")
        if part.get("message_content.type") == "reasoning":
            message["reasoning"] = message.get("reasoning", "") + text
        elif part.get("message_content.type") != "tool_use" and "message.content" not in item:
            message.setdefault("content", []).append(_convert_openinference_part(part))
    calls = [
        messages.tool_call(
            call.get("tool_call.id"),
            call["tool_call.function.name"],
            call.get("tool_call.function.arguments"),
        )
        for call in numbered_items(item, "message.tool_calls")
    ]
    return message | {"tool_calls": calls} if calls else message


def _convert_openinference_part(part: Document) -> Document:
    if url := part.get("message_content.image.image.url"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": part.get("message_content.type", "text"), "text": part["message_content.text"]}


def _convert_openllmetry_message(item: Document) -> Document:
    message = {name: value for name, value in item.items() if not name.startswith("tool_calls")}
    calls = [
        messages.tool_call(
            call.get("id"),
            first_value(call, "name", "function.name"),
            first_value(call, "arguments", "function.arguments"),
        )
        for call in numbered_items(item, "tool_calls")
    ]
    content = item.get("content")
    # OpenLLMetry writes missing content as the string "null" or "None".
    if item.get("role") == "assistant" and content in ("null", "None"):
        del message["content"]
    elif item.get("role") != "tool":
        parts = decode_json(content)
        if _is_a_list_of_parts(parts):
            message["content"] = parts
    return message | {"tool_calls": calls} if calls else message


def _is_a_list_of_parts(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(part, dict) and str(part.get("type")) in _CONTENT_PART_TYPES for part in value
    )
