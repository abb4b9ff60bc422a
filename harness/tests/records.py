"""A small run record, to be changed by tests."""

from kvconform.engines.client import Reply
from kvconform.engines.latency import latency_figures
from kvconform.engines.replay import Timed
from kvconform.engines.target import Target
from kvconform.records.record import new_record


def latency(seconds, weightless=True):
    timings = [
        Timed(at, at, at + took, at + took, at + took, Reply(9, 1, 0)) for at, took in enumerate(seconds)
    ]
    return latency_figures(timings, 1, weightless)


def run_record(name="m-trace-c"):
    return new_record(Target("0.35.0")) | {
        "complete": True,
        "models": {
            "m": {"fingerprint": "a" * 64, "behaviours": {"default_block_size": 16, "reset_reply": None}}
        },
        "cases": {
            name: {
                "model": "m",
                "dataset": {"requests": 3, "dropped": 0, "prompt_tokens": 200, "sha256": "b" * 64},
                "hits": {"expected": [0, 32, 48], "observed": [0, 32, 48]},
                "latency": latency([0.1] * 16),
            }
        },
        "checks": [{"check": "test_x", "case": name, "outcome": "passed", "message": ""}],
    }
