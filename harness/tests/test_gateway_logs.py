"""Logs as gateways, tracers and servers write them."""

import gzip
import json
import random

import pytest

from kvconform import InputError, estimate
from kvconform.tokenization import anthropic, responses
from samples import TRICKY, contents, write_rows
from test_text_sources import BODIES, REPLIES, SECRET, say
from test_trace_dialects import CONTAINERS, read

LOGS = TRICKY / "logs"
PLAIN, BARE, APART = [0, 304, 336, 336, 416, 416], [0, 48, 80, 80, 160, 160], [0, 0, 336, 336, 416, 416]
STATED = {
    "reference.jsonl": (2580, PLAIN, 1920),
    "litellm-payload.jsonl": (2580, PLAIN, 1920),
    "litellm-spend.jsonl": (2580, PLAIN, 1920),
    "langfuse.jsonl": (2580, PLAIN, 1920),
    "proxy-pairs.jsonl": (2580, PLAIN, 1920),
    "streamed-replies.jsonl": (2580, PLAIN, 1920),
    "rejected-and-retried.jsonl": (2580, PLAIN, 1920),
    "token-ids.jsonl": (2580, PLAIN, None),
    "vllm-requests.log": (2580, PLAIN, None),
    "otel-spans.jsonl": (1032, BARE, None),
    "responses.jsonl": (1032, BARE, None),
    "salts.jsonl": (2580, APART, None),
    "two-models.jsonl": (2580, APART, None),
    "reasoning-effort.jsonl": (2604, None, 1664),
}
START = 1_790_000_000


def trace_in(path, **options):
    return read(path, tokenizer="qwen3chat", **options)[0]


@pytest.fixture
def load(tmp_path):
    return lambda rows, **options: read(
        write_rows(tmp_path / "log.jsonl", rows), tokenizer="qwen3chat", **options
    )


@pytest.mark.parametrize("name", STATED)
def test_a_tricky_log_gives_its_stated_result(name):
    trace, (tokens, ideal, on_vllm) = trace_in(LOGS / name), STATED[name]
    assert (trace.input_lengths.sum(), trace.arrivals.tolist()) == (tokens, [0, 10, 20, 30, 40, 50])
    assert ideal in (None, estimate(trace).per_request)
    assert on_vllm in (None, estimate(trace, vllm="0.35.0").hit_tokens)


@pytest.mark.parametrize("name", STATED)
def test_a_log_as_people_save_it(tmp_path, name):
    saved = ("\r\n" + (LOGS / name).read_text().replace("\n", "\r\n\r\n")).encode("utf-8-sig")
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(saved))
    assert contents(trace_in(path)) == contents(trace_in(LOGS / name))


@pytest.mark.parametrize("container", ["excel.csv", "t.parquet", "array.json"])
@pytest.mark.parametrize("name", ["litellm-payload", "langfuse", "otel-spans", "responses", "token-ids"])
def test_a_log_in_any_container(tmp_path, name, container):
    source = LOGS / f"{name}.jsonl"
    CONTAINERS[container](tmp_path / container, list(map(json.loads, source.read_text().splitlines())))
    assert contents(trace_in(tmp_path / container)) == contents(trace_in(source))


def whole(reply):
    return {"choices": [{"message": reply}]}


def pieces(text):
    return [text[start : start + 9] for start in range(0, len(text), 9)]


def as_events(events):
    return (
        ": ping\r\n\r\n" + "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]"
    )


