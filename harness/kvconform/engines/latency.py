"""A replay's timings as figures, and those figures against a case's budgets."""

from collections.abc import Iterator

import numpy as np

from kvconform.engines.replay import Timed
from kvconform.support.documents import Document

LATE_LIMIT_MS = 20


def _percentiles(samples: list[float]) -> dict[str, float] | None:
    return (
        {f"p{rank}": round(float(np.percentile(samples, rank)), 3) for rank in (50, 90, 99)}
        if samples
        else None
    )


def latency_figures(timings: list[Timed], speedup: float, weightless: bool) -> Document:
    seconds = {
        "ttft_ms": [one.first_token - one.sent for one in timings],
        "tpot_ms": [
            (one.last_token - one.first_token) / (one.reply.completion_tokens - 1)
            for one in timings
            if one.reply.completion_tokens > 1
        ],
        "e2e_ms": [one.ended - one.sent for one in timings],
    }
    samples = {name: [round(1000 * value, 3) for value in values] for name, values in seconds.items()}
    late = _percentiles([1000 * max(one.sent - one.due, 0) for one in timings])
    assert late
    duration = max(one.ended for one in timings) - min(one.sent for one in timings)
    return {name: _percentiles(values) for name, values in samples.items()} | {
        "late_ms": late,
        "client_fell_behind": late["p99"] > LATE_LIMIT_MS,
        "requests_per_s": round(len(timings) / duration, 3),
        "output_tokens_per_s": round(sum(one.reply.completion_tokens for one in timings) / duration, 3),
        "speedup": speedup,
        "weightless": weightless,
        "samples": samples,
    }


def budget_problems(figures: Document, budgets: Document) -> Iterator[str]:
    if figures["client_fell_behind"]:
        yield (
            f"the client fell behind: it sent {figures['late_ms']['p99']:.0f} ms late at p99, "
            f"over {LATE_LIMIT_MS} ms, "
            "so the server did not get the case's load. Lower the speed-up, or use a less busy machine."
        )
    for name, limits in budgets.items():
        for rank, limit in limits.items():
            if figures[name] is None:
                yield f"{name} has a budget, but no request has the two output tokens that measuring it takes"
            elif figures[name][rank] > limit:
                yield f"{name} {rank} is {figures[name][rank]:.1f}, over its budget of {limit}"
