"""A case's entry in the run record as flat figures, for JUnit properties."""

from msgspec.structs import asdict

from kvconform.records.latency import LATENCIES
from kvconform.records.record import CaseRecord


def case_figures(case: CaseRecord) -> dict[str, object]:
    figures: dict[str, object] = {}
    for part in filter(None, [case.dataset, case.geometry]):
        figures |= {name: value for name, value in asdict(part).items() if value is not None}
    for kind, hits in (
        ("hit", case.hits),
        ("local_hit", case.local_hits),
        ("external_hit", case.external_hits),
    ):
        if hits and hits.expected:
            figures[f"expected_{kind}_tokens"] = sum(hits.expected)
        if hits:
            figures[f"observed_{kind}_tokens"] = sum(hits.observed)
    if case.load:
        figures |= {f"load_{name}": value for name, value in asdict(case.load.runs[0]).items()}
        figures["timings"] = "modelled"
    if latency := case.latency:
        figures |= {
            "timings": latency.label,
            "requests_per_s": latency.requests_per_s,
            "output_tokens_per_s": latency.output_tokens_per_s,
            "client_fell_behind": latency.client_fell_behind,
        }
        for name in (*LATENCIES, "late_ms"):
            if spread := latency.percentiles(name):
                figures |= {f"{name}_{rank}": value for rank, value in asdict(spread).items()}
    return figures
