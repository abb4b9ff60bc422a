"""Finding the request, its answer and their circumstances in a logged row."""

import re
from dataclasses import dataclass

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import har, langfuse, spans
from kvconform.traces.readers.logs.answers import answer_in
from kvconform.traces.readers.logs.shapes import is_damaged, object_in, opened, squeezed, squeezed_name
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
"""What a user can point at, each with the name that it is read under."""
TOKEN_FIELDS = ("prompt_token_ids", "input_ids")
_REQUESTS = ("body", "request", "requestbody", "proxyserverrequest", "req", "payload", "obj")
_RESPONSES = ("response", "responsebody", "res", "out", "output")
_SETTINGS = ("model_parameters", "modelparameters", "optional_params", "sampling_params", "extra_body")
_PROMPTS = ("messages", "input", *PROMPT_FIELDS, *TOKEN_FIELDS)
_DEEPEST = 3
_DAMAGED = "its request is truncated or damaged JSON. --skip-bad-rows leaves such rows out."
_KINDS = ("calltype", "url", "path", "endpoint", "route")
_GENERATION = re.compile("span|completion|messages|responses")
_NO_GENERATION = re.compile(
    r"(count_tokens|input_tokens|tokenize|embed(dings?)?|rerank|score|classify|pooling|moderations?|render"
    r"|image_\w+|generations|transcriptions?|speech|models|health|metrics)/?$"
)


@dataclass(frozen=True, slots=True)
class LoggedCall:
    body: Document
    """Empty where the log kept no prompt."""
    answer: Document
    facts: Document
    """Of the envelopes around both, by their squeezed names."""
    kind: str
    """The URL's path or LiteLLM's call_type, where there is one."""


def is_a_record(fields: Fields) -> bool:
    """Return whether a row is a tracer's or an HTTP archive's, which need nothing from around them."""
    return spans.is_a_span(fields) or langfuse.is_an_observation(fields) or har.is_an_entry(fields)


def _as_envelope(fields: Fields) -> Fields:
    if langfuse.is_an_observation(fields):
        return langfuse.as_envelope(fields)
    if spans.is_a_span(fields):
        return spans.as_envelope(fields)
    return har.as_envelope(fields) if har.is_an_entry(fields) else fields


def is_a_log(fields: Fields) -> bool:
    """By one row, or by a header with None for each value."""
    row = set(map(squeezed_name, fields))
    if is_a_record(fields) or "calltype" in row:
        return True
    has_an_envelope = not row.isdisjoint(_REQUESTS)
    if not any(fields.values()):
        return has_an_envelope
    is_bare = "model" in row and "input" in row and "messages" not in row
    try:
        return is_bare or (has_an_envelope and bool(_wrapped(fields)))
    except BadRow:  # it is told when the row is read
        return True


def has_an_answer(fields: Fields) -> bool:
    return bool(squeezed(fields).keys() & set(_RESPONSES))


def _has_a_prompt(layer: Document) -> bool:
    return any(layer[name] not in (None, "", {}, "{}") for name in layer.keys() & _PROMPTS)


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
        return {**_as_envelope(fields), **found}
    request = opened(found["request"])
    if request is None:
        raise IgnoredRow.as_no_generation()
    if is_damaged(request):
        raise BadRow(_DAMAGED)
    body = (
        request
        if isinstance(request, dict)
        else {"prompt" if isinstance(request, str) else "messages": request}
    )
    rest = {name: value for name, value in fields.items() if name not in ("attributes", "body", "type")}
    if is_a_record(rest):  # only its times are where a plain envelope has them
        rest = {name: value for name, value in rest.items() if "time" in name}
    return rest | found | {"request": body}


def call_in(fields: Fields) -> LoggedCall:
    """Raises LeftOut for a row that is no generation."""
    fields = _as_envelope(fields)
    row = squeezed(fields)
    layers = [dict(fields), *_wrapped(fields)]
    around_the_answer, answer = _answer(row)
    facts = around_the_answer
    for layer in reversed(layers[1:]):
        facts |= squeezed(layer)
    facts |= row
    kind = next((str(facts[name]).partition("?")[0] for name in _KINDS if name in facts), "")
    is_embedding = answer.get("object") == "list" or layers[-1].keys() & {"encoding_format", "dimensions"}
    if _NO_GENERATION.search(kind) or is_embedding:
        raise IgnoredRow.as_no_generation()
    if not _has_a_prompt(layers[-1]):
        is_a_generation = facts.get("isageneration") or facts.get("event") == "request.received"  # SGLang's
        if not (is_a_generation or _GENERATION.search(kind)) or facts.get("method", "POST") != "POST":
            raise IgnoredRow.as_no_generation()
        return LoggedCall({}, answer, facts, kind)
    return LoggedCall(_with_its_settings(layers), answer, facts, kind)


def _with_its_settings(layers: list[Document]) -> Document:
    """Gateways keep some of a request's fields beside it, and clients some under `extra_body`."""
    body: Document = {"tools": next((layer["tools"] for layer in layers if layer.get("tools")), None)}
    for layer in layers:
        for name in filter(layer.get, _SETTINGS):
            body |= object_in(layer[name])
    body |= {name: value for name, value in layers[-1].items() if value is not None}
    body["tools"] = layers[0].get(NAMED_FIELDS["tools"]) or body["tools"]
    if system := layers[0].get(NAMED_FIELDS["system"]):
        body["system"] = system
    return body | object_in(body.get("extra_body"))


def _answer(row: Document) -> tuple[Document, Document]:
    """With the facts of its own envelope, such as the status."""
    value = next((row[name] for name in _RESPONSES if name in row), None)
    answer = answer_in(value)
    if "body" not in answer and not answer.keys() & {"status_code", "statusCode"}:
        return {}, answer
    return squeezed(answer), answer_in(answer.get("body"))
