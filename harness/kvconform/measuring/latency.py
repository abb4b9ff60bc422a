"""A replay's timings as figures."""

from dataclasses import dataclass

import numpy as np

from kvconform.engines.replies import TimedReply
from kvconform.measuring.observation import Observation
from kvconform.records.latency import LatencyMetrics, LatencySamples, Percentiles

LATE_LIMIT_MS = 20


@dataclass(frozen=True)
class LatencyReplay:
    observed: Observation
    figures: LatencyMetrics


def _milliseconds(seconds: list[float]) -> list[float]:
    return [round(1000 * value, 3) for value in seconds]


def _percentiles(samples: list[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(samples, (50, 90, 99)).round(3).tolist()) if samples else None


def latency_figures(timings: list[TimedReply], speedup: float, weightless: bool) -> LatencyMetrics:
    streamed = [one for one in timings if one.reply.completion_tokens > 1]
    samples = LatencySamples(
        _milliseconds([one.first_token - one.sent for one in timings]),
        _milliseconds(
            [(one.last_token - one.first_token) / (one.reply.completion_tokens - 1) for one in streamed]
        ),
        _milliseconds([one.ended - one.sent for one in timings]),
    )
    late = _percentiles(_milliseconds([max(one.sent - one.due, 0) for one in timings]))
    duration = max(one.ended for one in timings) - min(one.sent for one in timings)
    return LatencyMetrics(
        weightless=weightless,
        speedup=speedup,
        client_fell_behind=late is not None and late.p99 > LATE_LIMIT_MS,
        requests_per_s=round(len(timings) / duration, 3),
        output_tokens_per_s=round(sum(one.reply.completion_tokens for one in timings) / duration, 3),
        ttft_ms=_percentiles(samples.ttft_ms),
        tpot_ms=_percentiles(samples.tpot_ms),
        e2e_ms=_percentiles(samples.e2e_ms),
        late_ms=late,
        samples=samples,
    )
