"""The client's side of an explanation: which parts of a log's prompts keep their prefixes from matching."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import volatile_logs as logs
from kvconform.tokenization.volatile.spans import common_length, cut_spans, differing_spans
from samples import TRICKY, common_prefix, write_rows

CALLS = logs.generated_calls()
TIMESTAMP, TOOL_ORDER = "a timestamp in the system prompt", "the order of the tools"
ID = "an id or a number in the system prompt"
PLANTED = "<script>pl4nted</script>"


@pytest.fixture
def explain(cli):
    def run(log, *options):
        result = cli("explain", "-i", log, "--tokenizer=qwen3chat", "--json", *options)
        assert result.status == 0, result.err
        (found,) = json.loads(result.out)
        assert found["hit_tokens"] + sum(found["missed_tokens"].values()) == found["prompt_tokens"]
        return found

    return run


def parts(found):
    return {part["place"] for part in found["volatile_parts"]}


def rate(found):
    return found["hit_tokens"] / found["prompt_tokens"]


def thinking_off(number, session, body):
    return body | {"chat_template_kwargs": {"enable_thinking": False}}


def new_memories(number, session, body):
    return logs.with_system(
        body, lambda text: f"{'Remember this. ' * (20 * (number % 5))}{text[number % 7 * 50 :]}"
    )


def truncate(number, session, body):
    return body | {"truncate_prompt_tokens": 900}


VARIANTS = {
    "each turn": ([logs.stamp_each_turn], {TIMESTAMP}),
    "each session": ([logs.stamp_each_session], {TIMESTAMP}),
    "shuffled": ([logs.shuffle_tools], {TOOL_ORDER}),
    "both": ([logs.stamp_each_turn, logs.shuffle_tools], {TIMESTAMP, TOOL_ORDER}),
}
FURTHER_VARIANTS = {
    "three": (
        [logs.stamp_each_turn, logs.request_id, logs.shuffle_keys],
        {TIMESTAMP, ID, "the order of JSON keys in the tools"},
    ),
    "name": ([logs.user_name], {"text that varies in the system prompt"}),
    "cleared": ([logs.clear_old_results], {"an edited earlier message"}),
    "trimmed": ([logs.keep_the_last_messages], {"earlier messages that are left out"}),
    "truncated": ([truncate], {"truncation by truncate_prompt_tokens"}),
}


@pytest.mark.parametrize(
    ("changes", "expected"), (VARIANTS | FURTHER_VARIANTS).values(), ids=VARIANTS | FURTHER_VARIANTS
)
def test_every_volatile_part_is_named_and_its_fix_gives_the_clean_logs_hits(
    explain, tmp_path, changes, expected
):
    clean = explain(logs.write_log(tmp_path / "clean.jsonl", CALLS))
    found = explain(logs.write_log(tmp_path / "log.jsonl", CALLS, *changes))
    assert (parts(clean), clean["fixes"], clean["missed_tokens"]["prompt_change"]) == (set(), [], 0)
    assert parts(found) == expected
    assert rate(found) < rate(clean) == pytest.approx(rate(found["fixes"][0]), abs=0.002)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_variants_of_tau_bench_name_all_their_causes(explain, tmp_path, public_file, variant):
    calls = logs.tau_bench_calls(public_file("airline.jsonl", "tau-bench's"))
    changes, expected = VARIANTS[variant]
    clean = explain(logs.write_log(tmp_path / "clean.jsonl", calls, names_sessions=False))
    found = explain(logs.write_log(tmp_path / "log.jsonl", calls, *changes, names_sessions=False))
    assert (parts(clean), parts(found)) == (set(), expected)
    assert rate(found["fixes"][0]) == pytest.approx(rate(clean), abs=0.001)
    assert found["missed_tokens"]["new"] == pytest.approx(clean["missed_tokens"]["new"], rel=0.01)


@pytest.mark.parametrize("stamp", [logs.stamp_each_turn, logs.stamp_each_session])
def test_the_printed_fix_gives_exactly_the_printed_result(explain, tmp_path, stamp):
    changes = stamp, logs.shuffle_tools
    (fix,) = explain(logs.write_log(tmp_path / "log.jsonl", CALLS, *changes))["fixes"]
    steps = {"Remove the timestamp that varies from the system prompt", "Sort the tools by name"}
    assert set(fix["change"].split(". ")) == steps
    fixed = explain(
        logs.write_log(tmp_path / "fixed.jsonl", CALLS, *changes, logs.without_the_stamp, logs.sort_tools)
    )
    assert (fixed["prompt_tokens"], fixed["hit_tokens"]) == (fix["prompt_tokens"], fix["hit_tokens"])


@pytest.mark.parametrize(
    ("calls", "changes", "part"),
    [
        (CALLS, [logs.fewer_tools], "tools that change between turns"),
        (CALLS, [new_memories], "a system prompt that changes between turns"),
        (CALLS, [thinking_off], "an earlier turn that is rendered differently from how it was generated"),
        (logs.with_reasoning(CALLS), [], "dropped reasoning"),
        (logs.with_reasoning(CALLS), [logs.drop_reasoning], "dropped reasoning"),
    ],
    ids=["tools", "system prompt", "template", "by the template", "by the client"],
)
def test_a_change_between_turns_is_named_also_in_a_log_that_begins_with_its_newest_row(
    explain, tmp_path, calls, changes, part
):
    log = logs.write_log(tmp_path / "log.jsonl", calls, *changes)
    found = explain(log)
    assert parts(found) == {part}
    assert found["fixes"][0]["prefill_tokens"] < 0.9 * found["prefill_tokens"]
    log.write_text("".join(reversed(log.read_text().splitlines(keepends=True))))
    newest_first = explain(log)
    assert (newest_first["missed_tokens"], newest_first["fixes"]) == (found["missed_tokens"], found["fixes"])


def test_a_volatile_start_of_plain_prompts_is_found_but_not_the_questions_after_the_shared_text(
    explain, tmp_path
):
    rules = CALLS[0][1]["messages"][0]["content"]
    questions = [body["messages"][-1]["content"] for _, body, _ in CALLS[:30]]
    clean = [{"prompt": f"{rules}\n{question}"} for question in questions]
    stamped = [{"prompt": f"{1_790_000_000 + 977 * at} {row['prompt']}"} for at, row in enumerate(clean)]
    assert parts(explain(write_rows(tmp_path / "clean.jsonl", clean))) == set()
    assert parts(explain(write_rows(tmp_path / "log.jsonl", stamped))) == {"a timestamp in the prompt"}


def test_tokens_that_another_salt_or_model_was_sent_are_isolation(explain):
    shared = explain(TRICKY / "logs/reference.jsonl")
    for name in ("salts.jsonl", "two-models.jsonl"):
        found = explain(TRICKY / "logs" / name)
        lost = shared["hit_tokens"] - found["hit_tokens"]
        assert found["missed_tokens"] == shared["missed_tokens"] | {"isolation": lost}
        assert lost > 300


def test_a_trace_of_hashes_has_isolation_and_says_that_it_has_no_text(cli, tmp_path):
    trace = logs.write_weka(tmp_path / "trace.json", "aba")
    (found,) = json.loads(cli("explain", "-i", trace, "--json").out)
    assert found["missed_tokens"] == {"new": 1024, "prompt_change": 0, "isolation": 1024}
    assert "has no prompt text" in cli("explain", "-i", trace).out


@pytest.mark.parametrize(("command", "page_flag"), [("explain", "--report-html"), ("analyze", "--html")])
def test_prompt_text_is_shown_only_when_asked_for_and_then_as_text(cli, tmp_path, command, page_flag):
    def planted(number, session, body):
        return logs.with_system(body, lambda text: f"{PLANTED}\x1b[2J {number:05} {text}")

    log, page = logs.write_log(tmp_path / "log.jsonl", CALLS[:20], planted), tmp_path / "page.html"
    options = (command, "-i", log, "--tokenizer=qwen3chat", page_flag, page)
    plain, as_json = cli(*options), cli(*options, "--json")
    assert ID in plain.out
    assert not re.search(
        "pl4nted|parcel", plain.out + plain.err + as_json.out + as_json.err + page.read_text()
    )
    shown = cli(*options, "--show-text").out
    assert ("pl4nted</script>" in shown, "\x1b" in shown) == (True, False)
    assert ("pl4nted&lt;/script&gt;" in page.read_text(), "script>" in page.read_text()) == (True, False)


def test_analyze_names_the_parts_that_explain_names(cli, explain, tmp_path):
    log = logs.write_log(tmp_path / "log.jsonl", CALLS, logs.stamp_each_session, logs.shuffle_tools)
    analysis = json.loads(cli("analyze", "-i", log, "--tokenizer=qwen3chat", "--json").out)
    assert analysis["misses"] == explain(log)["volatile_parts"]
    assert len(analysis["misses"]) == 2
    clean = logs.write_log(tmp_path / "clean.jsonl", CALLS)
    assert "No volatile part" in cli("analyze", "-i", clean, "--tokenizer=qwen3chat").out


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("2026-03-01T09:00:07.123456+01:00", "2026-12-31T23:59:59.000001+02:00", "timestamp"),
        ("2026-03-01 09:00", "2026-03-01 09:01", "timestamp"),
        ("Sun Mar  1 09:00:07 2026", "Mon Mar 16 10:00:07 2026", "timestamp"),
        ("1st March 2026", "2nd March 2026", "timestamp"),
        ("3/1/2026, 9:00:07 AM", "12/1/2026, 11:00:07 PM", "timestamp"),
        ("1790000000123", "1790000999999", "timestamp"),
        ("req_8f3a", "req_0b11c", "id"),
        ("9", "10", "id"),
        ("Ada Moreno", "Bo", "text"),
        ("北京", "上海市", "text"),
    ],
)
def test_a_span_is_cut_whole_from_both_versions_and_a_constant_one_stays(old, new, kind):
    texts = [
        f"Opened on 2024-05-15 for order 77. The value is {value} here, as said before."
        for value in (old, new)
    ]
    (span,) = differing_spans(*texts)
    cut = [[text[start:end] for start, end in cut_spans(text, [span.pattern])] for text in texts]
    assert (span.kind, span.is_last, cut) == (kind, True, [[old], [new]])


@given(*[st.text("a1 :-\n(", max_size=40)] * 3)
def test_any_two_texts_give_valid_patterns_and_end(start, first, second):
    old, new = start + first, start + second
    assert common_length(old, new) == common_prefix(old, new)
    for span in differing_spans(old, new):
        assert all(0 <= begin <= end <= len(new) for begin, end in cut_spans(new, [span.pattern]))
