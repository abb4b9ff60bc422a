"""Exports of tracers and HTTP archives: each is read exactly, or refused with a flag that reads it."""

import base64
import gzip
import json
import re
import shlex

import pytest

from kvconform import InputError, InputWarning, estimate
from kvconform.support.yaml_files import read_yaml
from kvconform.tokenization.sources import TraceSource, encoder_for_tokenizer
from kvconform.traces.readers.options import ReadOptions
from samples import TRICKY, contents, write_rows
from test_gateway_logs import CALLS, CLEAN, START, as_events, chat_events, trace_in, whole, with_parts
from test_text_sources import BODIES, SECRET, say
from test_trace_dialects import CONTAINERS, read

TRACING = TRICKY / "logs/tracing"
TWIN, WITH_TOOLS = (139, [0, 48]), (393, [0, 176])
STATED = {
    "twin.jsonl": TWIN,
    "twin-tools.jsonl": WITH_TOOLS,
    "langfuse-parts.json": TWIN,
    "langfuse-nested.json": TWIN,
    "langfuse-tools-in-metadata.json": WITH_TOOLS,
    "sharegpt-bare-tools.json": WITH_TOOLS,
    "langfuse-download.json": TWIN,
    "tempo.json": TWIN,
    "openinference.json": TWIN,
    "openllmetry.json": TWIN,
    "calls.har": TWIN,
}
ASKED = {"model": "m", "messages": [say("user", "Why? " * 40)]}
TOOLS = BODIES[0]["tools"]
FUNCTIONS = [tool["function"] for tool in TOOLS]


@pytest.fixture
def load(tmp_path):
    def of(rows, **options):
        return read(write_rows(tmp_path / "log.jsonl", rows), tokenizer="qwen3chat", **options)

    return of


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return trace_in(write_rows(tmp_path_factory.mktemp("clean") / "log.jsonl", CLEAN))


def assert_equal(trace, clean):
    assert contents(trace) == contents(clean)
    assert estimate(trace, vllm="0.36.0") == estimate(clean, vllm="0.36.0")


@pytest.mark.parametrize("name", STATED)
def test_a_tricky_export_gives_its_stated_result(name):
    trace = trace_in(TRACING / name)
    assert (trace.input_lengths.sum(), estimate(trace).per_request) == STATED[name]
    assert trace.arrivals.tolist() == ([0, 0] if name.startswith("sharegpt") else [0, 9])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sglang-cut.jsonl", "SGLang has cut its prompt.*--log-requests-level 3"),
        ("agent-session.jsonl", "holds the events of a session.* not the requests that were sent"),
    ],
)
def test_a_tricky_export_is_refused_with_its_cause(cli, name, cause):
    result = cli("estimate", "-i", TRACING / name, "--tokenizer=qwen3chat")
    assert (result.status, bool(re.search(cause, result.err))) == (2, True)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "empty rows": lambda text: ("\n \n" + text.replace("\n", "\n\n") + "\n\n").encode(),
}


@pytest.mark.parametrize("name", STATED)
def test_an_export_as_people_save_it(tmp_path, name):
    text, expected = (TRACING / name).read_text(), contents(trace_in(TRACING / name))
    files = {f"{way}-{name}": save(text) for way, save in SAVED.items()}
    files[f"{name}.gz"] = gzip.compress(SAVED["bom"](text))
    if not name.endswith(".jsonl"):
        files[f"one-line-{name}"] = json.dumps(json.loads(text)).encode()
    for file, saved in files.items():
        (tmp_path / file).write_bytes(saved)
        assert contents(trace_in(tmp_path / file)) == expected, file


def test_a_folder_of_archives(tmp_path):
    (tmp_path / "calls.har").write_bytes((TRACING / "calls.har").read_bytes())
    assert trace_in(tmp_path).input_lengths.sum() == TWIN[0]


def flat(prefix, value):
    """Flatten lists and objects into dotted names, as in a span's attributes."""
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: one for key, item in items for name, one in flat(f"{prefix}.{key}", item).items()}


