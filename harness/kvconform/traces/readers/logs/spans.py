"""Conversion of a tracer's span or event to a plain object with a request and a response."""

from itertools import pairwise

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import conventions, messages
from kvconform.traces.readers.logs.attributes import (
    ATTRIBUTES_LOST,
    COLUMN_PREFIX,
    attributes_of,
    first_value,
)
from kvconform.traces.readers.logs.shapes import decode_json
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow

_COLUMNS = {
    prefix + name
    for prefix in ("", COLUMN_PREFIX)
    for name in (
        *(conventions.MESSAGES, "gen_ai.prompt.0.content", "openinference.span.kind"),
        *("llm.input_messages", "llm.input_messages.0.message.role"),
    )
}
_SESSION_ATTRIBUTES = ("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id")
_LOGGING_ADVICE = (
    "Log the requests at a gateway, a proxy or the server, or give --skip-bad-rows to leave such rows out."
)


def is_a_span(fields: Fields) -> bool:
    """Return whether a row is a span or a span event. An OTLP event may have no name."""
    names = fields.keys()
    if "attributes" in names or "span_attributes" in names or "spanattributes" in names:
        is_named = not names.isdisjoint(("name", "span_name", "spanname"))
        has_id_or_time = not names.isdisjoint(("span_id", "spanid")) or any("time" in name for name in names)
        if "timeunixnano" in names or (is_named and has_id_or_time):
            return True
        return conventions.has_a_prompt(attributes_of(fields))
    # Jaeger's spans have an operationName, and Zipkin's have a localEndpoint.
    if "tags" in names and not names.isdisjoint(("operationname", "localendpoint")):
        return True
    return not _COLUMNS.isdisjoint(names)


def as_envelope(span: Fields) -> Document:
    """Return the call that a span describes. Raises IgnoredRow if the span is not a call to a model."""
    attributes = attributes_of(span)
    if not conventions.is_a_call(attributes):
        raise IgnoredRow.not_a_generation()
    has_numbered_messages = not (conventions.MESSAGES in attributes or conventions.sent_body(attributes))
    if (
        has_numbered_messages
        and str(first_value(span, "droppedattributescount", "dropped_attributes_count") or 0) != "0"
    ):
        raise BadRow(ATTRIBUTES_LOST)
    request = request_of(conventions.prompt_in(attributes), attributes)
    return {name: value for name, value in span.items() if "time" in name} | {
        "call_type": "span",
        "status": "error" if _has_failed(span, attributes) else None,
        "id": attributes.get("gen_ai.response.id"),
        "model": request.get("model") or attributes.get("llm.model_name"),
        "session_id": first_value(attributes, *_SESSION_ATTRIBUTES),
        "request": request,
        "response": conventions.replies_in(attributes),
        "usage": conventions.usage_in(attributes),
    }


def request_of(prompt: Document, attributes: Fields) -> Document:
    """Build a request body from its prompt fields and the settings in a span's attributes.

    Raises BadRow if the messages are only part of the conversation.
    """
    request = conventions.settings_in(attributes) if attributes else {}
    request |= {name: value for name, value in prompt.items() if value is not None}
    logged_messages = decode_json(request.get("messages"))
    if isinstance(logged_messages, list):
        request["messages"] = messages.with_api_roles(logged_messages)
        if request.get("previous_response_id") or str(attributes.get(_SESSION_ATTRIBUTES[0])).startswith(
            "resp_"
        ):
            raise BadRow(
                "the log has only the newest messages of a conversation that the provider stores. "
                + _LOGGING_ADVICE
            )
        roles = [message.get("role") for message in request["messages"] if isinstance(message, dict)]
        if any(
            role == "tool" and previous not in ("assistant", "tool", None)
            for previous, role in pairwise(["", *roles])
        ):
            raise BadRow(
                f"the log has a tool result without the message that called the tool. {_LOGGING_ADVICE}"
            )
    return request


def _has_failed(span: Fields, attributes: Fields) -> bool:
    status = decode_json(first_value(span, "status", "status_code", "statuscode"))
    code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
    code = code or attributes.get("otel.status_code")
    return bool(attributes.get("error.type")) or str(code) == "2" or "ERROR" in str(code).upper()
