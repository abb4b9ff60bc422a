"""A small run record, as JSON, to be changed by tests."""

import msgspec

from kvconform.engines.replies import Reply, TimedReply
from kvconform.measuring.latency import latency_metrics
from kvconform.records.storage import record_in
from kvconform.records.verdict import with_verdict

VERSIONS = dict.fromkeys(("kvconform", "python", "transformers", "tokenizers"), "1")
CASE = ("cases", "m-trace-c")
HITS, OUTCOME = (*CASE, "hits"), ("checks", 0, "outcome")


def hits(*tokens):
    return {"expected": tokens, "observed": tokens}


def latency(seconds, weightless=True):
    timings = [
        TimedReply(at, at, at + took, at + took, at + took, Reply(9, 1, 0)) for at, took in enumerate(seconds)
    ]
    return msgspec.to_builtins(latency_metrics(timings, 1, weightless))


def check(name, case, outcome="passed", live=True):
    return {
        "check": name,
        "case": case,
        "outcome": outcome,
        "message": "",
        "live": live,
        "compares_hits": live,
    }


def geometry(block_size=16, num_blocks=400):
    sizes = {"block_size": block_size, "num_blocks": num_blocks, "max_model_len": 1024}
    return sizes | {"prefix_caching": True, "num_chunks": None, "chunk_size": None}


def run_record(*names):
    names = names or ["m-trace-c"]
    return {
        "schema": "kvconform-run-v2",
        "started_at": "2026-01-01T00:00:00+00:00",
        "verdict": "PASSED",
        "complete": True,
        "versions": VERSIONS | {"vllm": "0.35.0", "lmcache": None},
        "target": "wheel",
        "engine_packages": {},
        "machine": "one",
        "notes": [],
        "gaps": [],
        "other_failures": [],
        "models": {
            "m": {"fingerprint": "a" * 64, "behaviours": {"default_block_size": 16, "reset_reply": None}}
        },
        "cases": {
            name: {
                "model": "m",
                "dataset": {"requests": 3, "dropped": 0, "prompt_tokens": 200, "sha256": "b" * 64},
                "geometry": geometry(),
                "hits": {"expected": [0, 32, 48], "observed": [0, 32, 48]},
                "latency": latency([0.1] * 16),
            }
            for name in names
        },
        "checks": [check(test, name) for name in names for test in ("test_x", "test_y")],
    }


def typed(document):
    return with_verdict(record_in(document, "record.json"))


def record_of(cases):
    return typed(run_record(*cases) | {"schema": "kvconform-run-v4", "cases": msgspec.to_builtins(cases)})