def gen_ai(body, reply):
    return {
        "gen_ai.input.messages": json.dumps(list(map(with_parts, body["messages"]))),
        "gen_ai.output.messages": json.dumps([with_parts(reply)]),
        "gen_ai.tool.definitions": json.dumps(body.get("tools", [])),
    }


def openinference_lists(body, reply):
    def message(one):
        return {"message": one | {"tool_calls": [{"tool_call": call} for call in one.get("tool_calls", ())]}}

    return {
        "input_messages": list(map(message, body["messages"])),
        "output_messages": [message(reply)],
        "tools": [{"tool": {"json_schema": json.dumps(tool)}} for tool in body.get("tools", ())],
    }


def openinference(body, reply):
    return {"openinference.span.kind": "LLM"} | flat("llm", openinference_lists(body, reply))


def openinference_with_its_body(body, reply):
    return {
        "openinference.span.kind": "LLM",
        "input.value": json.dumps(body | {"model": "m"}),
        **flat("llm.output_messages", openinference_lists(body, reply)["output_messages"]),
    }


def openllmetry(body, reply):
    def message(one):
        calls = [{"id": call["id"], **call["function"]} for call in one.get("tool_calls", ())]
        return one | {"content": one["content"] or "null", "tool_calls": calls}

    functions = [
        tool["function"] | {"parameters": json.dumps(tool["function"]["parameters"])}
        for tool in body.get("tools", ())
    ]
    return {
        "gen_ai.request.reasoning_effort": "[]",
        **flat("gen_ai.prompt", list(map(message, body["messages"]))),
        **flat("gen_ai.completion", [message(reply)]),
        **flat("llm.request.functions", functions),
    }


def span(at, attributes, name=None, parent=None):
    ids = {"trace_id": "t", "span_id": name or f"s{at}", "parent_id": parent}
    return {"name": "chat", **ids, "start_time": at, "attributes": attributes}


def otlp_span(at, attributes):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"name": "chat", "startTimeUnixNano": str(at * 10**9), "attributes": pairs[::-1]}


def jaeger_span(at, attributes):
    tags = [{"key": key, "type": "string", "value": value} for key, value in attributes.items()]
    return {"spanID": str(at), "operationName": "chat", "startTime": at * 10**6, "tags": tags}


def observation(at, **fields):
    return {"id": str(at), "traceId": "t", "type": "GENERATION", "startTime": at, **fields}


EXPORTERS = {
    "otlp": lambda calls: [
        {"result": {"resourceSpans": [{"scopeSpans": [{"spans": [otlp_span(*call) for call in calls]}]}]}}
    ],
    "jaeger": lambda calls: [{"data": [{"spans": [jaeger_span(*call) for call in calls]}]}],
    "zipkin": lambda calls: [
        {"id": str(at), "localEndpoint": {}, "timestamp": at * 10**6, "tags": tags} for at, tags in calls
    ],
    "a search index": lambda calls: [{"hits": {"hits": [{"_source": span(*call)} for call in calls]}}],
    "a tree": lambda calls: [span(START, {}, "root") | {"children": [span(*call) for call in calls]}],
    "columns": lambda calls: [{"start_time": at, **flat("attributes", tags)} for at, tags in calls],
    "langfuse": lambda calls: [
        observation(at, input="a", metadata={"attributes": tags}) for at, tags in calls
    ],
}


@pytest.mark.parametrize("convention", [gen_ai, openinference, openllmetry])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_each_convention_in_each_wrapper_gives_the_clean_log(load, clean, exporter, convention):
    calls = [(at, convention(body, reply)) for at, body, reply in reversed(CALLS)]
    assert_equal(load(EXPORTERS[exporter](calls))[0], clean)


@pytest.mark.parametrize(
    "attributes",
    [
        openinference_with_its_body,
        lambda *call: {"openinference": {"span": {"kind": "LLM"}}, "llm": openinference_lists(*call)},
    ],
    ids=["the sent body", "nested objects"],
)
@pytest.mark.parametrize("container", ["t.jsonl.gz", "excel.csv"])
def test_openinference_as_stores_keep_it(tmp_path, clean, attributes, container):
    CONTAINERS[container](tmp_path / container, [span(at, attributes(*call)) for at, *call in CALLS])
    assert_equal(trace_in(tmp_path / container), clean)


