"""Finding the request, its answer and their circumstances in a logged row."""

import re
from dataclasses import dataclass
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import spans
from kvconform.traces.readers.logs.answers import answer_in
from kvconform.traces.readers.logs.shapes import is_damaged, object_in, opened, squeezed
from kvconform.traces.readers.rows import PROMPT_FIELDS
from kvconform.traces.readers.values import BadRow, Fields, LeftOut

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
    "tools": "tools",
}
"""What a user can point at, each with the name that it is read under."""
TOKEN_FIELDS = ("prompt_token_ids", "input_ids")
_REQUESTS = ("body", "request", "requestbody", "proxyserverrequest", "req", "payload", "obj")
_RESPONSES = ("response", "responsebody", "res", "out", "output")
_SETTINGS = ("model_parameters", "modelparameters", "optional_params", "sampling_params", "extra_body")
_PROMPTS = ("messages", "input", *PROMPT_FIELDS, *TOKEN_FIELDS)
_DEEPEST = 3
_DAMAGED = "its request is truncated or damaged JSON. --skip-bad-rows leaves such rows out."
_KINDS = ("calltype", "url", "path", "endpoint", "route")
_NO_GENERATION = re.compile(
    r"(count_tokens|input_tokens|tokenize|embed(dings?)?|rerank|score|classify|pooling|moderations?|render"
    r"|image_\w+|generations|transcriptions?|speech|models|health|metrics)/?$"
)


@dataclass(frozen=True, slots=True)
class Call:
    body: Document
    """Empty where the log kept no prompt."""
    answer: Document
    facts: Document
    """Of the envelopes around both, by their squeezed names."""
    kind: str
    """The URL's path or LiteLLM's call_type, where there is one."""


def is_a_log(fields: Fields) -> bool:
    """By one row, or by a header with None for each value."""
    row = squeezed({name: value or True for name, value in fields.items()})
    if _is_an_observation(row) or _is_a_span(fields) or row.keys() & {"calltype", *spans.BATCHES}:
        return True
    if not any(fields.values()):
        return bool(row.keys() & set(_REQUESTS))
    is_bare = "model" in row and "input" in row and "messages" not in row
    try:
        return is_bare or bool(_wrapped(fields))
    except BadRow:  # it is told when the row is read
        return True


def has_an_answer(fields: Fields) -> bool:
    return bool(squeezed(fields).keys() & set(_RESPONSES))


def _is_an_observation(row: Fields) -> bool:
    """Langfuse's word for a row."""
    return {"type", "traceid", "starttime"} <= row.keys()


def _is_a_span(fields: Fields) -> bool:
    """Or an event, which OTLP may give no name."""
    is_named = "timeunixnano" in fields or ("name" in fields and any("time" in name for name in fields))
    return spans.MESSAGES in fields or (is_named and "attributes" in fields)


def _has_a_prompt(layer: Document) -> bool:
    return any(layer.get(name) not in (None, "", {}, "{}") for name in _PROMPTS)


def _wrapped(outer: Fields, depth: int = _DEEPEST) -> list[Document]:
    """The objects on the way to the innermost one that has a prompt."""
    row = squeezed(outer)
    for name in filter(row.get, _REQUESTS) if depth else ():
        if is_damaged(found := opened(row[name])):
            raise BadRow(_DAMAGED)
        inner = object_in(found)
        if (deeper := _wrapped(inner, depth - 1)) or _has_a_prompt(inner):
            return [inner, *deeper]
    return []


def with_named_fields(fields: Fields, named: Fields) -> Document:
    found = {NAMED_FIELDS[name]: value for name, value in named.items()}
    if "request" not in found:
        return {**(spans.as_envelope(fields) if _is_a_span(fields) else fields), **found}
    request = opened(found["request"])
    if request is None:
        raise LeftOut.as_no_generation()
    if is_damaged(request):
        raise BadRow(_DAMAGED)
    body = (
        request
        if isinstance(request, dict)
        else {"prompt" if isinstance(request, str) else "messages": request}
    )
    rest = {name: value for name, value in fields.items() if name not in ("attributes", "body", "type")}
    return rest | found | {"request": body}


def call_in(fields: Fields) -> Call:
    """Raises LeftOut for a row that is no generation."""
    if _is_a_span(fields):
        fields = spans.as_envelope(fields)
    if _is_an_observation(row := squeezed(fields)):
        row = squeezed(fields := _of_an_observation(row))
    layers = [dict(fields), *_wrapped(fields)]
    around_the_answer, answer = _answer(row)
    facts = around_the_answer
    for layer in reversed(layers[1:]):
        facts |= squeezed(layer)
    facts |= row
    kind = next((str(facts[name]).partition("?")[0] for name in _KINDS if name in facts), "")
    is_embedding = answer.get("object") == "list" or layers[-1].keys() & {"encoding_format", "dimensions"}
    if _NO_GENERATION.search(kind) or is_embedding:
        raise LeftOut.as_no_generation()
    if not _has_a_prompt(layers[-1]):
        if not re.search("span|completion|messages|responses", kind) or facts.get("method", "POST") != "POST":
            raise LeftOut.as_no_generation()
        return Call({}, answer, facts, kind)
    return Call(_with_its_settings(layers), answer, facts, kind)


def _with_its_settings(layers: list[Document]) -> Document:
    """Gateways keep some of a request's fields beside it, and clients some under `extra_body`."""
    body: Document = {"tools": next((layer["tools"] for layer in layers if layer.get("tools")), None)}
    for layer in layers:
        for name in filter(layer.get, _SETTINGS):
            body |= object_in(layer[name])
    body |= {name: value for name, value in layers[-1].items() if value is not None}
    return body | object_in(body.get("extra_body"))


def _answer(row: Document) -> tuple[Document, Document]:
    """With the facts of its own envelope, such as the status."""
    value = next((row[name] for name in _RESPONSES if name in row), None)
    answer = answer_in(value)
    if "body" not in answer and not answer.keys() & {"status_code", "statusCode"}:
        return {}, answer
    return squeezed(answer), answer_in(answer.get("body"))


def _of_an_observation(row: Document) -> Document:
    if str(row["type"]).strip().upper() != "GENERATION":
        raise LeftOut.as_no_generation()
    given: Any = opened(row.get("input"))
    if isinstance(given, list):
        # Its LangChain handler lists the tools as further messages.
        results = [one for one in given if isinstance(one, dict) and one.get("role") == "tool"]
        tools = [
            one for one in results if "tool_call_id" not in one and "function" in object_in(one["content"])
        ]
        given = {"messages": [one for one in given if one not in tools] if tools else given}
        given["tools"] = [object_in(one["content"]) for one in tools] or None
    elif isinstance(given, str) and not is_damaged(given):
        given = {"messages": [{"role": "user", "content": given}]}
    return {name: value for name, value in row.items() if name not in ("input", "type")} | {
        "call_type": "span",
        "status": row.get("level"),
        "request": given,
        "usage": row.get("usagedetails", row.get("usage")),
    }
