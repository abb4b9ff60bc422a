"""Request logs, conversations and datasets as sources."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import families
from kvconform import InputError, estimate, load_trace
from kvconform.models.templates import template_file
from kvconform.models.tokenizer import load_tokenizer
from kvconform.support.yaml_files import read_yaml
from kvconform.tokenization import anthropic
from kvconform.tokenization.conversations import tool_conversations
from kvconform.tokenization.encoding import PieceEncoder
from reference import BlockPool
from samples import CHURN, common_prefix, contents, write_case, write_rows
from test_trace_dialects import CONTAINERS

ENTRIES = list(tool_conversations(seed=2, sessions=2, turns=2))
BODIES = [entry.text.body | {"model": "m"} for entry in ENTRIES]
REPLIES = [entry.text.reply for entry in ENTRIES]
LOG = [
    {"request": body, "response": {"choices": [{"message": reply}]}}
    for body, reply in zip(BODIES, REPLIES, strict=True)
]
SECRET = "parcel"
tokenizer_of = functools.cache(lambda family: load_tokenizer(families.source(family)))


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def load(tmp_path):
    return lambda rows, **options: load_trace(
        write_rows(tmp_path / "log.jsonl", rows), tokenizer="qwen30", **options
    )


@pytest.fixture(scope="module")
def plain_tokens(qwen):
    """A function that tokenizes a chat with transformers alone.

    Like vLLM, it parses the arguments of tool calls, and turns missing content into empty text.
    """
    tokenizer, template = AutoTokenizer.from_pretrained(qwen.folder), template_file(qwen).read_text()

    def of(messages, tools=None, add_generation_prompt=True):
        messages = json.loads(json.dumps(messages))
        for message in messages:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return tokenizer.apply_chat_template(
            messages, tools, chat_template=template, add_generation_prompt=add_generation_prompt
        )["input_ids"]

    return of


def test_sharing_is_exact_to_the_token(load, plain_tokens):
    prompts = [plain_tokens(body["messages"], body["tools"]) for body in BODIES]
    trace = load(BODIES)
    assert trace.input_lengths.tolist() == list(map(len, prompts))
    shared = [
        max((common_prefix(one, other) for other in prompts[:at]), default=0)
        for at, one in enumerate(prompts)
    ]
    for size in (1, 7, 16):
        assert estimate(trace, block_size=size).per_request == [tokens // size * size for tokens in shared]
    assert trace.sessions.tolist() == [entry.session for entry in ENTRIES]


def test_the_next_turn_hits_a_logged_reply(load):
    bare, logged = (estimate(load(rows), vllm="0.35.0", block_size=1).per_request for rows in (BODIES, LOG))
    trace = load(LOG)
    computed = (trace.input_lengths + trace.output_lengths - 1).tolist()
    assert (bare[1], logged[1]) == (trace.input_lengths[0], computed[0])


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=10),
    st.integers(1, 4),
    st.integers(0, 9),
)
def test_an_estimate_by_tokens_equals_a_plain_block_pool(tmp_path_factory, prompts, block, spare_blocks):
    path = write_rows(
        tmp_path_factory.mktemp("ids") / "t.jsonl", [{"prompt": one, "output_tokens": 2} for one in prompts]
    )
    blocks = 14 // block + 2 + spare_blocks
    pool = BlockPool(block, blocks, True)
    hits = estimate(load_trace(path, tokenizer="qwen30"), vllm="0.35.0", block_size=block, num_blocks=blocks)
    assert hits.per_request == [pool.serve(one, 2) for one in prompts]


def whole_conversations():
    last = {entry.session: entry.text for entry in ENTRIES}
    return [text.body | {"messages": [*text.body["messages"], text.reply]} for text in last.values()]


SHAPES = {
    "batch": [{"custom_id": "1", "url": "/v1/chat/completions", "body": body} for body in BODIES],
    "beside responses": LOG,
    "as text": [{"request_body": json.dumps(body)} for body in BODIES],
    "anthropic": [anthropic.as_messages(body) | {"max_tokens": 9} for body in BODIES],
    "conversations": whole_conversations(),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_log_gives_the_same_prompts(load, shape):
    (*_, lengths, _, sessions, nodes), clean = contents(load(SHAPES[shape])), contents(load(BODIES))
    assert (lengths, sessions, nodes) == (clean[2], clean[4], clean[5])


def test_sharegpt(load, plain_tokens):
    turns = [("system", "Be brief."), ("human", "One?"), ("gpt", "Yes."), ("human", "Two?"), ("gpt", "No.")]
    trace = load([{"id": "a", "conversations": [{"from": who, "value": text} for who, text in turns]}])
    messages = [say({"human": "user", "gpt": "assistant"}.get(who, who), text) for who, text in turns]
    assert trace.input_lengths.tolist() == [len(plain_tokens(messages[:end])) for end in (2, 4)]
    assert trace.output_lengths.tolist() == [3, 3]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "rows",
    [LOG, BODIES, [{"prompt": text} for text in (" a b", ' a "b",\nc ', "é;")]],
    ids=["log", "bodies", "prompts"],
)
def test_text_in_any_container(load, tmp_path, rows, container):
    CONTAINERS[container](tmp_path / container, rows)
    assert contents(load_trace(tmp_path / container, tokenizer="qwen30")) == contents(load(rows))


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        (
            {"messages": [say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]},
            [say("user", "a\nb")],
        ),
        ({"messages": [say("developer", "a"), say("user", "b")]}, [say("system", "a"), say("user", "b")]),
        (
            {
                "system": [
                    {"type": "text", "text": "x-anthropic-billing-header: 1"},
                    {"type": "text", "text": "a"},
                ],
                "messages": [say("user", "b")],
            },
            [say("system", "a"), say("user", "b")],
        ),
    ],
    ids=["parts", "developer", "billing header"],
)
def test_messages_are_rendered_as_vllm_does(load, plain_tokens, sent, rendered):
    trace = load([sent, {"prompt": plain_tokens(rendered)}], format="requests")
    assert estimate(trace, block_size=1).per_request[1] == trace.input_lengths[0] == trace.input_lengths[1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"content": SECRET}]}, "role is missing"),
        ({"messages": SECRET, "model": "m"}, "messages is not a list"),
        ({"messages": [say("user", [{"type": "audio_url", "audio_url": SECRET}])]}, "type audio_url"),
        ({"messages": [say("user", "a")], "tools": [{"name": SECRET}]}, "function is missing"),
        ({"prompt": [SECRET, SECRET]}, "one text or one list of token ids"),
        ({"prompt": f"{SECRET} \ud83d"}, "half of a surrogate pair"),
        ({"messages": [], "model": "m"}, "line 1"),
    ],
    ids=range(7),
)
def test_a_bad_row_names_the_cause_and_quotes_no_prompt(load, row, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load([row])
    assert SECRET not in str(refusal.value)


def test_text_without_a_tokenizer_asks_for_one(cli, tmp_path):
    assert "--tokenizer" in cli("estimate", "-i", write_rows(tmp_path / "log.jsonl", BODIES)).err


@pytest.mark.parametrize("family", families.NAMES)
@settings(max_examples=30)
@given(data=st.data())
def test_cutting_a_text_before_special_tokens_changes_no_token(family, data):
    tokenizer = tokenizer_of(family)
    marks = tokenizer.decode([[token] for token in sorted(tokenizer.special_ids)[:4]])
    parts = st.sampled_from(
        [*marks, *(mark[:2] for mark in marks), " ", "\n", "a", " word", "e\u0301", "\u0301", ">"]
    )
    texts = data.draw(st.lists(st.lists(parts, max_size=8).map("".join), min_size=1, max_size=3))
    assert [tokens.tolist() for tokens in PieceEncoder(tokenizer).encode(texts)] == tokenizer.encode(texts)


def test_convert_keeps_the_sharing_and_the_sessions_and_no_text(cli, load, tmp_path):
    source = load(LOG)
    assert (
        cli(
            "convert", "-i", tmp_path / "log.jsonl", "--tokenizer=qwen30", "-o", tmp_path / "out.jsonl"
        ).status
        == 0
    )
    assert contents(load_trace(tmp_path / "out.jsonl")) == contents(source)
    assert SECRET not in (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize("format", ["vllm", "aiperf", "guidellm", "dynamo"])
def test_audit_finds_nothing_in_generated_datasets_and_each_fault_put_into_one(cli, tmp_path, format):
    dataset, trace = tmp_path / "data.jsonl", ["--trace-block-size=16", "-n=20", "--tokenizer=qwen30"]
    cli("gen-dataset", "-i", CHURN, *trace, "--format", format, "-o", dataset)
    assert cli("audit", "-i", dataset, "--against", CHURN, *trace).out.startswith("OK: 0 of 20 rows")

    rows = list(map(json.loads, dataset.read_text().splitlines()))
    (key,) = (key for key, value in rows[0].items() if isinstance(value, str))
    rows[17][key] += " more"
    rows[18][key] = "<|im_end|>" + rows[18][key][rows[18][key].index(" ", 1) :]
    result = cli(
        "audit", "-i", write_rows(dataset, [*rows[:19], rows[0]]), "--against", CHURN, *trace, "--json"
    )
    found = json.loads(result.out)
    faults = [[one["row"] for one in found[kind]] for kind in ("wrong_length", "special_tokens")]
    assert (result.status, faults, 19 in found["duplicates"]) == (1, [[17, 19], [18]], True)
    assert 19 in [one["row"] for one in found["wrong_sharing"]]


def test_a_dataset_as_a_source_gets_a_snapshot_that_shows_what_changed(run_suite, tmp_path):
    rows = [{"prompt": f"{SECRET} " * 40 + end, "output_tokens": 2} for end in "abc"]
    write_rows(tmp_path / "data.jsonl", rows)
    write_case(tmp_path, "theirs", {"kind": "trace", "source": {"file": "../data.jsonl"}})
    assert run_suite("--snapshot-update", "--no-skips").status == 0
    write_rows(
        tmp_path / "data.jsonl", [*rows[:2], {"prompt": "new " + rows[2]["prompt"], "output_tokens": 2}]
    )
    result = run_suite()
    assert (result.checks("failed"), "+#2 at=0.0 in=42 out=2 session=1 hit=0" in result.output) == (
        {"test_snapshot"},
        True,
    ), result.output
    assert (
        SECRET
        not in json.dumps(result.record)
        + (tmp_path / "cases/__snapshots__/qwen30-trace-theirs.txt").read_text()
    )


def test_init_from_a_chat_log_gives_a_chat_case_of_whole_sessions(cli, run_suite, tmp_path):
    log = write_rows(tmp_path / "log.jsonl", LOG)
    result = cli("init", tmp_path / "cases", "-i", log, "--tokenizer=qwen30", "-n", len(LOG) - 1)
    case = read_yaml(tmp_path / "cases/own.yaml")
    assert (result.status, case["api"], case["window"]["sessions"]) == (0, "chat", 1), result.err
    assert run_suite("--no-skips", "-k", "own").status == 0
