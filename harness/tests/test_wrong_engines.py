"""Each deliberately wrong engine is caught by the check that should catch it."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

import fake_engine
from fake_engine import LONG_OUTPUT, FakeEngine, serving
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.materialize import text_bodies
from kvconform.cases.workload import load_workload
from kvconform.checks import test_lmcache as lmcache_checks
from kvconform.checks import test_server as server_checks
from kvconform.engines.choice import choose
from kvconform.engines.vllm.api import WEIGHTLESS_ALIAS
from kvconform.engines.vllm.connect import connect
from kvconform.measuring.passes import send_sequentially
from kvconform.measuring.probes import observe_behaviours
from kvconform.support.documents import schema_problem
from samples import CHAT, FIXED, trace_of, write_case

CHURN = {"kind": "trace", "source": {"generator": "churn", "requests": 60, "documents": 4, "blocks": 14}}
# One more token completes a block of the prefix, so an added BOS shows in whatever order the requests come.
CONCURRENT = {
    "kind": "trace",
    "source": {"generator": "agent", "sessions": 3, "turns": 2, "prefix_tokens": 47, "turn_tokens": 90},
    "output_tokens": LONG_OUTPUT,
    "concurrency": 4,
}
TIERS = {"kind": "trace", "lmcache": {}}
TIERS["source"] = {
    "block_size": 256,
    "requests": [
        {"input_length": 530, "output_length": 2, "hash_ids": [name] * 3} for name in (1, 1, 2, 1, 2)
    ],
}

HITS, BOUNDS = "test_hits_equal_the_estimate", "test_concurrent_hits_stay_within_bounds"
RATE, REPEAT = "test_hit_rate_is_at_least_the_minimum", "test_usage_reports_a_repeat"
ALIVE, BURST = "test_repeats_that_have_room_hit", "test_kv_stays_true_in_a_burst"
BOUNDARIES = "test_the_gpu_cache_hits_at_every_boundary"
SALTS, RESET = "test_salts_isolate", "test_reset_empties_the_cache"
COUNTERS = {"test_counters_agree_with_usage", "test_counters_count_each_request_once"}
LOGS = {"test_log_agrees_with_usage", "test_usage_counts_only_first_starts"}
LENGTHS = {"test_token_counts_equal_the_case", "test_preempted_requests_complete", "test_replay_completes"}
EXTERNAL, CACHED = "test_external_hits_equal_the_estimate", "test_cached_tokens_equal_the_estimate"

# Each fault, with all the checks that it fails. Every other check must stay quiet.
FAULTS = {
    "cold prompt cached": {"test_nothing_hits", REPEAT, HITS, BOUNDS, SALTS, RESET},
    "preemption inflates hits": {
        BOUNDS,
        "test_counters_count_each_request_once",
        "test_usage_counts_only_first_starts",
    },
    "counters count retries": {"test_counters_count_each_request_once"},
    "one block short": {ALIVE, BOUNDARIES, HITS, BOUNDS, REPEAT},
    "no hits": {ALIVE, BOUNDARIES, HITS, BOUNDS, RATE, REPEAT, SALTS, RESET},
    "ignored salt": {SALTS, "test_nothing_hits", HITS, BOUNDS},
    "added bos": {
        "test_server_tokenizes_as_we_do",
        HITS,
        BOUNDS,
        "test_token_counts_equal_the_case",
        "test_preempted_requests_complete",
    },
    "fifo eviction": {ALIVE, HITS},
    "short outputs": LENGTHS,
    "renamed metric": COUNTERS,
    "log disagrees": {*LOGS, BOUNDS, "test_nothing_hits"},
    "reset does nothing": {RESET},
    "slow": {"test_latency_is_within_budget"},
}
CONNECTOR_FAULTS = {
    "no external hits": {
        ALIVE,
        EXTERNAL,
        CACHED,
        "test_salts_isolate_in_lmcache",
        "test_vllm_counters_agree_with_both_tiers",  # LMCache's hits minus the local hits are negative.
    },
    "local counted as external": {
        BOUNDARIES,
        "test_local_hits_equal_the_estimate",
        EXTERNAL,
        "test_lmcache_counters_agree_with_its_hits",
    },
    "corrupted kv": {"test_loaded_kv_is_the_stored_kv"},
    "ignored salt": {"test_salts_isolate_in_lmcache"},
    "lmcache counts nothing": {"test_lmcache_counters_agree_with_its_hits"},
    "vllm counts no external": {"test_vllm_counters_agree_with_both_tiers"},
}
SHADOW_FAULTS = {
    "foreign kv": {BURST, "test_reused_kv_is_that_of_the_prefix", "test_kv_stays_true_under_preemption"},
    "kv lost in a preemption": {"test_kv_stays_true_under_preemption"},
}
RENDERING = "test_server_renders_as_we_do"
CALLED_DIRECTLY = {
    "test_behaviours_are_observed",
    "test_hits_survive_a_vllm_restart",
    "test_overlapping_requests_store_every_chunk",
    "test_lookup_log_has_the_cases_sharing",
    "test_dataset_from_the_lookup_log_hits_the_same",
}
CAUGHT = CALLED_DIRECTLY.union(
    *FAULTS.values(), *CONNECTOR_FAULTS.values(), *SHADOW_FAULTS.values(), [RENDERING]
)


def write_cases(folder, **fixed):
    write_case(folder, "churn", CHURN, expect={"min_hit_rate": 0.1})
    write_case(folder, "concurrent", CONCURRENT)
    write_case(folder, "short", FIXED, **fixed)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_right_engine_passes_every_check(gate, tmp_path, workers):
    write_cases(tmp_path)
    result = gate("--no-skips", "--allow-reset", "-n", workers, "--junitxml", "junit.xml")
    assert result.status == 0, result.output
    assert result.checks("passed") >= set().union(*FAULTS.values()) - FAULTS["slow"]
    assert schema_problem(result.record, "run-record") is None
    hits = result.record["cases"]["qwen30-trace-churn"]["hits"]
    assert (
        f'name="observed_hit_tokens" value="{sum(hits["expected"])}"' in (tmp_path / "junit.xml").read_text()
    )
    assert result.record["models"]["qwen30"]["behaviours"]["freeing_rule"].endswith("front")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_engine_is_caught(gate, tmp_path, fault):
    write_cases(tmp_path, **({"latency": {"budgets": {"ttft_ms": {"p50": 40}}}} if fault == "slow" else {}))
    result = gate("--no-skips", "--allow-reset", faults=[fault])
    assert (result.status, result.checks("failed"), result.checks("error")) == (1, FAULTS[fault], set()), (
        result.output
    )


def test_a_running_server_is_swept_once_for_all_its_cases(gate, tmp_path):
    write_case(tmp_path, "one", CHAT)
    for_one = len(gate("-k", BOUNDARIES).fake.bodies)
    write_case(tmp_path, "two", CHAT, engine={"block_size": 16})
    result = gate("-k", BOUNDARIES)
    assert (len(result.fake.bodies), result.checks("passed") >= {BOUNDARIES}) == (for_one, True)


@pytest.mark.parametrize(
    ("arguments", "fault", "outcome"),
    [
        ([], None, "skipped"),
        (["--allow-reset"], None, "passed"),
        (["--allow-reset"], "no external hits", "failed"),
    ],
)
def test_a_running_servers_tier_is_swept_only_with_permission_to_reset(
    gate, tmp_path, arguments, fault, outcome
):
    write_case(tmp_path, "tiers", TIERS)
    result = gate("-k", "test_the_tier_hits", *arguments, faults=[fault], lmcache=True)
    assert "test_the_tier_hits_at_every_boundary" in result.checks(outcome), result.output


@pytest.mark.parametrize("fault", [None, *SHADOW_FAULTS])
def test_wrong_kv_is_caught_and_the_advice_on_failures_is_given_once(gate, tmp_path, fault):
    """The three runs have no failed check, several, and one."""
    write_cases(tmp_path)
    result = gate(faults=[fault], names=("qwen30", WEIGHTLESS_ALIAS))
    assert (result.status, result.checks("failed")) == (bool(fault), SHADOW_FAULTS.get(fault, set())), (
        result.output
    )
    assert fault or result.checks("passed") >= SHADOW_FAULTS["foreign kv"]
    for advice in ("If a failed check shows a bug in vLLM", "--known-deviations"):
        assert result.output.count(advice) == (1 if fault else 0), result.output


@pytest.mark.parametrize("fault", [None, "ignores pins"])
def test_a_running_server_with_ranks_gives_each_its_own_estimate(gate, tmp_path, fault):
    write_case(tmp_path, "one", CHURN)
    write_case(tmp_path, "two", CHURN, dp=2, routing="pinned")
    write_case(tmp_path, "three", CHURN, dp=3, routing="pinned")
    result = gate("-k", "hits_equal", faults=[fault], ranks=2)
    outcomes = [check["outcome"] for check in result.record["checks"] if check["check"] == HITS]
    verdict = "failed" if fault else "passed"
    assert (outcomes, "it has 2 of the 3 data-parallel ranks" in result.output) == (
        [verdict, "skipped", verdict],
        True,
    )
    one, two = (result.record["cases"][f"qwen30-trace-{name}"]["hits"]["expected"] for name in ("one", "two"))
    assert sum(two) > sum(one)


def test_a_dead_cache_fails_without_an_estimate_and_is_counted_if_dead_on_both_sides(gate, cli, tmp_path):
    write_case(tmp_path, "short", FIXED)
    write_case(tmp_path, "balanced", CHAT, dp=2)
    result = gate("-k", "fixed or trace", faults=["no hits"], ranks=2)
    dead = {
        check["case"]
        for check in result.record["checks"]
        if check["check"] == BOUNDARIES and check["outcome"] == "failed"
    }
    assert (result.status, dead) == (1, {"qwen30-fixed-short", "qwen30-trace-balanced"}), result.output
    output = cli("compare", tmp_path / "record.json", tmp_path / "record.json").out
    failed = sum(check["outcome"] == "failed" for check in result.record["checks"])
    assert f"{failed} checks failed on both sides" in output.splitlines()[0]


def test_another_rendering_is_caught_and_a_comparison_says_where(gate, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fake_engine, "BLOCKS", 400)
    monkeypatch.setattr(fake_engine, "MAX_LENGTH", 4000)
    write_case(tmp_path, "tools", CHAT, api="chat", source={"generator": "tools", "sessions": 1, "turns": 2})
    assert gate().status == 0
    (tmp_path / "record.json").rename(tmp_path / "old.json")
    assert gate(faults=["drops the tools"]).checks("failed") == {
        RENDERING,
        HITS,
        "test_token_counts_equal_the_case",
    }
    output = cli("compare", tmp_path / "old.json", tmp_path / "record.json").out
    assert re.search(
        r"rendered differently, first request 0 at token \d+, at the end of message 1", output
    ), output


def test_an_api_that_the_server_lacks_is_a_skip_with_the_fix(gate, tmp_path, monkeypatch):
    monkeypatch.setattr(fake_engine, "BLOCKS", 400)
    monkeypatch.setattr(fake_engine, "MAX_LENGTH", 4000)
    write_case(tmp_path, "chat", CHAT)
    write_case(
        tmp_path, "tools", CHAT, api="messages", source={"generator": "tools", "sessions": 1, "turns": 1}
    )
    result = gate("-k", "hits_equal")
    assert (result.status, result.checks("skipped"), "has no /v1/messages" in result.output) == (
        0,
        {HITS},
        True,
    )


@pytest.mark.parametrize("fault", [None, *CONNECTOR_FAULTS])
def test_a_wrong_kv_connector_is_caught(gate, tmp_path, fault):
    write_case(tmp_path, "tiers", TIERS)
    result = gate(faults=[fault], lmcache=True)
    assert result.status == int(bool(fault)), result.output
    assert result.checks("failed") == CONNECTOR_FAULTS.get(fault, set())
    assert ("lookup_hit_tokens_total fell by" in result.output) == (fault == "no external hits")
    assert fault or result.checks("passed") >= set().union(*CONNECTOR_FAULTS.values())
    assert result.record["cases"]["qwen30-trace-tiers"]["external_hits"]["expected"] == [0, 512, 0, 512, 512]


@pytest.mark.parametrize(
    ("fault", "call", "cause"),
    [
        ("forgets", "restart", "after vLLM restarted, LMCache found 0 tokens, but it should still hold 512"),
        (
            "stores one chunk",
            "overlap",
            "after the concurrent requests, LMCache found 256 tokens, but it should have stored 512",
        ),
        ("unchained log", "log", "request 1 in LMCache's lookup log has 530 tokens, sharing 1 chunk with"),
        (
            "unchained log",
            "dataset",
            "the replay of the lookup log reused 256 tokens, but the original request reused 512",
        ),
        ("no hits", "behaviours", "freeing_rule and last_token_rule could not be observed"),
    ],
)
def test_checks_that_need_kvconform_to_start_the_server_can_fail(qwen, tmp_path, fault, call, cause):
    (loaded,) = load_cases([write_case(tmp_path, "tiers", TIERS)])
    sound = load_workload(loaded, TraceAccess()).trace
    sent, unchained = (
        list(text_bodies(sound, qwen)),
        trace_of(256, *[(530, ids) for ids in ("aa", "ab", "cc", "aa", "cc")]),
    )

    def run_check(faulty):
        has_lmcache = call != "behaviours"
        fake = FakeEngine(
            qwen, tmp_path / "fake.log", [fault] * faulty, lmcache=has_lmcache, caching=not has_lmcache
        )
        with serving(fake) as url:
            choice = choose(None, None, url, *(("0.5.7", url) if has_lmcache else (None, None)), 30)
            restart = fake.chunks.clear if faulty else fake.reset
            target = connect(choice, loaded.profile, 30, log=fake.log, may_reset=True)
            managed = target.connector and replace(target.connector, is_managed=True)
            target = replace(target, started_by_kvconform=True, restart_engine=restart, connector=managed)
            logged = unchained if faulty else sound
            {
                "restart": lambda: lmcache_checks.test_hits_survive_a_vllm_restart(
                    loaded, sound, SimpleNamespace(bodies=sent), target
                ),
                "overlap": lambda: lmcache_checks.test_overlapping_requests_store_every_chunk(
                    SimpleNamespace(id=loaded.id, concurrency=2), sound, SimpleNamespace(bodies=sent), target
                ),
                "log": lambda: lmcache_checks.test_lookup_log_has_the_cases_sharing(
                    loaded, sound, target, logged
                ),
                "dataset": lambda: lmcache_checks.test_dataset_from_the_lookup_log_hits_the_same(
                    loaded, sound, target, send_sequentially(target, sent), logged, qwen, tmp_path
                ),
                "behaviours": lambda: server_checks.test_behaviours_are_observed(
                    target, observe_behaviours(target)
                ),
            }[call]()

    run_check(faulty=False)
    with pytest.raises(AssertionError, match=cause):
        run_check(faulty=True)


def test_a_mismatch_names_the_rule_that_fits_and_shrinks_to_a_case_that_fails_alone(gate, tmp_path):
    write_case(tmp_path, "churn", CHURN)
    result = gate("-k", "hits_equal", "--shrink-budget", 120, faults=["old freeing rule"])
    assert 'All 60 hits fit the rule "unhashed blocks are freed to the back"' in result.output
    smallest = tmp_path / "artifacts/qwen30-trace-churn.min.yaml"
    assert 1 < smallest.read_text().count("input_length") <= 8
    assert gate("--cases", smallest, "-k", "trace", faults=["old freeing rule"]).checks("failed") == {
        "test_hits_equal_the_estimate"
    }
    assert gate("--cases", smallest, "-k", "trace").status == 0


def test_what_a_server_cannot_support_is_skipped_with_the_fix_and_it_is_never_reset(gate, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    write_case(tmp_path, "other", CHAT, engine={"block_size": 32})
    result = gate(faults=["other traffic"], log=False)
    assert (result.status, result.fake.calls["/reset_prefix_cache"]) == (0, 0), result.output
    for fix in (
        "--vllm-log",
        "idle server",
        "block_size is 16",
        "--allow-reset",
    ):
        assert fix in result.output


def test_known_deviations_are_strict_and_by_version(gate, tmp_path):
    write_case(tmp_path, "concurrent", CONCURRENT)

    def run(versions, faults):
        entry = {
            "check": "test_counters_count_each_request_once",
            "case": "*-concurrent",
            "vllm": versions,
            "reason": "Known.",
        }
        (tmp_path / "known.yaml").write_text(json.dumps({"version": 1, "deviations": [entry]}))
        return gate(
            "--known-deviations",
            "known.yaml",
            "--no-skips",
            "-k",
            "request_once or hits_equal",
            "--allow-reset",
            faults=faults,
        )

    expected = run(">=0.30", ["counters count retries"])
    assert (expected.status, expected.checks("xfailed")) == (0, {"test_counters_count_each_request_once"})
    assert [run(">=0.30", []).status, run("<0.30", ["counters count retries"]).status] == [1, 1]
    assert run(">=0.30", ["dies"]).checks("xfailed") == set()


def test_a_known_deviation_does_not_excuse_a_failed_set_up(gate, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    entry = {"check": SALTS, "reason": "Known."}
    (tmp_path / "known.yaml").write_text(json.dumps({"version": 1, "deviations": [entry]}))
    result = gate("--known-deviations", "known.yaml", "-k", "salts", faults=["no hits"])
    assert (result.status, result.checks("failed"), result.checks("xfailed")) == (1, {SALTS}, set())


@pytest.mark.parametrize(
    ("fault", "cause"), [("dies", "cannot be reached, or died"), ("hangs", "did not answer within 1 s")]
)
@pytest.mark.parametrize("check", ["token_counts", "replay_completes"])
def test_a_lost_server_is_an_error_and_nothing_is_retried(gate, tmp_path, fault, cause, check):
    write_case(tmp_path, "short", FIXED, requests=1)
    result = gate("-k", check, "--engine-timeout", 1, faults=[fault])
    assert (result.status, result.checks("passed"), result.fake.calls["/v1/completions"]) == (2, set(), 1)
    assert cause in result.output


def test_the_api_key_is_sent_and_neither_it_nor_a_prompt_is_ever_recorded(gate, tmp_path, monkeypatch):
    write_case(tmp_path, "chat", CHAT)
    assert "Put the API key in VLLM_API_KEY" in gate(api_key="s3cret-key").output
    monkeypatch.setenv("VLLM_API_KEY", "s3cret-key")
    assert gate(api_key="s3cret-key").status == 0
    result = gate("--junitxml", "junit.xml", "--showlocals", api_key="s3cret-key", faults=["echoes"])
    assert {check["message"] for check in result.record["checks"] if check["outcome"] == "error"} == {
        "the server's /v1/completions answered 500"
    }
    stored = json.dumps(result.record) + (tmp_path / "junit.xml").read_text()
    assert "s3cret" not in result.output + stored
    # Only the terminal has the address, and what the server said.
    assert [(words in result.output, words in stored) for words in (result.url, "[200, 200")] == [
        (True, False)
    ] * 2


def test_naming_an_engine_and_checking_nothing_on_it_is_not_a_pass(gate, tmp_path):
    write_case(tmp_path, "chat", CHAT)
    result = gate("-k", "manifest_hashes")
    assert result.verdicts == (2, "INCONCLUSIVE", "INCONCLUSIVE")
    assert "no live check ran" in result.output


@pytest.mark.parametrize("shift", [0, 1])
def test_the_tokens_in_a_reply_are_checked_in_place_of_a_call_to_tokenize(gate, tmp_path, shift):
    write_case(tmp_path, "chat", CHAT)
    real_complete = FakeEngine.complete

    def with_tokens(fake, body, name):
        tokens = [token + shift for token in fake.tokens(body["prompt"])]
        return real_complete(fake, body, name) | {"choices": [{"prompt_token_ids": tokens}]}

    with mock.patch.object(FakeEngine, "complete", with_tokens):
        result = gate("-k", f"tokenizes or {ALIVE}", overrides={"/tokenize": lambda _: {}})
    assert "test_server_tokenizes_as_we_do" in result.checks("failed" if shift else "passed"), result.output
