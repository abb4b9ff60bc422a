"""How a request's fields change its prompt, and which other requests can share its cache."""

import base64
import io
import json

import pytest
from PIL import Image

from kvconform import InputError, estimate
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.request_bodies import live_requests, send_options_in
from kvconform.cases.workload import load_workload
from kvconform.support.directories import BUILT_IN_CASES
from samples import write_case, write_rows
from test_text_sources import BODIES, REPLIES, say
from test_trace_dialects import read

ASKED = {"model": "m", "messages": [say("user", "Why? " * 40)]}
TOOLS = {"tools": BODIES[0]["tools"]}
IMAGES = BUILT_IN_CASES / "qwen25vl/images.jinja"


@pytest.fixture
def load(tmp_path):
    def of(rows, tokenizer="qwen3chat", **options):
        return read(write_rows(tmp_path / "log.jsonl", rows), tokenizer=tokenizer, **options)[0]

    return of


@pytest.fixture
def case_of(tmp_path):
    def of(rows, *args, **keys):
        write_rows(tmp_path / "log.jsonl", rows)
        spec = {"kind": "trace", "source": {"file": "../log.jsonl"}, "engine": {"args": list(args)}}
        (case,) = load_cases([write_case(tmp_path, "c", spec, **keys)])
        return case, load_workload(case, TraceAccess())

    return of


def shared(trace):
    return estimate(trace, block_size=1).per_request


@pytest.mark.parametrize(
    "apart",
    [
        {"request": ASKED | {"cache_salt": "a"}},
        {"request": ASKED | {"extra_body": {"cache_salt": "a"}}},
        {"request": {"body": ASKED, "headers": {"X-Cache-Salt": "a"}}},
        {"call_type": "acompletion", **ASKED, "model_parameters": {"extra_body": {"cache_salt": "a"}}},
        {"request": ASKED | {"model": "other"}},
        {"request": ASKED | {"lora_path": "a"}},
    ],
    ids=range(6),
)
def test_a_salt_a_model_or_an_adapter_divides_the_cache(load, apart):
    trace = load([{"request": ASKED}, apart, apart, {"request": ASKED | {"model": None}}])
    assert shared(trace) == [0, 0, *trace.input_lengths[2:]]


def test_models_divide_a_trace_of_hashes_too(load):
    row = {"timestamp": 0, "chunk_size": 16, "seq_len": 16, "chunk_hashes": ["a"]}
    assert shared(load([row | {"model_name": name} for name in "aba"], None)) == [0, 0, 16]


def test_the_names_of_one_served_model_share_a_cache(case_of):
    _, workload = case_of([ASKED | {"model": name} for name in "abc"], "--served-model-name", "a", "b")
    assert list(map(bool, shared(workload.trace))) == [False, True, False]


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.filterwarnings("ignore::kvconform.InputWarning")
def test_salts_and_models_reach_the_engine_and_their_names_reach_no_file(gate, tmp_path, api):
    rows = [ASKED | more for more in ({}, {"cache_salt": "tenant9"}, {"model": "tenant9"}) * 2]
    write_rows(tmp_path / "log.jsonl", [row | {"user": "tenant9", "max_tokens": 2} for row in rows])
    write_case(tmp_path, "own", {"kind": "trace", "api": api, "source": {"file": "../log.jsonl"}})
    result = gate("-k", "own and (hits_equal or block_ids)")
    assert result.status == 0, result.output
    assert (
        list(map(bool, result.record["cases"]["qwen30-trace-own"]["hits"]["observed"]))
        == [False] * 3 + [True] * 3
    )
    assert "tenant9" not in json.dumps(result.record) + result.output


NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ANTHROPIC = ASKED | {"system": "Be brief."}
LATER = [say("system", "One."), say("user", "Why?"), say("developer", "Two."), say("user", "How?")]
REFERENCE = {
    "type": "tool_result",
    "content": [{"type": "text", "text": "b"}, {"type": "tool_reference", "tool_name": "a"}],
}


