"""A tracer's span or event, as a plain envelope with a request and a response."""

from itertools import pairwise

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import conventions, messages
from kvconform.traces.readers.logs.attributes import (
    ATTRIBUTES_LOST,
    COLUMN_PREFIX,
    attributes_of,
    first_value,
)
from kvconform.traces.readers.logs.shapes import opened
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_COLUMNS = {
    prefix + name
    for prefix in ("", COLUMN_PREFIX)
    for name in (
        *(conventions.MESSAGES, "gen_ai.prompt.0.content", "openinference.span.kind"),
        *("llm.input_messages", "llm.input_messages.0.message.role"),
    )
}
_SESSIONS = ("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id")
_LOG_IT = (
    "Log the requests at a gateway, a proxy or the server, or give --skip-bad-rows to leave such rows out."
)


def is_a_span(fields: Fields) -> bool:
    """Return whether a row is a span, or an event, which OTLP may give no name."""
    names = fields.keys()
    if "attributes" in names or "span_attributes" in names or "spanattributes" in names:
        is_named = not names.isdisjoint(("name", "span_name", "spanname"))
        is_placed = not names.isdisjoint(("span_id", "spanid")) or any("time" in name for name in names)
        if "timeunixnano" in names or (is_named and is_placed):
            return True
        return conventions.has_a_prompt(attributes_of(fields))
    if "tags" in names and not names.isdisjoint(("operationname", "localendpoint")):  # Jaeger's, Zipkin's
        return True
    return not _COLUMNS.isdisjoint(names)


def as_envelope(span: Fields) -> Document:
    """Return the call that a span describes. Raises LeftOut if it describes something else."""
    attributes = attributes_of(span)
    if not conventions.is_a_call(attributes):
        raise IgnoredRow.as_no_generation()
    is_spread_out = not (conventions.MESSAGES in attributes or conventions.sent_body(attributes))
    if (
        is_spread_out
        and str(first_value(span, "droppedattributescount", "dropped_attributes_count") or 0) != "0"
    ):
        raise BadRow(ATTRIBUTES_LOST)
    request = request_of(conventions.prompt_in(attributes), attributes)
    return {name: value for name, value in span.items() if "time" in name} | {
        "call_type": "span",
        "status": "error" if _has_failed(span, attributes) else None,
        "id": attributes.get("gen_ai.response.id"),
        "model": request.get("model") or attributes.get("llm.model_name"),
        "session_id": first_value(attributes, *_SESSIONS),
        "request": request,
        "response": conventions.replies_in(attributes),
        "usage": conventions.usage_in(attributes),
    }


def request_of(prompt: Document, attributes: Fields) -> Document:
    """Return a request from the fields that hold its prompt, and the settings among a span's attributes."""
    request = conventions.settings_in(attributes) if attributes else {}
    request |= {name: value for name, value in prompt.items() if value is not None}
    if isinstance(stated := opened(request.get("messages")), list):
        request["messages"] = messages.with_api_roles(stated)
        if request.get("previous_response_id") or str(attributes.get(_SESSIONS[0])).startswith("resp_"):
            raise BadRow(
                f"it has only the newest messages of a conversation that the provider stores. {_LOG_IT}"
            )
        roles = [one.get("role") for one in request["messages"] if isinstance(one, dict)]
        if any(
            now == "tool" and was not in ("assistant", "tool", None) for was, now in pairwise(["", *roles])
        ):
            raise BadRow(f"it has a tool's result without the message that called the tool. {_LOG_IT}")
    return request


def _has_failed(span: Fields, attributes: Fields) -> bool:
    status = opened(first_value(span, "status", "status_code", "statuscode"))
    code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
    code = code or attributes.get("otel.status_code")
    return bool(attributes.get("error.type")) or str(code) == "2" or "ERROR" in str(code).upper()