def chat_events(reply):
    deltas = [{"content": piece} for piece in pieces(reply["content"] or "")]
    for call in reply.get("tool_calls", ()):
        deltas.append(
            {"tool_calls": [{"index": 0, "id": call["id"], "function": {"name": call["function"]["name"]}}]}
        )
        deltas += [
            {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
            for piece in pieces(call["function"]["arguments"])
        ]
    return [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]


def anthropic_events(reply):
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    block = (
        {"type": "tool_use", "name": calls[0]["name"], "input": {}} if calls else {"type": "text", "text": ""}
    )
    key, text = ("partial_json", calls[0]["arguments"]) if calls else ("text", reply["content"])
    return [
        {"type": "message_start", "message": {}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": {key: piece}} for piece in pieces(text)),
    ]


def output_of(reply):
    (item,) = responses.as_responses({"messages": [reply]})["input"]
    return [
        item
        if "type" in item
        else item | {"type": "message", "content": [{"type": "output_text", "text": item["content"]}]}
    ]


def with_parts(message):
    parts = [{"type": "text", "content": message["content"]}] * bool(message["content"])
    if message["role"] == "tool":
        parts = [
            {"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}
        ]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        parts.append(
            {"type": "tool_call", "name": function["name"], "arguments": json.loads(function["arguments"])}
        )
    return {"role": message["role"], "parts": parts}


def otlp(at, body, reply):
    system, *messages = map(with_parts, body["messages"])
    attributes = {
        "system_instructions": system["parts"],
        "input.messages": messages,
        "output.messages": [with_parts(reply)],
        "tool.definitions": [{"type": "function"} | tool["function"] for tool in body["tools"]],
    }
    pairs = [
        {"key": f"gen_ai.{key}", "value": {"stringValue": json.dumps(one)}} for key, one in attributes.items()
    ]
    span = {"name": "chat", "startTimeUnixNano": str(at * 10**9), "attributes": pairs}
    of_an_agent = [*pairs, {"key": "gen_ai.operation.name", "value": {"stringValue": "invoke_agent"}}]
    others = [
        span | {"attributes": of_an_agent},
        span | {"attributes": []},
        span | {"status": {"code": 2}, "attributes": pairs[:2]},
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [*others, span]}]}]}]


def otlp_events(at, body, reply):
    span = otlp(at, body, reply)[0]["resourceSpans"][0]["scopeSpans"][0]["spans"][-1]
    event = {"timeUnixNano": span["startTimeUnixNano"], "attributes": span["attributes"]}
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": [event | {"attributes": []}, event]}]}]}]


def litellm(at, body, reply):
    row = {"id": str(at), "call_type": "acompletion", "startTime": at, "session_id": f"made up {at}"}
    row |= {
        "messages": body["messages"],
        "model_parameters": {"tools": body["tools"]},
        "response": whole(reply),
    }
    return [
        row | {"call_type": "aembedding", "messages": [say("user", "a")], "response": {}},
        row | {"id": "failed", "status": "failure", "response": {}},
        row,
        row,
        row | {"id": "cached", "cache_hit": True},
    ]


def langfuse(at, body, reply):
    row = {"id": str(at), "traceId": "t", "type": "GENERATION", "startTime": at, "output": reply}
    row["input"] = body["messages"] + [say("tool", tool) for tool in body["tools"]]
    return [{"data": [row | {"type": "SPAN"}, row | {"level": "ERROR", "output": None}, row], "meta": {}}]


def proxied(at, url, body, response):
    return [
        {"time": at, "level": "info", "msg": "listening"},
        {
            "time": at,
            "request": {"url": "/v1/messages/count_tokens", "body": body},
            "response": {"input_tokens": 9},
        },
        {"time": at, "request": {"url": "/v1/embeddings", "body": {"input": "a", "model": "m"}}},
        {"request": {"time": at, "url": url, "body": body}, "response": {"status_code": 503, "body": "busy"}},
        {
            "request": {"time": at, "url": url, "body": json.dumps(body)},
            "response": {"time": 9, "body": response},
        },
    ]


KINDS = {
    "otlp": otlp,
    "otlp events": otlp_events,
    "litellm": litellm,
    "langfuse": langfuse,
    "chat events": lambda at, body, reply: proxied(
        at, "/v1/chat/completions", body, as_events(chat_events(reply))
    ),
    "a list of events": lambda at, body, reply: [
        {"time": at, "request": body, "response": chat_events(reply)}
    ],
    "anthropic events": lambda at, body, reply: proxied(
        at, "/v1/messages?beta=true", anthropic.as_messages(body), as_events(anthropic_events(reply))
    ),
    "responses events": lambda at, body, reply: proxied(
        at,
        "/v1/responses",
        responses.as_responses(body),
        as_events([{"type": "response.completed", "response": {"output": output_of(reply)}}]),
    ),
    "answers apart": lambda at, body, reply: [
        {"time": at, "request_id": at, "request": body},
        {"time": at, "request_id": "another", "response": whole(reply)},
        {"time": at + 5, "request_id": at, "response": whole(reply)},
    ],
}
CALLS = [(START + number, *pair) for number, pair in enumerate(zip(BODIES, REPLIES, strict=True))]
CLEAN = [{"time": at, "request": body, "response": whole(reply)} for at, body, reply in CALLS]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_log_in_any_order_gives_the_clean_one(load, kind):
    calls = random.Random(1).sample(CALLS, len(CALLS))
    (trace, warned), (clean, _) = load([row for call in calls for row in KINDS[kind](*call)]), load(CLEAN)
    assert contents(trace) == contents(clean)
    assert estimate(trace, vllm="0.36.0") == estimate(clean, vllm="0.36.0")
    assert ("left out" in warned) == (kind != "a list of events")


