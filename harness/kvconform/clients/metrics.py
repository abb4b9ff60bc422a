"""Parses a server's Prometheus metrics, and reads the counters that the checks use."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvconform.errors import EngineError

# A release may expose a counter under its old and its new name. The first found is used, never the sum.
COUNTERS = {
    "queries": ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
    "hits": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
    "external_queries": ("vllm:external_prefix_cache_queries_total",),
    "external_hits": ("vllm:external_prefix_cache_hits_total",),
    "preemptions": ("vllm:num_preemptions_total",),
    "finished": ("vllm:request_success_total",),
    "lmcache_queries": ("lmcache_mp_lookup_requested_tokens_total",),
    "lmcache_hits": ("lmcache_mp_lookup_hit_tokens_total",),
}


# Histogram buckets, creation times and help texts make up most of a page, and no check reads them.
_UNREAD = re.compile(r"^(?:[\w:]+_(?:bucket|created)\{|# HELP ).*\n", re.MULTILINE)


@dataclass(frozen=True)
class Metrics:
    """The samples of one scrape of /metrics, without histogram buckets and creation times."""

    samples: tuple[Sample, ...]

    @classmethod
    def parse(cls, page: str) -> "Metrics":
        page = _UNREAD.sub("", page)
        try:
            return cls(
                tuple(sample for family in text_string_to_metric_families(page) for sample in family.samples)
            )
        except (ValueError, IndexError) as error:
            raise EngineError(f"the server's /metrics is not a Prometheus page\n{str(error)[:300]}") from None

    def starting_with(self, prefix: str) -> "Metrics":
        return Metrics(tuple(sample for sample in self.samples if sample.name.startswith(prefix)))

    @property
    def engines(self) -> set[str]:
        """The `engine` labels of the data-parallel ranks that count prefix cache queries."""
        samples = (sample for name in COUNTERS["queries"] for sample in self.named(name))
        return {sample.labels.get("engine", "") for sample in samples}

    def for_rank(self, rank: str | None) -> "Metrics":
        """Return one rank's metrics, or all metrics for None. A sample with no rank counts as rank 0's."""
        return Metrics(
            tuple(sample for sample in self.samples if rank in (None, sample.labels.get("engine", "0")))
        )

    def named(self, name: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.name == name]

    def counter(self, key: str) -> int | None:
        """Return a counter of `COUNTERS`, summed over all labels, or None if the server lacks it."""
        samples = next(filter(None, map(self.named, COUNTERS[key])), None)
        if samples is None:
            return None
        if not math.isfinite(total := sum(sample.value for sample in samples)):
            raise EngineError(f"the server's metric {samples[0].name} is not a finite number")
        return round(total)

    def since(self, earlier: "Metrics") -> dict[str, int]:
        """Return how much each counter has grown since `earlier`, leaving out those the server lacks."""
        now = {key: self.counter(key) for key in COUNTERS}
        return {key: value - (earlier.counter(key) or 0) for key, value in now.items() if value is not None}

    @property
    def cache_usage(self) -> float | None:
        """The fraction of the KV cache that requests hold, on the fullest rank."""
        return max((sample.value for sample in self.named("vllm:kv_cache_usage_perc")), default=None)

    @property
    def is_busy(self) -> bool:
        """True if any request is running or waiting."""
        return any(
            sample.value
            for name in ("running", "waiting")
            for sample in self.named(f"vllm:num_requests_{name}")
        )


def counter_problems(grown: Mapping[str, int], expected: Mapping[str, int]) -> Iterator[str]:
    """Describe each counter that did not grow by the expected amount."""
    for key, amount in expected.items():
        if key not in grown:
            yield f"there is no metric {COUNTERS[key][0]}"
        elif grown[key] != amount:
            yield f"{COUNTERS[key][0]} grew by {grown[key]}, expected {amount}"
