"""Conversion of a Langfuse observation to a plain object with a request and a response."""

import re
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import conventions, spans, tools
from kvconform.traces.readers.logs.attributes import attributes_of
from kvconform.traces.readers.logs.shapes import decode_json, is_damaged_json, normalize_fields, object_in
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_PRINTED_BY_PYTHON = re.compile(r"\s*(\[\s*)?(\{'\w+': |\w+\(\w+=)")
_TRANSCRIPT = re.compile(r"(system|developer|user): ")


def is_an_observation(fields: Fields) -> bool:
    """Return whether a row, or a table's header, has the fields of a Langfuse observation."""
    return (
        "type" in fields
        and ("traceid" in fields or "trace_id" in fields)
        and ("starttime" in fields or "start_time" in fields)
    )


def is_a_generation(observation: Fields) -> bool:
    return str(observation["type"]).strip().upper() == "GENERATION"


def as_envelope(observation: Fields) -> Document:
    """Return the call that an observation describes. Raises IgnoredRow if it is not a generation."""
    if not is_a_generation(observation):
        raise IgnoredRow.not_a_generation()
    row = normalize_fields(observation)
    # An observation that came in as a span keeps that span's attributes.
    metadata = object_in(row.get("metadata"))
    attributes = attributes_of(metadata) if any("attributes" in name for name in metadata) else {}
    prompt = conventions.prompt_in(attributes) if attributes else {}
    prompt = prompt or _prompt_in(decode_json(row.get("input")))
    return {name: value for name, value in row.items() if name not in ("input", "type")} | {
        "call_type": "span",
        "status": row.get("level"),
        "request": spans.request_of(prompt, attributes) if isinstance(prompt, dict) else prompt,
        "output": (attributes and conventions.replies_in(attributes)) or row.get("output"),
        "usage": row.get("usagedetails") or row.get("usage"),
    }


def _prompt_in(logged_input: Any) -> Any:
    """Convert an observation's `input` to request fields. Raises BadRow if its messages were stringified."""
    if isinstance(logged_input, dict) and "role" in logged_input:
        return {"messages": [logged_input]}
    if isinstance(logged_input, list):
        # Langfuse's LangChain handler lists the tools as further messages.
        definitions = [object_in(message["content"]) for message in logged_input if _defines_a_tool(message)]
        messages = (
            [message for message in logged_input if not _defines_a_tool(message)]
            if definitions
            else logged_input
        )
        return {"messages": messages or None, "tools": definitions or None}
    if not isinstance(logged_input, str) or is_damaged_json(logged_input):
        return logged_input
    if _PRINTED_BY_PYTHON.match(logged_input) or _TRANSCRIPT.match(logged_input):
        raise BadRow(
            "the observation's messages were printed as one text, from which the request cannot be rebuilt. "
            "Log them as JSON, or give --skip-bad-rows to leave such rows out."
        )
    return {"messages": [{"role": "user", "content": logged_input}]}


def _defines_a_tool(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") == "tool"
        and "tool_call_id" not in message
        and tools.is_a_definition(object_in(message.get("content")))
    )
