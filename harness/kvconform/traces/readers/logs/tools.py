"""Parsing of tool definitions in the various shapes in which they are logged."""

from collections.abc import Iterable
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs.shapes import decode_json, object_in
from kvconform.traces.readers.values import BadRow

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_GROUP_FIELDS = ("function_declarations", "functionDeclarations")


def tools_in(logged: Any) -> list[Document]:
    """Return a list of tool definitions, given a list, a single definition, or an object keyed by tool name.

    The value and each of its items may be JSON in a string.
    """
    parsed = decode_json(logged)
    if is_a_definition(parsed):
        parsed = [parsed]
    elif isinstance(parsed, dict) and all(map(object_in, parsed.values())):
        parsed = [{"name": name} | object_in(definition) for name, definition in parsed.items()]
    items: list[Any] = [decode_json(item) for item in parsed] if isinstance(parsed, list) else [None]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(
            "tools is not a list of JSON objects. Log each tool's definition as it was sent, or give "
            "--skip-bad-rows to leave such rows out."
        )
    return [tool for item in items for tool in _members(item)]


def _members(tool: Document) -> list[Document]:
    """Return the functions in a Gemini tool, which groups several. Any other tool is returned alone."""
    group = tool.get(_GROUP_FIELDS[0]) or tool.get(_GROUP_FIELDS[1])
    return (
        group
        if isinstance(group, list) and all(isinstance(definition, dict) for definition in group)
        else [tool]
    )


def is_a_definition(value: Any) -> bool:
    """Return whether a value defines a tool, in any API's shape."""
    return isinstance(value, dict) and (
        isinstance(value.get("function"), dict)
        or not value.keys().isdisjoint(_GROUP_FIELDS)
        or ("name" in value and not value.keys().isdisjoint((*_SCHEMA_FIELDS, "description")))
    )


def names_of(definitions: Iterable[Document]) -> set[str]:
    return {str((object_in(tool.get("function")) or tool).get("name")) for tool in definitions}


def as_a_function(tool: Document) -> Document:
    """Convert a tool definition to the form of /v1/chat/completions.

    A value that is not a definition is returned unchanged, so that a later step can refuse it.
    """
    if "function" in tool or not (is_a_definition(tool) or tool.get("type") == "function"):
        return tool
    function = {name: value for name, value in tool.items() if name not in ("type", *_SCHEMA_FIELDS)}
    schema = next((decode_json(tool[name]) for name in _SCHEMA_FIELDS if name in tool), None)
    return {"type": "function", "function": function | ({} if schema is None else {"parameters": schema})}