def test_the_spans_of_agents_tools_and_embeddings_are_no_calls(load):
    reply = say("assistant", "So.")
    others = [
        openinference(ASKED, reply) | {"openinference.span.kind": "AGENT"},
        openllmetry(ASKED, reply) | {"llm.request.type": "embedding"},
    ]
    trace, warned = load([span(START + at, tags) for at, tags in enumerate([*others, gen_ai(ASKED, reply)])])
    assert (len(trace), "2 rows that are not for text generation" in warned) == (1, True)


def test_an_item_of_an_odd_shape_among_spans_is_read_or_counted(load):
    named, nameless = (otlp_span(START + late, gen_ai(ASKED, say("assistant", "So."))) for late in (0, 1))
    del nameless["name"]
    trace, warned = load([{"spans": [{"kind": 1}, nameless, named]}])
    assert (len(trace), "1 row that is not for text generation" in warned) == (2, True)


def entry(at, body, answer, url="https://llm.example/v1/chat/completions?a=b", status=200, **content):
    return {
        "startedDateTime": at,
        "time": 850,
        "request": {"method": "POST", "url": url, "postData": {"text": json.dumps(body)}},
        "response": {"status": status, "content": {"text": answer, **content}},
    }


def archive(entries):
    return [{"log": {"entries": entries}}]


def test_an_archive_with_other_traffic_streams_and_base64(load, clean):
    entries = []
    for at, body, reply in CALLS:
        packed = base64.b64encode(as_events(chat_events(reply)).encode()).decode()
        entries += [
            entry(at, {"text": "a click"}, "ok", url="https://stats.example/collect"),
            entry(at, body, "", status=0),
            entry(at, body, "", status=307),
            entry(at, body, packed, encoding="base64"),
        ]
    assert_equal(load(archive(entries[::-1]))[0], clean)


def test_an_archives_headers_can_hold_a_salt(load):
    plain, salted = (entry(START + late, ASKED, "{}") for late in (0, 1))
    salted["request"]["headers"] = [{"name": "x-cache-salt", "value": "a"}]
    assert estimate(load(archive([plain, salted]))[0]).per_request == [0, 0]


def test_a_compressed_response_is_not_taken_for_the_reply(load):
    packed = base64.b64encode(gzip.compress(b"{}")).decode()
    trace, warned = load(archive([entry(START, ASKED, packed, encoding="base64")]))
    assert (trace.output_lengths.tolist(), "response that is compressed" in warned) == ([128], True)


NO_PROMPT = {"gen_ai.request.model": "m"}


def nested_calls(at, body, reply):
    """Return four nested spans: a framework's, one without a prompt, the client's and the server's."""
    return [
        span(at, gen_ai(body | ASKED | {"model": None}, reply), f"a{at}"),
        span(at, NO_PROMPT, f"b{at}", f"a{at}"),
        span(at, openllmetry(body, reply), f"c{at}", f"b{at}"),
        span(at, NO_PROMPT, f"d{at}", f"c{at}"),
    ]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1), (0, 1, 2, 2, 3)])
def test_of_nested_calls_the_innermost_with_a_prompt_counts(load, clean, order):
    assert_equal(load([nested_calls(*call)[place] for call in CALLS for place in order])[0], clean)


def test_a_download_lists_each_observation_also_without_its_input(load, clean):
    full = [observation(at, input=body, output=reply) for at, body, reply in CALLS]
    listed = [one | {"input": None, "output": None} for one in full]
    assert_equal(load([{"trace": {"observations": listed}, "observations": full}])[0], clean)


def test_a_child_that_begins_after_its_parent_is_a_call_of_its_own(load):
    first = observation(START, input=ASKED, endTime=START + 1)
    assert len(load([first, observation(START + 2, input=ASKED, parentObservationId=first["id"])])[0]) == 2


def test_a_child_far_after_its_parent_is_never_counted_twice(load, monkeypatch):
    monkeypatch.setattr("kvconform.traces.readers.logs.parents._ROWS_AHEAD", 1)
    rows = [observation(START + late, input=ASKED) for late in range(4)]
    rows[-1]["parentObservationId"] = rows[0]["id"]
    with pytest.raises(InputError, match=r"parent span logs the same call.*--skip-bad-rows"):
        load(rows)
    assert len(load(rows, skip_bad_rows=True)[0]) == 3