def test_sglangs_three_rows_are_one_request(load):
    asked = {"rid": "a", "obj": {"text": "One two", "input_ids": None}}
    out = {"text": " three", "meta_info": {"prompt_tokens": 2, "cached_tokens": 1}}
    rows = [{"event": "request.received.openai", "obj": BODIES[0]}, asked | {"event": "request.received"}]
    trace, _ = load([*rows, asked | {"event": "request.finished", "out": out}])
    assert (trace.token_counts, trace.logged.hits.tolist()) == ([(2, 1)], [1])


def test_what_is_left_out_is_counted_by_its_reason(load):
    _, warned = load([row for call in CALLS[:2] for row in litellm(*call)])
    reasons = (
        "are not for text generation",
        "were rejected or failed",
        "are in the log twice",
        "were answered from",
    )
    assert all(f"2 rows that {reason}" in warned for reason in reasons)


def test_values_that_are_printed_one_after_another_in_a_folder_for_each_day(load, tmp_path):
    (day := tmp_path / "export/2026-12-01").mkdir(parents=True)
    (day / "spans.json").write_text("\n".join(json.dumps(row, indent=4) for row in CLEAN))
    assert contents(trace_in(day.parent)) == contents(load(CLEAN)[0])


@pytest.mark.parametrize("container", ["t.csv", "t.jsonl.gz"])
def test_a_user_names_the_fields_of_an_unknown_envelope(cli, load, tmp_path, container):
    rows = [
        {"Began": at, "Rpc": {"in.put": json.dumps(body), "outs": [whole(reply)], "code": code}}
        for at, body, reply in CALLS
        for code in (429, 200)
    ]
    rows = [row | {"Rpc": row["Rpc"] | {"outs": []}} if row["Rpc"]["code"] == 429 else row for row in rows]
    CONTAINERS[container](path := tmp_path / container, rows)
    fields = {"request": "Rpc.in.put", "response": "rpc.outs.0", "time": "Began", "status": "Rpc.code"}
    assert contents(trace_in(path, fields=fields)) == contents(load(CLEAN)[0])
    with pytest.raises(InputError, match="no row has the field 'tenent'"):
        trace_in(path, fields=fields | {"salt": "tenent"})
    assert "--trace-field" in cli("estimate", "-i", path, "--tokenizer=qwen3chat").err
    named = [f"--trace-field={name}={place}" for name, place in fields.items()]
    assert cli("init", tmp_path / "cases", "-i", path, "--model=qwen3chat", *named).status == 0


