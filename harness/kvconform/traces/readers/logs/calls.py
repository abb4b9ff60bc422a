"""Conversion of a logged API call to the requests that the engine received."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.traces.readers import bodies, values
from kvconform.traces.readers.entries import DEFAULT_OUTPUT_LENGTH, Api, Entry, RequestText, TentativeSession
from kvconform.traces.readers.logs import overlooked
from kvconform.traces.readers.logs.answers import LoggedReply, Usage, replies_in, usage_in
from kvconform.traces.readers.logs.envelopes import TOKEN_FIELDS, LoggedCall, parse_call
from kvconform.traces.readers.logs.messages import BAD_REQUEST_ADVICE
from kvconform.traces.readers.logs.shapes import (
    NO_FIELD,
    SHAPE_ERRORS,
    decode_json,
    normalize_fields,
    object_in,
    objects_in,
)
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow, count, first_present_name
from kvconform.traces.trace import encode_transfer_params

_STATUS_FIELDS = ("status", "statuscode", "responsestatus", "httpstatus")
_FAILED = re.compile(r"[45]\d\d(\.0| .*)?|error|fail(ed|ure)", re.IGNORECASE)
_NO_ERROR = ("false", "0", "null", "none", "{}")  # These are how a table's cell says "no error".
_REDACTED = re.compile(
    r"redacted-by-litellm|[<\[(]redacted[>\])]|REDACTED|\[REDACTED\]|<REDACTED>|__REDACTED__"
    r"|<truncated due to size exceeding limit>"
)
_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_ONLY_IN_RESPONSES = {
    "instructions",
    "previous_response_id",
    "tools",
    "reasoning",
    "temperature",
    *_MAX_TOKENS_FIELDS,
}
_TIME_FIELDS = (
    "timestamp",
    "time",
    "starttime",
    "starttimeunixnano",
    "timeunixnano",
    "createdat",
    "created",
    "arrivedat",
)
# SGLang also logs a request.received event for each of these events.
_SGLANG_REPEATS = ("request.received.openai", "request.finished")
_SALT_FIELDS = ("cachesalt", "xcachesalt", "extrakey")
_EXPORT_ADVICE = (
    "docs/guides/your-logs.md says how to export a log that has the prompts. "
    "Give --skip-bad-rows to leave such rows out."
)
MALFORMED_CALL = f"the row's request or response is not in the shape of its API. {BAD_REQUEST_ADVICE}"
# At its default log level, SGLang keeps this many characters or token ids at each end of a prompt.
_SGLANG_KEPT_LENGTH = 1024
_UNREAD_RESPONSE_NOTE = (
    "have a response that is compressed, or is not JSON or server-sent events, so the reply and usage "
    "are not known. Record the responses uncompressed"
)
_MISSING_TOOLS_NOTE = (
    "call tools, and the log does not define any. If the server got their definitions, the real prompts "
    "were longer. Log each request's tools, or point at them with --trace-field tools=PATH"
)


def requests_in(row: Row, input_is_a_prompt: bool = False) -> Iterator[Entry]:
    """Yield the requests of a logged call, one for each choice that the call asked for.

    With `input_is_a_prompt`, a row with only an `input` is read as a call to /v1/responses, not to
    embeddings.
    """
    call = None
    try:
        call = parse_call(row.fields)
        yield from _requests(call, row, input_is_a_prompt)
    except (BadRow, *SHAPE_ERRORS) as error:
        problem = error if isinstance(error, BadRow) else BadRow(MALFORMED_CALL)
        problem.model = _model(call) if call else None
        raise problem from None


def transfer_params_in(fields: Fields) -> str:
    """Return a request's `kv_transfer_params` in the form that an `Entry` holds."""
    return encode_transfer_params(object_in(fields.get("kv_transfer_params")))


def has_a_time(fields: Fields) -> bool:
    """Return whether a row has a time under one of the field names that kvconform reads."""
    return not normalize_fields(fields).keys().isdisjoint(_TIME_FIELDS)


def _model(call: LoggedCall) -> str | None:
    return values.label(
        call.metadata.get("model") or call.metadata.get("providedmodelname") or call.body.get("model")
    )


