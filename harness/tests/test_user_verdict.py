"""The verdict on the user's deployment, under the user's traffic."""

import json

import pytest
from msgspec.structs import replace as changed

from kvconform import InputError
from kvconform.cases.loading import load_cases
from kvconform.measuring.recording import case_record
from kvconform.records.storage import record_text
from loads import inline, write_load
from records import record_of
from samples import write_rows
from toy_core import toy_load

SECOND_STEPS = {"step_ms": 1000, "decode_ms": 0, "prefill_ms": 0}
SCRIPT = (
    "VLLM_BATCH_INVARIANT=1 vllm serve qwen30 -tp 2 --kv-cache-dtype fp8 "
    "--kv-transfer-config.kv_connector OddConnector"
)


def test_a_warmup_fills_the_cache_and_counts_in_no_metric(tmp_path):
    source = inline((0, 0, 40, 5, [1, 2]), (1, 10, 40, 2, [1, 2]), (2, 20, 40, 1, [1, 3]))
    record = case_record(toy_load(write_load(tmp_path, {"warmup": 1, "speed": SECOND_STEPS}, source=source)))
    (run,) = record.load.runs
    assert (record.hits.observed, record.ideal_hit_tokens, record.load.sent.places) == ([32, 16], 48, [1, 2])
    assert (run.requests, run.prompt_tokens, run.gpu_seconds, run.seconds, run.recomputed_tokens) == (
        2,
        80,
        3,
        11,
        0,
    )
    with pytest.raises(InputError, match="leaves none of the 3 requests"):
        toy_load(write_load(tmp_path, {"warmup": 3}, source=source))


@pytest.fixture
def verdict(cli, tmp_path):
    """Compare two records with a guessed cache size. `costlier` names the cases that lose hits."""
    rows = [
        {"timestamp": 1000 * at, "input_length": 1100, "output_length": 2, "hash_ids": [at % 3, 9, 9]}
        for at in range(12)
    ]
    (tmp_path / "start.sh").write_text(SCRIPT)
    source = {"file": str(write_rows(tmp_path / "log.jsonl", rows))}
    keys = {
        "source": source,
        "window": {"skip": 2, "requests": 9},
        "engine": {"config": "../start.sh", "cache": "guess"},
    }
    write_load(tmp_path, {"warmup": 2}, "own", **keys)
    write_load(tmp_path, {"users": 2}, "general")
    cases = {case.id: case_record(toy_load(case, repeats=2)) for case in load_cases([tmp_path / "cases"])}

    def worse(case):
        runs = [changed(run, prefill_tokens=round(1.18 * run.prefill_tokens)) for run in case.load.runs]
        hits = changed(case.hits, observed=[*case.hits.observed[:-1], 0])
        return changed(case, hits=hits, load=changed(case.load, runs=runs))

    def run(*costlier):
        old = record_of(cases)
        new = record_of(
            {name: worse(case) if name.endswith(costlier) else case for name, case in cases.items()}
        )
        (tmp_path / "old").write_text(record_text(old))
        (tmp_path / "new").write_text(
            record_text(changed(new, versions=changed(new.versions, vllm="0.36.0")))
        )
        reports = ("--markdown", tmp_path / "md", "--html", tmp_path / "html")
        result = cli("compare", tmp_path / "old", tmp_path / "new", *reports)
        return result.status, result.out.splitlines()

    return run


def test_it_leads_with_the_cost_and_shows_equal_tables_once(verdict, tmp_path):
    status, lines = verdict("low", "high")
    assert (status, lines[0]) == (
        1,
        "BLOCKED: vLLM 0.36.0 prefills 18% more tokens than 0.35.0 on your traffic.",
    )
    assert lines[2] == "Cost on your traffic, at both ends of the guessed cache size"
    (tested,) = [place for place, line in enumerate(lines) if line.startswith("Tested: ")]
    assert lines[tested].startswith("Tested: Qwen3-30B-A3B, 1 replica of 2 GPUs, fp8 KV, ")
    assert lines[tested + 1 : tested + 5] == [
        "Traffic: requests 3 to 11 of your log, at their original arrival times. The first 2 are a warm-up.",
        "The cache's size is a guess, and the verdict on this traffic is the same at both of its ends.",
        "Not exercised: the GPU's cache never filled, so nothing was evicted; no request was preempted.",
        "Not covered: OddConnector. kvconform ran without it.",
    ]
    record = json.loads((tmp_path / "new").read_text())["cases"]["qwen30-trace-own-low"]
    assert record["deployment"]["env"] == {"VLLM_BATCH_INVARIANT": "1"}


def test_the_general_cases_fold_away_beneath_the_requests_that_lost_most(verdict, tmp_path):
    verdict("low", "high")
    for name in ("md", "html"):
        shown, folded = (tmp_path / name).read_text().split("<details>")
        assert (
            "The requests that lost most" in shown,
            "trace-general" in shown,
            "trace-general" in folded,
        ) == (True, False, True)
    assert "| 11 | 8.0 s | 1,100 | 1,088 | 0 | 1,088 |" in (tmp_path / "md").read_text()


def test_it_says_where_the_verdict_depends_on_the_guess(verdict):
    status, lines = verdict("low")
    assert (status, "at the low end of the guessed cache size" in lines[0]) == (1, True)
    assert any(line.startswith("The verdict depends on the cache's size") for line in lines)


def test_a_case_that_the_user_wrote_blocks_too_and_is_named(verdict):
    status, lines = verdict()
    assert (status, lines[0].endswith("on your traffic, but OddConnector is not covered.")) == (0, True)
    status, lines = verdict("general")
    assert (status, lines[0]) == (
        1,
        "BLOCKED: vLLM 0.36.0 prefills 18% more tokens than 0.35.0 on qwen30-trace-general.",
    )