def test_a_packed_log_that_is_still_written_keeps_the_rows_that_were_held_back(tmp_path):
    rows = [observation(START + late, input=ASKED, request_id=late) for late in range(3)]
    packed = gzip.compress(write_rows(tmp_path / "log.jsonl", rows).read_bytes())
    (path := tmp_path / "log.jsonl.gz").write_bytes(packed + packed[:12])
    trace, warned = read(path, tokenizer="qwen3chat")
    assert (len(trace), "still being written" in warned) == (3, True)


def test_a_path_walks_lists_and_looks_names_up_in_them(load, clean):
    def call(at, body, reply):
        pairs = [{"key": "sent.body", "value": {"stringValue": json.dumps(body)}}]
        return {"began": at, "labels": pairs, "response": whole(reply)}

    runs = [{"calls": json.dumps([call(*one) for one in CALLS[start::2]])} for start in (0, 1)]
    fields = {"request": "runs.*.calls.*.labels.sent.body", "time": "runs.*.calls.*.began"}
    assert_equal(load([{"runs": runs}, {"runs": []}], fields=fields)[0], clean)


def test_a_path_outside_the_list_holds_for_each_item(load):
    rows = [{"tenant": name, "calls": [ASKED, ASKED]} for name in "ab"]
    trace, _ = load(rows, fields={"request": "calls.*", "salt": "tenant"})
    assert list(map(bool, estimate(trace).per_request)) == [False, True, False, True]
    with pytest.raises(InputError, match="a list that the request's path does not walk"):
        load(rows, fields={"request": "calls.*", "response": "answers.*"})


def follow_the_advice(cli, path):
    """Run the command again with the first flags that each refusal names, and return the last ones."""
    flags = []
    while (result := cli("estimate", "-i", path, "--tokenizer=qwen3chat", *flags)).status:
        advice = re.search(r"[Gg]ive ((--trace-format \w+ )?--trace-field \S+?)[,.]?(\s|$)", result.err)
        assert advice, result.err
        assert len(flags) < 12
        flags += shlex.split(advice[1])
    pairs = list(zip(flags[::2], flags[1::2], strict=True))
    fields = dict(value.split("=") for flag, value in pairs if flag == "--trace-field")
    return {"fields": fields, "format": dict(pairs).get("--trace-format")}


def bare(body):
    return {"model": "m", "messages": body["messages"]}


OVERLOOKED = {
    "an epoch": lambda at, body, reply: {"ts": at * 1000, "request": body, "response": whole(reply)},
    "a date beside a duration": lambda at, body, reply: {
        "time": 0.5,
        "meta": {"seen": f"2026-09-21T10:00:{at - START:02}Z"},
        "request": body,
        "response": whole(reply),
    },
    "seconds": lambda at, body, reply: {"arrival": at - START + 1, **body, "response": whole(reply)},
    "legacy functions": lambda at, body, reply: {
        "time": at,
        "request": bare(body) | {"functions": FUNCTIONS},
        "response": whole(reply),
    },
    "tools in two places": lambda at, body, reply: observation(
        at,
        input=body["messages"],
        output=reply,
        metadata=json.dumps({"function_tools": FUNCTIONS[:2], "output_tools": FUNCTIONS[2:]}),
    ),
    "tools in a span": lambda at, body, reply: otlp_span(
        at, gen_ai(bare(body), reply) | {"ai.prompt.tools": json.dumps(list(map(json.dumps, FUNCTIONS)))}
    ),
    "a system prompt": lambda at, body, reply: {
        "time": at,
        "agent": {"system_prompt": body["messages"][0]["content"]},
        "request": body | {"messages": body["messages"][1:]},
        "response": whole(reply),
    },
    "a list of calls": lambda at, body, reply: {
        "began": at,
        "run": {"tools": TOOLS, "steps": [{"sent": bare(body), "response": whole(reply)}]},
    },
    "rows that need their wrapper": lambda at, body, reply: {
        "time": at,
        "calls": [{"request": body, "response": whole(reply)}],
    },
}


