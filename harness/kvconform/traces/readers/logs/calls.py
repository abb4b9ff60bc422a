"""From a logged call to the requests that an engine got."""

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
from kvconform.traces.readers.logs.envelopes import TOKEN_FIELDS, LoggedCall, call_in
from kvconform.traces.readers.logs.messages import WAY_FORWARD
from kvconform.traces.readers.logs.shapes import (
    NO_FIELD,
    SHAPE_ERRORS,
    object_in,
    objects_in,
    opened,
    squeezed,
)
from kvconform.traces.readers.rows import Row
from kvconform.traces.readers.values import BadRow, Fields, IgnoredRow, count, first_of

_STATUSES = ("status", "statuscode", "responsestatus", "httpstatus")
_FAILED = re.compile(r"[45]\d\d(\.0| .*)?|error|fail(ed|ure)", re.IGNORECASE)
_NO_ERROR = ("false", "0", "null", "none", "{}")  # as a table has it
_REDACTED = re.compile(
    r"redacted-by-litellm|[<\[(]redacted[>\])]|REDACTED|\[REDACTED\]|<REDACTED>|__REDACTED__"
    r"|<truncated due to size exceeding limit>"
)
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_ONLY_IN_RESPONSES = {"instructions", "previous_response_id", "tools", "reasoning", "temperature", *_LIMITS}
_TIMES = (
    "timestamp",
    "time",
    "starttime",
    "starttimeunixnano",
    "timeunixnano",
    "createdat",
    "created",
    "arrivedat",
)
_SGLANG_REPEATS = ("request.received.openai", "request.finished")  # each also has a request.received
_SALTS = ("cachesalt", "xcachesalt", "extrakey")
_NO_PROMPTS = (
    "docs/guides/your-logs.md says how to export a log with them, and --skip-bad-rows leaves such rows out."
)
MISSHAPEN = f"its request or its response is not in the shape of its API. {WAY_FORWARD}"
_SGLANG_KEEPS = 1024  # characters or token ids at each end, at its default level
_STEERS_A_CONNECTOR = (
    "have kv_transfer_params, which kvconform does not send. A KV connector may store and fetch their "
    "blocks differently in production"
)
_UNREAD_RESPONSE = (
    "have a response that is compressed, or is not JSON or server-sent events, so their replies and usage "
    "are not known. Record the responses uncompressed"
)
_LACKS_TOOLS = (
    "call tools, and the log does not define any. If the server got their definitions, the real prompts "
    "were longer. Log each request's tools, or point at them with --trace-field tools=PATH"
)


def requests_in(row: Row, input_is_a_prompt: bool = False) -> Iterator[Entry]:
    """Several where the call asked for several choices."""
    call = None
    try:
        call = call_in(row.fields)
        yield from _requests(call, row, input_is_a_prompt)
    except (BadRow, *SHAPE_ERRORS) as error:
        problem = error if isinstance(error, BadRow) else BadRow(MISSHAPEN)
        problem.model = _model(call) if call else None
        raise problem from None


def has_a_time(fields: Fields) -> bool:
    """Return whether a row has a time under one of the names that are read."""
    return not squeezed(fields).keys().isdisjoint(_TIMES)


def _model(call: LoggedCall) -> str | None:
    return values.label(
        call.facts.get("model") or call.facts.get("providedmodelname") or call.body.get("model")
    )


def _requests(call: LoggedCall, row: Row, input_is_a_prompt: bool) -> Iterator[Entry]:
    facts, replies = call.facts, replies_in(call.answer)
    # One that failed in the middle of its reply had been prefilled. Plain text is the error's own.
    if all(isinstance(reply.content, str) for reply in replies) and _has_failed(call):
        raise IgnoredRow("were rejected or failed")
    if str(facts.get("cachehit")).lower() == "true":
        raise IgnoredRow("were answered from the gateway's own cache")
    if facts.get("event") in _SGLANG_REPEATS:
        raise IgnoredRow.as_a_repeat()
    if not call.body:
        advice = overlooked.request_advice(row.as_logged)
        raise BadRow(f"it holds no prompts in a form that kvconform reads. {_NO_PROMPTS} {advice}")
    if _is_cut_by_sglang(opened(call.body.get("input_ids")) or call.body.get("text")):
        raise BadRow(
            f"SGLang has cut its prompt to {_SGLANG_KEEPS:,} characters or tokens at each end. Serve with "
            "--log-requests-level 3, and take a new log."
        )
    text, usage = _text(call, input_is_a_prompt), _usage(call)
    if _is_redacted(text.body):
        raise BadRow(f"it holds no prompts, as they were redacted. {_NO_PROMPTS}")
    notes: tuple[str, ...] = (_STEERS_A_CONNECTOR,) if object_in(call.body.get("kv_transfer_params")) else ()
    if facts.get("hasanunreadresponse"):
        notes += (_UNREAD_RESPONSE,)
    if text.api != "completions":
        overlooked.refuse_unread_prompt(row, text)
        if not text.body.get("tools") and _calls_tools(text, replies) and "tools" not in row.paths:
            notes += (_LACKS_TOOLS,)
    choices = count(call.body, "n", most=limits.CHOICES) if values.has(call.body, "n") else 1
    # A limit is no length, and is often far above it.
    limit = count(call.body, name) if (name := first_of(call.body, _LIMITS)) else DEFAULT_OUTPUT_LENGTH
    sources = [] if row.paths.get("time") == NO_FIELD else [facts, squeezed(call.answer)]
    time, ticks = bodies.time_in(sources, _TIMES)
    if time is None or ticks:
        overlooked.refuse_unread_time(row, has_a_number=time is not None)
    marks = squeezed(object_in(facts.get("headers"))) | squeezed(object_in(facts.get("metadata")))
    marks |= squeezed(call.body) | facts
    entry = Entry(
        time or 0.0,
        usage.prompt or 0,
        min(limit, DEFAULT_OUTPUT_LENGTH) if usage.output is None else usage.output // choices,
        session=_session(call, marks),
        model=_model(call),
        absent=("time",) * (time is None) + ("output",) * (usage.output is None),
        ticks_per_second=ticks,
        adapter=values.label(marks.get("loraname") or marks.get("lorapath")),
        salt=next((str(marks[name]) for name in _SALTS if name in marks), None),
        logged_length=usage.prompt,
        cached=usage.cached,
        other_logged_length=usage.prompt_if_inclusive,
        notes=notes,
        call=values.label(call.answer.get("id") or facts.get("id") or facts.get("requestid")),
    )
    for choice in range(choices):
        if choice == 1:  # the usage has the prompt once
            entry = structs.replace(
                entry, input_length=0, logged_length=None, other_logged_length=None, cached=None, call=None
            )
        reply = replies[choice] if choice < len(replies) and _is_whole(replies[choice]) else None
        answered = RequestText(text.api, text.body, reply.content, reply.is_cut) if reply else text
        yield structs.replace(entry, text=answered)