def _requests(call: LoggedCall, row: Row, input_is_a_prompt: bool) -> Iterator[Entry]:
    """Yield a call's entries. Raises IgnoredRow if no engine served it, and BadRow if its prompt is lost."""
    facts = call.metadata
    replies = replies_in(call.response)
    # A call that failed in mid-reply was prefilled, so it counts. A plain-text reply is just the error text.
    if all(isinstance(reply.content, str) for reply in replies) and _has_failed(call):
        raise IgnoredRow("were rejected or failed")
    if str(facts.get("cachehit")).lower() == "true":
        raise IgnoredRow("were answered from the gateway's own cache")
    if facts.get("event") in _SGLANG_REPEATS:
        raise IgnoredRow.duplicate()
    if not call.body:
        advice = overlooked.request_advice(row.as_logged)
        raise BadRow(f"the row holds no prompts in a form that kvconform reads. {_EXPORT_ADVICE} {advice}")
    if _is_cut_by_sglang(decode_json(call.body.get("input_ids")) or call.body.get("text")):
        raise BadRow(
            f"SGLang has cut its prompt to {_SGLANG_KEPT_LENGTH:,} characters or tokens at each end. "
            "Serve with --log-requests-level 3, and take a new log."
        )
    text = _request_text(call, input_is_a_prompt)
    usage = _usage(call)
    if _is_redacted(text.body):
        raise BadRow(f"the row holds no prompts, because they were redacted. {_EXPORT_ADVICE}")
    notes: tuple[str, ...] = ()
    if facts.get("hasanunreadresponse"):
        notes += (_UNREAD_RESPONSE_NOTE,)
    if text.api != "completions":
        overlooked.refuse_unread_prompt(row, text)
        if not text.body.get("tools") and _calls_tools(text, replies) and "tools" not in row.paths:
            notes += (_MISSING_TOOLS_NOTE,)
    choices = count(call.body, "n", maximum=limits.CHOICES) if values.has(call.body, "n") else 1
    # The token limit is often far above the real output length, so it only caps the default length.
    limit_field = first_present_name(call.body, _MAX_TOKENS_FIELDS)
    limit = count(call.body, limit_field) if limit_field else DEFAULT_OUTPUT_LENGTH
    sources = [] if row.paths.get("time") == NO_FIELD else [facts, normalize_fields(call.response)]
    time, ticks = bodies.time_in(sources, _TIME_FIELDS)
    if time is None or ticks:
        overlooked.refuse_unread_time(row, has_a_number=time is not None)
    labels = normalize_fields(object_in(facts.get("headers"))) | normalize_fields(
        object_in(facts.get("metadata"))
    )
    labels |= normalize_fields(call.body) | facts
    absent: tuple[str, ...] = ("time",) if time is None else ()
    if usage.output is None:
        absent += ("output",)
    entry = Entry(
        time or 0.0,
        usage.prompt or 0,
        min(limit, DEFAULT_OUTPUT_LENGTH) if usage.output is None else usage.output // choices,
        session=_session(call, labels),
        model=_model(call),
        absent=absent,
        ticks_per_second=ticks,
        adapter=values.label(labels.get("loraname") or labels.get("lorapath")),
        salt=next((str(labels[name]) for name in _SALT_FIELDS if name in labels), None),
        logged_length=usage.prompt,
        logged_hit=usage.cached,
        other_logged_length=usage.prompt_if_inclusive,
        transfer_params=transfer_params_in(call.body),
        notes=notes,
        call_id=values.label(call.response.get("id") or facts.get("id") or facts.get("requestid")),
    )
    for choice in range(choices):
        if choice == 1:  # The usage counts the prompt only once, so only the first choice keeps it.
            entry = structs.replace(
                entry,
                input_length=0,
                logged_length=None,
                other_logged_length=None,
                logged_hit=None,
                call_id=None,
            )
        reply = replies[choice] if choice < len(replies) and _is_fully_logged(replies[choice]) else None
        answered = RequestText(text.api, text.body, reply.content, reply.hit_token_limit) if reply else text
        yield structs.replace(entry, text=answered)


def _has_failed(call: LoggedCall) -> bool:
    statuses = [call.metadata.get(name) for name in _STATUS_FIELDS] + [call.response.get("status")]
    errors = (call.metadata.get("error"), call.response.get("error"))
    return any(error and str(error).lower() not in _NO_ERROR for error in errors) or any(
        _FAILED.fullmatch(str(status)) for status in statuses if status
    )