@pytest.mark.parametrize("kind", OVERLOOKED)
def test_what_would_be_overlooked_stops_the_reading_and_the_advice_reads_it(cli, tmp_path, clean, kind):
    path = write_rows(tmp_path / "log.jsonl", [OVERLOOKED[kind](*call) for call in reversed(CALLS)])
    options = follow_the_advice(cli, path)
    trace = trace_in(path, **options)
    assert options["fields"]
    assert (trace.token_counts, estimate(trace).per_request) == (
        clean.token_counts,
        estimate(clean).per_request,
    )
    assert (trace.arrivals - trace.arrivals[0]).tolist() == clean.arrivals.tolist()


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"prompt": text},
        lambda text: {"messages": [say("user", text), say("assistant", "So.")]},
    ],
    ids=["prompts", "conversations"],
)
def test_a_dataset_with_its_newest_row_first_is_not_replayed_backwards(cli, tmp_path, row):
    rows = [row("a " * late) | {"logged": f"2026-09-21 10:00:0{late}"} for late in (3, 1)]
    path = write_rows(tmp_path / "log.jsonl", rows)
    trace = trace_in(path, **follow_the_advice(cli, path))
    assert (trace.arrivals.tolist(), int(trace.input_lengths[1] - trace.input_lengths[0])) == ([0, 2], 2)


def test_the_requests_of_a_case_folder_keep_their_arrivals(load):
    rows = [{"arrived_at": late, "body": {"prompt": "One two"}} for late in (0.0, 1.5)]
    assert load(rows)[0].arrivals.tolist() == [0, 1.5]


def test_none_says_that_a_field_is_not_what_it_seems(load):
    row = {
        "exported": "2026-09-21 10:00",
        "catalog": {"tools": TOOLS},
        "system_prompt": "v2",
        "request": ASKED,
    }
    trace, _ = load([row], fields=dict.fromkeys(("time", "tools", "system"), "none"))
    assert contents(trace) == contents(load([ASKED])[0])


def test_what_only_resembles_a_time_or_tools_is_no_alarm(load):
    request = ASKED | {"seed": START, "messages": [say("user", "2026-09-21 10:00")]}
    row = {
        "user_id": START,
        "latency": 3,
        "host": "10.0.0.1:8000",
        "metadata": {"tools": ["a"], "use_tools": 1},
    }
    trace, warned = load([row | {"request": request}])
    assert (len(trace), warned) == (1, "")


CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [say("user", "Why?"), say("assistant", None) | {"tool_calls": [CALL]}, say("tool", '{"b": 2}')]


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": list(map(with_parts, [*HISTORY[:2], HISTORY[2] | {"tool_call_id": "a"}]))}},
        observation(
            START,
            input=[
                {"role": "user", "parts": [{"text": "Why?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"a": 1}}}]},
                {"role": "user", "parts": [{"function_response": {"name": "f", "response": {"b": 2}}}]},
            ],
        ),
        observation(
            START,
            input=[
                say("human", "Why?"),
                say("ai", "") | {"additional_kwargs": {"tool_calls": [CALL]}},
                HISTORY[2],
            ],
        ),
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
                {"from": "observation", "value": '{"b": 2}'},
                {"from": "gpt", "value": "So."},
            ]
        },
    ],
    ids=["parts", "gemini", "langchain", "sharegpt"],
)
def test_other_shapes_of_messages_give_the_same_prompt(load, row):
    plain, warned = load([{"request": {"messages": HISTORY}}])
    assert load([row])[0].input_lengths[-1] == plain.input_lengths[0]
    assert "1 request calls tools, and the log does not define any" in warned


@pytest.mark.parametrize("tools", [TOOLS, FUNCTIONS], ids=["wrapped", "bare"])
def test_a_system_prompt_beside_a_chats_tools_keeps_both(load, tools):
    mixed = {"request": {"system": "Be brief.", "tools": tools, "messages": HISTORY}}
    plain = {"request": {"tools": TOOLS, "messages": [say("system", "Be brief."), *HISTORY]}}
    assert contents(load([mixed])[0]) == contents(load([plain])[0])


