"""A replay's timings as figures."""

from dataclasses import dataclass

import numpy as np

from kvconform.support.documents import Stored
from kvconform.targets.observation import Observation, Timed

LATE_LIMIT_MS = 20
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


class Percentiles(Stored, frozen=True):
    p50: float
    p90: float
    p99: float


class Samples(Stored, frozen=True):
    """Milliseconds, in the order of sending."""

    ttft_ms: list[float]
    tpot_ms: list[float]
    e2e_ms: list[float]


class LatencyFigures(Stored, frozen=True):
    weightless: bool
    speedup: float
    client_fell_behind: bool
    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    e2e_ms: Percentiles | None
    late_ms: Percentiles | None
    samples: Samples

    @property
    def label(self) -> str:
        return "engine overhead (no weights)" if self.weightless else "model latency"

    @property
    def late_p99_ms(self) -> float:
        return self.late_ms.p99 if self.late_ms else 0

    def percentiles(self, metric: str) -> Percentiles | None:
        found: Percentiles | None = getattr(self, metric)
        return found

    def samples_of(self, metric: str) -> list[float]:
        found: list[float] = getattr(self.samples, metric)
        return found


@dataclass(frozen=True)
class Replay:
    observed: Observation
    figures: LatencyFigures


def _milliseconds(seconds: list[float]) -> list[float]:
    return [round(1000 * value, 3) for value in seconds]


def _percentiles(samples: list[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(samples, (50, 90, 99)).round(3).tolist()) if samples else None


def latency_figures(timings: list[Timed], speedup: float, weightless: bool) -> LatencyFigures:
    streamed = [one for one in timings if one.reply.completion_tokens > 1]
    samples = Samples(
        _milliseconds([one.first_token - one.sent for one in timings]),
        _milliseconds(
            [(one.last_token - one.first_token) / (one.reply.completion_tokens - 1) for one in streamed]
        ),
        _milliseconds([one.ended - one.sent for one in timings]),
    )
    late = _percentiles(_milliseconds([max(one.sent - one.due, 0) for one in timings]))
    duration = max(one.ended for one in timings) - min(one.sent for one in timings)
    return LatencyFigures(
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
