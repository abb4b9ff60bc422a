"""An observation of Langfuse, as a plain envelope with a request and a response."""

import re
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import conventions, spans, tools
from kvconform.traces.readers.logs.attributes import attributes_of
from kvconform.traces.readers.logs.shapes import is_damaged, object_in, opened, squeezed
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_PRINTED_BY_PYTHON = re.compile(r"\s*(\[\s*)?(\{'\w+': |\w+\(\w+=)")
_TRANSCRIPT = re.compile(r"(system|developer|user): ")


def is_an_observation(fields: Fields) -> bool:
    """Return whether a row, or a table's header, is one of Langfuse's."""
    return (
        "type" in fields
        and ("traceid" in fields or "trace_id" in fields)
        and ("starttime" in fields or "start_time" in fields)
    )


def is_a_generation(observation: Fields) -> bool:
    return str(observation["type"]).strip().upper() == "GENERATION"


def as_envelope(observation: Fields) -> Document:
    """Return the call that an observation describes. Raises LeftOut if it describes something else."""
    if not is_a_generation(observation):
        raise IgnoredRow.as_no_generation()
    row = squeezed(observation)
    # An observation that came in as a span keeps that span's attributes.
    metadata = object_in(row.get("metadata"))
    attributes = attributes_of(metadata) if any("attributes" in name for name in metadata) else {}
    given = conventions.prompt_in(attributes) if attributes else {}
    given = given or _prompt_in(opened(row.get("input")))
    return {name: value for name, value in row.items() if name not in ("input", "type")} | {
        "call_type": "span",
        "status": row.get("level"),
        "request": spans.request_of(given, attributes) if isinstance(given, dict) else given,
        "output": (attributes and conventions.replies_in(attributes)) or row.get("output"),
        "usage": row.get("usagedetails") or row.get("usage"),
    }


def _prompt_in(given: Any) -> Any:
    if isinstance(given, dict) and "role" in given:
        return {"messages": [given]}
    if isinstance(given, list):
        # Its LangChain handler lists the tools as further messages.
        definitions = [object_in(one["content"]) for one in given if _defines_a_tool(one)]
        said = [one for one in given if not _defines_a_tool(one)] if definitions else given
        return {"messages": said or None, "tools": definitions or None}
    if not isinstance(given, str) or is_damaged(given):
        return given
    if _PRINTED_BY_PYTHON.match(given) or _TRANSCRIPT.match(given):
        raise BadRow(
            "its messages were printed as one text, from which the request cannot be rebuilt. Log them "
            "as JSON, or give --skip-bad-rows to leave such rows out."
        )
    return {"messages": [{"role": "user", "content": given}]}


def _defines_a_tool(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") == "tool"
        and "tool_call_id" not in message
        and tools.is_a_definition(object_in(message.get("content")))
    )