def asking(*messages):
    return {"request": {"model": "m", "messages": list(messages)}}


def without(attributes, start):
    return {name: value for name, value in attributes.items() if not name.startswith(start)}


SPREAD = openinference({"messages": [say("system", SECRET), say("user", SECRET)]}, say("assistant", "So."))
CUT = json.dumps(BODIES[0])[:300]
UNREADABLE = {
    "its field text": [asking({"role": "user", "text": SECRET})],
    "its field toolCalls": [asking(say("user", "a"), say("assistant", "b") | {"toolCalls": [CALL]})],
    "its field images": [asking(say("user", SECRET) | {"images": ["a"]})],
    "another field": [asking({"role": "user", f"{SECRET} a": 1})],
    "neither a text nor a list": [asking(say("user", {"text": SECRET}))],
    "a message has no content": [asking({"role": "user"})],
    "a part of a message has no text": [asking({"role": "user", "parts": [{"type": "text"}]})],
    "not text, an image, reasoning or a tool call": [
        asking({"role": "user", "parts": [{"type": "file", "a": SECRET}]})
    ],
    "the role human, which the chat template leaves out": [asking(say("human", SECRET))],
    "images beside its messages": [{"messages": [say("user", "a"), say("assistant", "b")], "images": ["a"]}],
    "printed as one text": [observation(START, input=f"system: {SECRET}\nuser: a")],
    "request cannot be rebuilt": [observation(START, input=str([say("user", SECRET)]))],
    "plain prompt beside its system": [observation(START, input={"system": SECRET, "prompt": "a"})],
    "without the message that called": [observation(START, input=[say("user", "a"), say("tool", SECRET)])],
    "that the provider stores": [span(START, SPREAD | {"gen_ai.conversation.id": "resp_1"})],
    "over OpenTelemetry's limit": [span(START, without(SPREAD, "llm.input_messages.0"))],
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": [span(START, SPREAD) | {"droppedAttributesCount": 2}],
    "attributes were cut short": [
        span(START, {"gen_ai.input.messages": json.dumps(BODIES[0]["messages"])[:99]})
    ],
    "VALUE_LENGTH_LIMIT": [
        span(START, SPREAD | {"input.value": CUT, "llm.input_messages.0.message.content": "a" * len(CUT)})
    ],
    "they were redacted": [span(START, SPREAD | {"llm.input_messages.0.message.content": "__REDACTED__"})],
    "as a completion or as a chat": [span(START, {"llm.prompts": [SECRET]})],
    "the span inside it, which logs the same call, has none": [
        observation(START, input=BODIES[0]),
        observation(START + 1, input=bare(BODIES[0]), parentObservationId=str(START)),
    ],
    "SGLang has cut": [{"obj": {"text": "a", "input_ids": [1] * 1024 + ["..."] + [1] * 1024}}],
    "holds no prompts": [{"obj": {"text": "a"}}, {"event": "request.received", "obj": {"rid": "a"}}],
    "holds the events of a session": [
        {"type": "response_item", "payload": {"type": "message", **say("user", SECRET)}},
        {"type": "event_msg", "payload": {"type": "agent_reasoning", "text": SECRET}},
    ],
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_prompt_that_would_shrink_stops_the_reading(load, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load(UNREADABLE[cause])
    assert SECRET not in str(refusal.value)
    assert re.search("--[a-z]|docs/guides/your-logs.md|export only", str(refusal.value))


def test_a_reply_that_sglang_cut_has_the_length_of_its_usage(load):
    out = {"text": "a " * 512 + "..." + "b " * 512, "meta_info": {"completion_tokens": 1100}}
    trace, _ = load([{"obj": {"text": "One two"}, "out": out}])
    assert (trace.output_lengths.tolist(), trace.tokens.replies.tolist()) == ([1100], [0])


@pytest.mark.parametrize("cached", [16, 80], ids=["few", "most"])
@pytest.mark.parametrize(
    "usage",
    [
        lambda prompt, hit: {"input": prompt - hit, "input_cached_tokens": hit, "total": prompt + 5},
        lambda prompt, hit: {"input": prompt, "input_cached_tokens": hit, "total": prompt + 5},
        lambda prompt, hit: {"input": prompt, "input_cached_tokens": hit, "total": prompt + hit + 5},
        lambda prompt, hit: {"input": prompt, "cache_read_input_tokens": hit},
        lambda prompt, hit: {"input": prompt, "prompt_details.cache_read": hit, "total": prompt + 5},
    ],
    ids=["apart", "included", "included and summed again", "included without a total", "openinference"],
)
def test_cached_tokens_count_once_in_either_convention_of_langfuse(load, usage, cached):
    prompt = int(load([ASKED])[0].input_lengths[0]) + 3  # production's template is a little longer
    trace, _ = load([observation(START, input=ASKED, usageDetails=usage(prompt, cached) | {"output": 5})])
    assert (trace.logged.lengths[0], trace.logged.hits[0], trace.output_lengths[0]) == (prompt, cached, 5)


def test_kv_transfer_params_are_named_wherever_a_request_has_them(load, tmp_path):
    steering = {"kv_transfer_params": {"max_offload_tokens": 0}}
    bodies = [ASKED | steering, ASKED | {"extra_body": steering}, {"prompt": "a"} | steering]
    _, warned = load([{"request": body} for body in (*bodies, ASKED | {"kv_transfer_params": None})])
    assert "3 requests have kv_transfer_params. A case sends them" in warned
    start = "INFO 12-31 23:59:00 [request_logger.py:63]"
    (path := tmp_path / "vllm.log").write_text(
        f"{start} Request a JSON body: {json.dumps(bodies[-1])}\n"
        f"{start} Received request cmpl-a-0: prompt: 'a', params: P(), lora_request: None.\n"
    )
    assert "1 request has kv_transfer_params" in read(path, tokenizer="qwen3chat")[1]


def test_a_bad_row_of_another_model_does_not_stop_the_reading(load):
    rows = [{"request": {"model": "other", "messages": [{"role": "user"}]}}, {"request": ASKED}]
    assert len(load(rows, model="m")[0]) == 1
    with pytest.raises(InputError, match="has no content"):
        load(rows, model="other")


def log_of_models(folder, names):
    rows = [row | {"model": names[place % len(names)]} for place, row in enumerate(CLEAN)]
    return write_rows(folder / "log.jsonl", rows)


@pytest.mark.parametrize(
    ("flags", "names", "kept"),
    [
        ("", ["qwen3chat", "b"], "qwen3chat"),
        ("", ["hosted_vllm/qwen3chat", "not-qwen3chat"], "hosted_vllm/qwen3chat"),
        ("", ["a/qwen3chat", "qwen3chat", "b"], ["a/qwen3chat", "qwen3chat"]),
        ("", ["a", "b"], None),
        ("--enable-lora", ["qwen3chat", "b"], None),
        ("--served-model-name a b", ["a", "b", "c"], ["a", "b"]),
    ],
    ids=range(6),
)
def test_init_keeps_the_model_that_the_deployment_serves(cli, tmp_path, flags, names, kept):
    (script := tmp_path / "start.sh").write_text(f"vllm serve qwen3chat {flags}\n")
    result = cli("init", tmp_path / "cases", "--config", script, "-i", log_of_models(tmp_path, names))
    assert result.status == 0, result.err
    assert read_yaml(tmp_path / "cases/own-load.yaml")["source"].get("model") == kept
    assert ("which the deployment serves" in result.err) == bool(kept)
    assert "give --trace-model" in result.err
    assert "give --model" not in result.err


def test_each_name_of_the_served_model_is_kept(tmp_path):
    options = ReadOptions()
    prompter = encoder_for_tokenizer("qwen3chat", None, options, False)
    source = TraceSource([log_of_models(tmp_path, "abc")], options, prompter, ["a", "b"])
    kept = len(CLEAN) - len(CLEAN) // 3
    with pytest.warns(InputWarning, match=f"keeps the {kept} of {len(CLEAN)} requests that are for a or b"):
        selected = source.for_model(["a", "b"])
    assert len(selected.trace()) == kept
