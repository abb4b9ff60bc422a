"""The JUnit properties of a case, which are its entry in the run record as flat names and values."""

from msgspec.structs import asdict

from kvconform.records.latency import LATENCIES
from kvconform.records.record import CaseRecord


def case_junit_properties(case: CaseRecord) -> dict[str, object]:
    """Return a case's sizes, hit totals and timings, each under the name of its JUnit property."""
    properties: dict[str, object] = {}
    for part in filter(None, [case.dataset, case.geometry]):
        properties |= {name: value for name, value in asdict(part).items() if value is not None}
    for kind, hits in (
        ("hit", case.hits),
        ("local_hit", case.local_hits),
        ("external_hit", case.external_hits),
    ):
        if hits and hits.expected:
            properties[f"expected_{kind}_tokens"] = sum(hits.expected)
        if hits:
            properties[f"observed_{kind}_tokens"] = sum(hits.observed)
    if case.load:
        properties |= {f"load_{name}": value for name, value in asdict(case.load.runs[0]).items()}
        properties["timings"] = "modelled"
    if latency := case.latency:
        properties |= {
            "timings": latency.label,
            "requests_per_s": latency.requests_per_s,
            "output_tokens_per_s": latency.output_tokens_per_s,
            "client_fell_behind": latency.client_fell_behind,
        }
        for name in (*LATENCIES, "late_ms"):
            if percentiles := latency.percentiles(name):
                properties |= {
                    f"{name}_{percentile}": value for percentile, value in asdict(percentiles).items()
                }
    return properties