def test_a_previous_response_stands_for_its_history_wherever_it_is_in_the_log(load):
    def turn(number, text, previous):
        request = {"instructions": f"Rule {number}.", "input": text, "previous_response_id": previous}
        answer = {"id": f"r{number}", "output": output_of(say("assistant", f"Answer {number}."))}
        return {"time": START + number, "request": request, "response": answer}

    trace, warned = load(
        [turn(3, "Three?", "r2"), turn(4, "Lost?", "gone"), turn(1, "One?", None), turn(2, "Two?", "r1")]
    )
    history = [
        say("user", "One?"),
        say("assistant", "Answer 1."),
        say("user", "Two?"),
        say("assistant", "Answer 2."),
    ]
    last = {"model": "m", "messages": [say("system", "Rule 3."), *history, say("user", "Three?")]}
    assert trace.input_lengths[2:].tolist() == load([last])[0].input_lengths.tolist()
    assert (trace.sessions.tolist(), "1 row that continues a response" in warned) == ([0, 0, 0], True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (json.loads((LOGS / "litellm-redacted.jsonl").read_text().splitlines()[0]), "holds no prompts"),
        ({"call_type": "acompletion", "messages": {}, "proxy_server_request": "{}"}, "holds no prompts"),
        ({"name": "chat", "start_time": 1, "attributes": {"gen_ai.request.model": "m"}}, "holds no prompts"),
        (
            {"model": "m", "prompt": f"{SECRET}... (litellm_truncated skipped 9 chars. T)"},
            "MAX_STRING_LENGTH",
        ),
        ({"request_body": json.dumps(BODIES[0])[:300]}, "its request is truncated"),
        (
            {"type": "GENERATION", "traceId": 1, "startTime": 1, "input": json.dumps(BODIES)[:300]},
            "truncated",
        ),
        ({"model": "m", "input": SECRET}, "--trace-format responses"),
        ({"request": BODIES[0] | {"chat_template": SECRET}}, "its chat_template is not supported"),
        ({"request": BODIES[0] | {"prompt_logprobs": 0}}, "its prompt_logprobs is not supported"),
        ({"request": {"input": SECRET, "tools": [{"type": "custom"}]}}, "a tool of the type custom"),
        ({"request": {"input": [{"type": f"{SECRET} a"}]}}, "an item of the type unknown"),
        ({"request": BODIES[0], "response": {"choices": SECRET}}, "choices is not a list"),
        ({"request": BODIES[0] | {"n": 10**6}}, "over the limit"),
    ],
    ids=range(13),
)
def test_a_row_that_cannot_give_its_prompt_stops_with_the_cause(load, row, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load([row])
    assert SECRET not in str(refusal.value)


def vllm_line(second, said, level="INFO"):
    process = "\x1b[0;36m(APIServer pid=7)\x1b[0;0m"
    return f"{process} {level} 12-31 23:59:{second:02} [request_logger.py:63] {said}\n"


def test_vllms_own_log_with_bodies_adapters_and_a_new_year(tmp_path):
    def request(second, name, adapter=None, **body):
        lora = adapter and f"LoRARequest(lora_name='{adapter}', lora_int_id=1)"
        return [
            vllm_line(second, f"Request {name} JSON body: {json.dumps(BODIES[0] | body)}", "DEBUG"),
            vllm_line(
                second, f"Request chatcmpl-{name} details: prompt: 'a', prompt_token_ids: [64], p.", "DEBUG"
            ),
            vllm_line(
                second,
                f"Received request chatcmpl-{name}: params: SamplingParams(n=1), lora_request: {lora}.",
            ),
        ]

    lines = [
        *request(50, "a"),
        *request(51, "b", cache_salt="s"),
        *request(52, "c", "x"),
        *request(53, "d")[:1],
    ]
    lines += [line.replace("12-31 23:59", "01-01 00:00") for line in request(0, "e", model="alias")]
    (path := tmp_path / "vllm.log").write_text("".join(lines))
    trace = trace_in(path)
    assert trace.arrivals.tolist() == [0, 1, 2, 10]
    assert estimate(trace, block_size=1).per_request == [0, 0, 0, trace.input_lengths[0]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["Received request a: params: SamplingParams(n=1), lora_request: None."], "holds no prompts"),
        (
            [
                "non-default args: {'max_log_len': 3}",
                "Received request a: prompt: 'abc', params: P(), lora_request: None.",
            ],
            "--max-log-len",
        ),
    ],
)
def test_vllms_log_without_whole_prompts_is_refused(tmp_path, lines, cause):
    (path := tmp_path / "vllm.log").write_text("".join(vllm_line(0, line) for line in lines))
    with pytest.raises(InputError, match=cause):
        trace_in(path)


def test_a_prompt_far_past_any_length_is_never_tokenized(load, monkeypatch):
    monkeypatch.setattr("kvconform.support.limits.PROMPT_CHARACTERS", 5000)
    huge = {"model": "m", "messages": [say("user", "word " * 2000)]}
    monkeypatch.setattr("kvconform.support.limits.MESSAGES", 2)
    trace, warned = load([huge, huge | {"truncate_prompt_tokens": 40}, huge | {"messages": [{}] * 3}])
    assert "1 row that has over 2 messages" in warned
    assert (trace.input_lengths.tolist(), "1 row that has a prompt of over 5,000" in warned) == ([40], True)