def _has_failed(call: LoggedCall) -> bool:
    statuses = [call.facts.get(name) for name in _STATUSES] + [call.answer.get("status")]
    errors = (call.facts.get("error"), call.answer.get("error"))
    return any(error and str(error).lower() not in _NO_ERROR for error in errors) or any(
        _FAILED.fullmatch(str(status)) for status in statuses if status
    )


def _is_redacted(body: Document) -> bool:
    stated = body.get("messages") or body.get("input") or body.get("prompt")
    turns = stated if isinstance(stated, list) and stated and isinstance(stated[0], dict) else []
    # OpenInference can hide some messages and keep the others. Other marks may be a client's own words.
    if any(_first_text(turn.get("content")) == "__REDACTED__" for turn in turns):
        return True
    last = _first_text(turns[-1].get("content")) if turns else stated
    return isinstance(last, str) and bool(_REDACTED.fullmatch(last))


def _first_text(content: Any) -> Any:
    is_of_parts = isinstance(content, list) and content and isinstance(content[0], dict)
    return content[0].get("text") if is_of_parts else content


def _is_cut_by_sglang(value: Any) -> bool:
    is_long = isinstance(value, str | list) and len(value) > 2 * _SGLANG_KEEPS
    return is_long and value[_SGLANG_KEEPS:-_SGLANG_KEEPS] in ("...", ["..."])


def _is_whole(reply: LoggedReply) -> bool:
    text = str(reply.content)
    return not ("redacted-by-litellm" in text or "__REDACTED__" in text or _is_cut_by_sglang(reply.content))


def _calls_tools(text: RequestText, replies: list[LoggedReply]) -> bool:
    said = [*text.body.get("messages", ()), *(reply.content for reply in replies)]
    return any(isinstance(one, dict) and (one.get("tool_calls") or one.get("role") == "tool") for one in said)


def _usage(call: LoggedCall) -> Usage:
    facts, answer = call.facts, call.answer
    beside = {"prompt_tokens": facts.get("prompttokens"), "completion_tokens": facts.get("completiontokens")}
    stated = (answer.get("usage"), answer.get("meta_info"), facts.get("usage"))
    found = next(filter(None, map(object_in, stated)), None)
    return usage_in(found or object_in(object_in(facts.get("metadata")).get("usage_object")) or beside)


def _session(call: LoggedCall, marks: Document) -> str | TentativeSession | None:
    own = squeezed(object_in(call.body.get("metadata"))) | marks
    session = values.label(own.get("sessionid") or own.get("conversationid") or own.get("xsessionid"))
    # LiteLLM makes one up for each call that brings none.
    return (
        TentativeSession(session) if session and "calltype" in call.facts and call.kind != "span" else session
    )


def _text(call: LoggedCall, input_is_a_prompt: bool) -> RequestText:
    body, api = call.body, _stated_api(call)
    if values.has(body, "messages"):
        given = opened(body["messages"])
        is_of_items = isinstance(given, list) and any(
            isinstance(item, dict) and "type" in item and "role" not in item for item in given
        )
        if api == "responses" or is_of_items:  # as LiteLLM and Langfuse log its input
            return bodies.responses_text(body | {"input": given})
        if api == "completions":
            return bodies.completion_text(
                body | {"prompt": given if isinstance(given, str) else given[0]["content"]}
            )
        return bodies.chat_text(body, objects_in(given, "messages"), api)
    if ids := first_of(body, TOKEN_FIELDS):
        return bodies.completion_text(body | {"prompt": opened(body[ids])})
    if "input" not in body or values.has(body, "prompt"):
        return bodies.completion_text(body)
    given = opened(body["input"])
    has_items = isinstance(given, list) and all(isinstance(item, dict) for item in given)
    if not (api or has_items or input_is_a_prompt or first_of(body, _ONLY_IN_RESPONSES)):
        if isinstance(given, list) or "embed" in str(body.get("model")).lower():
            raise IgnoredRow.as_no_generation()
        raise BadRow(
            "it has only an `input`, which may be for /v1/responses or for embeddings. "
            "--trace-format responses says the first, and --skip-bad-rows the second."
        )
    return bodies.responses_text(body | {"input": given} if has_items else body)


def _stated_api(call: LoggedCall) -> Api | None:
    if call.kind.endswith("responses") or (call.answer.get("object") == "response" and not call.kind):
        return "responses"
    if call.kind.endswith("messages") or (
        call.answer.get("type") == "message" and "output" not in call.answer
    ):
        return "messages"
    return "completions" if call.kind.endswith("text_completion") else None