@pytest.mark.parametrize(
    ("sent", "same", "flags"),
    [
        (ASKED | {"reasoning_effort": "none"}, ASKED | NO_THINKING, []),
        (
            ASKED | {"reasoning_effort": "low"},
            ASKED | NO_THINKING,
            ["--reasoning-effort-map", {"low": "none"}],
        ),
        (
            ASKED | {"reasoning_effort": "low"},
            ASKED | {"chat_template_kwargs": {"enable_thinking": True}},
            ["--default-chat-template-kwargs", {"enable_thinking": False}],
        ),
        (ANTHROPIC | {"thinking": {"type": "disabled"}}, ANTHROPIC | NO_THINKING, []),
        ({"input": "Why? " * 40, "model": "m", "reasoning": {"effort": "none"}}, ASKED | NO_THINKING, []),
        (
            ASKED | {"messages": LATER},
            ASKED | {"messages": [say("system", "One.\n\nTwo."), *LATER[1::2]]},
            [],
        ),
        (ASKED | TOOLS | {"tool_choice": "none"}, ASKED | TOOLS, []),
        (ASKED | TOOLS | {"tool_choice": "none"}, ASKED, ["--exclude-tools-when-tool-choice-none"]),
        (ASKED | {"messages": [say("user", [REFERENCE])]}, ASKED | {"messages": [say("tool", "a\nb")]}, []),
    ],
    ids=range(9),
)
def test_a_field_is_honoured_as_vllm_does(case_of, sent, same, flags):
    trace = case_of([sent, same], *flags)[1].trace
    assert [shared(trace)[1]] * 2 == trace.input_lengths.tolist()


def test_tools_are_not_sent_in_a_way_that_a_server_may_strip(case_of):
    case, workload = case_of([ASKED | TOOLS | {"tool_choice": "required"}], api="chat")
    assert "tool_choice" not in live_requests(case, workload, [{"max_tokens": 1}])[0]


def test_the_space_that_a_parser_leaves_before_a_call_was_written_once(case_of):
    call = next(reply for reply in REPLIES if "tool_calls" in reply)
    rows = [{"request": ASKED, "response": call | {"content": text}} for text in ("Wait.", "Wait.\n")]
    stripped, kept = case_of(rows)[1].texts
    assert stripped.reply.tolist() == kept.reply.tolist()


@pytest.mark.parametrize(("side", "hit"), [(None, 0), ("left", 0), ("right", 20)])
def test_truncation_keeps_the_end_unless_told_otherwise(load, side, hit):
    asked = {"model": "m", "truncate_prompt_tokens": 20, "truncation_side": side}
    trace = load([asked | {"prompt": list(range(length))} for length in (30, 31)])
    assert (trace.input_lengths.tolist(), shared(trace)) == ([20, 20], [0, hit])


def test_each_choice_is_a_request(load):
    answer = {"choices": [{"message": say("assistant", "a " * count)} for count in (1, 5)]}
    trace = load([{"request": ASKED | {"n": 2}, "response": answer}])
    assert (shared(trace), trace.output_lengths.tolist()) == ([0, trace.input_lengths[0]], [3, 7])


@pytest.mark.parametrize(
    ("finish", "written", "output", "known"), [("stop", 6, 7, 7), ("length", 6, 6, 6), ("stop", 300, 300, 0)]
)
def test_the_usage_tells_a_reply_that_was_cut_or_that_lost_its_reasoning(
    load, finish, written, output, known
):
    choice = {"message": say("assistant", "a " * 5), "finish_reason": finish}
    trace = load(
        [{"request": ASKED, "response": {"choices": [choice], "usage": {"completion_tokens": written}}}]
    )
    assert (trace.output_lengths[0], trace.tokens.replies[0]) == (output, known)


def picture(shade, width=280, height=560):
    Image.new("L", (width, height), shade).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def shown(url):
    return {
        "model": "m",
        "messages": [
            say("user", [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])
        ],
    }


def test_an_image_has_the_processors_tokens_and_only_it_shares_them(load):
    trace = load([shown(picture(shade)) for shade in (0, 1, 0)], "qwen25vl", chat_template=IMAGES)
    assert (trace.input_lengths.tolist(), shared(trace)) == ([212] * 3, [0, 4, 212])


def test_an_address_gets_its_tokens_from_the_usage_or_a_flag_and_is_never_sent(load, case_of):
    row, options = shown("http://127.0.0.1:9/a.png"), {"tokenizer": "qwen25vl", "chat_template": IMAGES}
    with pytest.raises(InputError, match="--trace-image-tokens"):
        load([row], **options)
    assert load([row], image_tokens=50, **options).input_lengths.tolist() == [62]
    rows = [{"request": row, "response": {"usage": {"prompt_tokens": 99}}}, {"request": row}]
    keys = {"model": "qwen25vl", "api": "chat", "chat_template": str(IMAGES), "never_shared": ["images"]}
    case, workload = case_of(rows, **keys)
    sent = live_requests(case, workload, [one.completion_body for one in workload.texts])
    assert [(send_options_in(body).api, len(body["prompt"])) for body in sent] == [("completions", 99)] * 2
