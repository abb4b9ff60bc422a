"""Conversion of an HTTP Archive (HAR) entry to a plain object with a request and a response."""

import base64
import re
from typing import Any

from kvconform.support.documents import Document
from kvconform.traces.readers.logs import streams
from kvconform.traces.readers.logs.shapes import decode_json, is_pairs, object_in, pairs_to_object
from kvconform.traces.readers.values import Fields, IgnoredRow

_GENERATION = re.compile(r"(completions|v1/messages|responses|generate|[gG]enerateContent)/?$")


def is_an_entry(fields: Fields) -> bool:
    return "starteddatetime" in fields and "request" in fields


def as_envelope(entry: Fields) -> Document:
    """Return the call that a HAR entry recorded. Raises IgnoredRow for an archive's other traffic."""
    request, response = object_in(entry["request"]), object_in(entry.get("response"))
    url = str(request.get("url")).partition("?")[0]
    body = decode_json(_text_of(request.get("postData")))
    is_generation_url = bool(_GENERATION.search(url))
    has_a_prompt = isinstance(body, dict) and (
        "messages" in body or ("model" in body and body.keys() & {"prompt", "input"})
    )
    is_a_post = bool(body) or request.get("method") == "POST"
    if not (has_a_prompt or (is_generation_url and is_a_post)):
        raise IgnoredRow.not_a_generation()
    status = response.get("status", 200)
    headers = request.get("headers", [])
    content = object_in(response.get("content"))
    answer = _answer_in(_text_of(content))
    return {
        "timestamp": entry["starteddatetime"],
        "url": url,
        "is_a_generation": True,
        # Only 2xx is a success. A status of 0 means no response, and a redirect's target is another entry.
        "status": None if str(status).startswith("2") else "error",
        "request": {"body": body, "headers": pairs_to_object(headers) if is_pairs(headers) else {}},
        "response": answer,
        "has_an_unread_response": bool(content.get("text") and not answer),
    }


def _text_of(content: Any) -> Any:
    """Return the text of a HAR body, decoding base64. Return None if it does not decode to text."""
    body = object_in(content)
    if body.get("encoding") != "base64":
        return body.get("text")
    try:
        return base64.b64decode(body.get("text", "")).decode()
    except ValueError:  # The body is still compressed.
        return None


def _answer_in(text: Any) -> Any:
    """Parse a response body as a JSON object or as server-sent events. Other text is not a model's reply."""
    return object_in(text) or (streams.events_in(text) if isinstance(text, str) else None)
