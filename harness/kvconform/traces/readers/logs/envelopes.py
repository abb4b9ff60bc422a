"""Extraction of the request, the response and their metadata from the objects that a log wraps them in."""

import re
from dataclasses import dataclass

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import har, langfuse, spans
from kvconform.traces.readers.logs.answers import parse_response
from kvconform.traces.readers.logs.shapes import (
    decode_json,
    is_damaged_json,
    normalize_fields,
    normalize_name,
    object_in,
)
from kvconform.traces.readers.rows import PROMPT_FIELDS
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

NAMED_FIELDS = {
    "request": "request",
    "response": "response",
    "usage": "usage",
    "time": "timestamp",
    "status": "status",
    "session": "session_id",
    "model": "model",
    "adapter": "lora_name",
    "salt": "cache_salt",
    "tools": "named_tools",
    "system": "named_system",
}
"""The names that --trace-field accepts, each mapped to the row field under which its value is read."""
TOKEN_FIELDS = ("prompt_token_ids", "input_ids")
_REQUEST_FIELDS = ("body", "request", "requestbody", "proxyserverrequest", "req", "payload", "obj")
_RESPONSE_FIELDS = ("response", "responsebody", "res", "out", "output")
_SETTINGS_FIELDS = ("model_parameters", "modelparameters", "optional_params", "sampling_params", "extra_body")
_ALL_PROMPT_FIELDS = ("messages", "input", *PROMPT_FIELDS, *TOKEN_FIELDS)
_MAX_DEPTH = 3
_DAMAGED_REQUEST = "its request is truncated or damaged JSON. Give --skip-bad-rows to leave such rows out."
_KIND_FIELDS = ("calltype", "url", "path", "endpoint", "route")
_GENERATION = re.compile("span|completion|messages|responses")
_NO_GENERATION = re.compile(
    r"(count_tokens|input_tokens|tokenize|embed(dings?)?|rerank|score|classify|pooling|moderations?|render"
    r"|image_\w+|generations|transcriptions?|speech|models|health|metrics)/?$"
)


@dataclass(frozen=True, slots=True)
class LoggedCall:
    """One logged API call, unwrapped into its request body, its response and its metadata."""

    body: Document
    """The request body. It is empty if the log did not keep the prompt."""
    response: Document
    metadata: Document
    """The fields of the objects that wrap the request and the response, by normalized name."""
    kind: str
    """The call's URL or path, or LiteLLM's call_type. It is empty if the log has neither."""


def is_a_record(fields: Fields) -> bool:
    """Return whether a row is a span, a Langfuse observation or a HAR entry.

    Such a record is self-contained, so it needs no fields from the objects around it.
    """
    return spans.is_a_span(fields) or langfuse.is_an_observation(fields) or har.is_an_entry(fields)


def _as_envelope(fields: Fields) -> Fields:
    """Convert a span, an observation or a HAR entry to a plain envelope. Return other rows unchanged."""
    if langfuse.is_an_observation(fields):
        return langfuse.as_envelope(fields)
    if spans.is_a_span(fields):
        return spans.as_envelope(fields)
    return har.as_envelope(fields) if har.is_an_entry(fields) else fields


def is_a_log(fields: Fields) -> bool:
    """Return whether a row is a logged API call.

    `fields` may also be a table's header, with None for each value.
    """
    row = set(map(normalize_name, fields))
    if is_a_record(fields) or "calltype" in row:
        return True
    has_an_envelope = not row.isdisjoint(_REQUEST_FIELDS)
    if not any(fields.values()):
        return has_an_envelope
    is_bare = "model" in row and "input" in row and "messages" not in row
    try:
        return is_bare or (has_an_envelope and bool(_request_layers(fields)))
    except BadRow:  # The error is reported when the row is parsed.
        return True


def has_a_response(fields: Fields) -> bool:
    return bool(normalize_fields(fields).keys() & set(_RESPONSE_FIELDS))


def _has_a_prompt(layer: Document) -> bool:
    return any(layer[name] not in (None, "", {}, "{}") for name in layer.keys() & _ALL_PROMPT_FIELDS)


