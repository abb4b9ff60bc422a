"""kvconform's prompt lengths and hits, compared with the usage in the user's log."""

import pytest

from kvconform import estimate, load_trace
from kvconform.measuring.recording import case_record
from kvconform.records.storage import record_text
from kvconform.tokenization.conversations import tool_conversations
from loads import write_load
from records import record_of
from samples import write_rows
from toy_core import toy_load

ROWS = [
    {
        "time": 1_790_000_000 + 100 * entry.time,
        "request": entry.text.body,
        "response": {"choices": [{"message": entry.text.reply}]},
    }
    for entry in sorted(tool_conversations(sessions=8, turns=3), key=lambda entry: entry.time)
]
BLOCKS = 600
USAGES = {
    "openai": lambda prompt, hit: {
        "prompt_tokens": prompt,
        "prompt_tokens_details": hit and {"cached_tokens": hit},
    },
    "responses": lambda prompt, hit: {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": hit}},
    "anthropic": lambda prompt, hit: {
        "input_tokens": prompt - hit - 1,
        "cache_read_input_tokens": hit,
        "cache_creation_input_tokens": 1,
    },
    "langfuse": lambda prompt, hit: {"input": prompt - hit, "input_cached_tokens": hit, "total": 9},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each request's prompt length and hit, as a server with BLOCKS blocks would give them."""
    trace = load_trace(write_rows(tmp_path_factory.mktemp("log") / "l.jsonl", ROWS), tokenizer="qwen3chat")
    hits = estimate(trace, vllm="0.36.0", block_size=16, num_blocks=BLOCKS).per_request
    return list(zip(trace.input_lengths.tolist(), hits, strict=True))


@pytest.fixture
def write_log(tmp_path, served):
    def write(usage=USAGES["openai"]):
        rows = [row | {"usage": usage(*counts)} for row, counts in zip(ROWS, served, strict=True)]
        return write_rows(tmp_path / "log.jsonl", rows)

    return write


@pytest.mark.parametrize("dialect", USAGES)
def test_each_kind_of_usage_is_read(write_log, served, dialect):
    logged = load_trace(write_log(USAGES[dialect]), tokenizer="qwen3chat").logged
    assert list(zip(logged.lengths, logged.hits, strict=True)) == served


@pytest.mark.parametrize(
    ("change", "blocks", "said"),
    [
        (
            lambda prompt, hit: (prompt, hit),
            BLOCKS,
            f"They agree, with identical hits in {len(ROWS)} of {len(ROWS)}",
        ),
        (lambda prompt, hit: (prompt + 4, hit), BLOCKS, "every prompt that differs is 4 tokens longer"),
        (lambda prompt, hit: (prompt, hit), BLOCKS // 4, "production has a larger cache"),
        (lambda prompt, hit: (prompt, hit // 32 * 16), BLOCKS, "production has a smaller cache"),
        (lambda prompt, hit: (prompt, hit // 256 * 256), BLOCKS, "in steps of 256 tokens"),
        (lambda prompt, hit: (prompt, prompt - 1), BLOCKS, "warm before the log began"),
    ],
    ids=["equal", "template", "larger", "smaller", "blocks", "warm"],
)
def test_init_says_first_how_well_they_agree(cli, write_log, tmp_path, change, blocks, said):
    log = write_log(lambda *counts: USAGES["openai"](*change(*counts)))
    sizes = ["--block-size=16", f"--num-gpu-blocks-override={blocks}", "--max-model-len=2300"]
    result = cli(
        "init", tmp_path / "cases", "-i", log, "--model=qwen3chat", *(f"--vllm-arg={one}" for one in sizes)
    )
    first, second = result.out.splitlines()[2:4]
    assert said in (second if said.startswith("They agree") else first), result.out


def test_any_command_tells_of_prompts_that_differ(cli, write_log):
    log = write_log(lambda prompt, _: {"prompt_tokens": 2 * prompt})
    assert "do not agree with your log" in cli("estimate", "-i", log, "--tokenizer=qwen3chat").err


@pytest.mark.parametrize(("blocks", "agrees"), [(10_000, True), (BLOCKS // 4, False)])
def test_the_verdict_leads_with_a_disagreement(cli, write_log, tmp_path, blocks, agrees):
    write_log()
    case = write_load(
        tmp_path, {}, model="qwen3chat", source={"file": "../log.jsonl"}, engine={"num_blocks": blocks}
    )
    measured = case_record(toy_load(case))
    (path := tmp_path / "run.json").write_text(record_text(record_of({"own": measured})))
    verdict = cli("compare", path, path).out.splitlines()
    assert ("does not agree with your log's" in verdict[0]) != agrees
    assert any(line.startswith("On the old release kvconform gets a hit rate of") for line in verdict[2:4])