def _is_redacted(body: Document) -> bool:
    prompt = body.get("messages") or body.get("input") or body.get("prompt")
    turns = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) else []
    # OpenInference can hide any message, so its marker counts anywhere. Other markers count only in the
    # last message, because in an earlier message they may be the client's text.
    if any(_first_text(turn.get("content")) == "__REDACTED__" for turn in turns):
        return True
    last = _first_text(turns[-1].get("content")) if turns else prompt
    return isinstance(last, str) and bool(_REDACTED.fullmatch(last))


def _first_text(content: Any) -> Any:
    has_parts = isinstance(content, list) and content and isinstance(content[0], dict)
    return content[0].get("text") if has_parts else content


def _is_cut_by_sglang(value: Any) -> bool:
    is_long = isinstance(value, str | list) and len(value) > 2 * _SGLANG_KEPT_LENGTH
    return is_long and value[_SGLANG_KEPT_LENGTH:-_SGLANG_KEPT_LENGTH] in ("...", ["..."])


def _is_fully_logged(reply: LoggedReply) -> bool:
    """Return whether a reply was logged in full, without redaction or truncation."""
    text = str(reply.content)
    return not ("redacted-by-litellm" in text or "__REDACTED__" in text or _is_cut_by_sglang(reply.content))


def _calls_tools(text: RequestText, replies: list[LoggedReply]) -> bool:
    messages = [*text.body.get("messages", ()), *(reply.content for reply in replies)]
    return any(
        isinstance(message, dict) and (message.get("tool_calls") or message.get("role") == "tool")
        for message in messages
    )


def _usage(call: LoggedCall) -> Usage:
    facts, answer = call.metadata, call.response
    top_level_counts = {
        "prompt_tokens": facts.get("prompttokens"),
        "completion_tokens": facts.get("completiontokens"),
    }
    candidates = (answer.get("usage"), answer.get("meta_info"), facts.get("usage"))
    usage = next(filter(None, map(object_in, candidates)), None)
    return usage_in(
        usage or object_in(object_in(facts.get("metadata")).get("usage_object")) or top_level_counts
    )


def _session(call: LoggedCall, labels: Document) -> str | TentativeSession | None:
    """Return the session id that a call has in its metadata, headers or body, or None."""
    fields = normalize_fields(object_in(call.body.get("metadata"))) | labels
    session = values.label(
        fields.get("sessionid") or fields.get("conversationid") or fields.get("xsessionid")
    )
    if session and "calltype" in call.metadata and call.kind != "span":
        # LiteLLM makes up a session id for each call that has none.
        return TentativeSession(session)
    return session


def _request_text(call: LoggedCall, input_is_a_prompt: bool) -> RequestText:
    """Return a call's `RequestText`, for the API that the log names or that the body's shape implies."""
    body = call.body
    api = _stated_api(call)
    if values.has(body, "messages"):
        content = decode_json(body["messages"])
        has_response_items = isinstance(content, list) and any(
            isinstance(item, dict) and "type" in item and "role" not in item for item in content
        )
        if (
            api == "responses" or has_response_items
        ):  # LiteLLM and Langfuse log this API's input as `messages`.
            return bodies.responses_text(body | {"input": content})
        if api == "completions":
            return bodies.completion_text(
                body | {"prompt": content if isinstance(content, str) else content[0]["content"]}
            )
        return bodies.chat_text(body, objects_in(content, "messages"), api)
    if token_field := first_present_name(body, TOKEN_FIELDS):
        return bodies.completion_text(body | {"prompt": decode_json(body[token_field])})
    if "input" not in body or values.has(body, "prompt"):
        return bodies.completion_text(body)
    content = decode_json(body["input"])
    has_items = isinstance(content, list) and all(isinstance(item, dict) for item in content)
    if not (api or has_items or input_is_a_prompt or first_present_name(body, _ONLY_IN_RESPONSES)):
        if isinstance(content, list) or "embed" in str(body.get("model")).lower():
            raise IgnoredRow.not_a_generation()
        raise BadRow(
            "the row has only an `input`, so it could be a call to /v1/responses or to /v1/embeddings. Give "
            "--trace-format responses for the former, or --skip-bad-rows to leave embedding calls out."
        )
    return bodies.responses_text(body | {"input": content} if has_items else body)


def _stated_api(call: LoggedCall) -> Api | None:
    """Return the API that a call's URL, call type or response identifies, or None."""
    if call.kind.endswith("responses") or (call.response.get("object") == "response" and not call.kind):
        return "responses"
    if call.kind.endswith("messages") or (
        call.response.get("type") == "message" and "output" not in call.response
    ):
        return "messages"
    return "completions" if call.kind.endswith("text_completion") else None