def _request_layers(outer: Fields, depth: int = _MAX_DEPTH) -> list[Document]:
    """Return the nested objects that lead to the innermost object with a prompt, outermost first."""
    if not depth:
        return []
    row = normalize_fields(outer)
    for name in filter(row.get, _REQUEST_FIELDS):
        value = decode_json(row[name])
        if is_damaged_json(value):
            raise BadRow(_DAMAGED_REQUEST)
        inner = object_in(value)
        deeper = _request_layers(inner, depth - 1)
        if deeper or _has_a_prompt(inner):
            return [inner, *deeper]
    return []


def with_named_fields(fields: Fields, named: Fields) -> Document:
    """Return a row's fields with the values found by --trace-field put under their standard names."""
    standard_fields = {NAMED_FIELDS[name]: value for name, value in named.items()}
    if "request" not in standard_fields:
        return {**_as_envelope(fields), **standard_fields}
    request = decode_json(standard_fields["request"])
    if request is None:
        raise IgnoredRow.not_a_generation()
    if is_damaged_json(request):
        raise BadRow(_DAMAGED_REQUEST)
    if isinstance(request, dict):
        body = request
    elif isinstance(request, str):
        body = {"prompt": request}
    else:
        body = {"messages": request}
    rest = {name: value for name, value in fields.items() if name not in ("attributes", "body", "type")}
    if is_a_record(rest):  # Only a record's times have the same place as in a plain envelope.
        rest = {name: value for name, value in rest.items() if "time" in name}
    return rest | standard_fields | {"request": body}


def parse_call(fields: Fields) -> LoggedCall:
    """Return the call that a row logs. Raises IgnoredRow if the row is not a generation request."""
    fields = _as_envelope(fields)
    row = normalize_fields(fields)
    layers = [dict(fields), *_request_layers(fields)]
    facts, answer = _unwrap_response(row)
    for layer in reversed(layers[1:]):
        facts |= normalize_fields(layer)
    facts |= row
    kind = next((str(facts[name]).partition("?")[0] for name in _KIND_FIELDS if name in facts), "")
    is_embedding = answer.get("object") == "list" or layers[-1].keys() & {"encoding_format", "dimensions"}
    if _NO_GENERATION.search(kind) or is_embedding:
        raise IgnoredRow.not_a_generation()
    if not _has_a_prompt(layers[-1]):
        # SGLang logs each generation request as a request.received event.
        is_a_generation = facts.get("isageneration") or facts.get("event") == "request.received"
        if not (is_a_generation or _GENERATION.search(kind)) or facts.get("method", "POST") != "POST":
            raise IgnoredRow.not_a_generation()
        return LoggedCall({}, answer, facts, kind)
    return LoggedCall(_merge_settings(layers), answer, facts, kind)


def _merge_settings(layers: list[Document]) -> Document:
    """Return the innermost request body, merged with the settings that were logged outside it.

    Gateways keep some of a request's fields beside the body, and clients put some under `extra_body`.
    """
    body: Document = {"tools": next((layer["tools"] for layer in layers if layer.get("tools")), None)}
    for layer in layers:
        for name in filter(layer.get, _SETTINGS_FIELDS):
            body |= object_in(layer[name])
    body |= {name: value for name, value in layers[-1].items() if value is not None}
    body["tools"] = layers[0].get(NAMED_FIELDS["tools"]) or body["tools"]
    if system := layers[0].get(NAMED_FIELDS["system"]):
        body["system"] = system
    return body | object_in(body.get("extra_body"))


def _unwrap_response(row: Document) -> tuple[Document, Document]:
    """Return the metadata that wraps a row's response, such as its status, and the response itself."""
    value = next((row[name] for name in _RESPONSE_FIELDS if name in row), None)
    answer = parse_response(value)
    if "body" not in answer and not answer.keys() & {"status_code", "statusCode"}:
        return {}, answer
    return normalize_fields(answer), parse_response(answer.get("body"))
