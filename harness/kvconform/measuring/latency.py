"""Computes latency metrics (TTFT, TPOT and end-to-end time) from the timings of a replay."""

from dataclasses import dataclass

import numpy as np

from kvconform.engines.replies import TimedReply
from kvconform.measuring.observation import Observation
from kvconform.records.latency import LatencyMetrics, LatencySamples, Percentiles

LATE_LIMIT_MS = 20


@dataclass(frozen=True)
class LatencyReplay:
    """The result of sending a case's requests at their arrival times: the observation and its latencies."""

    observed: Observation
    metrics: LatencyMetrics


def _milliseconds(seconds: list[float]) -> list[float]:
    return [round(1000 * value, 3) for value in seconds]


def _percentiles(samples: list[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(samples, (50, 90, 99)).round(3).tolist()) if samples else None


def latency_metrics(timings: list[TimedReply], speedup: float, weightless: bool) -> LatencyMetrics:
    """Return the throughput and the latency percentiles of a replay, and how late the client sent."""
    multi_token = [timing for timing in timings if timing.reply.completion_tokens > 1]
    samples = LatencySamples(
        _milliseconds([timing.first_token_at - timing.sent for timing in timings]),
        _milliseconds(
            [
                (timing.last_token_at - timing.first_token_at) / (timing.reply.completion_tokens - 1)
                for timing in multi_token
            ]
        ),
        _milliseconds([timing.ended - timing.sent for timing in timings]),
    )
    late = _percentiles(_milliseconds([max(timing.sent - timing.due, 0) for timing in timings]))
    duration = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return LatencyMetrics(
        weightless=weightless,
        speedup=speedup,
        client_fell_behind=late is not None and late.p99 > LATE_LIMIT_MS,
        requests_per_s=round(len(timings) / duration, 3),
        output_tokens_per_s=round(sum(timing.reply.completion_tokens for timing in timings) / duration, 3),
        ttft_ms=_percentiles(samples.ttft_ms),
        tpot_ms=_percentiles(samples.tpot_ms),
        e2e_ms=_percentiles(samples.e2e_ms),
        late_ms=late,
        samples=samples,
    )
