"""The latencies and throughput of a replayed case, as a run record stores them."""

from kvconform.support.documents import StoredStruct

LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


class Percentiles(StoredStruct, frozen=True):
    """The median, p90 and p99 of one metric."""

    p50: float
    p90: float
    p99: float


class LatencySamples(StoredStruct, frozen=True):
    """The latencies of single requests, in milliseconds and in the order of sending."""

    ttft_ms: list[float]
    tpot_ms: list[float]
    e2e_ms: list[float]


class LatencyMetrics(StoredStruct, frozen=True):
    """The latencies and throughput of one replay of a case.

    `late_ms` is how late the client sent its requests.
    """

    weightless: bool
    speedup: float
    client_fell_behind: bool
    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    e2e_ms: Percentiles | None
    late_ms: Percentiles | None
    samples: LatencySamples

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
